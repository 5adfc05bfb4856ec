"""What a cache remembers of the store's answers, by name. It is bounded, and any thread may use it."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from plait.cache.names import ancestors


class Answer(NamedTuple):
    value: Any  # None if there is no such path
    expires: float = 0.0
    version: bytes | None = None  # under which a file's blocks may be kept
    entries: int = 0  # of a listing


class Node:
    __slots__ = ("answers", "children", "name", "parent")

    def __init__(self, name: str, parent: "Node | None") -> None:
        self.name = name
        self.parent = parent
        self.children: set[Node] | None = None
        self.answers: dict[Hashable, Answer] | None = None


class Mark(NamedTuple):
    """Taken before a fetch. A change and an eviction both take the node's answers away, which voids it."""

    node: Node
    answers: dict[Hashable, Answer]


class Tree:
    def __init__(self, max_entries: int) -> None:
        self._max_entries = max_entries
        self._lock = threading.Lock()
        self._nodes: dict[str, Node] = {}
        self._used: OrderedDict[str, Node] = OrderedDict()  # those with answers, the least recent first
        self._answered = 0
        self._open_at: Counter[str] = Counter()  # intents
        self._open_below: Counter[str] = Counter()

    @property
    def entries(self) -> int:
        return len(self._nodes) + self._answered

    def get(self, name: str, question: Hashable) -> Answer | None:
        with self._lock:
            if (node := self._used.get(name)) is None or not node.answers:
                return None
            self._used.move_to_end(name)
            return node.answers.get(question)

    def mark(self, name: str) -> Mark | None:
        """None while a writer may be changing the path, something in it, or a folder that it is in."""
        with self._lock:
            if self._open_at and (
                name in self._open_at
                or name in self._open_below
                or any(above in self._open_at for above in ancestors(name))
            ):
                return None
            node = self._node(name)
            if node.answers is None:
                node.answers, self._used[name] = {}, node
            mark = Mark(node, node.answers)
            self._used.move_to_end(name)
            self._evict()
            return mark

    def keep(self, mark: Mark, question: Hashable, answer: Answer) -> None:
        with self._lock:
            if mark.node.answers is mark.answers and answer.entries < self._max_entries:
                old = mark.answers.get(question)
                mark.answers[question] = answer
                self._answered += _weight(answer) - (_weight(old) if old else 0)
                self._evict()

    def change(
        self, *, opened: Iterable[str] = (), closed: Iterable[str] = (), changed: Iterable[str] = ()
    ) -> None:
        """Count intents in and out, and forget all that these names bear on, as one step."""
        with self._lock:
            for names, step in ((opened, 1), (closed, -1)):
                for name in names:
                    _count(self._open_at, name, step)
                    for above in ancestors(name):
                        _count(self._open_below, above, step)
                    self._forget(name)
            for name in changed:
                self._forget(name)

    def _node(self, name: str) -> Node:
        if (node := self._nodes.get(name)) is None:
            above = name.rpartition("/")[0]
            node = self._nodes[name] = Node(name, self._node(above) if above else None)
            if parent := node.parent:
                parent.children = parent.children or set()
                parent.children.add(node)
        return node

    def _forget(self, name: str) -> None:
        doomed = [self._nodes[name]] if name in self._nodes else []
        for node in doomed:
            doomed.extend(node.children or ())
        doomed += [self._nodes[above] for above in ancestors(name) if above in self._nodes]
        for node in doomed:
            self._empty(node)

    def _evict(self) -> None:
        while self.entries > self._max_entries and self._used:
            self._empty(next(iter(self._used.values())))

    def _empty(self, node: Node) -> None:
        if node.answers is None:
            return
        self._answered -= sum(map(_weight, node.answers.values()))
        node.answers = None
        del self._used[node.name]
        spare: Node | None = node
        while spare and spare.answers is None and not spare.children:
            del self._nodes[spare.name]
            if spare.parent and spare.parent.children:
                spare.parent.children.remove(spare)
            spare = spare.parent


def _weight(answer: Answer) -> int:
    return 1 + answer.entries


def _count(counts: Counter[str], name: str, step: int) -> None:
    counts[name] += step
    if not counts[name]:
        del counts[name]
