"""A sink outside the log. One commit fixes a batch; it is delivered; the next commit passes it."""

import time

from plait.jobs.stored import BEGINNING, END, Cursor
from plait.streams.outputs import JobFailed, Outputs, explain
from plait.streams.rows import FAILURES, Frame, stacked
from plait.streams.shuffle import Parcel, ShuffledStage
from plait.streams.sinks import Delivery, Outage
from plait.streams.stages import Context, Epoch, Replica

MAX_BATCH_BYTES = 32 << 20


class DeliveryStage(ShuffledStage):
    """The batch in hand is that from the cursor's `position` up to its `seen`."""

    replicated = False

    def __init__(self, number: int, context: Context, sink: Delivery) -> None:
        super().__init__(number, context)
        self._sink = sink
        self._next_batch_at = time.monotonic() + sink.every_seconds

    def follow(self, replica: Replica[Parcel]) -> bool:
        replica.hold_from(replica.commit.cursor.position)
        return replica.read_to >= replica.commit.cursor.seen

    def wants_input(self, replicas: list[Replica[Parcel]], max_rows: int) -> bool:
        [replica] = replicas
        return replica.read_to < replica.commit.cursor.seen or _size(replica.held) < MAX_BATCH_BYTES

    def step(self, epoch: Epoch, replicas: list[Replica[Parcel]], max_rows: int, *, caught_up: bool) -> None:
        [replica] = replicas
        old = replica.commit.cursor
        fixed = [parcel for parcel in replica.held if parcel.position < old.seen]
        waiting = replica.held[len(fixed) :]
        if frames := [parcel.frame for parcel in fixed if parcel.rows]:
            self._deliver(frames, old.seen, epoch.out)
            epoch.out.counts["written"] += sum(map(len, frames)) - len(epoch.out.letters)
        heard = self.heard(old.heard, fixed, END)
        is_due = (
            time.monotonic() >= self._next_batch_at
            or _size(waiting) >= MAX_BATCH_BYTES
            or all(promise[1] == END for promise in self.heard(heard, waiting, END).values())
        )
        seen = replica.read_to if waiting and is_due else old.seen
        if seen > old.seen:
            self._next_batch_at = time.monotonic() + self._sink.every_seconds
        if fixed or seen > old.seen:
            watermark = END if all(promise[1] == END for promise in heard.values()) else BEGINNING
            epoch.extend(replica.commit, Cursor(old.seen, 0, watermark, seen, heard))

    def _deliver(self, frames: list[Frame], number: int, out: Outputs) -> None:
        name = f"{self.context.board.name}-{self.context.job.instance}-{self.number}"
        try:
            self._sink.deliver(stacked(frames), name, number, out)
        except (Outage, JobFailed):
            raise
        except FAILURES as error:
            raise JobFailed(f"{self._sink.signature} failed:\n{explain(error)}") from error


def _size(parcels: list[Parcel]) -> int:
    return sum(len(parcel.message.data) for parcel in parcels)
