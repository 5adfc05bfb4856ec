"""One server's membership of a cluster: wires the parts together, and is the log's `Order`."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from plait.cluster import messages as m
from plait.cluster import planner
from plait.cluster.appends import STALL_SECONDS, Appends
from plait.cluster.chronicle import Chronicle
from plait.cluster.diagnosis import Diagnosis
from plait.cluster.follower import Follower
from plait.cluster.joining import Joining, dial_back
from plait.cluster.peers import Peers
from plait.cluster.proposals import Proposals
from plait.cluster.rebuilding import rebuild_box
from plait.cluster.replica import Replica
from plait.cluster.sequencing import Sequencing
from plait.cluster.settings import HEARTBEAT_SECONDS, ClusterSettings
from plait.errors import Conflict, Error, Invalid, NotNow, OutcomeUnknown, Removed, Unavailable
from plait.log import membership
from plait.log.catalog import ChangeResult
from plait.log.intake import Offer
from plait.log.local import Local
from plait.log.order import Done, Overview
from plait.log.state import NO_SHARD, Partition
from plait.ordering.box import Box
from plait.ordering.changes import Change
from plait.ordering.cut import Cut
from plait.wire import compression
from plait.wire.address import Address
from plait.wire.messages import Call, Problem, Reply

PROPOSE_SECONDS = 5.0
LEAVE_SECONDS = 3.0
ABANDONED_CHECK_SECONDS = 1.0
ABANDONED = (
    "the cluster was recovered without this server, and has gone on in another history; keep this directory"
    " for its records, remove the server, and start it on an empty one"
)
# Shorter trouble, such as an election in etcd, is not acted on.
BOX_TROUBLE_SECONDS = 1.5

logger = logging.getLogger("plait")


class Member:
    is_single = False

    def __init__(self, local: Local, settings: ClusterSettings, shards: int) -> None:
        self._local = local
        self._state = state = local.ledger.state
        self._loop = asyncio.get_running_loop()
        self.incarnation = local.runtime.random.getrandbits(63) | 1
        self._store = settings.connect()
        self._box = Box(self._store)
        self._joining = Joining(local, self._box, settings, shards, self.incarnation)
        self._follower = Follower(local, self._box, self._joining.snapshot, self._applied)
        self._peers = Peers(local.runtime, settings, state, self._review)
        self._replica = Replica(local, self._follower, self._peers, self.incarnation, self._synced)
        self._appends = Appends(state, self._replica, self._follower, self._why_stalled)
        self._proposals = Proposals(state, local.runtime, self._send_proposal)
        self._sequencing = Sequencing(local, self._box, self._follower, self._peers, self._heard)
        self._chronicle = Chronicle(state)
        self.intake = self._appends.intake
        self._address: asyncio.Future[Address] = self._loop.create_future()
        self._ousted: asyncio.Future[Error] = self._loop.create_future()
        self._prepared = False
        self._was_joined = False
        self._leaving = False
        self._appends.outage = self._not_joined()
        self._journaled_cut = 0  # as of the last tick
        self._behind_cut = 0  # a peer had applied this one at the last tick

    # Its life

    def listening(self, address: Address) -> None:
        """The others must be able to call back before this server may join."""
        self._address.set_result(address)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                others = [
                    tasks.create_task(work())
                    for work in (self._tick, self._take_part, self._leave_if_abandoned)
                ]
                await self._local.scribe.run(self._replica.commit, self._follower.resume)
                for task in others:
                    task.cancel()
        finally:
            self._peers.close()
            self._appends.close()
            await self._store.close()

    async def stop(self) -> None:
        """Hand over first, so that no client has to notice that the server is gone."""
        state = self._state
        logger.info("stopping, and handing over first", extra={"event": "stopping"})
        self._leaving = True
        self._peers.spread_news()
        self._sequencing.review()
        with suppress(TimeoutError):
            async with asyncio.timeout(LEAVE_SECONDS):
                while (
                    self._replica.joined
                    and not self._appends.outage
                    and (state.servers[state.me].up or any(map(state.knows_end_of, state.moving.values())))
                ):
                    await asyncio.sleep(HEARTBEAT_SECONDS / 10)
        if self._replica.joined and state.servers[state.me].up:
            logger.warning(
                "could not hand over; the others will treat this as a crash",
                extra={"event": "not_handed_over"},
            )
        elif self._replica.joined:
            logger.info("handed over", extra={"event": "handed_over", "cut": state.head.cut})
        self._local.scribe.stop()

    async def _take_part(self) -> None:
        self._peers.follow_state()
        try:
            join = await self._joining.prepare(self._follower, await self._address)
        except Removed as removal:  # this is a start that is refused, not an orderly end
            raise Conflict(str(removal)) from None
        self._prepared = True
        async with asyncio.TaskGroup() as tasks:
            for work in (self._follower.run, self._sequencing.run, self._sequencing.prune):
                tasks.create_task(work())
            self._joining.waiting_for = "the server is waiting for the sequencer to let it in"
            while not self._replica.joined and isinstance(await self._proposals.add(join), Error):
                # Its own last run may have got in first. Any other objection is raised here.
                join = await self._joining.prepare(self._follower, await self._address)
            cluster, me = self._state.cluster_id, self._state.me
            fields = {"event": "joined", "cluster": cluster, "server": me}
            logger.info("joined the cluster %s as server %d", cluster, me, extra=fields)
            self._peers.spread_news()
            raise await self._ousted

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._peers.tick()
            self._appends.outage = self._outage()
            if self._replica.joined and not self._leaving:
                self._chronicle.note_outage(self._appends.outage)
            was_stalled = bool(self._appends.stalled)
            self._appends.tick()
            if self._appends.stalled and not was_stalled:  # a dead link shows no other sign
                for peer in self._peers.all.values():
                    if peer.data.link:
                        peer.data.link.drop("a shard has stalled")
            self._proposals.resend()
            self._report()
            if self._journaled_cut == self._follower.durable_cut:  # no batch has come to take them along
                self._replica.write_cuts()
            self._journaled_cut = self._follower.durable_cut
            if self._behind_cut > self._state.head.cut:
                self._follower.poll()
            self._behind_cut = max(
                (seen.cut for seen in self._peers.heard().values() if not seen.halted), default=0
            )

    # The log's needs

    def submit(self, offers: Sequence[Offer | Error], done: Done) -> None:
        self._appends.submit(offers, done)

    async def propose(self, change: Change) -> ChangeResult:
        if outage := self._outage():
            raise NotNow(outage.message, outage.layer)
        try:
            async with asyncio.timeout(PROPOSE_SECONDS):
                return await self._proposals.add(change)
        except TimeoutError:
            cause = outage.message if (outage := self._outage()) else "the sequencer is slow"
            raise OutcomeUnknown(f"the change may or may not be made: {cause}") from None

    async def fresh(self) -> None:
        if not self._prepared:
            problem = self._not_joined()
            raise NotNow(problem.message, problem.layer)
        follower = self._follower
        if (trouble := follower.trouble) is None:
            return await follower.fresh()
        if (outage := self._outage()) and outage.layer == "consensus":
            raise NotNow(outage.message, outage.layer)  # as the status has it
        # Another failing read could outlast the caller's timeout, and it would never learn the cause.
        if not follower.lasting_trouble(BOX_TROUBLE_SECONDS):
            with suppress(TimeoutError):
                async with asyncio.timeout_at(follower.trouble_since + BOX_TROUBLE_SECONDS):
                    return await follower.fresh()
        raise NotNow(follower.trouble or trouble, "consensus")

    async def reach(self, cut: int) -> None:
        await self._follower.reach(cut)

    def check_following(self) -> None:
        if outage := self._appends.outage:
            raise NotNow(outage.message, outage.layer)

    def replicas_for_new_shard(self) -> tuple[int, ...]:
        state, health = self._state, self._heard()
        usable = [s.id for s in state.members() if s.up and s.role == "active" and s.id in health]
        shards = state.open_shards.values()
        duties, primaries = planner.backup_duties(shards), [shard.replicas[0] for shard in shards]
        for primary in sorted(usable, key=primaries.count):
            if replicas := planner.choose_backups(state, primary, usable, health, duties):
                return replicas
        raise NotNow(
            f"a shard needs {state.replicas} servers that reach each other, and {len(usable)} are up",
            "replicas",
        )

    def reachable(self, server: int) -> bool:
        return server in self._peers.all and not self._peers.all[server].suspected

    async def ask(self, server: int, query: Call[Reply]) -> Reply:
        return await self._peers.ask(server, query)

    def why_homeless(self, partition: Partition) -> Problem:
        if problem := self._outage():
            return problem
        diagnosis = Diagnosis(self._state, self._heard())
        if partition.moving and partition.shard != NO_SHARD:
            return diagnosis.stranded(self._state.shards[partition.shard])
        return next(diagnosis.obstacles(), Problem("replicas", "no open shard may take the partition"))

    def overview(self) -> Overview:
        if not self._replica.joined:
            return Overview([self._not_joined()], [], {}, {})
        health = self._heard()
        estimates = {
            number: peer.skew.estimate() for number, peer in self._peers.all.items() if number in health
        }
        skews = {self._state.me: 0.0} | {
            number: estimate[0] for number, estimate in estimates.items() if estimate
        }
        diagnosis = Diagnosis(self._state, health)
        cuts = {number: seen.cut for number, seen in health.items()}
        return Overview(list(diagnosis.obstacles()), list(diagnosis.warnings(skews)), cuts, skews)

    async def recover(self, without: Sequence[int]) -> bool:
        if not self._state.servers or self._state.me < 0:
            raise NotNow("this server has not joined the cluster; ask another", "consensus")
        return await rebuild_box(self._local, self._box, self._follower, self._peers, without)

    # Other servers' calls

    def hear(self, message: Call[Any]) -> bool:
        """Act on a message that has no reply. Returns False if it is not one."""
        match message:
            case m.Replicate():
                self._replica.receive(message)
            case m.Report():
                self._sequencing.hear(message)
            case m.Announce():
                for server in message.relay_to:
                    if peer := self._peers.all.get(server):
                        peer.tell(m.Announce(message.encoded, []))
                if self._prepared:
                    self._follower.offer(message.cut())
            case m.Propose():
                self._sequencing.consider(message)
            case _:
                return False
        return True

    async def answer(self, call: Call[Any]) -> object:
        match call:
            case m.Heartbeat():
                if call.news and (peer := self._peers.all.get(call.sender)):
                    peer.beat(self._state.me)
                return self._health()
            case m.GetSnapshot():
                if self._follower.halted or self._follower.broken or not self._state.servers:
                    raise NotNow("this server is not up to date itself", "consensus")
                return self._state.head.cut, compression.shrink(self._state.checkpoint())
            case m.GetDurable():
                return self._health(), self._local.ledger.durable()
            case m.DialBack():
                return await dial_back(self._local.runtime, call)
            case m.RebuildBox():
                return await self.recover(call.without)
        raise Invalid(f"this server does not serve {type(call).__name__}")

    # Between the parts

    def _applied(self, cut: Cut | None, results: list[ChangeResult]) -> None:
        state = self._state
        reconfigured = cut is None or (bool(cut.proposals) and cut.reconfigures)
        self._appends.after_cut(reconfigured=reconfigured)
        if cut and cut.proposals:
            self._proposals.after_cut(cut, results)
        if cut is None or cut.proposals:
            self._sequencing.after_cut(cut)
        if reconfigured:
            self._peers.follow_state()
            self._sequencing.review()
            self._proposals.resend()
            self._appends.outage = self._outage()
            self._report()
            self._check_standing()
            if self._replica.joined:
                self._chronicle.note_members()
        if not ((me := state.servers.get(state.me)) and me.up):
            self._replica.write_cuts()  # it is marked up only once it has them on disk
        if (reconfigured or state.moving) and self._prepared:
            self._proposals.hand_over(self.intake, joined=self._replica.joined)

    def _check_standing(self) -> None:
        me = self._state.servers.get(self._state.me)
        if self._was_joined and me and not self._ousted.done():
            if me.role == "removed":
                self._ousted.set_result(Removed(membership.removed(me)))
            elif not self._replica.joined:
                self._ousted.set_result(
                    Conflict(f"a copy of this data directory has taken its place, at {me.address}")
                )
        self._was_joined |= self._replica.joined

    async def _leave_if_abandoned(self) -> None:
        """A peer follows a rebuilt box, and this server cannot: it has cuts that the recovery lacked."""
        state, follower = self._state, self._follower

        def outdated() -> bool:
            later = (seen.era > state.era and not seen.halted for seen in self._peers.heard().values())
            return bool(follower.halted) and any(later)

        while True:
            await asyncio.sleep(ABANDONED_CHECK_SECONDS)
            if outdated():
                with suppress(Unavailable):
                    await follower.catch_up()  # its last look may have been before the recovery
                if outdated() and not follower.trouble:
                    raise Conflict(ABANDONED)

    def _synced(self) -> None:
        self._report()
        if (me := self._state.servers.get(self._state.me)) and not me.up and self._replica.joined:
            self._peers.spread_news()
            self._sequencing.review()

    def _report(self) -> None:
        if self._replica.joined and (durable := self._local.ledger.durable()):
            self._sequencing.report({self._state.me: durable})

    def _send_proposal(self, message: m.Propose) -> None:
        if self._state.sequencer == self._state.me:
            self._sequencing.consider(message)
        elif peer := self._peers.all.get(self._state.sequencer):
            peer.tell(message)

    def _review(self) -> None:
        self._follower.eager = self._state.sequencer in self._peers.suspects()
        self._sequencing.review()

    def _heard(self) -> dict[int, m.Health]:
        return {self._state.me: self._health(), **self._peers.heard()}

    def _health(self) -> m.Health:
        state, follower, scribe = self._state, self._follower, self._local.scribe
        suspects = self._peers.suspects()
        sequencer = self._peers.heard().get(state.sequencer)
        useless = state.sequencer in suspects or (sequencer and sequencer.unable)
        write_seconds, box_trouble = scribe.busy_seconds(), follower.lasting_trouble(BOX_TROUBLE_SECONDS)
        box_trouble = box_trouble or self._sequencing.lasting_trouble(BOX_TROUBLE_SECONDS)
        unable = follower.halted or box_trouble
        if not (unable or self._prepared):
            unable = f"it is not in the cluster yet: {self._joining.waiting_for}"
        if not unable and scribe.rolling and write_seconds >= STALL_SECONDS:
            unable = f"its disk has taken {write_seconds:.0f} s over one write"
        return m.Health(
            incarnation=self.incarnation,
            era=state.era,
            cut=state.head.cut,
            durable_cut=follower.durable_cut,
            suspects=suspects,
            distrusts=state.sequencer if useless and self._prepared else None,
            unable=unable,
            box_trouble=box_trouble,
            halted=follower.halted,
            disk_full=scribe.full,
            write_seconds=write_seconds,
            leaving=self._leaving,
            stalled_shards=[] if self._appends.outage else sorted(self._appends.stalled),
            wall_ms=self._local.runtime.now_ms(),
        )

    def _outage(self) -> Problem | None:
        return Diagnosis(self._state, self._heard()).outage() if self._replica.joined else self._not_joined()

    def _not_joined(self) -> Problem:
        in_box = self._follower.trouble or self._follower.halted
        return Problem(
            "consensus" if in_box else "sequencer", f"not in the cluster yet: {self._joining.waiting_for}"
        )

    def _why_stalled(self, shard: int) -> Problem:
        return Diagnosis(self._state, self._heard()).why_stalled(self._state.shards[shard])
