"""Real servers and a real etcd under faults, with a check of everything that their clients saw."""
