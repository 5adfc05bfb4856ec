"""What servers say to each other. Those whose reply is None get none: their senders repeat them as needed."""

from msgspec import DecodeError, Raw, Struct, msgpack

from plait.errors import Corrupt
from plait.ordering.cut import Cut, Proposal
from plait.ordering.sequencer import Durable, Reports
from plait.wire.messages import Call, Reply

_cuts = msgpack.Decoder(Cut)


class PeerCall(Call[Reply]):
    API_KEY = 0x504E


class Health(Struct, array_like=True):
    """How a server sees itself and the others."""

    incarnation: int
    era: int
    cut: int
    durable_cut: int
    suspects: list[int]
    distrusts: int | None  # the sequencer, if it cannot serve this server
    unable: str | None  # why it could not be the sequencer
    box_trouble: str | None
    halted: str | None
    disk_full: bool
    write_seconds: float  # how long its present write has taken
    leaving: bool
    stalled_shards: list[int]
    wall_ms: int

    @property
    def history(self) -> tuple[int, int]:
        """Greater for the server that knows more of the history that counts."""
        return self.era, self.cut

    @property
    def standing(self) -> tuple[object, ...]:
        """What decisions turn on at once. The rest can wait for the next tick."""
        troubles = (self.unable, self.disk_full, self.leaving, self.stalled_shards)
        return self.incarnation, self.durable_cut, self.suspects, self.distrusts, *troubles


class Heartbeat(PeerCall[Health]):
    """`news` asks the receiver to call back at once."""

    sender: int
    news: bool


class Replicate(PeerCall[None]):
    """Stamped batches of a shard from its length `place` on, for one incarnation of a backup."""

    incarnation: int
    shard: int
    place: int
    keys: list[int]
    data: memoryview


class Report(PeerCall[None]):
    reports: Reports
    relayed: bool


class Announce(PeerCall[None]):
    """A committed cut, and the servers to pass it on to. It is encoded once, however many it goes to."""

    encoded: Raw
    relay_to: list[int]

    @staticmethod
    def encode(cut: Cut) -> Raw:
        return Raw(msgpack.encode(cut))

    def cut(self) -> Cut:
        try:
            return _cuts.decode(self.encoded)
        except (DecodeError, UnicodeError) as error:
            raise Corrupt(f"an announced cut is malformed: {error}") from None


class Propose(PeerCall[None]):
    """The proposer has not seen its ticket in any cut through `as_of`."""

    proposal: Proposal
    as_of: int


class GetSnapshot(PeerCall[tuple[int, bytes]]):
    """The last cut applied, and the state as of it, compressed with zstd."""


class DialBack(PeerCall[str | None]):
    """Why this incarnation cannot be reached at the address, if it cannot."""

    address: str
    incarnation: int


class GetDurable(PeerCall[tuple[Health, dict[int, Durable]]]):
    """What the server has on disk beyond the last cut that it knows."""


class RebuildBox(PeerCall[bool]):
    without: list[int]
