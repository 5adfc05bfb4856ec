"""Everything that is known as of the last cut. Only applying a cut changes it.

Every server that has applied the same cut has the same state, but for `owner` and the `Progress` of
the partitions that are being written.
"""

import msgspec
from msgspec import Struct, field

from plait.errors import NotFound
from plait.ordering.changes import Progress, Role, Sweep
from plait.ordering.cut import Cut, Head
from plait.storage.index import PARTITION_BITS
from plait.wire.messages import TransactionId
from plait.wire.topics import INTERNAL_PREFIX, Pin, Retention
from plait.wire.users import User

NO_SHARD = NO_SERVER = -1


class Removal(Struct, array_like=True, frozen=True, gc=False):
    """Records at positions from `first` up to `below` were removed, the last of them by cut `cut`."""

    cut: int = 0
    first: int = 0
    below: int = 0

    def widened(self, other: "Removal") -> "Removal":
        first = min(self.first, other.first) if self.below else other.first
        return Removal(max(self.cut, other.cut), first, max(self.below, other.below))


class Stint(Struct, array_like=True, frozen=True, gc=False):
    """A partition's past stay on a shard, and where it ended. It began where the one before ended."""

    shard: int
    epoch: int
    offset: int
    bytes: int
    position: int
    peak_timestamp: int
    appended_ms: int


class Partition(Struct, array_like=True, eq=False):
    """It is written on `shard` under `epoch`. A move names a new `home` and raises `leader_epoch` at
    once; the partition then takes no appends until a hand-over makes the two pairs equal again."""

    key: int
    home: int
    shard: int
    leader_epoch: int = 0
    epoch: int = 0
    stints: list[Stint] = []  # those that have kept records
    start_offset: int = 0
    start_bytes: int = 0
    removal: Removal = Removal()
    end: Progress = field(default_factory=Progress)
    settled_ms: int = 0  # in a cluster, when it came to its shard

    @property
    def index(self) -> int:
        return self.key & ((1 << PARTITION_BITS) - 1)

    @property
    def moving(self) -> bool:
        return self.epoch != self.leader_epoch


class Watermark(Struct, array_like=True, frozen=True, gc=False):
    """By this time, every server had compacted a topic up to this position."""

    position: int
    time_ms: int


class Topic(Struct, eq=False):
    name: str
    id: int  # random, and what clients name it by
    number: int  # never reused, and what files name it by
    retention: Retention
    pin: Pin
    partitions: list[Partition]
    configured: int  # the cut that made it, or last configured it
    first_position: int = 0  # none of its records lies below this
    end_position: int = 0  # just past its newest record
    removal: Removal = Removal()  # spans those of its partitions
    settings: dict[str, str] = {}  # Kafka's, as they were given
    sweeps: dict[int, Sweep] = {}  # by server
    watermarks: list[Watermark] = []  # a few, oldest first
    holds: dict[str, int] = {}  # by name: a position from which no record may be removed
    was_compacted: bool = False  # before it was last configured

    @property
    def held_from(self) -> int:
        return min(self.holds.values(), default=1 << 62)

    @property
    def is_table(self) -> bool:
        """Whether it is compacted, or ever was."""
        return bool(self.retention.compaction or self.was_compacted or self.watermarks)

    @property
    def internal(self) -> bool:
        return self.name.startswith(INTERNAL_PREFIX)

    def partition(self, index: int) -> Partition:
        if not 0 <= index < len(self.partitions):
            raise NotFound(f"topic {self.name!r} has partitions 0 to {len(self.partitions) - 1}, not {index}")
        return self.partitions[index]


class Shard(Struct, eq=False):
    id: int
    token: int
    replicas: tuple[int, ...]  # the servers that write it, the primary first
    copies: tuple[int, ...] = ()  # those that copied it once it was final
    length: int = 0  # ordered records
    first_position: int = 0
    end_position: int = 0
    partitions: int = 0  # that have their home here
    final_cut: int | None = None


class Server(Struct, eq=False):
    id: int
    token: int  # names its data directory
    incarnation: int = 0  # names its present run
    address: str = ""
    zone: str = ""
    shards: int = 1  # of which it should be primary
    role: Role = "active"
    up: bool = False
    down_ms: int = 0
    # While it is down, the box keeps these cuts for it: they may order records that it holds.
    kept_after: int = 0
    down_cut: int = 0
    unswept_cut: int = 0  # when it last withdrew its sweeps


class Transaction(Struct, array_like=True, frozen=True, gc=False):
    """An open transaction. Its producer's transactional batches from position `since` on are its own."""

    id: TransactionId
    since: int
    timeout_ms: int  # 0 after a restore: unless it has a verdict, it can only abort
    judge: int | None
    began_ms: int = 0
    name: str = ""
    keys: tuple[int, ...] | None = None  # sorted, of the partitions that it may write to; None for all
    owner: str = ""  # the user who may end it


