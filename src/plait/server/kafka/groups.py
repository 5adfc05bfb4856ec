"""Committed offsets, and the calls that list, describe and delete groups."""

from plait.errors import Error, Moved
from plait.log import views
from plait.log.state import State
from plait.machines.coordinator import commands as c
from plait.machines.coordinator.group import Group
from plait.machines.coordinator.transactions import Origin
from plait.machines.hosts import Hosts
from plait.server.access import kafka as access
from plait.server.kafka.calls import Caller, Handlers, coordinator
from plait.wire import groups as g
from plait.wire.kafka import group_messages as m
from plait.wire.kafka import operations
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, coordinator_code_of

_COORDINATOR_AWAY = (Code.NOT_COORDINATOR, Code.COORDINATOR_NOT_AVAILABLE)
_KNOWS_UNSTABLE = 7  # the version of OffsetFetch
# librdkafka's OFFSET_STORED. If its assignment has grown meanwhile, it takes an unstable offset as it comes,
# and would go by `auto.offset.reset` for the usual -1. Other clients ignore the offset of an error.
_ASK_AGAIN = -1000


class Groups:
    def __init__(self, state: State, hosts: Hosts) -> None:
        self._state = state
        self._hosts = hosts
        self.handlers: Handlers = {
            Api.OffsetCommit: self._commit,
            Api.TxnOffsetCommit: self._commit_in_transaction,
            Api.OffsetFetch: self._fetch,
            Api.OffsetDelete: self._delete_offsets,
            Api.ListGroups: self._list,
            Api.DescribeGroups: self._describe,
            Api.DeleteGroups: self._delete,
        }

    async def _commit(self, request: m.OffsetCommitRequest, _: Caller) -> m.CodesReply:
        generation = request.generation_id_or_member_epoch
        who = g.Who(request.group_id, request.member_id, request.group_instance_id, generation)
        return await self._set(who, request.topics, None)

    async def _commit_in_transaction(self, request: m.TxnOffsetCommitRequest, caller: Caller) -> m.CodesReply:
        who = g.Who(request.group_id, request.member_id, request.group_instance_id, request.generation_id)
        writer = c.Writer(request.transactional_id, request.producer_id, request.producer_epoch)
        return await self._set(who, request.topics, (writer, caller.connection))

    async def _set(
        self, who: g.Who, topics: list[m.NewOffsets], writer: tuple[c.Writer, Origin] | None
    ) -> m.CodesReply:
        offsets: g.Offsets = {topic.name: {} for topic in topics}
        for topic in topics:
            for new in topic.partitions:
                offsets[topic.name][new.partition_index] = g.Committed(
                    new.committed_offset, new.committed_leader_epoch, new.committed_metadata or ""
                )
        code, refused = Code.NONE, []
        try:
            refused = await (await coordinator(self._hosts)).commit(g.Commit(who, offsets), writer)
        except Error as error:
            code = coordinator_code_of(error)
            code = Code.INVALID_PRODUCER_EPOCH if code is Code.PRODUCER_FENCED else code
        codes = {(topic, index): code for topic, index, code in refused}
        return m.CodesReply(
            [
                m.TopicCodes(name, [m.PartitionCode(i, codes.get((name, i), code)) for i in partitions])
                for name, partitions in offsets.items()
            ]
        )

    async def _fetch(self, request: m.OffsetFetchRequest, caller: Caller) -> m.OffsetFetchReply:
        code, positions = Code.NONE, g.Positions({}, [])
        try:
            positions = await (await coordinator(self._hosts)).positions(request.group_id)
        except Error as error:
            code = coordinator_code_of(error)
        unstable = set(positions.undecided if request.require_stable else ())
        # Told only that the coordinator is away, librdkafka would read nothing until the next rebalance.
        away = code in _COORDINATOR_AWAY and caller.version >= _KNOWS_UNSTABLE

        def answer(topic: str, index: int) -> m.CommittedOffset:
            if away or (topic, index) in unstable:
                return m.CommittedOffset(index, _ASK_AGAIN, error_code=Code.UNSTABLE_OFFSET_COMMIT)
            if found := positions.offsets.get(topic, {}).get(index):
                return m.CommittedOffset(index, found.offset, found.leader_epoch, found.metadata)
            return m.CommittedOffset(index, error_code=code)

        asked = {name: dict.fromkeys(found) for name, found in positions.offsets.items()}
        if request.topics is not None:  # each is answered once, however often it is named
            asked = {topic.name: {} for topic in request.topics}
            for topic in request.topics:
                asked[topic.name].update(dict.fromkeys(topic.partition_indexes))
        topics = [m.CommittedOffsets(name, [answer(name, i) for i in asked[name]]) for name in asked]
        return m.OffsetFetchReply(topics, code)

    async def _delete_offsets(self, request: m.OffsetDeleteRequest, _: Caller) -> m.OffsetDeleteReply:
        asked: dict[str, list[int]] = {}
        for topic in request.topics:
            asked.setdefault(topic.name, []).extend(p.partition_index for p in topic.partitions)
        try:
            service = await coordinator(self._hosts)
            spared = await service.host.submit(c.DeleteOffsets(request.group_id, asked, overtakes=True))
        except Error as error:
            return m.OffsetDeleteReply(coordinator_code_of(error))

        def code(topic: str, index: int) -> Code:
            if not 0 <= index < views.identify(self._state, topic)[1]:
                return Code.UNKNOWN_TOPIC_OR_PARTITION
            return Code.GROUP_SUBSCRIBED_TO_TOPIC if topic in spared else Code.NONE

        topics = [m.TopicCodes(t, [m.PartitionCode(i, code(t, i)) for i in asked[t]]) for t in asked]
        return m.OffsetDeleteReply(Code.NONE, topics)

    async def _list(self, request: m.ListGroupsRequest, caller: Caller) -> m.ListGroupsReply:
        """Clients ask every broker, and put the lists together."""
        try:
            groups = await self._all()
        except Error as error:
            elsewhere = isinstance(error, Moved) and self._hosts.is_elsewhere(g.COORDINATOR)
            return m.ListGroupsReply(Code.NONE if elsewhere else Code.COORDINATOR_LOAD_IN_PROGRESS)
        states, types = ({name.lower() for name in f} for f in (request.states_filter, request.types_filter))
        permit = caller.permit
        seen = (group for group in groups.values() if permit.may_see("group", group.name))
        listed = [m.ListedGroup(group.name, group.protocol_type, group.phase) for group in seen]
        return m.ListGroupsReply(
            groups=[
                group
                for group in listed
                if (not states or group.group_state.lower() in states) and (not types or "classic" in types)
            ]
        )

    async def _describe(self, request: m.DescribeGroupsRequest, caller: Caller) -> m.DescribeGroupsReply:
        names = dict.fromkeys(request.groups)
        try:
            groups = await self._all()
        except Error as error:
            return m.DescribeGroupsReply(
                [m.DescribedGroup(name, coordinator_code_of(error)) for name in names]
            )
        described = [_described(groups[name]) if name in groups else m.DescribedGroup(name) for name in names]
        for group in described if request.include_authorized_operations else ():
            group.authorized_operations = access.allowed(
                caller.permit, operations.ON_GROUP, "group", group.group_id
            )
        return m.DescribeGroupsReply(described)

    async def _delete(self, request: m.DeleteGroupsRequest, _: Caller) -> m.DeleteGroupsReply:
        names = list(dict.fromkeys(request.groups_names))
        commands = [g.DeleteGroup(name, overtakes=True) for name in names]
        try:
            errors = await (await coordinator(self._hosts)).host.submit_each(commands)
        except Error as error:
            errors = [error] * len(names)
        codes = [coordinator_code_of(error) if error else Code.NONE for error in errors]
        return m.DeleteGroupsReply(list(map(m.DeletedGroup, names, codes)))

    async def _all(self) -> dict[str, Group]:
        service = await coordinator(self._hosts)
        await service.host.fresh()
        return service.machine.groups


def _described(group: Group) -> m.DescribedGroup:
    protocol = group.protocol if group.phase == "Stable" else ""
    members = [
        m.DescribedMember(
            member.id,
            member.instance,
            member.client_id,
            member.host,
            member.protocols.get(protocol, b""),
            member.assignment if protocol else b"",
        )
        for member in group.members.values()
    ]
    return m.DescribedGroup(group.name, Code.NONE, group.phase, group.protocol_type, protocol, members)
