"""Plait: a durable, sharded, totally ordered log."""

from plait.client.aio import AsyncLog, aconnect
from plait.client.blocking import Log, connect, open
from plait.client.delivery import Delivery, Position
from plait.client.records import Batch, Record
from plait.errors import (
    Conflict,
    Corrupt,
    Denied,
    Error,
    Invalid,
    NotFound,
    OutcomeUnknown,
    PartlyAppended,
    TooLarge,
    Trimmed,
    Unavailable,
)
from plait.wire.messages import PartitionInfo, ShardInfo, Status, TopicInfo

__all__ = [
    "AsyncLog",
    "Batch",
    "Conflict",
    "Corrupt",
    "Delivery",
    "Denied",
    "Error",
    "Invalid",
    "Log",
    "NotFound",
    "OutcomeUnknown",
    "PartitionInfo",
    "PartlyAppended",
    "Position",
    "Record",
    "ShardInfo",
    "Status",
    "TooLarge",
    "TopicInfo",
    "Trimmed",
    "Unavailable",
    "aconnect",
    "connect",
    "open",
]
