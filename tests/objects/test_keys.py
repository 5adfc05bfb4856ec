"""Equal keys have equal bytes, in whatever order a process keeps the members of their sets."""

from dataclasses import dataclass
from enum import Enum

import msgspec
import pytest

from plait.client.objects.values import KeyCodec


class Role(Enum):
    ADMIN = 1
    BILLING = 2

    def __hash__(self):
        return 0  # so a set keeps them in the order in which they came


@dataclass(frozen=True, slots=True)
class Grant:
    roles: frozenset[Role]


class Team(msgspec.Struct, frozen=True, tag=True):
    grant: Grant


@pytest.mark.parametrize(
    ("members", "member_type"),
    [
        (list(Role), Role),
        ([frozenset([-1]), frozenset([-2])], frozenset[int]),  # -1 and -2 have one hash
        ([(-1, None), (-2, None), (-1, 5), (-2, 5)], tuple[int, int | None]),
    ],
)
@pytest.mark.parametrize("typed", [False, True])
def test_a_set_whose_members_have_no_order(members, member_type, typed):
    one, twin = frozenset(members), frozenset(reversed(members))
    assert list(one) != list(twin)
    codec = KeyCodec(tuple[str, frozenset[member_type]]) if typed else KeyCodec()
    assert codec.encode(("k", one)) == codec.encode(("k", twin))
    assert not typed or codec.decode(codec.encode(("k", one))) == ("k", one)


def test_such_a_set_in_a_field():
    one, twin = Team(Grant(frozenset(Role))), Team(Grant(frozenset(reversed(Role))))
    codec = KeyCodec(Team)
    assert codec.encode(one) == codec.encode(twin)
    assert codec.decode(codec.encode(one)) == one == twin


@pytest.mark.parametrize("members", [[-300, -1, 5, 200], ["aa", "b"], [("a", -1), ("a", 1)]])
def test_members_that_have_an_order_are_stored_in_it(members):
    assert KeyCodec().encode(frozenset(members)) == msgspec.msgpack.encode(members)


def test_such_a_set_is_still_omitted_as_a_default():
    class File(msgspec.Struct, frozen=True, omit_defaults=True):
        name: str
        modes: frozenset[str] = frozenset("rw")

    assert KeyCodec(File).encode(File("a")) == msgspec.msgpack.encode({"name": "a"})
