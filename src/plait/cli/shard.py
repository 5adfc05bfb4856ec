"""`plait shard`."""

from cyclopts import App

from plait.cli.options import Json, Server, check_range, connect
from plait.cli.output import print_json, print_table, say
from plait.cli.units import counted

app = App(name="shard")


@app.command(name="list", sort_key=0)
def list_shards(*, server: Server = None, json: Json = False) -> None:
    """List the shards, open and finalized."""
    with connect(server) as log:
        shards = log.shards()
    if json:
        print_json(shards)
    else:
        print_table(
            ("id", "state", "primary", "backups", "copies", "partitions", "records"),
            (
                (s.id, s.state, s.primary, _listed(s.backups), _listed(s.copies), s.partitions, s.records)
                for s in shards
            ),
        )


@app.command(sort_key=1)
def add(*, server: Server = None, json: Json = False) -> None:
    """Open a shard, and move its share of the partitions to it. Nothing is copied."""
    with connect(server) as log:
        shard = log.add_shard()
    if json:
        print_json(shard)
    else:
        say(f"opened shard {shard.id} with {counted(shard.partitions, 'partition')}")


@app.command(sort_key=2)
def finalize(id: int, /, *, server: Server = None, json: Json = False) -> None:
    """Close a shard for good, and move its partitions to the others. Its records stay readable."""
    check_range("the shard's id", id)
    with connect(server) as log:
        shard = log.finalize_shard(id)
    if json:
        print_json(shard)
    else:
        say(f"finalized shard {shard.id} with {counted(shard.records, 'record')}")


def _listed(addresses: list[str]) -> str:
    return ",".join(addresses) or "-"
