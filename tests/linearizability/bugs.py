"""Bugs that are patched into the product from outside, to show that the checks would catch them.

python -m tests.linearizability.bugs serve ...    is `plait serve` with stale reads.
"""

from unittest.mock import patch

import plait.cli
from plait.client.objects.claim import Claim
from plait.machines.host import Host
from plait.machines.objects.claims import Leases
from plait.machines.objects.machine import Objects
from plait.machines.objects.namespace import Namespace
from plait.machines.objects.table import Table
from plait.machines.sessions import Sessions
from plait.wire.objects import Acquire, Take


def no_fresh_read():
    """A server answers from the state that it has, without asking whether it is still the home."""
    return patch.object(Host, "fresh", Host.ready)


def no_deduplication():
    """Except of claims: a second copy of one is refused aloud, which would end the run before its checks."""
    apply = Sessions.apply

    def forgetful(sessions, once, step, work):
        [command] = work.args
        claims = any(isinstance(op, Acquire | Take) for op in command.body.ops)
        return apply(sessions, once, step, work) if claims else work()

    return patch.object(Sessions, "apply", forgetful)


def no_fence_check():
    return patch.object(Leases, "check_fence", lambda *_: None)


def no_word_of_a_loss():
    lose = Claim.lose

    def silently(claim, reason):
        claim._in_hand = False
        lose(claim, reason)

    return patch.object(Claim, "lose", silently)


def no_conflicts():
    return patch.object(Namespace, "holds", lambda *_: True)


def no_redelivery():
    release = Objects._release
    return patch.object(Objects, "_release", lambda machine, claim, ending: release(machine, claim, "done"))


def no_first_change():
    since = Table.changes_since
    return patch.object(Table, "changes_since", lambda table, position: since(table, position + 1))


if __name__ == "__main__":
    with no_fresh_read():
        plait.cli.main()
