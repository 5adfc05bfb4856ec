"""Finds the columns that hold every field of some JSON objects, without loss."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any

import msgspec
import polars as pl

from plait.columns import UNDECODABLE, Decoder, is_field_name, object_type

MAX_COLUMNS = 1000  # an object with a field past them is a misfit
_EXACT = Annotated[int, msgspec.Meta(ge=-(1 << 53), le=1 << 53)]  # a float holds these too
_INT64 = Annotated[int, msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)]

# A field has the first kind that takes all its values so far: the JSON that it takes, and its column's type.
_KINDS: dict[str, tuple[Any, Any]] = {
    "null": (None, pl.String),
    "boolean": (bool | None, pl.Boolean),
    "text": (str | None, pl.String),
    "small": (_EXACT | None, pl.Int64),
    "integer": (_INT64 | None, pl.Int64),
    "number": (_EXACT | float | None, pl.Float64),
    "json": (msgspec.Raw, pl.String),
}
_WIDER = {"null": list(_KINDS), "small": ["small", "integer", "number", "json"]}
_CHECKS = {kind: msgspec.json.Decoder(takes).decode for kind, (takes, _) in _KINDS.items()}
_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Survey:
    def __init__(self) -> None:
        self._kinds: dict[str, str] = {}
        self._check = self._checker()

    def see(self, values: Sequence[Any]) -> None:
        for value in values:
            try:
                self._check(value)
            except UNDECODABLE:
                self._widen(value)

    def decoder(self) -> Decoder:
        """It refuses what its columns would not hold whole."""
        schema = pl.Schema({name: _KINDS[kind][1] for name, kind in self._kinds.items()})
        as_json = {name for name, kind in self._kinds.items() if kind == "json"}
        return Decoder(schema, optional=schema, as_json=as_json, closed=True)

    def _widen(self, value: Any) -> None:
        try:
            fields = _fields_of(value)
        except UNDECODABLE:
            return
        if len(self._kinds.keys() | fields) > MAX_COLUMNS or not all(map(is_field_name, fields)):
            return
        self._kinds |= {name: _kind(self._kinds.get(name, "null"), data) for name, data in fields.items()}
        self._check = self._checker()

    def _checker(self) -> Any:
        fields = {name: (_KINDS[kind][0], None) for name, kind in self._kinds.items()}
        return msgspec.json.Decoder(object_type(fields, closed=True)).decode


def _kind(so_far: str, data: msgspec.Raw) -> str:
    for kind in _WIDER.get(so_far, [so_far]):
        with suppress(*UNDECODABLE):
            _CHECKS[kind](data)
            return kind
    return "json"
