"""What a client may do with each kind of resource. Without ACLs that is everything, as in Kafka."""

from enum import IntEnum


class _Operation(IntEnum):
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

ON_VIEW = frozenset({_Operation.READ, _Operation.DESCRIBE, _Operation.DESCRIBE_CONFIGS})
ON_TOPIC = frozenset(_Operation) - {_Operation.CLUSTER_ACTION, _Operation.IDEMPOTENT_WRITE}
ON_GROUP = frozenset({_Operation.READ, _Operation.DESCRIBE, _Operation.DELETE})
ON_CLUSTER = frozenset(_Operation) - {_Operation.READ, _Operation.WRITE, _Operation.DELETE}
