"""The front for Plait's own calls."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import UNSET, Raw, UnsetType

from plait.errors import Corrupt, Error, Invalid, NotNow, OutcomeUnknown
from plait.log import transactions
from plait.log.append import Append, Outcome
from plait.log.log import Log
from plait.log.ordered_reads import REPLACED, OrderedReader
from plait.log.state import NO_SERVER, Partition, Topic
from plait.log.watchers import LAYOUT
from plait.machines.entries import encode
from plait.machines.host import Cargo
from plait.machines.hosts import Hosts
from plait.machines.service import Service
from plait.server.access import native as access
from plait.server.access.gate import Gate
from plait.server.access.permit import Permit
from plait.server.backups import BackupFront
from plait.server.connection import Connection
from plait.server.pages import PAGE_ROOM_BYTES, Pages
from plait.server.reports import Reports
from plait.wire import backups as b
from plait.wire import messages as m
from plait.wire import native, scram
from plait.wire import objects as o
from plait.wire import users as u
from plait.wire.counts import GetCounts
from plait.wire.topics import INTERNAL_PREFIX, Compaction, check_topic_name

FIND_WAIT_SECONDS = 0.25


class NativeFront:
    def __init__(
        self, log: Log, hosts: Hosts, gate: Gate, backups: BackupFront, address: Callable[[], str]
    ) -> None:
        self._gate = gate
        self._log = log
        self._hosts = hosts
        self._backups = backups
        self._state = log.state
        self._pages = Pages(log)
        self._reports = Reports(log, address)

    def handle(self, connection: Connection, version: int, correlation: int, frame: memoryview) -> None:
        def reply(answer: object) -> None:
            connection.send((native.encode_reply(correlation, answer),))

        try:
            request = native.decode_request(version, frame)
            if isinstance(request, m.Append):
                connection.append(frame, request.batches, lambda outcomes: reply(self._appended(outcomes)))
            elif isinstance(request, u.Authenticate):
                connection.call(frame, partial(self._log_in, connection, request, reply), exclusive=True)
            else:
                connection.call(frame, partial(self._serve, connection, request, reply), exclusive=False)
        except Error as refusal:
            reply(refusal)

    async def _log_in(
        self, connection: Connection, request: u.Authenticate, reply: Callable[[object], None]
    ) -> None:
        try:
            self._gate.choose(connection, scram.SHA_256)
            reply(await self._gate.step(connection, request.token))
        except Error as refusal:
            connection.close_after_reply(str(refusal))
            reply(refusal)

    def _appended(self, outcomes: list[Outcome]) -> m.Appended:
        results = [m.Failure.of(one) if isinstance(one, Error) else self._stored(one) for one in outcomes]
        return m.Appended(results, self._state.head.tail, self._state.layout)

    def _stored(self, append: Append) -> m.Stored:
        state = self._state
        partitions = len(state.topic_of(append.key).partitions) if append.key in state.partitions else 0
        return m.Stored(append.position, append.offset, append.shard, partitions)

    async def _serve(
        self, connection: Connection, request: m.Call[Any], reply: Callable[[object], None]
    ) -> None:
        state = self._state

        def reader() -> OrderedReader:
            """A read that waits must not outlast its grant."""
            access.check(permit := connection.permit(), state, request)
            return permit.reader(self._log.ordered)

        try:
            permit = connection.permit()
            if isinstance(request, m.End | m.Abort):
                await self._log.order.reach(request.id.cut)
            elif isinstance(request, m.DeleteTopic):
                await self._log.order.fresh()
            access.check(permit, state, request)
            match request:
                case m.Read():
                    await self._pages.read(connection, reader, request, reply)
                case m.CallMachine():
                    answer = await self._call_machine(connection, request)
                    async with connection.room_to_reply(PAGE_ROOM_BYTES):
                        reply(answer)  # it takes memory only as it is encoded
                case m.AppendAndDecide():
                    decided = await self._append_and_decide(connection, request)
                    async with connection.room_to_reply(PAGE_ROOM_BYTES):
                        reply(decided)
                case b.HoldForBackup() | b.ReleaseBackup():
                    reply(await self._backups.change(request))
                case b.GetStateForBackup() | b.ScanForBackup() | b.GetAvailableForBackup():
                    async with connection.room_to_reply(PAGE_ROOM_BYTES):
                        reply(await self._backups.page(request))
                case GetCounts():
                    reply(connection.server_counts())
                case m.RecordAt():
                    await self._pages.record_at(connection, reader, request.position, reply)
                case _:
                    reply(await self._answer(permit, request))
        except Error as refusal:
            reply(refusal)

    async def _open_call(self, request: m.CallMachine) -> tuple[Service, m.Call[Any]]:
        service = await self._hosts.service(request.name)
        call = native.decode_call(request.call, service.CALLS)
        if request.once and request.once.since > self._state.head.tail:
            await self._check_reached(request.once.since)
        return service, call

    async def _append_and_decide(
        self, connection: Connection, request: m.AppendAndDecide
    ) -> m.Decided | None:
        began, command = connection.meter.now(), request.command
        if not self._log.order.is_single:  # a cluster's cut may have one shard's batch and lack another's
            return None
        service, call = await self._open_call(command)
        access.check_machine_call(permit := connection.permit(), self._state, command.name, call)
        [offer] = self._log.offers([request.batch], permit.topic_check)
        if isinstance(offer, Error):
            return None
        cargo = Cargo(offer)
        try:
            results = await service.decide(call, command.once, cargo)
        except NotNow as refusal:
            if isinstance(cargo.outcome, Append):  # or else the client might send it to another partition
                raise OutcomeUnknown(f"the records are stored, but not their verdict: {refusal}") from None
            raise
        if not isinstance(cargo.outcome, Append):
            return None
        connection.meter.appended(began, [cargo.outcome])
        return m.Decided(Raw(encode(results)), self._stored(cargo.outcome))

    async def _call_machine(self, connection: Connection, request: m.CallMachine) -> object:
        service, call = await self._open_call(request)
        waits_for_data = isinstance(call, o.Watch | o.Listen)
        if (permit := connection.permit()).unlimited and not waits_for_data:
            return await service.answer(call, request.once)
        if isinstance(call, o.Submit) and call.transaction:
            await self._log.order.reach(call.transaction.cut)
        access.check_machine_call(permit, self._state, request.name, call)
        answer = await access.answer(permit, request.name, service, call, request.once)
        if waits_for_data:
            access.check_after_waiting(connection.permit(), request.name, service, call, answer)
        return answer

    async def _answer(self, permit: Permit, request: m.Call[Any]) -> object:
        log, state, reports = self._log, self._state, self._reports
        match request:  # these must work while etcd does not
            case m.Ping():
                return m.Pong(
                    state.cluster_id, state.owner, log.order.incarnation, [s.address for s in state.members()]
                )
            case m.GetStatus():
                status = await reports.status()
                status.problems.extend(self._gate.problems())
                return status
            case m.Recover():
                return await log.order.recover(request.without)
            case m.FindTopic():
                return await self._find_topic(request)
            case m.FindMachine():
                server = await self._hosts.find(request.name)
                return m.Home(state.servers[server].address if state.servers else "", state.head.tail)
            case m.Begin():  # these need no fresh state, since they are judged in their cut
                judge = await self._hosts.topic(request.judge) if request.judge else None
                return await log.begin(
                    request.producer, request.epoch, request.timeout_ms, judge, permit.user.name
                )
            case m.Abort():
                service = await self._hosts.service(request.machine)
                found = transactions.find(state, request.id)
                if found and found.judge == service.host.topic.number:
                    await service.judge.abort(request.id)
                return None
            case m.End():
                if (found := transactions.find(state, request.id)) and found.judge is not None:
                    raise Invalid("only its machine may decide this transaction")
                return await log.end(request.id, commit=request.commit)
        await log.order.fresh()
        match request:
            case m.Seek():
                return await self._pages.seek(permit.reader(log.ordered), request)
            case m.ListMachines():
                machines = (t.name.removeprefix(INTERNAL_PREFIX) for t in state.topics.values() if t.internal)
                return sorted(name for name in machines if access.may_reach(permit, name))
            case u.ListUsers():
                return self._gate.accounts.listing(permit)
            case u.EditUser():
                await self._gate.accounts.edit(request.edit)
            case m.Tail():
                return state.head.tail
            case m.DescribeTopics():
                everything = (t.name for t in state.visible_topics() if permit.may_see("topic", t.name))
                names = sorted(everything) if request.name is None else [request.name]
                tail, layout = state.head.tail, state.layout
                return m.Topics(await reports.topics(list(map(state.topic, names))), tail, layout)
            case m.CreateTopic():
                return reports.route(
                    await log.create_topic(
                        request.name, request.partitions, request.retention, request.id, request.pin
                    )
                )
            case m.ConfigureTopic():
                return (await reports.topics([await self._configure(request)]))[0]
            case m.DeleteTopic():
                await log.delete_topic(request.id)
            case m.Trim():
                await log.trim(request.name, request.before)
            case m.Hold():
                await log.hold(state.topic(request.topic), request.name, request.position)
            case m.ListShards():
                return list(map(reports.shard, state.shards.values()))
            case m.AddShard():
                return reports.shard(await log.add_shard(request.token))
            case m.FinalizeShard():
                return reports.shard(await log.finalize_shard(request.id))
            case m.SetServerRole():
                await log.set_role(request.id, request.role)
            case _:
                raise Invalid(f"this server does not serve {type(request).__name__}")
        return None

    async def _configure(self, request: m.ConfigureTopic) -> Topic:
        log, topic = self._log, self._state.topic(request.name)
        if request.partitions is not None:
            log.check_growth(topic, request.partitions)
        compaction: Compaction | UnsetType | None = UNSET
        if request.compaction is True:
            compaction = topic.retention.compaction or Compaction()
        elif request.compaction is not None:
            compaction = request.compaction or None
        topic = await log.configure_topic(
            topic, request.retention, request.layout, request.pin, compaction=compaction
        )
        return topic if request.partitions is None else await log.grow_topic(topic, request.partitions)

    async def _find_topic(self, request: m.FindTopic) -> m.Topics:
        """The waits here are what keeps a writer that is turned away from asking again at once."""
        log, state, name = self._log, self._state, request.name
        check_topic_name(name)

        def homeless() -> Partition | None:
            partitions = topic.partitions if (topic := state.topics.get(name)) else []
            return next(
                (partition for partition in partitions if state.primary_of(partition) == NO_SERVER), None
            )

        loop = asyncio.get_running_loop()
        deadline = loop.time() + FIND_WAIT_SECONDS
        while (state.layout == request.stale_layout or homeless()) and loop.time() < deadline:
            await log.watchers.wait((LAYOUT,), deadline - loop.time())
        try:
            await log.order.fresh()
            topic = await log.ensure_topic(name) if request.create else state.topic(name)
        except NotNow:
            await asyncio.sleep(deadline - loop.time())
            raise
        problem = log.order.why_homeless(partition) if (partition := homeless()) else None
        return m.Topics([self._reports.route(topic)], state.head.tail, state.layout, problem)

    async def _check_reached(self, position: int) -> None:
        await self._log.order.fresh()
        if position > self._state.head.tail:
            raise Corrupt(REPLACED)
