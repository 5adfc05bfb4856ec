"""Files: checksummed blocks, the journal, indexes, and the set of segments that holds the log."""
