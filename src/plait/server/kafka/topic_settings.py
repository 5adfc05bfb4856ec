"""What Kafka's topic settings mean here. None is accepted if ignoring it would break what it promises."""

import re

from plait.wire.kafka.codes import Code, Refusal
from plait.wire.kafka.messages import Setting
from plait.wire.topics import Retention

# Accepted with these values only, which say what Plait does anyway.
FIXED = {
    "cleanup.policy": "delete",
    "compression.type": "producer",
    "message.timestamp.type": "CreateTime",
    "remote.storage.enable": "false",
}
# These tune Kafka's files, flushes, elections and compaction, and no client can tell that they are ignored.
WITHOUT_EFFECT = frozenset(
    {
        "delete.retention.ms",
        "file.delete.delay.ms",
        "flush.messages",
        "flush.ms",
        "index.interval.bytes",
        "max.compaction.lag.ms",
        "min.cleanable.dirty.ratio",
        "min.compaction.lag.ms",
        "preallocate",
        "segment.bytes",
        "segment.index.bytes",
        "segment.jitter.ms",
        "segment.ms",
        "unclean.leader.election.enable",
    }
)
_LIMITS = ("retention.ms", "retention.bytes")
_NATURAL = re.compile(r"[0-9]{1,19}")


def retention_of(settings: list[Setting], copies: int) -> Retention:
    """The retention that the settings ask for. Raises Refusal if any of them cannot be honoured."""
    limits: dict[str, int | None] = {}
    for setting in settings:
        name = setting.name
        if setting.value is None:
            raise Refusal(Code.INVALID_CONFIG, f"the setting {name!r:.100} has no value")
        value = setting.value.strip()
        if name in _LIMITS:
            limits[name] = _limit(name, value)
        elif name == "min.insync.replicas":  # every copy is synced, which meets any lower demand
            if not (_NATURAL.fullmatch(value) and 1 <= int(value) <= copies):
                raise Refusal(
                    Code.INVALID_CONFIG,
                    f"the replication factor of this log is {copies}, so {name} cannot be {value!r:.100}",
                )
        elif name in FIXED:
            if value != FIXED[name]:
                raise Refusal(Code.INVALID_CONFIG, f"Plait has only {name}={FIXED[name]}, not {value!r:.100}")
        elif name not in WITHOUT_EFFECT:
            raise Refusal(
                Code.INVALID_CONFIG,
                f"Plait has no topic setting {name!r:.100}; it has retention.ms and retention.bytes",
            )
    return Retention(limits.get("retention.ms"), limits.get("retention.bytes"))


def _limit(name: str, value: str) -> int | None:
    if value == "-1":
        return None
    if not _NATURAL.fullmatch(value) or int(value) >= 1 << 63:
        raise Refusal(
            Code.INVALID_CONFIG, f"{name} must be a whole number, or -1 for no limit, not {value!r:.100}"
        )
    return int(value)
