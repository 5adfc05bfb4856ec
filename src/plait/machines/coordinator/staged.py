"""Offsets that wait for their transactions. As in Kafka, a partition keeps the one that was sent last."""

from collections.abc import Iterator

from plait.machines.coordinator.commands import SetOffsets
from plait.wire.messages import TransactionId

Entry = tuple[TransactionId, SetOffsets]


class Staged:
    def __init__(self) -> None:
        self._of_group: dict[str, list[Entry]] = {}  # oldest first
        self._groups: dict[TransactionId, dict[str, None]] = {}

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in self._of_group.values() for entry in entries)

    def add(self, transaction: TransactionId, command: SetOffsets) -> None:
        self._of_group.setdefault(command.who.group, []).append((transaction, command))
        self._groups.setdefault(transaction, {})[command.who.group] = None

    def undecided(self, group: str) -> list[tuple[str, int]]:
        return [
            (topic, index)
            for _, command in self._of_group.get(group, ())
            for topic, offsets in command.offsets.items()
            for index in offsets.partitions
        ]

    def overtake(self, command: SetOffsets) -> None:
        """These are set at once, outside any transaction."""
        _withdraw(self._of_group.get(command.who.group, []), command)

    def delete(self, group: str, places: list[tuple[str, int]]) -> None:
        gone = set(places)
        for _, command in self._of_group.get(group, ()):
            for topic, offsets in list(command.offsets.items()):
                _drop(command, topic, [index for index in offsets.partitions if (topic, index) in gone])

    def end(self, transaction: TransactionId, *, commit: bool) -> list[SetOffsets]:
        """Returns those that are now to be set."""
        due = []
        for group in self._groups.pop(transaction, ()):
            others: list[Entry] = []
            for owner, command in self._of_group.pop(group):
                if owner != transaction:
                    others.append((owner, command))
                elif commit:
                    _withdraw(others, command)
                    due.append(command)
            if others:
                self._of_group[group] = others
        return due


def _withdraw(earlier: list[Entry], later: SetOffsets) -> None:
    for _, command in earlier if later.overtakes else ():
        for topic in command.offsets.keys() & later.offsets.keys():
            old, new = command.offsets[topic], later.offsets[topic]
            is_deleted = old.id != new.id  # then any of them would replace all those of the new topic
            _drop(command, topic, [i for i in old.partitions if is_deleted or i in new.partitions])


def _drop(command: SetOffsets, topic: str, indexes: list[int]) -> None:
    waiting = command.offsets[topic].partitions
    for index in indexes:
        del waiting[index]
    if not waiting:
        del command.offsets[topic]
