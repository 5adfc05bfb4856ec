"""Plait: a durable, sharded, totally ordered log."""

from plait.available.messages import AvailableInfo
from plait.client.aio import AsyncLog, aconnect
from plait.client.available.policies import ConcurrentValues, Siblings
from plait.client.blocking import Log, connect, open
from plait.client.delivery import Delivery, Position
from plait.client.login import Login
from plait.client.objects.atomic import AsyncAtomic, Atomic
from plait.client.objects.claim import Held
from plait.client.objects.watching import Change
from plait.client.reading import AsyncReader, Reader
from plait.client.records import Batch, Record
from plait.client.transaction import AsyncTransaction, Transaction
from plait.errors import (
    Conflict,
    Corrupt,
    Denied,
    Error,
    Invalid,
    LockLost,
    NotFound,
    OutcomeUnknown,
    PartlyAppended,
    TooLarge,
    Trimmed,
    Unavailable,
    WrongType,
)
from plait.wire.groups import GroupInfo, MemberInfo, OffsetInfo
from plait.wire.messages import (
    HoldInfo,
    PartitionInfo,
    ServerInfo,
    ShardInfo,
    Status,
    TopicInfo,
    TransactionInfo,
)
from plait.wire.objects import ObjectInfo
from plait.wire.topics import Compaction, Pin, check_topic_name
from plait.wire.users import UserInfo

__version__ = "0.2.4"

__all__ = [
    "AsyncAtomic",
    "AsyncLog",
    "AsyncReader",
    "AsyncTransaction",
    "Atomic",
    "AvailableInfo",
    "Batch",
    "Change",
    "Compaction",
    "ConcurrentValues",
    "Conflict",
    "Corrupt",
    "Delivery",
    "Denied",
    "Error",
    "GroupInfo",
    "Held",
    "HoldInfo",
    "Invalid",
    "LockLost",
    "Log",
    "Login",
    "MemberInfo",
    "NotFound",
    "ObjectInfo",
    "OffsetInfo",
    "OutcomeUnknown",
    "PartitionInfo",
    "PartlyAppended",
    "Pin",
    "Position",
    "Reader",
    "Record",
    "ServerInfo",
    "ShardInfo",
    "Siblings",
    "Status",
    "TooLarge",
    "TopicInfo",
    "Transaction",
    "TransactionInfo",
    "Trimmed",
    "Unavailable",
    "UserInfo",
    "WrongType",
    "aconnect",
    "check_topic_name",
    "connect",
    "open",
]
