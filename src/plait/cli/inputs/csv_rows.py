"""Finds a CSV file's separator, and its rows."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice

from plait.cli.failures import BadInput
from plait.cli.inputs.blocks import TOO_LONG, Block
from plait.client.values import MAX_RECORD_BYTES

SEPARATORS = ",;\t|"
SAMPLE_ROWS = 20
_UNCLOSED = "a quote opens in this row and is never closed"

Row = tuple[int, list[str]]  # the line on which it begins, and its fields


class Rows:
    """The rows from the header on, without the empty ones. A quoted field may span lines, and blocks."""

    def __init__(self, delimiter: str | None, header_line: int) -> None:
        csv.field_size_limit(MAX_RECORD_BYTES)
        self.delimiter = delimiter
        self._header_line = header_line
        self._began = False
        self._spaced = False  # the header has a space after each separator, so that is layout and not data
        self._line = 1  # of the first in `_held`
        self._held: list[str] = []

    def feed(self, block: Block) -> Iterator[Row]:
        lines = self._held + StringIO(block.data.decode(), newline="").readlines()
        self._held = []
        if not self._began:
            lines = self._from_header(lines)
            if not lines:
                return
            self.delimiter = self.delimiter or _find_separator(lines, self._line)
            self._spaced = 0 < lines[0].count(f"{self.delimiter} ") == lines[0].count(self.delimiter or ",")
            self._began = True
        reader = csv.reader(
            lines, delimiter=self.delimiter or ",", skipinitialspace=self._spaced, strict=True
        )
        first, taken = self._line, 0
        try:
            for fields in reader:
                if fields and (fields[0].strip() or "".join(fields).strip()):
                    yield first + taken, fields
                taken = reader.line_num
        except csv.Error as error:
            self._held = lines[taken:]
            if sum(map(len, self._held)) > MAX_RECORD_BYTES:
                raise BadInput(first + taken, f"{TOO_LONG}; is a quote left open?") from None
            if "end of data" not in str(error):
                cause = f'a quoted field goes on after its closing quote ({error}); write a quote in it as ""'
                raise BadInput(first + taken, cause) from None
        self._line += taken

    def end(self) -> None:
        if self._held:
            raise BadInput(self._line, _UNCLOSED)

    def _from_header(self, lines: list[str]) -> list[str]:
        for at, line in enumerate(lines):
            if hint := re.fullmatch(r"sep=([^\"\r\n])\s*", line):  # Excel's way to name the separator
                self.delimiter = self.delimiter or hint[1]
            elif self._line >= self._header_line and line.strip(SEPARATORS + ' "\r\n'):
                return lines[at:]
            self._line += 1
        return []


def _find_separator(lines: list[str], line: int) -> str | None:
    """The one that splits the header. If several do, the rows below decide. None means one column."""
    widths = {separator: _widths(lines, separator) for separator in SEPARATORS}
    found = [separator for separator, some in widths.items() if some and some[0] > 1]
    if len(found) > 1:
        fitting = [separator for separator in found if len(set(widths[separator])) == 1]
        if len(fitting) != 1:
            choices = " or ".join(map(repr, found))
            raise BadInput(line, f"the separator could be {choices}; name it with --delimiter")
        return fitting[0]
    return found[0] if found else None


def _widths(lines: Iterable[str], separator: str) -> list[int]:
    widths = []
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    with suppress(csv.Error):
        for fields in islice(filter(None, reader), SAMPLE_ROWS):
            widths.append(len(fields))
    return widths
