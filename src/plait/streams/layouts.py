"""Reads JSON records that differ only in their values, with a regular expression in Polars.

That needs no Python object for a field, nor the interpreter's lock, so it runs beside the user's functions.
It takes only records that `Decoder` would read alike, and leaves all others to that. Polars' own JSON
readers would not do: they make a null or a rounded number of a value that does not fit.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import polars as pl

from plait.streams.rows import POSITION, RESERVED, Frame

VALUE = RESERVED + "value"
# Past any of these it costs much more CPU than `Decoder`; within them, about the same.
FEWEST_RECORDS, MAX_COLUMNS, MAX_BYTES_PER_COLUMN = 2048, 15, 32
SAMPLES, FEWEST_ALIKE = 16, 13

_FITS = RESERVED + "fits"
_TEXT = r'[^"\\\x00-\x1f]*'  # without escapes
# The next byte always decides the way, or else Polars would be several times slower. So -0, which is to be
# read as 0.0, is left out by spelling out the others.
_FROM_ONE = r"[1-9][0-9]{0,17}(?:\.[0-9]+)?"
_NUMBER = rf"(?:0(?:\.[0-9]+)?|{_FROM_ONE}|-(?:0\.[0-9]+|{_FROM_ONE}))(?:[eE][+-]?[0-9]{{1,2}})?"
_ANY = f'(?:null|true|false|"{_TEXT}"|{_NUMBER})'
_MEMBER = re.compile(f'( ?"({_TEXT})" ?: ?){_ANY}')


def _whole(digits: int, sign: str = "") -> str:
    """Each with so few digits fits its type."""
    return f"(0|{sign}[1-9][0-9]{{0,{digits - 1}}})"


_VALUES: dict[object, str] = {
    pl.String: f'"({_TEXT})"',
    pl.Boolean: "(true|false)",
    pl.Float64: f"({_NUMBER})",
    pl.Int64: _whole(18, "-?"),
    pl.Int32: _whole(9, "-?"),
    pl.Int16: _whole(4, "-?"),
    pl.Int8: _whole(2, "-?"),
    pl.UInt64: _whole(18),
    pl.UInt32: _whole(9),
    pl.UInt16: _whole(4),
    pl.UInt8: _whole(2),
}


class Layout:
    """The names of an object's members, in their order and with their spaces."""

    def __init__(self, members: tuple[tuple[str, str], ...], schema: pl.Schema) -> None:
        parts = [
            re.escape(before) + (f"(?:null|{_VALUES[schema[name]]})" if name in schema else _ANY)
            for before, name in members
        ]
        pattern = r"^\{" + ",".join(parts) + r"(\})[\r\n]*$"
        self.fits = re.compile(pattern).match
        names = [name for _, name in members if name in schema]
        self._schema = schema
        self._groups = pl.col(VALUE).str.extract_groups(pattern)
        # By number, since Polars may take a name for a pattern.
        texts = {name: pl.col(VALUE).struct.field(str(n)) for n, name in enumerate([*names, _FITS], 1)}
        self._columns = [
            (texts[name] == "true" if dtype == pl.Boolean else texts[name].cast(dtype)).alias(str(number))
            for number, (name, dtype) in enumerate(schema.items())
        ]
        self._fits = texts[_FITS].is_not_null().alias(_FITS)

    def read(self, records: Frame) -> tuple[Frame, Frame]:
        """From values and positions: the rows of those that have this layout, and the other records."""
        try:
            read = (
                records.rechunk()  # which keeps it on this thread, and Polars' own free for the other stages
                .lazy()
                .with_columns(pl.col(VALUE).cast(pl.String))
                .with_columns(self._groups)
                .select(*self._columns, POSITION, self._fits)
                .collect(engine="in-memory")
            )
        except pl.exceptions.ComputeError:  # a value is not UTF-8
            return Frame(schema={**self._schema, POSITION: pl.Int64}), records
        fits = read.drop_in_place(_FITS)
        read.columns = [*self._schema, POSITION]
        return (read, records.clear()) if fits.all() else (read.filter(fits), records.filter(~fits))


def common_layout(values: Sequence[bytes | None], schema: pl.Schema) -> Layout | None:
    """That of most of these records, if it pays to use it."""
    if len(values) < FEWEST_RECORDS or len(schema) > MAX_COLUMNS:
        return None
    samples = [value or b"" for value in values[:: len(values) // SAMPLES][:SAMPLES]]
    if sum(map(len, samples)) > SAMPLES * MAX_BYTES_PER_COLUMN * len(schema):
        return None
    texts = [sample.decode(errors="replace") for sample in samples]
    members = max(found := [tuple(_MEMBER.findall(text)) for text in texts], key=found.count)
    layout = _layout(members, tuple(schema.items()))
    return layout if layout and sum(bool(layout.fits(text)) for text in texts) >= FEWEST_ALIKE else None


@lru_cache(64)
def _layout(
    members: tuple[tuple[str, str], ...], columns: tuple[tuple[str, pl.DataType], ...]
) -> Layout | None:
    names = [name for _, name in members]
    usable = all(dtype.base_type() in _VALUES and names.count(name) == 1 for name, dtype in columns)
    return Layout(members, pl.Schema(columns)) if usable else None
