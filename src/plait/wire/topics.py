"""What a topic may be called and how it may be set up. Clients and servers both check."""

import re

import msgspec

from plait.errors import Invalid, TooLarge

MAX_TOPIC_PARTITIONS = 10_000
_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")


class Retention(msgspec.Struct, frozen=True):
    """What each partition keeps; None is for ever. Age counts from the append, by the server's clock."""

    ms: int | None = None
    bytes: int | None = None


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
    if name.endswith(".ordered") or name.startswith("__"):
        raise Invalid(f"{name!r} is reserved: a topic's name may not begin with '__' or end in '.ordered'")


def check_partition_count(partitions: int) -> None:
    if partitions < 1:
        raise Invalid(f"a topic needs at least 1 partition, not {partitions}")
    if partitions > MAX_TOPIC_PARTITIONS:
        raise TooLarge(f"a topic may have at most {MAX_TOPIC_PARTITIONS} partitions, not {partitions}")


def check_retention(retention: Retention) -> None:
    for unit, limit in (("ms", retention.ms), ("bytes", retention.bytes)):
        if limit is not None and not 0 <= limit < 1 << 63:
            raise Invalid(f"a retention of {limit} {unit} is out of range")
