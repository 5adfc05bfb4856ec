"""CSV: each row becomes a JSON object of text, named by the header."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress

import msgspec

from plait.cli.failures import BadInput
from plait.cli.inputs.blocks import TOO_LONG, Block, Chunk
from plait.cli.inputs.csv_rows import SEPARATORS, Rows
from plait.cli.units import counted
from plait.client.values import MAX_RECORD_BYTES

_TITLE_HINT = "if that is a title, give the header's line with --header-line"


def csv_chunks(
    blocks: Iterable[Block], key: str | None, delimiter: str | None, header_line: int
) -> Iterator[Chunk]:
    rows = Rows(delimiter, header_line)
    header = None
    encode = msgspec.json.Encoder().encode
    for block in blocks:
        values: list[bytes] = []
        keys: list[bytes | None] = []
        chunk = Chunk(values, None if key is None else keys)
        try:
            for line, fields in rows.feed(block):
                if header is None:
                    header = Header(line, fields, key, has_separator=rows.delimiter is not None)
                    continue
                if len(fields) != header.plain_width:
                    fields = header.fit(line, fields)
                # As when exports are joined with cat. Each may begin with a byte-order mark.
                if fields == header.names or fields[0].startswith("\ufeff"):
                    raise BadInput(line, "it repeats the header; remove it, or append each file by itself")
                record = dict(zip(header.names, fields, strict=False))
                value = encode(record)
                own_key = b"" if key is None else record[key].encode()
                if len(value) + len(own_key) > MAX_RECORD_BYTES:
                    raise BadInput(line, f"as JSON, {TOO_LONG}")
                values.append(value)
                keys.append(own_key)
        except BadInput:
            yield chunk
            raise
        yield chunk
    rows.end()


class Header:
    """A column without a name is dropped, so long as it is empty: spreadsheets leave many of them."""

    def __init__(self, line: int, fields: list[str], key: str | None, *, has_separator: bool) -> None:
        self._line = line
        self._columns = [field.strip() for field in fields]
        self._has_separator = has_separator
        self._least_width = max(at for at, name in enumerate(self._columns, 1) if name)
        self.names = list(filter(None, self._columns))
        # Rows of this width need no closer look.
        self.plain_width = len(fields) if has_separator and all(self._columns) else None
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise BadInput(line, f"the header has several columns named {repeated[0]!r:.80}; rename one")
        if key is not None and key not in self.names:
            names = ", ".join(map(repr, self.names))
            raise BadInput(line, f"the header has no column {key!r}, only {names:.300}{self._hint()}")

    def fit(self, line: int, fields: list[str]) -> list[str]:
        """The row's fields that have names."""
        columns = self._columns
        if not self._has_separator and (len(fields) > 1 or any(map(fields[0].__contains__, SEPARATORS[1:]))):
            raise BadInput(
                line,
                f"it seems to have several columns, but the header on line {self._line} has one;"
                f" {_TITLE_HINT}, or else name the separator with --delimiter",
            )
        if len(fields) < self._least_width or "".join(fields[len(columns) :]).strip():
            raise BadInput(
                line,
                f"it has {counted(len(fields), 'field')}, but the header on line {self._line}"
                f" has {len(columns)}{self._hint()}",
            )
        for at, (name, field) in enumerate(zip(columns, fields, strict=False), 1):
            if not name and field.strip():
                raise BadInput(
                    line,
                    f"column {at} has a value, but no name in the header on line {self._line}{self._hint()}",
                )
        return list(compress(fields, columns))

    def _hint(self) -> str:
        return f"; {_TITLE_HINT}" if len(self.names) <= 2 else ""
