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
from plait.wire.messages import PartitionInfo, ServerInfo, ShardInfo, Status, TopicInfo
from plait.wire.topics import Pin

__version__ = "0.1.0"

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
    "Pin",
    "Position",
    "Record",
    "ServerInfo",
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
