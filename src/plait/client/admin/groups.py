"""Looking at consumer groups, and moving or forgetting their offsets."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Literal

from plait.client.session import Session
from plait.client.values import as_place
from plait.errors import NotFound, Rejected
from plait.wire import groups as g
from plait.wire.kafka.codes import Code


async def groups(session: Session) -> list[g.GroupInfo]:
    return await session.machine(g.COORDINATOR).ask(g.DescribeGroups(None))


async def describe_group(session: Session, name: str) -> g.GroupInfo:
    """Its members, and for each partition its offset and lag."""
    with _missing_as_not_found():
        return (await session.machine(g.COORDINATOR).ask(g.DescribeGroups(name)))[0]


async def reset_group(
    session: Session, name: str, *topics: str, to: int | datetime | Literal["earliest", "latest"]
) -> None:
    """Have a group go on from a position or a time. It raises Conflict if the group has members.

    No topics means all that it has read.
    """
    place = (
        (0 if to == "earliest" else None, None) if to == "earliest" or to == "latest" else as_place("to", to)
    )
    with _missing_as_not_found():
        await session.machine(g.COORDINATOR).command(g.ResetGroup(name, list(topics), *place))


async def delete_group(session: Session, name: str) -> None:
    """Forget its offsets. It raises Conflict if the group has members."""
    with _missing_as_not_found():
        await session.machine(g.COORDINATOR).command(g.DeleteGroup(name))


@contextmanager
def _missing_as_not_found() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.code == Code.GROUP_ID_NOT_FOUND:
            raise NotFound(str(error)) from None
        raise
