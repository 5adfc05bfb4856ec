"""What Kafka's topic settings mean here. None is accepted if ignoring it would break what it promises."""

import re
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from plait.log.state import Topic
from plait.wire.batch import MAX_BATCH_BYTES
from plait.wire.kafka.codes import Code, Refusal, invalid_as
from plait.wire.topics import MAX_BATCH_SETTING, Compaction, Retention, check_retention

MAX_VALUE_CHARACTERS = 200
POLICY = "cleanup.policy"
COPIES = "min.insync.replicas"
_NEVER = (1 << 63) - 1
_USUAL = Compaction()

Settings = dict[str, str]


class Type(IntEnum):
    """As Kafka numbers them."""

    BOOLEAN = 1
    STRING = 2
    INT = 3
    LONG = 5
    DOUBLE = 6
    LIST = 7


class Rule(NamedTuple):
    type: Type
    default: str | None = None  # one without a default has no effect, and is shown only if it was given
    least: int = 0
    most: int = _NEVER
    choices: tuple[str, ...] = ()


def _only(kind: Type, value: str) -> Rule:
    """It is accepted with the one value that says what Plait does anyway."""
    return Rule(kind, value, choices=(value,))


RULES = {
    POLICY: Rule(Type.LIST, "delete", choices=("compact", "delete")),
    "retention.ms": Rule(Type.LONG, "-1", least=-1),
    "retention.bytes": Rule(Type.LONG, "-1", least=-_NEVER),
    "delete.retention.ms": Rule(Type.LONG, str(_USUAL.tombstone_ms)),
    "min.compaction.lag.ms": Rule(Type.LONG, str(_USUAL.min_lag_ms)),
    "max.compaction.lag.ms": Rule(Type.LONG, str(_NEVER), least=1),
    "min.cleanable.dirty.ratio": Rule(Type.DOUBLE, str(_USUAL.dirty_ratio)),
    MAX_BATCH_SETTING: Rule(Type.INT, str(MAX_BATCH_BYTES), most=MAX_BATCH_BYTES),
    COPIES: Rule(Type.INT, "1", least=1),  # every copy is synced, which meets any lower demand
    "message.timestamp.type": _only(Type.STRING, "CreateTime"),
    "message.timestamp.before.max.ms": _only(Type.LONG, str(_NEVER)),
    "message.timestamp.after.max.ms": _only(Type.LONG, str(_NEVER)),
    "message.timestamp.difference.max.ms": _only(Type.LONG, str(_NEVER)),
    "remote.storage.enable": _only(Type.BOOLEAN, "false"),
    # The rest tune Kafka's files, flushes and elections. Whatever they say, clients get the same records.
    "compression.type": Rule(
        Type.STRING, "producer", choices=("producer", "uncompressed", "gzip", "snappy", "lz4", "zstd")
    ),
    **{f"compression.{codec}.level": Rule(Type.INT, least=-(1 << 31)) for codec in ("gzip", "lz4", "zstd")},
    **dict.fromkeys(("segment.bytes", "segment.index.bytes", "index.interval.bytes"), Rule(Type.INT)),
    **dict.fromkeys(
        ("segment.ms", "segment.jitter.ms", "file.delete.delay.ms", "flush.messages", "flush.ms"),
        Rule(Type.LONG),
    ),
    **dict.fromkeys(("local.retention.ms", "local.retention.bytes"), Rule(Type.LONG, least=-2)),
    **dict.fromkeys(
        ("preallocate", "unclean.leader.election.enable", "message.downconversion.enable"), Rule(Type.BOOLEAN)
    ),
    **{f"{side}.replication.throttled.replicas": Rule(Type.LIST) for side in ("leader", "follower")},
    "message.format.version": Rule(Type.STRING),
}
DEFAULTS = {name: rule.default for name, rule in RULES.items() if rule.default is not None}


