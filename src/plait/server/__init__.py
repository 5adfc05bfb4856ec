"""The server: wiring, connections and their limits, and the two fronts on the log."""
