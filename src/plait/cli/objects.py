"""`plait object`."""

import msgspec
from cyclopts import App

import plait
from plait.cli.options import Json, Namespace, Server, connect, misuse_if_invalid
from plait.cli.output import print_fields, print_json, print_table, say
from plait.cli.units import show_size

app = App(name="object")

_SIZES = {
    "queue": "items",
    "latch": "count left",
    "lock": "free",
    "election": "free",
    "semaphore": "free permits",
}


@app.command(name="list", sort_key=0)
def list_objects(*, namespace: str | None = None, server: Server = None, json: Json = False) -> None:
    """List the consistent objects.

    Args:
        namespace: Only those of this one.
    """
    with connect(server) as log:
        spaces = [name for name in log.namespaces() if namespace in (None, name)]
        found = [(space, info) for space in spaces for info in log.namespace(space).objects()]
    if json:
        print_json([_as_json(space, info) for space, info in found])
    else:
        print_table(
            ("namespace", "name", "kind", "size", "holders", "waiters"),
            ((space, i.name, i.kind, i.size, len(i.holders), len(i.waiters)) for space, i in found),
        )


@app.command(sort_key=1)
def describe(
    name: str, /, *, namespace: Namespace = "default", server: Server = None, json: Json = False
) -> None:
    """Show a consistent object: who holds it, and who waits, in order."""
    with connect(server) as log:
        with misuse_if_invalid():
            space = log.namespace(namespace)
        info = space.describe_object(name)
        value = space.counter(name).get() if info.kind == "counter" else None
    if json:
        print_json(_as_json(namespace, info) | ({} if value is None else {"value": value}))
        return
    size = {_SIZES.get(info.kind, "entries"): info.size} if value is None else {"value": value}
    print_fields({"name": name, "kind": info.kind, **size})
    claims = [("holds", claim) for claim in info.holders] + [("waits", claim) for claim in info.waiters]
    if claims:
        print()
        print_table(
            ("client", "state", "permits", "fence"),
            ((claim.owner, state, claim.permits, claim.fence or "-") for state, claim in claims),
        )


@app.command(sort_key=2)
def delete(name: str, /, *, namespace: Namespace = "default", server: Server = None) -> None:
    """Remove a consistent object and all in it, for good. It is refused while anyone holds it or waits."""
    with connect(server) as log:
        with misuse_if_invalid():
            space = log.namespace(namespace)
        space.delete_object(name)
    say(f"deleted {name}")


@app.command(sort_key=3)
def available(*, server: Server = None, json: Json = False) -> None:
    """List the available objects, as one server has them. It works without etcd."""
    with connect(server) as log:
        found = log.available.list()
    if json:
        print_json(found)
    else:
        print_table(
            ("name", "kind", "entries", "conflicts", "size"),
            ((i.name, i.kind, i.entries, i.conflicts, show_size(i.bytes)) for i in found),
        )


def _as_json(namespace: str, info: plait.ObjectInfo) -> dict[str, object]:
    return {"namespace": namespace, **msgspec.structs.asdict(info)}
