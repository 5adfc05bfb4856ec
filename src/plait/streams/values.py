"""Stores what a function made so that it comes back as it was. Or else a restart would change the results."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import chain, repeat
from typing import Any
from uuid import UUID

from msgspec import Struct, msgpack

from plait.streams.rows import SCALARS, Row, as_builtin

_TUPLE = b"\xc1"  # which begins no MessagePack. A plain tuple is common, and this is quicker than a tag.
_TAGGED = (tuple, set, frozenset)  # by their extension's code
_PLAIN = SCALARS | {list, dict}
_HOLDERS = (*_TAGGED, dict)
_IN_ROWS = (*_HOLDERS, Decimal, UUID, date, time, datetime, timedelta)  # by their extension's code
_encode = msgpack.Encoder().encode
encode_row = msgpack.Encoder(enc_hook=as_builtin).encode


class Codec:
    def __init__(self, state_type: Any) -> None:
        self._is_typed = state_type is not Any
        self._decode = msgpack.Decoder(state_type | None, ext_hook=self._untagged).decode

    def decode(self, stored: list[bytes]) -> list[Any]:
        decode, mark = self._decode, _TUPLE[0]
        if self._is_typed:
            return [decode(data.removeprefix(_TUPLE)) for data in stored]
        return [tuple(decode(data[1:])) if data[0] == mark else decode(data) for data in stored]

    def encode(self, values: list[Any]) -> list[bytes]:
        kinds = set(map(type, values))
        if kinds <= SCALARS and not self._is_typed:
            return list(map(_encode, values))
        stored = [_TUPLE + _encode(value) if type(value) is tuple else _encode(value) for value in values]
        if not self._is_typed:
            return stored if _are_plain(values, kinds) else [_encode(_tagged(value)) for value in values]
        if _are_same(values, backs := self.decode(stored)):
            return stored
        value, back = next(pair for pair in zip(values, backs, strict=True) if not _is_same(*pair))
        raise TypeError(f"by its `state_type`, {value!r:.200} would come back as {back!r:.200}")

    def _untagged(self, code: int, data: memoryview) -> Any:
        return _TAGGED[code](msgpack.decode(data, ext_hook=self._untagged))


def encode_partial(value: Any) -> bytes:
    """A custom aggregate's. Its tuples and sets come back as lists, and all else as it was."""
    _check_partial(value)
    return _encode(value)


def _check_partial(value: Any) -> None:
    if type(value) is dict or isinstance(value, list | tuple | set | frozenset):
        items = [*value, *value.values()] if type(value) is dict else value
        if not SCALARS.issuperset(map(type, items)):
            for item in items:
                _check_partial(item)
    elif not _survives(value):
        back = msgpack.decode(_encode(value))
        raise TypeError(
            f"in a custom aggregate's partial result, {value!r:.200} would come back as {back!r:.200};"
            " keep to numbers, text, bytes, lists and dicts"
        )


def encode_tagged_rows(rows: list[Row]) -> list[bytes] | None:
    """If `encode_row` may not be enough: it makes text of a Decimal or a date, and a list of a tuple."""
    values = list(chain.from_iterable(map(dict.values, rows)))
    if tuple not in (kinds := set(map(type, values))) and _are_plain(values, kinds):
        return None
    return [encode_row({name: _in_row(value) for name, value in row.items()}) for row in rows]


def decode_row(data: bytes) -> Any:
    return msgpack.decode(data, ext_hook=_from_row)


def _in_row(value: Any) -> Any:
    if (kind := type(value)) in SCALARS:
        return value
    if kind is list:
        return list(map(_in_row, value))
    if isinstance(value, Mapping):
        if SCALARS.issuperset(map(type, value)):
            return {key: _in_row(item) for key, item in value.items()}
        kind, value = dict, list(map(list, value.items()))
    elif kind not in _IN_ROWS:
        return value
    inside = list(map(_in_row, value)) if kind in _HOLDERS else value
    return msgpack.Ext(_IN_ROWS.index(kind), encode_row(inside))


