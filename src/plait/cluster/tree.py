"""Who reports to whom. With many servers, aggregators stand between them and the sequencer."""

from collections.abc import Collection

from plait.log.state import State

# How many servers report to one. With no more than this, all report to the sequencer itself.
FAN_IN = 16


def groups(state: State) -> list[list[int]]:
    """The servers but the sequencer, in groups that each begin with their aggregator."""
    others = [server for server in state.members() if server.id != state.sequencer]
    up = [server.id for server in others if server.up]
    size = FAN_IN if len(up) > FAN_IN else 1
    return [up[at : at + size] for at in range(0, len(up), size)] + [[s.id] for s in others if not s.up]


def aggregator(state: State, suspects: Collection[int]) -> int:
    """Where this server's reports go."""
    for group in groups(state):
        if state.me in group[1:] and group[0] not in suspects:
            return group[0]
    return state.sequencer


def announcements(state: State, suspects: Collection[int]) -> list[list[int]]:
    """The groups as the sequencer uses them to spread a cut, going around aggregators that it suspects."""
    return [g for group in groups(state) for g in ([[s] for s in group] if group[0] in suspects else [group])]
