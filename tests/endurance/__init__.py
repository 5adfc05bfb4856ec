"""Every workload at once on one real cluster, under every kind of fault, for a long time."""
