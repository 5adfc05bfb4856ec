"""The one place that decides whether a user may do something. Every front asks here."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

from plait.errors import Denied
from plait.log.ordered_reads import OrderedReader
from plait.log.views import EVERYTHING
from plait.wire.objects import DEAD_LETTERS_SUFFIX, FOLLOWERS_SUFFIX
from plait.wire.topics import ORDERED_SUFFIX
from plait.wire.users import ADMIN, Action, Grant, Kind, User

REMEMBERED_DECISIONS = 1024
LONGEST_REMEMBERED_NAME = 1000
# How `plait.streams` names what a job keeps in the log.
_JOB_TOPIC = re.compile(r"job\.(.+)\.(?:state|stage-[0-9]+)")
_JOB_OBJECT = re.compile(r"job\.([^/]+)/.*", re.DOTALL)


class Need(NamedTuple):
    """Any grant on a thing, or on the cluster, lets its holder `see` that it is there, and how large."""

    action: Action | Literal["see"]
    kind: Kind
    name: str = ""


TO_WATCH = Need("read", "cluster")
TO_ADMINISTER = Need("manage", "cluster")


class Forbidden(Denied):
    def __init__(self, message: str, kind: Kind) -> None:
        super().__init__(message)
        self.kind = kind


class Permit:
    def __init__(self, user: User) -> None:
        self.user = user
        self.unlimited = ADMIN in user.grants
        self.topic_check = None if self.unlimited else self.check_append
        self._remembered = lru_cache(REMEMBERED_DECISIONS)(self._may)

    def may(self, need: Need) -> bool:
        return self._may(need) if len(need.name) > LONGEST_REMEMBERED_NAME else self._remembered(need)

    def may_read(self, topic: str) -> bool:
        return self.unlimited or self.may(Need("read", "topic", topic))

    def may_see(self, kind: Kind, name: str) -> bool:
        return self.unlimited or self.may(Need("see", kind, name))

    def check(self, needs: Iterable[Need]) -> None:
        for need in () if self.unlimited else needs:
            if not self.may(need):
                raise Forbidden(f"user {self.user.name!r} lacks {_lacked(need)}", need.kind)

    def check_append(self, topic: str) -> None:
        self.check([Need("write", "topic", topic)])

    def reader(self, everything: OrderedReader) -> OrderedReader:
        return everything if self.unlimited else everything.showing(self.may_read)

    def reaches(self, namespace: str, action: Action | Literal["see"]) -> bool:
        """Whether it may do that to any object of the namespace."""
        start = f"{namespace}/"
        return self.may(Need(action, "object", start)) or any(
            grant.kind == "object" and grant.pattern.startswith(start) and _allows(grant, action)
            for grant in self.user.grants
        )

    def writes_somewhere(self) -> bool:
        return any(grant.action != "read" for grant in self.user.grants)

    def _may(self, need: Need) -> bool:
        action, kind, name = need
        if self.unlimited or (kind == "topic" and name == EVERYTHING and action in ("see", "read")):
            return True  # that view shows only the topics that its reader may read
        if action == "see" and kind != "cluster" and self.may(TO_WATCH):
            return True
        if kind == "topic":
            name = name.removesuffix(ORDERED_SUFFIX)
        elif kind == "object":  # these belong to the map or queue that they are named after
            name = name.removesuffix(FOLLOWERS_SUFFIX).removesuffix(DEAD_LETTERS_SUFFIX)
        for grant in self.user.grants:
            covers = _covers(grant.pattern, name) or (kind == "object" and _covers(grant.pattern, need.name))
            if grant.kind == kind and covers and _allows(grant, action):
                return True
        return (of_job := _of_job(Need(action, kind, name))) is not None and self.may(of_job)


def _of_job(need: Need) -> Need | None:
    """A grant on a job covers what the job keeps in the log."""
    pattern = {"topic": _JOB_TOPIC, "object": _JOB_OBJECT}.get(need.kind)
    job = pattern.fullmatch(need.name) if pattern else None
    return Need("write" if need.action == "manage" else need.action, "job", job[1]) if job else None


def _lacked(need: Need) -> str:
    """It names no more than would do, since an operator will grant what it says."""
    action, kind, name = _of_job(need) or need
    if kind == "object" and name.endswith("/*"):  # the client has yet to say which object it wants
        return f"a grant in that namespace, such as `write object:{name[:-1]:.300}NAME`"
    return f"the grant `{Grant('read' if action == 'see' else action, kind, name)!s:.300}`"


def _covers(pattern: str, name: str) -> bool:
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


def _allows(grant: Grant, action: str) -> bool:
    """A write to anything but a topic tells what was there, so it includes reading."""
    if action in ("see", grant.action) or grant.action == "manage":
        return True
    return (grant.action, action) == ("write", "read") and grant.kind != "topic"


# For the servers of the cluster, and for everyone while login is off.
UNLIMITED = Permit(User("", {}, (ADMIN,)))
