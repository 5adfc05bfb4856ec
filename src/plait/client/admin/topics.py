"""Making, changing and removing topics."""

from contextlib import suppress
from datetime import timedelta
from enum import Enum
from typing import Literal

from plait.client.session import Session
from plait.client.values import as_natural, as_topic
from plait.errors import Conflict, Invalid, NotFound, Unavailable, WrongType, in_doubt
from plait.wire import messages as m
from plait.wire.topics import Compaction, Pin, Retention, check_compaction, check_topic_name


class Unchanged(Enum):
    UNCHANGED = "unchanged"


async def create_topic(
    session: Session,
    name: str,
    partitions: int = 1,
    *,
    retention: timedelta | None = None,
    retention_bytes: int | None = None,
    compact: bool | Compaction = False,
    pin: Pin | None = None,
    exist_ok: bool = True,
) -> m.TopicInfo:
    """Make a topic. By default it keeps its records for ever; `retention_bytes` is for each partition.

    With `compact`, a record is removed some time after a later one has its key.
    In a cluster, `pin` keeps its partitions' primaries on some servers, or in one zone.
    If there is one of that name, it raises Conflict, unless `exist_ok` and it is set up just so.
    """
    check_topic_name(name)
    compaction = Compaction() if compact is True else _as_compaction(compact) or None
    policy = Retention(_as_ms(retention), _as_bytes(retention_bytes), compaction)
    request = m.CreateTopic(
        name, session.new_token(), as_natural("partitions", partitions), policy, pin or Pin()
    )
    try:
        return await session.servers.any.call(request, changes=True)
    except Conflict:
        if exist_ok:
            topic = await describe_topic(session, name)
            if (len(topic.partitions), topic.retention, topic.pin) == (partitions, policy, request.pin):
                return topic
        raise


async def topics(session: Session) -> list[m.TopicInfo]:
    return (await session.servers.any.call(m.DescribeTopics(None))).topics


async def describe_topic(session: Session, name: str) -> m.TopicInfo:
    check_topic_name(name)
    return (await session.servers.any.call(m.DescribeTopics(name))).topics[0]


async def configure_topic(
    session: Session,
    name: str,
    *,
    retention: timedelta | Unchanged | None = Unchanged.UNCHANGED,
    retention_bytes: int | Unchanged | None = Unchanged.UNCHANGED,
    compact: bool | Compaction | None = None,
    partitions: int | None = None,
    pin: Pin | None = None,
) -> m.TopicInfo:
    """Set what is given. None lifts a limit of retention, and `Pin()` lifts a pin.

    `partitions` can only grow. Records stay where they are, and most keys get another partition.
    """
    compaction = compact if compact is None or compact is True else _as_compaction(compact)
    count = None if partitions is None else as_natural("partitions", partitions)
    limits: dict[Literal["ms", "bytes"], int | None] = {}
    if not isinstance(retention, Unchanged):
        limits["ms"] = _as_ms(retention)
    if not isinstance(retention_bytes, Unchanged):
        limits["bytes"] = _as_bytes(retention_bytes)
    call, sent = session.servers.any.call, False
    while True:
        try:
            layout = (await call(m.DescribeTopics(name))).layout
            request = m.ConfigureTopic(name, limits, layout, pin, compaction, count)
            topic = await call(request, changes=True)
            session.outbox.producer.topic_has(name, len(topic.partitions))
            return topic
        except Conflict:  # with someone else, or with an earlier copy of this very request
            sent = True
        except Unavailable as error:
            if sent:
                raise in_doubt(error) from None
            raise


async def trim(session: Session, topic: str, *, before: int) -> None:
    """Remove the topic's records below a position, for good. The space comes back soon after."""
    await session.servers.any.call(m.Trim(topic, as_natural("before", before)), changes=True)


async def hold(session: Session, topic: str, name: str, position: int | None) -> None:
    """Keep the topic's records from a position on, until this is called with another, or with None.

    Retention and compaction wait for it, and a trim or a deletion raises Denied. `status` lists holds.
    """
    if not (isinstance(name, str) and 0 < len(name) <= m.MAX_HOLD_NAME_CHARACTERS and name.isprintable()):
        raise Invalid(f"a hold's name has 1 to {m.MAX_HOLD_NAME_CHARACTERS} printable characters")
    start = None if position is None else as_natural("position", position)
    await session.servers.any.call(m.Hold(as_topic(topic), name, start), changes=True)


async def delete_topic(session: Session, name: str) -> None:
    """Remove the topic and all its records, for good."""
    topic = await describe_topic(session, name)
    with suppress(NotFound):  # by an earlier attempt of this call, or by someone else
        await session.servers.any.call(m.DeleteTopic(topic.id), changes=True)


def _as_ms(duration: timedelta | None) -> int | None:
    if duration is None:
        return None
    if not isinstance(duration, timedelta):
        raise WrongType(f"retention is a datetime.timedelta, not {type(duration).__name__}")
    return duration // timedelta(milliseconds=1)


def _as_compaction(compact: Literal[False] | Compaction) -> Literal[False] | Compaction:
    if isinstance(compact, Compaction):
        check_compaction(compact)
    elif compact is not False:
        raise WrongType(f"compact is a bool or a plait.Compaction, not {type(compact).__name__}")
    return compact


def _as_bytes(size: int | None) -> int | None:
    return None if size is None else as_natural("retention_bytes", size)