def _from_row(code: int, data: memoryview) -> Any:
    if (kind := _IN_ROWS[code]) not in _HOLDERS:
        return msgpack.decode(data, type=kind)
    members = decode_row(bytes(data))
    with suppress(TypeError):  # unless a member was a dataclass, and is now a dict
        return kind(members)
    return members


def _are_plain(values: list[Any], kinds: set[type]) -> bool:
    """Whether they need no tags. It looks at a whole level at a time, with few steps in Python."""
    allowed = _PLAIN | {tuple}
    while not kinds <= SCALARS:
        if not kinds <= allowed:
            return False
        holders = values if kinds.isdisjoint(SCALARS) else [v for v in values if type(v) not in SCALARS]
        if dict in kinds:
            holders = holders + [holder.values() for holder in holders if type(holder) is dict]
        values, allowed = list(chain.from_iterable(holders)), _PLAIN
        kinds = set(map(type, values))
    return True


def _are_same(values: Sequence[Any], backs: Sequence[Any]) -> bool:
    """Objects of one class are compared a field at a time, which is quicker."""
    kinds: list[type] = list(map(type, values))
    if kinds == list(map(type, backs)):
        if SCALARS.issuperset(kinds) and values == backs:
            return True
        if len(set(kinds)) == 1 and _has_fields(kinds[0]):
            names = set(_slots(kinds[0])).union(*map(getattr, values, repeat("__dict__"), repeat(())))
            return all(_are_same(_field(values, name), _field(backs, name)) for name in names)
    return len(values) == len(backs) and all(map(_is_same, values, backs))


def _is_same(value: Any, back: Any) -> bool:
    """Equal is not enough: a Counter equals a dict, and a time equals itself in another zone."""
    kind = type(value)
    if kind is not type(back):
        return kind is int and type(back) is float and value == back
    if kind in SCALARS:
        return bool(value == back or value != value)  # NaN equals nothing
    if isinstance(value, list | tuple):
        return _are_same(value, back)
    if isinstance(value, dict):
        return _are_same([*value, *value.values()], [*back, *back.values()])
    if isinstance(value, set | frozenset):
        twins = dict(zip(back, back, strict=True))
        return _are_same(list(value), list(map(twins.get, value)))
    if isinstance(value, datetime):
        return bool(value == back and value.tzname() == back.tzname())
    return _are_same([value], [back]) if _has_fields(kind) else value == back or repr(value) == repr(back)


def _has_fields(kind: type) -> bool:
    return issubclass(kind, Struct) or is_dataclass(kind) or hasattr(kind, "__attrs_attrs__")


@lru_cache(256)
def _slots(kind: type) -> list[str]:
    slots = chain.from_iterable(vars(base).get("__slots__", ()) for base in kind.__mro__)
    return [name for name in slots if not name.startswith("__")]


def _field(objects: Sequence[Any], name: str) -> list[Any]:
    return list(map(getattr, objects, repeat(name), repeat(None)))


def _tagged(value: Any) -> Any:
    kind = type(value)
    if kind in SCALARS:
        return value
    if kind is list:
        return list(map(_tagged, value))
    if kind is dict:
        return {key if _survives(key) else _refuse(key): _tagged(item) for key, item in value.items()}
    if kind in _TAGGED:
        return msgpack.Ext(_TAGGED.index(kind), _encode(list(map(_tagged, value))))
    return value if _survives(value) else _refuse(value)


def _survives(key: Any) -> bool:
    """As the key of a dict, where a tuple needs no tag."""
    if type(key) is tuple:
        return all(map(_survives, key))
    return type(key) in SCALARS or _is_same(key, msgpack.decode(_encode(key)))


def _refuse(value: Any) -> Any:
    if isinstance(value, datetime) and value.tzinfo:
        raise TypeError(f"{value!r} would come back in UTC; convert it with `astimezone(UTC)`")
    raise TypeError(
        f"a {type(value).__name__} would not come back as one; name the value's type with `state_type`,"
        " or keep to numbers, text, bytes, lists, tuples, sets and dicts"
    )
