"""Logical clocks, for ordering events that do not pass through the log."""

from plait.clocks.hybrid import HybridClock, HybridTime
from plait.clocks.lamport import LamportClock, LamportTime
from plait.clocks.vector import VectorClock, VectorTime

__all__ = ["HybridClock", "HybridTime", "LamportClock", "LamportTime", "VectorClock", "VectorTime"]
