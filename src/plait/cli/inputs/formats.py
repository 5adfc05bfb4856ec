"""The choice of an input format."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from plait.cli.failures import Misuse
from plait.cli.inputs.blocks import Chunk, blocks
from plait.cli.inputs.csv_records import csv_chunks
from plait.cli.inputs.json_lines import json_chunks
from plait.cli.options import Flag, check_range

_TAB_NAMES = ("tab", "\\t")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Format:
    key: Annotated[str | None, Parameter(metavar="FIELD")] = None
    """Take each record's key from this field of its JSON line, or this column of its CSV row."""
    csv: Flag = False
    """Turn each row into a JSON object, named by the header."""
    delimiter: Annotated[str | None, Parameter(metavar="CHAR")] = None
    """The CSV separator; by default, whichever of comma, semicolon, tab and | the header uses."""
    header_line: Annotated[int | None, Parameter(metavar="N")] = None
    """The line of the CSV header, if a title stands above it."""
    encoding: Annotated[str | None, Parameter(metavar="NAME")] = None
    """Convert the input from this encoding to UTF-8."""

    def validate(self) -> None:
        check_range("--header-line", self.header_line, 1)
        if not self.csv and (self.delimiter is not None or self.header_line is not None):
            raise Misuse("--delimiter and --header-line need --csv")
        if self.delimiter not in (None, *_TAB_NAMES) and (
            len(self.delimiter or "") != 1 or self.delimiter in ('"', "\r", "\n")
        ):
            raise Misuse(f"--delimiter takes one character or the word tab, not {self.delimiter!r}")
        if self.key is not None and not self.csv and any(c in '"\\' or c < " " for c in self.key):
            raise Misuse("--key cannot name a JSON field with a quote, a backslash or a control character")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise Misuse(f"{self.encoding!r} is not an encoding; try utf-8, utf-16 or cp1252") from None

    def chunks(self, pieces: Iterable[bytes]) -> Iterator[Chunk]:
        """At bad input, it yields every record before the fault, and then raises BadInput."""
        if self.csv:
            delimiter = "\t" if self.delimiter in _TAB_NAMES else self.delimiter
            text = blocks(pieces, self.encoding or "utf-8")
            return csv_chunks(text, self.key, delimiter, self.header_line or 1)
        if self.key is not None:
            return json_chunks(blocks(pieces, self.encoding or "utf-8"), self.key)
        return (Chunk(block.lines()) for block in blocks(pieces, self.encoding))

    def check(self, pieces: Iterable[bytes]) -> Iterator[object]:
        """Steps that raise what `chunks` would. Plain lines need not be split for that."""
        return self.chunks(pieces) if self.csv or self.key is not None else blocks(pieces, self.encoding)
