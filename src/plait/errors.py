"""Plait's errors, classed by what the caller can do about them."""

from typing import Literal

Layer = Literal["connection", "replicas", "sequencer", "consensus", "bucket"]


class Error(Exception):
    """The base of every error that Plait raises."""


class Unavailable(Error):
    """The call was not applied, and may be made again. `layer` names what stood in the way."""

    def __init__(self, message: str, layer: Layer = "connection") -> None:
        super().__init__(message)
        self.layer = layer

    @property
    def another_server_may_help(self) -> bool:
        return self.layer != "bucket"  # which is no nearer to any of them


class NotNow(Unavailable):
    """A cluster could not apply the call at this moment. Clients try again until their timeout."""


class Moved(NotNow):
    """The partition's home is another server, or is not ready yet."""


class OutcomeUnknown(Error):
    """The call may or may not have been applied. Read to find out before you make it again."""


def in_doubt(cause: Exception) -> OutcomeUnknown:
    return OutcomeUnknown(f"the change was sent, and may or may not be made: {cause}")


class PartlyAppended(OutcomeUnknown):
    """`append_many` failed after some of its records were stored.

    `positions` has an item for each record taken from the input: its position, or None if it was
    not acknowledged. `__cause__` says why, and whether those may still have been stored.
    """

    def __init__(self, message: str, positions: list[int | None] | None = None) -> None:
        super().__init__(message)
        self.positions = positions or []


class Conflict(Error):
    """A condition did not hold, so nothing changed. After `expect_offset`, see `next_offset`."""

    def __init__(self, message: str, next_offset: int | None = None) -> None:
        super().__init__(message)
        self.next_offset = next_offset


class Rejected(Conflict):
    """A consumer group or a transactional id does not allow the call now. `code` is Kafka's for why."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = int(code)


class Removed(Conflict):
    """A running server was taken out of its cluster, so its work is over."""


class Trimmed(Error):
    """Records that the reader asked for were removed. None is missing from position `intact_from` on."""

    def __init__(self, message: str, intact_from: int = 0) -> None:
        super().__init__(message)
        self.intact_from = intact_from


class NotFound(Error, LookupError):
    """There is no such topic, partition, shard or position."""


class Invalid(Error, ValueError):
    """The call can never succeed as it stands. Nothing changed."""


class WrongType(Invalid, TypeError):
    """An argument is of the wrong type. Nothing changed."""


class TooLarge(Invalid):
    """The input is past a stated limit. Nothing changed."""


class Denied(Error):
    """The call is not permitted."""


class LockLost(Error):
    """A lock, permit or queue's item has passed on. A write that it fenced has changed nothing."""


class Corrupt(Error):
    """Bytes do not match their checksum or their format."""


class OutOfSequence(Error):
    """An idempotent producer's batch does not follow its last one, and was not stored."""


class StaleProducer(OutOfSequence):
    """The batch's producer has since written under a higher epoch."""


class UnknownProducer(OutOfSequence):
    """The server no longer remembers this producer, so it cannot tell a retry from a new batch."""
