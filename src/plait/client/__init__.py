"""The client. `AsyncLog` does the work, and `Log` is a blocking face over it."""
