"""`plait`, with a bug patched in from outside, to show that the checks would catch it.

python -m tests.cluster.nemesis.bugs BUG serve ...
"""

import sys
from copy import copy

import plait.cli
from plait.cluster.appends import Appends
from plait.log.append import Append
from plait.runtime.etcd import Etcd

IMPATIENCE_SECONDS = 0.5


def acknowledge_early() -> None:
    """A primary whose backup is silent tires of waiting for it, and acknowledges what it alone has."""
    tick = Appends.tick

    def as_if_ordered(append: Append, position: int) -> Append:
        append = copy(append)
        append.position = position
        return append

    def impatient_tick(self: Appends) -> None:
        waited = map(self._replica.waited_seconds, self._replica.streams)
        if max(waited, default=0) > IMPATIENCE_SECONDS:
            waiting, self._waiting, tail = self._waiting, [], self._state.head.tail
            for request in waiting:
                request.done(
                    [as_if_ordered(o, tail) if o in request.awaited else o for o in request.outcomes]
                )
        tick(self)

    Appends.tick = impatient_tick


def drop_compare() -> None:
    """Cuts are written to etcd whatever its head is. Founding still compares, so that there is a cluster."""
    swap = Etcd.swap

    async def overwrite(self, key, expected, puts):
        if expected is None:
            return await swap(self, key, expected, puts)
        return await swap(self, b"a key that is always absent", None, puts)

    Etcd.swap = overwrite


BUGS = {"acknowledge-early": acknowledge_early, "drop-compare": drop_compare}

if __name__ == "__main__":
    BUGS[sys.argv.pop(1)]()
    plait.cli.main()
