"""FindCoordinator, and the calls with which a consumer joins a group, stays in it and leaves."""

import math
from random import Random

from plait.errors import Error
from plait.machines.hosts import Hosts
from plait.server.kafka.brokers import Brokers
from plait.server.kafka.calls import Caller, Handlers, coordinator
from plait.wire import groups as g
from plait.wire.kafka import group_messages as m
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, coordinator_code_of, message_of

_KEY_TYPES = (0, 1)  # groups and transactional ids
_FIRST_TO_ASK_FOR_ID = 4
_FIRST_TO_SKIP_ASSIGNMENT = 9
MAX_PROMISED_IDS = 20_000
MAX_CLIENT_ID_CHARACTERS = 200


class Membership:
    def __init__(self, hosts: Hosts, brokers: Brokers, random: Random) -> None:
        self._hosts = hosts
        self._brokers = brokers
        self._random = random
        # A member joins with its second call, so one whose first was lost leaves no ghost in the group.
        self._promised: dict[str, None] = {}
        self.handlers: Handlers = {
            Api.FindCoordinator: self._find,
            Api.JoinGroup: self._join,
            Api.SyncGroup: self._sync,
            Api.Heartbeat: self._beat,
            Api.LeaveGroup: self._leave,
        }

    async def _find(self, request: m.FindCoordinatorRequest, caller: Caller) -> m.FindCoordinatorReply:
        where, code, message = (-1, "", -1), Code.NONE, None
        if request.key_type not in _KEY_TYPES:
            code, message = Code.INVALID_REQUEST, "Plait coordinates only groups and transactions"
        else:
            try:
                broker = self._brokers.one(await self._hosts.find(g.COORDINATOR), caller.connection)
                where = (broker.node_id, broker.host, broker.port)
            except Error as error:
                code, message = Code.COORDINATOR_NOT_AVAILABLE, message_of(error)
        each = [m.Coordinator(key, *where, code, message) for key in request.coordinator_keys or ()]
        return m.FindCoordinatorReply(*where, code, message, each)

    async def _join(self, request: m.JoinGroupRequest, caller: Caller) -> m.JoinGroupReply:
        client_id, instance = caller.client_id[:MAX_CLIENT_ID_CHARACTERS], request.group_instance_id
        member = request.member_id or f"{client_id}-{self._random.getrandbits(128):032x}"
        try:
            service = await coordinator(self._hosts)
            if not request.member_id and instance is None and caller.version >= _FIRST_TO_ASK_FOR_ID:
                self._promised[member] = None
                if len(self._promised) > MAX_PROMISED_IDS:
                    del self._promised[next(iter(self._promised))]
                return m.JoinGroupReply(Code.MEMBER_ID_REQUIRED, member)
            call = g.Join(
                g.Who(request.group_id, member, instance),
                not request.member_id or self._promised.pop(member, False) is None,
                client_id,
                f"/{caller.connection.peer_host}",
                request.session_timeout_ms,
                request.rebalance_timeout_ms or request.session_timeout_ms,
                request.protocol_type,
                {protocol.name: protocol.metadata for protocol in request.protocols},
            )
            joined = await service.join(call, math.inf)
        except Error as error:
            return m.JoinGroupReply(coordinator_code_of(error), request.member_id)
        assert joined
        reply = m.JoinGroupReply(Code.NONE, member, joined.generation, request.protocol_type, joined.protocol)
        # A leader that has merely restarted must not assign. An older one is kept from it by not being told.
        if not (joined.assigned and joined.members) or caller.version >= _FIRST_TO_SKIP_ASSIGNMENT:
            reply.leader, reply.members = joined.leader, [m.JoinedMember(*other) for other in joined.members]
            reply.skip_assignment = joined.assigned and bool(joined.members)
        return reply

    async def _sync(self, request: m.SyncGroupRequest, _: Caller) -> m.SyncGroupReply:
        who = g.Who(request.group_id, request.member_id, request.group_instance_id, request.generation_id)
        call = g.Sync(who, {given.member_id: given.assignment for given in request.assignments})
        try:
            service = await coordinator(self._hosts)
            group, _member = await service.present(who)
            expected = ((request.protocol_type, group.protocol_type), (request.protocol_name, group.protocol))
            if any(theirs not in (None, ours) for theirs, ours in expected):
                return m.SyncGroupReply(Code.INCONSISTENT_GROUP_PROTOCOL)
            assignment = await service.sync(call, math.inf)
            group = service.machine.group_of(who)
        except Error as error:
            return m.SyncGroupReply(coordinator_code_of(error))
        return m.SyncGroupReply(Code.NONE, assignment or b"", group.protocol_type, group.protocol)

    async def _beat(self, request: m.HeartbeatRequest, _: Caller) -> m.CodeReply:
        who = g.Who(request.group_id, request.member_id, request.group_instance_id, request.generation_id)
        try:
            await (await coordinator(self._hosts)).beat(who)
        except Error as error:
            return m.CodeReply(coordinator_code_of(error))
        return m.CodeReply()

    async def _leave(self, request: m.LeaveGroupRequest, _: Caller) -> m.LeaveGroupReply:
        leavers = request.members if request.member_id is None else [m.Leaver(request.member_id)]
        whos = [g.Who(request.group_id, leaver.member_id, leaver.group_instance_id) for leaver in leavers]
        try:
            codes = await (await coordinator(self._hosts)).host.submit_each([g.Leave(who) for who in whos])
        except Error as error:
            return m.LeaveGroupReply(coordinator_code_of(error))
        left = [
            m.Left(who.member, who.instance, coordinator_code_of(error) if error else Code.NONE)
            for who, error in zip(whos, codes, strict=True)
        ]
        return m.LeaveGroupReply(Code.NONE if request.member_id is None else left[0].error_code, left)
