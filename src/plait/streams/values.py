"""Stores a function's state so that it comes back as it was. Or else a restart would change the results."""

from itertools import chain
from types import NoneType
from typing import Any

from msgspec import msgpack

from plait.streams.rows import SCALARS

_TUPLE = b"\xc1"  # which begins no MessagePack. A plain tuple is common, and this is quicker than a tag.
_TAGGED = (tuple, set, frozenset)  # by their extension's code
_encode = msgpack.Encoder().encode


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
        kinds = list(map(type, values))
        if SCALARS.issuperset(kinds):
            return list(map(_encode, values))
        stored = [_TUPLE + _encode(value) if type(value) is tuple else _encode(value) for value in values]
        if not self._is_typed and set(kinds) <= {tuple, NoneType}:
            items = chain.from_iterable(filter(None, values))
            if SCALARS.issuperset(map(type, items)):
                return stored
        back = self.decode(stored)
        if back == values and list(map(type, back)) == kinds:
            return stored
        return list(map(self._exactly, values))

    def _exactly(self, value: Any) -> bytes:
        if not self._is_typed:
            return _encode(_tagged(value))
        [back] = self.decode([data := _encode(value)])
        is_alike = type(back) is type(value) or type(value) in SCALARS
        if not (is_alike and (back == value or repr(back) == repr(value))):  # NaN equals nothing
            raise TypeError(f"by its `state_type`, {value!r:.200} would come back as {back!r:.200}")
        return data

    def _untagged(self, code: int, data: memoryview) -> Any:
        return _TAGGED[code](msgpack.decode(data, ext_hook=self._untagged))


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
    return type(key) in SCALARS or type(msgpack.decode(_encode(key))) is type(key)


def _refuse(value: Any) -> Any:
    raise TypeError(
        f"a {type(value).__name__} would not come back as one; name the value's type with `state_type`,"
        " or keep to numbers, text, bytes, lists, tuples, sets and dicts"
    )
