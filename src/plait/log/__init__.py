"""The log: shards, partitions, appends, readers, retention and the rewrite. `Log` is its face."""
