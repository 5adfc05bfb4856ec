"""The real server and client on simulated machines. See docs/simulation.md."""
