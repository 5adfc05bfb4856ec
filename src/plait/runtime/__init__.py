"""The seams between Plait and the machine: disk, network, wall clock and randomness.

Timers and monotonic time come from the running asyncio loop. The simulation supplies its own loop
and its own `Runtime` and `Disk`, and runs everything above them unchanged.
"""
