"""Kafka's error codes, and which of them stands for each of Plait's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Protocol

from plait import errors

MAX_MESSAGE_CHARACTERS = 500


class Code(IntEnum):
    UNKNOWN_SERVER_ERROR = -1
    NONE = 0
    OFFSET_OUT_OF_RANGE = 1
    CORRUPT_MESSAGE = 2
    UNKNOWN_TOPIC_OR_PARTITION = 3
    LEADER_NOT_AVAILABLE = 5
    NOT_LEADER_OR_FOLLOWER = 6
    REQUEST_TIMED_OUT = 7
    MESSAGE_TOO_LARGE = 10
    OFFSET_METADATA_TOO_LARGE = 12
    COORDINATOR_LOAD_IN_PROGRESS = 14
    COORDINATOR_NOT_AVAILABLE = 15
    NOT_COORDINATOR = 16
    INVALID_TOPIC = 17
    NOT_ENOUGH_REPLICAS = 19
    INVALID_REQUIRED_ACKS = 21
    ILLEGAL_GENERATION = 22
    INCONSISTENT_GROUP_PROTOCOL = 23
    INVALID_GROUP_ID = 24
    UNKNOWN_MEMBER_ID = 25
    INVALID_SESSION_TIMEOUT = 26
    REBALANCE_IN_PROGRESS = 27
    TOPIC_AUTHORIZATION_FAILED = 29
    GROUP_AUTHORIZATION_FAILED = 30
    CLUSTER_AUTHORIZATION_FAILED = 31
    UNSUPPORTED_SASL_MECHANISM = 33
    ILLEGAL_SASL_STATE = 34
    UNSUPPORTED_VERSION = 35
    TOPIC_ALREADY_EXISTS = 36
    INVALID_PARTITIONS = 37
    INVALID_REPLICATION_FACTOR = 38
    INVALID_REPLICA_ASSIGNMENT = 39
    INVALID_CONFIG = 40
    INVALID_REQUEST = 42
    POLICY_VIOLATION = 44
    OUT_OF_ORDER_SEQUENCE_NUMBER = 45
    INVALID_PRODUCER_EPOCH = 47
    INVALID_TXN_STATE = 48
    INVALID_PRODUCER_ID_MAPPING = 49
    INVALID_TRANSACTION_TIMEOUT = 50
    TRANSACTIONAL_ID_AUTHORIZATION_FAILED = 53
    SECURITY_DISABLED = 54
    OPERATION_NOT_ATTEMPTED = 55
    SASL_AUTHENTICATION_FAILED = 58
    UNKNOWN_PRODUCER_ID = 59
    NON_EMPTY_GROUP = 68
    GROUP_ID_NOT_FOUND = 69
    FETCH_SESSION_ID_NOT_FOUND = 70
    FENCED_LEADER_EPOCH = 74
    UNKNOWN_LEADER_EPOCH = 75
    MEMBER_ID_REQUIRED = 79
    GROUP_MAX_SIZE_REACHED = 81
    FENCED_INSTANCE_ID = 82
    GROUP_SUBSCRIBED_TO_TOPIC = 86
    INVALID_RECORD = 87
    UNSTABLE_OFFSET_COMMIT = 88
    PRODUCER_FENCED = 90
    UNKNOWN_TOPIC_ID = 100
    TRANSACTIONAL_ID_NOT_FOUND = 105
    MISMATCHED_ENDPOINT_TYPE = 114
    UNSUPPORTED_ENDPOINT_TYPE = 115


class Refusal(Exception):
    """Part of a request is refused, for a reason that Kafka has its own code for."""

    def __init__(self, code: Code, message: str = "") -> None:
        super().__init__(message)
        self.code = code


_CODES: dict[type, Code] = {
    errors.Error: Code.UNKNOWN_SERVER_ERROR,
    errors.Unavailable: Code.NOT_ENOUGH_REPLICAS,  # every client retries it, and knows nothing was stored
    errors.Moved: Code.NOT_LEADER_OR_FOLLOWER,
    errors.OutcomeUnknown: Code.REQUEST_TIMED_OUT,
    errors.Conflict: Code.TOPIC_ALREADY_EXISTS,  # Kafka's calls have no other condition
    errors.Trimmed: Code.OFFSET_OUT_OF_RANGE,
    errors.NotFound: Code.UNKNOWN_TOPIC_OR_PARTITION,
    errors.Invalid: Code.INVALID_RECORD,
    errors.TooLarge: Code.MESSAGE_TOO_LARGE,
    errors.Denied: Code.TOPIC_AUTHORIZATION_FAILED,
    errors.Corrupt: Code.CORRUPT_MESSAGE,
    errors.OutOfSequence: Code.OUT_OF_ORDER_SEQUENCE_NUMBER,
    errors.StaleProducer: Code.INVALID_PRODUCER_EPOCH,
    errors.UnknownProducer: Code.UNKNOWN_PRODUCER_ID,
}


def code_of(error: errors.Error | Refusal) -> Code:
    if isinstance(error, Refusal | errors.Rejected):
        return Code(error.code)
    return next(_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)


def read_code_of(error: errors.Error) -> Code:
    """Consumers retry other codes than producers do."""
    return Code.NOT_LEADER_OR_FOLLOWER if isinstance(error, errors.Unavailable) else code_of(error)


def coordinator_code_of(error: errors.Error) -> Code:
    """A coordinator's commands are safe to repeat, so its clients are told to try again even in doubt."""
    if isinstance(error, errors.Moved):
        return Code.NOT_COORDINATOR
    if isinstance(error, errors.Unavailable | errors.OutcomeUnknown):
        return Code.COORDINATOR_NOT_AVAILABLE
    if isinstance(error, errors.Invalid):
        return Code.INVALID_REQUEST
    return code_of(error) if isinstance(error, errors.Rejected) else Code.UNKNOWN_SERVER_ERROR


def message_of(error: errors.Error | Refusal) -> str:
    return str(error)[:MAX_MESSAGE_CHARACTERS]


@contextmanager
def invalid_as(code: Code) -> Iterator[None]:
    """Kafka has a code for each kind of invalid argument, where Plait has one error."""
    try:
        yield
    except errors.Invalid as error:
        raise Refusal(code, str(error)) from None


class _Result(Protocol):
    error_code: int
    error_message: str | None


@contextmanager
def noting_failure(result: _Result) -> Iterator[None]:
    """One part of a request may fail, and the others go on."""
    try:
        yield
    except (errors.Error, Refusal) as error:
        result.error_code, result.error_message = code_of(error), message_of(error)
