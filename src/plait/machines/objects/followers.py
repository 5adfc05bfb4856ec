"""How far each follower of a map has come. It is not logged: a new home waits until each has asked again."""

from msgspec import Struct

from plait.machines.objects.table import Table

_HEADER_BYTES = dict.fromkeys(range(0xA0, 0xC0), 1) | {0xD9: 2, 0xDA: 3, 0xDB: 5}  # of a MessagePack string

Prefixes = tuple[bytes, ...] | None  # None stands for every key


class Progress(Struct, frozen=True, gc=False):
    next: int  # it has dealt with the changes below this position
    prefixes: Prefixes


UNHEARD_OF = Progress(0, None)


def matches(key: bytes, prefixes: Prefixes) -> bool:
    if prefixes is None:
        return True
    header = _HEADER_BYTES.get(key[0]) if key else None
    return header is not None and key.startswith(prefixes, header)


class Awaited:
    """The latest changes of some keys."""

    def __init__(self, table: Table, keys: list[bytes]) -> None:
        unseen = dict.fromkeys(keys, table.changes_from - 1)  # at the latest, if it is no longer kept
        self._positions: dict[bytes, int] = {}
        for position, key, _ in reversed(table.changes or ()):
            if not unseen:
                break
            if unseen.pop(key, None) is not None:
                self._positions[key] = position
        self._positions |= unseen
        self._last: dict[Prefixes, int] = {}

    def is_met_by(self, progress: Progress) -> bool:
        prefixes = progress.prefixes
        if (last := self._last.get(prefixes)) is None:
            concerning = (position for key, position in self._positions.items() if matches(key, prefixes))
            last = self._last[prefixes] = max(concerning, default=-1)
        return progress.next > last
