"""What can be done with each kind of resource, in Kafka's terms."""

from enum import IntEnum


class Operation(IntEnum):
    """The number of its bit in a reply."""

    READ = 3
    WRITE = 4
    CREATE = 5
    DELETE = 6
    ALTER = 7
    DESCRIBE = 8
    CLUSTER_ACTION = 9
    DESCRIBE_CONFIGS = 10
    ALTER_CONFIGS = 11
    IDEMPOTENT_WRITE = 12


Operations = frozenset[int] | None  # None, unless the client asked

ON_VIEW = frozenset({Operation.READ, Operation.DESCRIBE, Operation.DESCRIBE_CONFIGS})
ON_TOPIC = frozenset(Operation) - {Operation.CLUSTER_ACTION, Operation.IDEMPOTENT_WRITE}
ON_GROUP = frozenset({Operation.READ, Operation.DESCRIBE, Operation.DELETE})
ON_CLUSTER = frozenset(Operation) - {Operation.READ, Operation.WRITE, Operation.DELETE}
