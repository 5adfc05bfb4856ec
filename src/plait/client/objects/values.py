"""Turns objects' keys and values into bytes and back. Equal ones get equal bytes, which servers compare."""

import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import chain, pairwise, starmap
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, EncodeError, Struct, msgpack, structs

from plait.errors import Invalid, TooLarge, WrongType
from plait.wire.objects import MAX_KEY_BYTES, MAX_NAME_CHARACTERS, MAX_VALUE_BYTES

MAX_NESTING_LEVELS = 100

T = TypeVar("T")


def _as_plain(value: object) -> int:
    if isinstance(value, int):  # such as the position that an append gives
        return int(value)
    raise TypeError(f"the type {type(value).__name__} is unsupported")


_encode = msgpack.Encoder(order="sorted", enc_hook=_as_plain).encode
_encode_unsorted = msgpack.Encoder(enc_hook=_as_plain).encode
_BEGINS_NO_CONTAINER = bytes({*range(256)} - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})
_PLAIN_KEYS = (str, int, bytes)
_TOO_DEEP = f"the value is nested more than {MAX_NESTING_LEVELS} levels deep, or contains itself"


class Codec(Generic[T]):
    """With a `type`, what is written is checked against it too. `what` names the thing in messages."""

    def __init__(self, type: Any = Any, max_bytes: int = MAX_VALUE_BYTES, what: str = "value") -> None:
        self.typed = type is not Any
        self._max_bytes = max_bytes
        self._what = what
        try:
            self._decode = msgpack.Decoder(type).decode
        except TypeError as error:
            raise WrongType(f"a {what} cannot have that type: {error}") from None

    def encode(self, value: T) -> bytes:
        try:
            data = self._canonical(value)
            if len(data) > self._max_bytes:
                raise TooLarge(f"the {self._what} has {len(data)} bytes; the limit is {self._max_bytes}")
            may_nest = data[0] not in _BEGINS_NO_CONTAINER
            if may_nest and len(data.translate(None, _BEGINS_NO_CONTAINER)) > MAX_NESTING_LEVELS:
                _check_nesting(msgpack.decode(data))
            return self._canonical(self._decode(data)) if self.typed else data
        except RecursionError:
            raise TooLarge(_TOO_DEEP) from None
        except (TypeError, DecodeError) as error:
            raise WrongType(f"the {self._what} cannot be stored: {error}") from None
        except (EncodeError, OverflowError, UnicodeError) as error:
            raise Invalid(f"the {self._what} cannot be stored: {error}") from None

    def decode(self, data: bytes) -> T:
        try:
            value: T = self._decode(data)
        except (DecodeError, RecursionError, UnicodeError) as error:
            raise WrongType(f"the stored {self._what} cannot be read as that type: {error}") from None
        return value

    def _canonical(self, value: object) -> bytes:
        try:
            return _encode(value)
        except TypeError:  # it has keys or members that cannot be sorted, or cannot be encoded at all
            data = _encode_unsorted(value)
        self._decode(data)  # which fails if a dict's key would come back as a dict
        return data


class KeyCodec(Codec[T]):
    """For a map's keys and a set's members, which must be hashable when they are read."""

    def __init__(self, type: Any = Any, what: str = "key") -> None:
        super().__init__(type, MAX_KEY_BYTES, what)

    def encode(self, value: T) -> bytes:
        """One that could not be put in a set or a dict would spoil every reader's result."""
        data = super().encode(value)
        if type(value) not in _PLAIN_KEYS:
            try:
                hash(self.decode(data))
            except TypeError:
                raise WrongType(
                    f"a {type(value).__name__} would not be hashable when read; use a tuple, or a frozen type"
                ) from None
        return data

    def decode(self, data: bytes) -> T:
        key: T = _frozen(super().decode(data))
        return key

    def _canonical(self, value: object) -> bytes:
        return _encode(value) if type(value) in _PLAIN_KEYS else super()._canonical(_in_one_order(value))


def as_int64(number: int) -> int:
    try:
        plain = int(operator.index(number))
    except TypeError:
        raise WrongType(f"a counter takes an int, not {type(number).__name__}") from None
    if not -(1 << 63) <= plain < 1 << 63:
        raise Invalid("the number would overflow a counter, which has 64 bits")
    return plain


def as_many(items: Iterable[T]) -> Iterable[T]:
    if isinstance(items, str | bytes | Mapping):
        raise WrongType(f"this takes a list or an iterator of several, not one {type(items).__name__}")
    return items


def as_name(name: str) -> str:
    if not isinstance(name, str):
        raise WrongType(f"an object's name is a str, not {type(name).__name__}")
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise Invalid(f"an object's name has 1 to {MAX_NAME_CHARACTERS} printable characters: {name!r:.100}")
    return str.__str__(name)


def _in_one_order(key: Any) -> Any:
    """With lists for those of its sets whose members have no order but that of this process's hashes."""
    if type(key) in _PLAIN_KEYS:
        return key
    if isinstance(key, set | frozenset) and len(key) > 1:
        members = list(map(_in_one_order, key))
        with suppress(TypeError):
            if all(starmap(operator.lt, pairwise(sorted(key)))) and all(map(operator.is_, members, key)):
                return key  # the encoder sorts it
        return sorted(members, key=_encode)
    if isinstance(key, tuple | list | set | frozenset):
        items = list(map(_in_one_order, key))
        return key if all(map(operator.is_, items, key)) else items
    for name in _field_names(key):
        if (ordered := _in_one_order(field := getattr(key, name, None))) is not field:
            key = copy(key)
            (structs.force_setattr if isinstance(key, Struct) else object.__setattr__)(key, name, ordered)
    return key


def _field_names(value: Any) -> Iterable[str]:
    if isinstance(value, Struct):
        return value.__struct_fields__
    return [
        field.name
        for field in (fields(value) if is_dataclass(value) else getattr(value, "__attrs_attrs__", ()))
    ]


def _check_nesting(value: object) -> None:
    level: Iterable[object] = [value]
    for _ in range(MAX_NESTING_LEVELS + 1):
        inner = [
            chain(item, item.values()) if isinstance(item, dict) else item
            for item in level
            if isinstance(item, list | tuple | dict)
        ]
        if not inner:
            return
        level = chain.from_iterable(inner)
    raise TooLarge(_TOO_DEEP)


def _frozen(key: Any) -> Any:
    return tuple(map(_frozen, key)) if type(key) is list else key
