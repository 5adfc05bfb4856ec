"""The calls with which tools look at a cluster: its brokers, their disks, and its transactions."""

from plait.errors import Error, Moved
from plait.log.log import Log
from plait.log.transactions import partitions_of
from plait.machines.coordinator.writers import WriterState
from plait.machines.hosts import Hosts
from plait.server.access import kafka as access
from plait.server.kafka.brokers import Brokers
from plait.server.kafka.calls import Caller, Handlers, coordinator
from plait.wire.groups import COORDINATOR
from plait.wire.kafka import admin_messages as m
from plait.wire.kafka import operations
from plait.wire.kafka.apis import Api
from plait.wire.kafka.codes import Code, coordinator_code_of

LOG_DIR = "/plait"  # stands for the data directory, whose path is no business of clients
_BROKERS, _CONTROLLERS = 1, 2  # the types of endpoint
_ENDINGS = {None: "Empty", True: "CompleteCommit", False: "CompleteAbort"}
# All are valid in a filter.
_TRANSACTION_STATES = (
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "PrepareEpochFence",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
)


class Inspection:
    def __init__(self, log: Log, hosts: Hosts, brokers: Brokers) -> None:
        self._log = log
        self._state = log.state
        self._hosts = hosts
        self._brokers = brokers
        self.handlers: Handlers = {
            Api.DescribeCluster: self._cluster,
            Api.DescribeLogDirs: self._log_dirs,
            Api.ListPartitionReassignments: _reassignments,
            Api.DescribeAcls: _acls,
            Api.ListTransactions: self._list_transactions,
            Api.DescribeTransactions: self._describe_transactions,
        }

    async def _cluster(self, request: m.DescribeClusterRequest, caller: Caller) -> m.DescribeClusterReply:
        if request.endpoint_type != _BROKERS:
            known = request.endpoint_type == _CONTROLLERS
            code = Code.MISMATCHED_ENDPOINT_TYPE if known else Code.UNSUPPORTED_ENDPOINT_TYPE
            return m.DescribeClusterReply(code, "Plait has brokers only")
        return m.DescribeClusterReply(
            cluster_id=self._state.cluster_id,
            controller_id=self._brokers.this(caller.connection).node_id,
            brokers=[
                m.ClusterBroker(b.node_id, b.host, b.port) for b in self._brokers.all(caller.connection)
            ],
            authorized_operations=access.allowed(caller.permit, operations.ON_CLUSTER, "cluster")
            if request.include_cluster_authorized_operations
            else None,
        )

    async def _log_dirs(self, request: m.DescribeLogDirsRequest, _: Caller) -> m.DescribeLogDirsReply:
        """A partition counts in full at each replica of its home, wherever its older records lie."""
        state = self._state
        disk = await self._log.inspect(state.me)
        named = {(t.topic, index) for t in request.topics or () for index in t.partitions}
        topics = []
        for topic in state.visible_topics():
            here = [
                m.PartitionSize(index, max(partition.end.bytes - partition.start_bytes, 0))
                for index, partition in enumerate(topic.partitions)
                if state.me in self._brokers.replicas(partition)
                and state.knows_end_of(partition)  # a new home does not until it is handed over
                and (request.topics is None or (topic.name, index) in named)
            ]
            if here:
                topics.append(m.TopicSizes(topic.name, here))
        return m.DescribeLogDirsReply(
            [m.LogDir(LOG_DIR, topics, disk.stored_bytes + disk.free_bytes, disk.free_bytes)]
        )

    async def _list_transactions(
        self, request: m.ListTransactionsRequest, caller: Caller
    ) -> m.ListTransactionsReply:
        """Clients ask every broker, and put the lists together."""
        try:
            writers = await self._writers()
        except Error as error:
            elsewhere = isinstance(error, Moved) and self._hosts.is_elsewhere(COORDINATOR)
            return m.ListTransactionsReply(Code.NONE if elsewhere else Code.COORDINATOR_LOAD_IN_PROGRESS)
        states, producers = set(request.state_filters), set(request.producer_id_filters)
        return m.ListTransactionsReply(
            unknown_state_filters=sorted(states.difference(_TRANSACTION_STATES)),
            transaction_states=[
                found
                for found in map(self._transaction, writers.values())
                if caller.permit.may_see("transaction", found.transactional_id)
                and (not states or found.transaction_state in states)
                and (not producers or found.producer_id in producers)
            ],
        )

    async def _describe_transactions(
        self, request: m.DescribeTransactionsRequest, _: Caller
    ) -> m.DescribeTransactionsReply:
        missing = Code.TRANSACTIONAL_ID_NOT_FOUND
        try:
            writers = await self._writers()
        except Error as error:
            writers, missing = {}, coordinator_code_of(error)
        return m.DescribeTransactionsReply(
            [
                self._in_detail(writers[name]) if name in writers else m.TransactionState(name, missing)
                for name in dict.fromkeys(request.transactional_ids)
            ]
        )

    async def _writers(self) -> dict[str, WriterState]:
        service = await coordinator(self._hosts)
        await service.host.fresh()
        return service.machine.writers.all

    def _transaction(self, writer: WriterState) -> m.TransactionState:
        who = writer.current
        state = "Ongoing" if who.producer in self._state.transactions else _ENDINGS[writer.committed]
        return m.TransactionState(who.name, Code.NONE, state, writer.timeout_ms, who.producer, who.epoch)

    def _in_detail(self, writer: WriterState) -> m.TransactionState:
        told = self._transaction(writer)
        if found := self._state.transactions.get(told.producer_id):
            told.transaction_start_time_ms = found.began_ms
            told.topics = [m.TransactionTopic(*each) for each in partitions_of(self._state, found).items()]
        return told


async def _reassignments(request: m.ListPartitionReassignmentsRequest, _: Caller) -> m.PlainReply:
    """None is ever under way, since a move copies nothing."""
    return m.PlainReply()


async def _acls(request: m.DescribeAclsRequest, _: Caller) -> m.PlainReply:
    return m.PlainReply(Code.SECURITY_DISABLED, "Plait has no ACLs, but grants: see `plait user`")
