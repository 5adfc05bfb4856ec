"""The topics of a run. Each loses records in one way only, so the checkers can tell what is allowed."""

KEPT = ("kept", "kept-wide")
TRIMMED = "trimmed"
AGED = "aged"
CAPPED = "capped"
DELETED = "deleted"
ALL = (*KEPT, TRIMMED, AGED, CAPPED, DELETED)

PARTITIONS = {"kept": 1, "kept-wide": 4, TRIMMED: 2, AGED: 2, CAPPED: 1}
AGE_SECONDS = 2
CAP_BYTES = 2000
