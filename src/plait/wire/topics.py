"""What a topic may be called and how it may be set up. Clients and servers both check."""

import re

import msgspec

from plait.errors import Invalid, TooLarge, WrongType

MAX_TOPIC_PARTITIONS = 10_000
MAX_NAMESPACE_CHARACTERS = 200
INTERNAL_PREFIX = "__"  # of the topics that feed machines, which no client sees
ORDERED_SUFFIX = ".ordered"
MAX_BATCH_SETTING = "max.message.bytes"  # binds Kafka's producers only, since Plait's own size their batches
_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")


class Compaction(msgspec.Struct, frozen=True):
    """Only each key's latest record need be kept. One without a value is a tombstone, and goes too."""

    tombstone_ms: int = 24 * 3600 * 1000  # how long a tombstone stays, for the readers that are behind
    min_lag_ms: int = 0  # a younger record is never removed
    max_lag_ms: int | None = None  # compact at least this often, however little is new
    dirty_ratio: float = 0.5  # or else when this share of the bytes is new


class Retention(msgspec.Struct, frozen=True):
    """What each partition keeps; None is for ever. Age counts from the append, by the server's clock."""

    ms: int | None = None
    bytes: int | None = None
    compaction: Compaction | None = None


class Pin(msgspec.Struct, frozen=True):
    """Which servers may be primary for a topic: those of these ids, and in this zone. Empty is any."""

    servers: tuple[int, ...] = ()
    zone: str | None = None

    def allows(self, server: int, zone: str) -> bool:
        return (not self.servers or server in self.servers) and self.zone in (None, zone)


def check_topic_name(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in (".", ".."):
        raise Invalid(
            f"{name!r:.300} is not a topic name; use 1 to 249 ASCII letters, digits, '.', '_' and '-'"
        )
    if name.endswith(ORDERED_SUFFIX) or name.startswith(INTERNAL_PREFIX):
        raise Invalid(f"{name!r} is reserved: a topic's name may not begin with '__' or end in '.ordered'")


def check_machine_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Invalid(f"{name!r:.300} is not a name; use 1 to 249 ASCII letters, digits, '.', '_' and '-'")


def check_namespace(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name) > MAX_NAMESPACE_CHARACTERS:
        raise Invalid(
            f"{name!r:.300} is not a namespace's name;"
            f" use 1 to {MAX_NAMESPACE_CHARACTERS} ASCII letters, digits, '.', '_' and '-'"
        )


def check_partition_count(partitions: int) -> None:
    if partitions < 1:
        raise Invalid(f"a topic needs at least 1 partition, not {partitions}")
    if partitions > MAX_TOPIC_PARTITIONS:
        raise TooLarge(f"a topic may have at most {MAX_TOPIC_PARTITIONS} partitions, not {partitions}")


def check_retention(retention: Retention) -> None:
    for unit, limit in (("ms", retention.ms), ("bytes", retention.bytes)):
        if limit is not None and not 0 <= limit < 1 << 63:
            raise Invalid(f"a retention of {limit} {unit} is out of range")
    if retention.compaction is not None:
        check_compaction(retention.compaction)


def check_compaction(compaction: Compaction) -> None:
    try:
        msgspec.convert(msgspec.structs.asdict(compaction), Compaction)
    except msgspec.ValidationError as error:
        raise WrongType(f"a compaction has a field of the wrong type: {error}") from None
    least, most = compaction.min_lag_ms, compaction.max_lag_ms
    for name, ms in (("tombstone_ms", compaction.tombstone_ms), ("min_lag_ms", least), ("max_lag_ms", most)):
        if ms is not None and not 0 <= ms < 1 << 63:
            raise Invalid(f"a compaction's {name} of {ms} is out of range")
    if most is not None and most < max(least, 1):
        raise Invalid(f"a compaction's greatest lag must be at least {max(least, 1)} ms here, not {most}")
    if not 0 <= compaction.dirty_ratio <= 1:
        raise Invalid(f"a compaction's dirty_ratio is from 0 to 1, not {compaction.dirty_ratio}")
