"""The ordered views: read-only topics of one partition, whose offsets are positions."""

from typing import NamedTuple

from plait.log.state import State
from plait.wire.topics import ORDERED_SUFFIX

EVERYTHING = "__ordered"
_VIEW_ID = 1 << 63  # no topic's id has this bit


class View(NamedTuple):
    id: int
    topics: list[str]  # none is all
    start: int
    end: int


def is_view(name: str) -> bool:
    return name == EVERYTHING or name.endswith(ORDERED_SUFFIX)


def find(state: State, name: str) -> View | None:
    """A topic's view begins past its last removed record, so that its readers never skip one unawares.

    That of everything cannot: one topic's retention would hide all the others' older records.
    """
    if name == EVERYTHING:
        return View(_VIEW_ID, [], 0, max((topic.end_position for topic in state.visible_topics()), default=0))
    if is_view(name) and (topic := state.find(name.removesuffix(ORDERED_SUFFIX))):
        start = topic.removal.below
        return View(topic.id | _VIEW_ID, [topic.name], start, max(start, topic.end_position))
    return None


def name_of(state: State, view_id: int) -> str | None:
    if view_id == _VIEW_ID:
        return EVERYTHING
    topic = state.find(view_id ^ _VIEW_ID) if view_id & _VIEW_ID else None
    return topic.name + ORDERED_SUFFIX if topic else None


def identify(state: State, name: str) -> tuple[int, int]:
    """The id of a topic or view and its number of partitions, or -1 and 0."""
    if topic := state.find(name):
        return topic.id, len(topic.partitions)
    return (view.id, 1) if (view := find(state, name)) else (-1, 0)