def checked(given: Iterable[tuple[str, str | None]], copies: int) -> Settings:
    """The settings as Kafka would spell them. Raises Refusal if any of them cannot be honoured."""
    settings = {name: _spelled(name, value) for name, value in given}
    if int(settings.get(COPIES, 1)) > copies:
        raise _refusal(f"this log's replication factor is {copies}, so {COPIES} cannot be {settings[COPIES]}")
    with invalid_as(Code.INVALID_CONFIG):
        check_retention(retention_of(settings))
    return settings


def retention_of(settings: Settings) -> Retention:
    """The limits apply only with the policy "delete", and the tuning only with "compact"."""
    values = DEFAULTS | settings
    policy = items_of(values[POLICY])
    limits = (int(values[name]) if "delete" in policy else -1 for name in ("retention.ms", "retention.bytes"))
    ms, size = (None if limit < 0 else limit for limit in limits)
    max_lag_ms = int(values["max.compaction.lag.ms"])
    compaction = Compaction(
        int(values["delete.retention.ms"]),
        int(values["min.compaction.lag.ms"]),
        None if max_lag_ms == _NEVER else max_lag_ms,
        float(values["min.cleanable.dirty.ratio"]),
    )
    return Retention(ms, size, compaction if "compact" in policy else None)


def settings_of(topic: Topic) -> Settings:
    """Those that were given, put right wherever Plait's own calls have changed the topic since."""
    given, kept = topic.settings, topic.retention
    was = retention_of(given)
    if kept == was:
        return given
    policy = items_of(given.get(POLICY, ""))
    limited = kept.ms is not None or kept.bytes is not None
    true: dict[str, object] = {}
    if kept.compaction is None:
        true[POLICY] = "delete"
    elif set(policy) != {"compact", "delete"}:
        true[POLICY] = "compact,delete" if limited else "compact"
    if true.get(POLICY) != "compact" or policy != ["compact"]:  # or else they are only remembered
        true["retention.ms"] = -1 if kept.ms is None else kept.ms
        true["retention.bytes"] = -1 if kept.bytes is None else kept.bytes
    if compaction := kept.compaction:
        true["delete.retention.ms"] = compaction.tombstone_ms
        true["min.compaction.lag.ms"] = compaction.min_lag_ms
        true["max.compaction.lag.ms"] = compaction.max_lag_ms or _NEVER
        true["min.cleanable.dirty.ratio"] = float(compaction.dirty_ratio)
    return given | {name: str(v) for name, v in true.items() if name in given or str(v) != DEFAULTS[name]}


def items_of(value: str) -> list[str]:
    return list(dict.fromkeys(item.strip() for item in value.split(",") if item.strip()))


def rule_for(name: str) -> Rule:
    if name not in RULES:
        raise _refusal(f"Plait has no topic setting {name!r:.100}")
    return RULES[name]


def _spelled(name: str, value: str | None) -> str:
    rule = rule_for(name)
    if value is None:
        raise _refusal(f"the setting {name} has no value")
    if len(value) > MAX_VALUE_CHARACTERS:
        raise _refusal(f"the value of {name} may have at most {MAX_VALUE_CHARACTERS} characters")
    value, choices = value.strip(), rule.choices
    if rule.type in (Type.INT, Type.LONG):
        most = min(rule.most, (1 << 31) - 1) if rule.type is Type.INT else rule.most
        if not (re.fullmatch(r"[-+]?[0-9]+", value) and rule.least <= int(value) <= most):
            raise _refusal(f"{name} must be a whole number from {rule.least} to {most}, not {value!r}")
        value = str(int(value))
    elif rule.type is Type.DOUBLE:
        with suppress(ValueError):
            if 0 <= float(value) <= 1:
                return str(float(value))
        raise _refusal(f"{name} must be a number from 0 to 1, not {value!r}")
    elif rule.type is Type.BOOLEAN:
        value, choices = value.lower(), choices or ("true", "false")
    items = items_of(value) if rule.type is Type.LIST else [value]
    if choices and not (items and set(items) <= set(choices)):
        raise _refusal(f"Plait has only {name}={' or '.join(choices)}, not {value!r}")
    return ",".join(items)


def _refusal(message: str) -> Refusal:
    return Refusal(Code.INVALID_CONFIG, message)
