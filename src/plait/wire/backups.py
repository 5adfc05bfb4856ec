"""The calls with which a client takes a backup. `backup` is the random id of one of its holds."""

from msgspec import Struct

from plait.wire.messages import Natural, Request

BACKUP_HOLD_SECONDS = 10.0  # without a renewal
NOTHING_HELD = 1 << 62


class HoldForBackup(Request[int]):
    """Begin or renew a hold, and return the cut that began it. It is a Conflict if the hold has lapsed.

    No record from `position` on is removed meanwhile, and with `tables` none of a compacted topic.
    """

    backup: Natural
    position: Natural
    tables: bool


class ReleaseBackup(Request[None]):
    backup: Natural


class StatePage(Struct, array_like=True):
    server: int
    size: int  # of the whole
    data: memoryview


class GetStateForBackup(Request[StatePage]):
    """A piece of this server's state as of the `cut` that began a hold. A Conflict if it has none."""

    backup: Natural
    cut: Natural
    at: Natural


class RecordsPage(Struct, array_like=True):
    """Index rows and their batches, complete up to `end`. At `cut`, all below `settled` was decided."""

    end: int
    rows: bytes
    data: memoryview
    cut: int
    settled: int


class ScanForBackup(Request[RecordsPage]):
    """The kept batches of these topics, or with `others` of all the rest, but for aborted ones."""

    backup: Natural
    cut: Natural
    topics: list[Natural]  # by number
    others: bool
    start: Natural
    end: Natural


class GetAvailableForBackup(Request[bytes]):
    """An encoded page of this server's available objects, all as of the first page."""

    backup: Natural
    start: Natural