class Aborted(Struct, array_like=True, frozen=True, gc=False):
    """Its producer's transactional batches from position `since` up to `until` do not count."""

    since: int
    until: int
    cut: int  # that began it
    number: int  # of aborts before it


class BackupHold(Struct, array_like=True):
    """A backup is copying the log as of `cut`. It needs all from `position` on, and with `tables` those."""

    cut: int
    renewed_cut: int
    position: int
    tables: bool


class State(Struct, dict=True, eq=False):
    cluster_id: str
    owner: int  # the token of the data directory that this state is in
    head: Head = field(default_factory=Head)
    layout: int = 0  # the last cut that changed topics, homes or servers
    shards: dict[int, Shard] = {}
    shards_opened: int = 0
    topics: dict[str, Topic] = {}
    topics_created: int = 0
    # By name, oldest first. The name "" stands for all that were too many to list.
    deleted_topics: dict[str, Removal] = {}
    deleted_topic_ids: list[int] = []  # the latest, which a late copy of a request must not bring back
    last_removal_cut: int = 0

    transactions: dict[int, Transaction] = {}  # by producer
    aborted: dict[int, list[Aborted]] = {}  # by producer, oldest first, while any file may hold their batches
    aborts_known_from: int = 0  # every aborted transaction that began at or after this cut is listed
    aborts: int = 0  # ever
    aborts_swept: dict[int, int] = {}  # by server: of how many of the first it holds no batch
    aborts_forgotten: int = 0
    last_decision_cut: int = 0
    added_partitions: int = 0  # to all open transactions together

    backup_holds: dict[int, BackupHold] = {}  # by id
    backup_ids: list[int] = []  # of the latest holds, which show that this history descends from a backup
    restored_ms: int = 0  # when the log was made from a backup, if it was

    users: dict[str, User] = {}
    users_version: int = 0  # random, and new with each edit

    # A single server has none of these.
    servers: dict[int, Server] = {}
    replicas: int = 1
    sequencer: int = NO_SERVER
    era: int = 0  # how often the box has been rebuilt
    pruned_through: int = 0
    boxed_cuts: dict[int, Cut] = {}  # those that the box holds, so that it can be rebuilt

    def __post_init__(self) -> None:
        self.topics_by_id: dict[int, Topic] = {topic.id: topic for topic in self.topics.values()}
        self.topics_by_number: dict[int, Topic] = {topic.number: topic for topic in self.topics.values()}
        self.partitions: dict[int, Partition] = {
            partition.key: partition for topic in self.topics.values() for partition in topic.partitions
        }
        self.open_shards: dict[int, Shard] = {s.id: s for s in self.shards.values() if s.final_cut is None}
        self.moving: dict[int, Partition] = {key: p for key, p in self.partitions.items() if p.moving}
        self.decided: set[TransactionId] = set()  # open, but known here to have the verdict to commit
        mine = (server.id for server in self.servers.values() if server.token == self.owner)
        self.me: int = next(mine, NO_SERVER) if self.servers else 0

    def find(self, name_or_id: str | int) -> Topic | None:
        """A topic that clients may see."""
        if isinstance(name_or_id, str):
            topic = self.topics.get(name_or_id)
        else:
            topic = self.topics_by_id.get(name_or_id)
        return None if topic is None or topic.internal else topic

    def topic(self, name_or_id: str | int) -> Topic:
        if topic := self.find(name_or_id):
            return topic
        if isinstance(name_or_id, str):
            raise NotFound(f"there is no topic {name_or_id!r:.300}")
        raise NotFound("the topic has been deleted")

    def visible_topics(self) -> list[Topic]:
        return [topic for topic in self.topics.values() if not topic.internal]

    def topic_of(self, key: int) -> Topic:
        return self.topics_by_number[key >> PARTITION_BITS]

    def members(self) -> list[Server]:
        return [server for server in self.servers.values() if server.role != "removed"]

    def holders(self, shard: Shard) -> list[int]:
        """The servers that have the shard's records, whether or not they are up."""
        servers = self.servers
        return [s for s in shard.replicas + shard.copies if not servers or servers[s].role != "removed"]

    def primary_of(self, partition: Partition) -> int:
        """The server that takes its appends now, if any does."""
        if partition.moving or partition.shard == NO_SHARD:
            return NO_SERVER
        return self.shards[partition.shard].replicas[0]

    def knows_end_of(self, partition: Partition) -> bool:
        return partition.shard == NO_SHARD or self.me in self.shards[partition.shard].replicas

    def make_mine(self, owner: int) -> None:
        """Another server's state, less the producers that it knew as a replica."""
        self.owner = owner
        self.__post_init__()
        for partition in self.partitions.values():
            if partition.shard != NO_SHARD:
                partition.end.producers = {}

    def kept_cuts(self) -> list[range]:
        return [range(s.kept_after + 1, s.down_cut + 1) for s in self.members() if not s.up]

    def checkpoint(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def restore(cls, checkpoint: bytes | memoryview) -> "State":
        return msgspec.msgpack.decode(checkpoint, type=cls)
