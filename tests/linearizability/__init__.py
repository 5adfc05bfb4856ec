"""Jepsen's workloads for shared objects, in the simulation and on real processes, and their checks."""
