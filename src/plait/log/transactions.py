"""Transactions as the order sees them: each begins in one cut and ends in another, so all servers agree.

A transaction leaves no marker in its partitions. A batch belongs to the transaction that its producer has
open when the batch is ordered, and counts unless that one is still open or is listed as aborted.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import replace

from plait.errors import Conflict, OutcomeUnknown, TooLarge
from plait.log.state import Aborted, Partition, State, Transaction
from plait.ordering.changes import AddPartitions, BeginTransaction, EndTransaction, Progress
from plait.wire.batch import TRANSACTIONAL, BatchHeader
from plait.wire.messages import TransactionId

MAX_OPEN_TRANSACTIONS = 100_000
MAX_ADDED_PARTITIONS = 1_000_000

_since = attrgetter("since")


def begin(state: State, change: BeginTransaction) -> Transaction:
    if found := state.transactions.get(change.producer):
        if (found.id.epoch, found.judge, found.owner) != (change.epoch, change.judge, change.owner):
            raise Conflict("the producer has another transaction open")
    elif len(state.transactions) >= MAX_OPEN_TRANSACTIONS:
        raise TooLarge(f"there are already {MAX_OPEN_TRANSACTIONS} open transactions, which is the limit")
    else:
        head = state.head
        identity = TransactionId(change.producer, change.epoch, head.cut)
        found = Transaction(
            identity, head.tail, change.timeout_ms, change.judge, head.time_ms, owner=change.owner
        )
        if isinstance(change, AddPartitions):
            found = replace(found, name=change.name, keys=())
    if isinstance(change, AddPartitions) and (new := not_added(state, found, change.partitions)):
        if state.added_partitions + len(new) > MAX_ADDED_PARTITIONS:
            raise TooLarge(f"open transactions may have {MAX_ADDED_PARTITIONS} partitions in all")
        state.added_partitions += len(new)
        found = replace(found, keys=tuple(sorted([*(found.keys or ()), *new])))
    state.transactions[change.producer] = found
    return found


def not_added(
    state: State, transaction: Transaction | None, partitions: Iterable[tuple[str, int]]
) -> dict[int, tuple[str, int]]:
    """By key, those of the partitions that exist, and that it may not write to yet."""
    found = {}
    for name, index in partitions:
        if (topic := state.find(name)) and 0 <= index < len(topic.partitions):
            key = topic.partitions[index].key
            if not (transaction and _may_write(transaction, key)):
                found[key] = (name, index)
    return found


def partitions_of(state: State, transaction: Transaction) -> dict[str, list[int]]:
    """Those that were added to it, by topic."""
    found: dict[str, list[int]] = {}
    for partition in filter(None, map(state.partitions.get, transaction.keys or ())):
        found.setdefault(state.topic_of(partition.key).name, []).append(partition.index)
    return found


def end(state: State, change: EndTransaction) -> bool:
    """Returns whether it is committed, by this change or by an earlier one."""
    producer, _, cut = change.id
    if found := find(state, change.id):
        del state.transactions[producer]
        state.decided.discard(found.id)
        state.added_partitions -= len(found.keys or ())
        state.last_decision_cut = state.head.cut
        if not change.commit:
            aborted = Aborted(found.since, state.head.tail, cut, state.aborts)
            state.aborted.setdefault(producer, []).append(aborted)
            state.aborts += 1
        return change.commit
    return outcome(state, change.id)


def outcome(state: State, transaction: TransactionId) -> bool:
    """Whether one that has ended is committed."""
    producer, _, cut = transaction
    if any(aborted.cut == cut for aborted in reversed(state.aborted.get(producer, ()))):
        return False
    if not state.aborts_known_from <= cut <= state.head.cut:
        raise OutcomeUnknown("the transaction ended too long ago to tell how")
    return True


def forget_aborts(state: State, count: int) -> None:
    """No file holds a batch of the first so many any more."""
    if count <= state.aborts_forgotten:
        return
    state.aborts_forgotten = count
    for producer, listed in list(state.aborted.items()):
        if spent := bisect_left(listed, count, key=attrgetter("number")):
            state.aborts_known_from = max(state.aborts_known_from, listed[spent - 1].cut + 1)
            del listed[:spent]
            if not listed:
                del state.aborted[producer]


def find(state: State, transaction: TransactionId) -> Transaction | None:
    """It, if it is still open."""
    found = state.transactions.get(transaction.producer)
    return found if found and found.id == transaction else None


def enlist(state: State, partition: Partition, header: BatchHeader, position: int) -> bool:
    """Note a transactional batch as it is ordered. Returns False if it came too late for its transaction."""
    found, end = state.transactions.get(header.producer), partition.end
    if found is None or found.id.epoch != header.producer_epoch or not _may_write(found, partition.key):
        return False
    if end.undecided.get(header.producer, (0, -1))[1] < found.since:
        end.undecided[header.producer] = (end.offset, position)
    return True


def forget_decided(state: State, end: Progress) -> None:
    end.undecided = {
        producer: first
        for producer, first in end.undecided.items()
        if (found := state.transactions.get(producer)) and found.since <= first[1]
    }


def stable_offset(state: State, partition: Partition) -> int:
    """Every record below it is committed or aborted. Only the partition's replicas know."""
    end = partition.end
    if not end.undecided:
        return end.offset
    forget_decided(state, end)
    return max(partition.start_offset, min(end.undecided.values(), default=(end.offset,))[0])


def is_open(state: State, header: BatchHeader, position: int) -> bool:
    """Whether the batch's transaction has yet to end."""
    found = state.transactions.get(header.producer) if header.attributes & TRANSACTIONAL else None
    return found is not None and found.since <= position


def is_undecided(state: State, header: BatchHeader, position: int) -> bool:
    return is_open(state, header, position) and state.transactions[header.producer].id not in state.decided


def is_aborted(state: State, header: BatchHeader, position: int) -> bool:
    if not (header.attributes & TRANSACTIONAL and (listed := state.aborted.get(header.producer))):
        return False
    before = bisect_right(listed, position, key=_since)
    return before > 0 and position < listed[before - 1].until


def _may_write(transaction: Transaction, key: int) -> bool:
    keys = transaction.keys
    return keys is None or bisect_left(keys, key) < bisect_right(keys, key)
