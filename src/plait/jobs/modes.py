"""The standby modes. Each is the same loop as the primary's, with some of its duties left out."""

from typing import Literal, NamedTuple

Mode = Literal["passive", "deployed", "cold_passive", "hot_passive", "active_standby", "active_replication"]
Guarantee = Literal["precise", "rollback", "gap"]


class Duty(NamedTuple):
    syncs: bool = False  # loads each checkpoint
    reads: bool = False  # holds the input since then
    processes: bool = False  # applies that input as far as the primary has committed
    commits: bool = False  # goes on from there, and tries to commit


PRIMARY = Duty(True, True, True, True)
# Cheapest first. "deployed" differs from "passive" in that a process stands by at all.
MODES: dict[Mode, Duty] = {
    "passive": Duty(),
    "deployed": Duty(),
    "cold_passive": Duty(True),
    "hot_passive": Duty(True, True),
    "active_standby": Duty(True, True, True),
    "active_replication": PRIMARY,
}
