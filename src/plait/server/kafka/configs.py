"""DescribeConfigs, AlterConfigs and IncrementalAlterConfigs."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import TypeVar

from plait.errors import Conflict
from plait.log import views
from plait.log.log import Log
from plait.log.state import State, Topic
from plait.machines.coordinator.machine import GROUP_IDLE_MS
from plait.machines.coordinator.service import MAX_SESSION_MS, MIN_SESSION_MS
from plait.machines.coordinator.writers import WRITER_IDLE_MS
from plait.server.connection import Connection
from plait.server.kafka import topic_settings
from plait.server.kafka.brokers import Brokers
from plait.server.kafka.calls import Caller, Handlers
from plait.server.kafka.topic_settings import DEFAULTS, RULES, Settings, Type, items_of, settings_of
from plait.wire.address import Address
from plait.wire.kafka import admin_messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, Refusal, invalid_as, noting_failure
from plait.wire.kafka.messages import BROKER_RESOURCE, TOPIC_RESOURCE, DescribedSetting, Synonym
from plait.wire.messages import MAX_TRANSACTION_TIMEOUT_MS
from plait.wire.topics import check_topic_name

_GIVEN, _AT_START, _DEFAULT = 1, 4, 5  # where a value comes from
# A broker's names for the defaults of its topics.
_OF_TOPICS = {
    "log.cleanup.policy": "cleanup.policy",
    "log.retention.ms": "retention.ms",
    "log.retention.bytes": "retention.bytes",
    "log.cleaner.delete.retention.ms": "delete.retention.ms",
    "log.cleaner.min.compaction.lag.ms": "min.compaction.lag.ms",
    "log.cleaner.max.compaction.lag.ms": "max.compaction.lag.ms",
    "log.cleaner.min.cleanable.ratio": "min.cleanable.dirty.ratio",
    "log.message.timestamp.type": "message.timestamp.type",
    "message.max.bytes": "max.message.bytes",
    "min.insync.replicas": "min.insync.replicas",
    "compression.type": "compression.type",
}

_Asked = TypeVar("_Asked", m.Replacement, m.Amendment)


class Operation(IntEnum):
    SET = 0
    DELETE = 1
    APPEND = 2
    SUBTRACT = 3


class Configs:
    def __init__(self, log: Log, brokers: Brokers) -> None:
        self._brokers = brokers
        self._log = log
        self._state = log.state
        self.handlers: Handlers = {
            Api.DescribeConfigs: self._describe,
            Api.AlterConfigs: self._replace,
            Api.IncrementalAlterConfigs: self._amend,
        }

    async def _describe(self, request: m.DescribeConfigsRequest, caller: Caller) -> m.DescribeConfigsReply:
        reply = m.DescribeConfigsReply([])
        for (kind, name), asked in {(r.resource_type, r.resource_name): r for r in request.resources}.items():
            reply.results.append(result := m.ResourceResult(kind, name))
            with noting_failure(result):
                wanted = set(asked.configuration_keys or ())
                result.configs = [s for s in self._settings(asked, caller) if not wanted or s.name in wanted]
            for setting in result.configs if request.include_synonyms else ():
                setting.synonyms = [Synonym(setting.name, setting.value, setting.config_source)]
        return reply

    async def _replace(self, request: m.AlterConfigsRequest, _: Caller) -> m.AlterConfigsReply:
        return await self._alter(request.resources, _replaced, validate_only=request.validate_only)

    async def _amend(self, request: m.IncrementalAlterConfigsRequest, _: Caller) -> m.AlterConfigsReply:
        return await self._alter(request.resources, _amended, validate_only=request.validate_only)

    def _settings(self, asked: m.Resource, caller: Caller) -> list[DescribedSetting]:
        state, name = self._state, asked.resource_name
        if asked.resource_type == BROKER_RESOURCE:
            if name not in ("", *map(str, self._brokers.ids())):
                raise Refusal(Code.INVALID_REQUEST, f"there is no broker {name!r:.100}")
            # No name asks what was changed for all brokers.
            return self._of_broker(int(name), caller.connection) if name else []
        if asked.resource_type != TOPIC_RESOURCE:
            raise Refusal(Code.INVALID_REQUEST, "only topics and brokers have settings here")
        if view := views.find(state, name):
            return described(settings_of(state.topic(view.topics[0])) if view.topics else {}, read_only=True)
        with invalid_as(Code.INVALID_TOPIC):
            check_topic_name(name)
        return described(settings_of(state.topic(name)))

    def _of_broker(self, number: int, connection: Connection) -> list[DescribedSetting]:
        broker = self._brokers.one(number, connection)
        sasl = "SASL_" if connection.permit().user.name else ""
        listener = (
            f"{sasl}{'SSL' if connection.is_encrypted else 'PLAINTEXT'}://{Address(broker.host, broker.port)}"
        )
        facts = {
            **dict.fromkeys(("broker.id", "node.id"), (Type.INT, broker.node_id)),
            **dict.fromkeys(
                ("auto.create.topics.enable", "delete.topic.enable", "log.cleaner.enable"),
                (Type.BOOLEAN, "true"),
            ),
            **dict.fromkeys(
                (
                    "default.replication.factor",
                    "offsets.topic.replication.factor",
                    "transaction.state.log.replication.factor",
                ),
                (Type.INT, self._state.replicas),
            ),
            "num.partitions": (Type.INT, 1),
            "log.retention.hours": (Type.INT, -1),
            "group.min.session.timeout.ms": (Type.INT, MIN_SESSION_MS),
            "group.max.session.timeout.ms": (Type.INT, MAX_SESSION_MS),
            "offsets.retention.minutes": (Type.INT, GROUP_IDLE_MS // 60_000),
            "transaction.max.timeout.ms": (Type.INT, MAX_TRANSACTION_TIMEOUT_MS),
            "transactional.id.expiration.ms": (Type.INT, WRITER_IDLE_MS),
            **{name: (RULES[of_topic].type, DEFAULTS[of_topic]) for name, of_topic in _OF_TOPICS.items()},
        }
        return [
            DescribedSetting(
                "advertised.listeners", listener, Type.LIST, _AT_START, is_default=False, read_only=True
            ),
            *(
                DescribedSetting(name, str(value), kind, _DEFAULT, is_default=True, read_only=True)
                for name, (kind, value) in facts.items()
            ),
        ]

    async def _alter(
        self,
        resources: Sequence[_Asked],
        change: Callable[[Settings, _Asked], Sequence[tuple[str, str | None]]],
        *,
        validate_only: bool,
    ) -> m.AlterConfigsReply:
        mentions = Counter((r.resource_type, r.resource_name) for r in resources)
        reply = m.AlterConfigsReply([])
        for (kind, name), asked in {(r.resource_type, r.resource_name): r for r in resources}.items():
            reply.responses.append(result := m.ResourceResult(kind, name))
            with noting_failure(result):
                if kind != TOPIC_RESOURCE:
                    raise Refusal(Code.INVALID_REQUEST, "only a topic's settings can be changed here")
                if mentions[kind, name] > 1 or len({s.name for s in asked.configs}) < len(asked.configs):
                    raise Refusal(Code.INVALID_REQUEST, "the request names a topic or a setting twice")
                while True:
                    topic = changeable(self._state, name)
                    settings = topic_settings.checked(change(settings_of(topic), asked), self._state.replicas)
                    if validate_only or await self._store(topic, settings):
                        break
        return reply

    async def _store(self, topic: Topic, settings: Settings) -> bool:
        """Returns False if the topic was configured meanwhile, which these settings would undo."""
        kept = topic_settings.retention_of(settings)
        with suppress(Conflict):
            await self._log.configure_topic(
                topic,
                {"ms": kept.ms, "bytes": kept.bytes},
                topic.configured,
                compaction=kept.compaction,
                settings=settings,
            )
            return True
        return False


def changeable(state: State, name: str) -> Topic:
    if views.find(state, name):
        raise Refusal(Code.TOPIC_AUTHORIZATION_FAILED, f"{name!r} is a view, and can only be read")
    return state.topic(name)


def described(given: Settings, *, read_only: bool = False) -> list[DescribedSetting]:
    return [
        DescribedSetting(
            name, value, RULES[name].type, _GIVEN if name in given else _DEFAULT, name not in given, read_only
        )
        for name, value in (DEFAULTS | given).items()
    ]


def _replaced(_: Settings, asked: m.Replacement) -> list[tuple[str, str | None]]:
    return [(setting.name, setting.value) for setting in asked.configs]


def _amended(old: Settings, asked: m.Amendment) -> list[tuple[str, str | None]]:
    new = dict(old)
    for edit in asked.configs:
        name, operation = edit.name, edit.config_operation
        if operation == Operation.DELETE:
            new.pop(name, None)
        elif edit.value is None or operation not in list(Operation):
            raise Refusal(Code.INVALID_REQUEST, f"the change of {name!r:.100} has no value or operation")
        elif operation == Operation.SET:
            new[name] = edit.value
        elif topic_settings.rule_for(name).type is not Type.LIST:
            raise Refusal(Code.INVALID_CONFIG, f"{name} is not a list")
        else:
            had, named = items_of((DEFAULTS | new).get(name, "")), items_of(edit.value)
            left = had + named if operation == Operation.APPEND else [i for i in had if i not in named]
            new[name] = ",".join(left)
    return list(new.items())
