"""Kafka's primitive types, read strictly: no length or count is believed before it is checked."""

from struct import Struct
from typing import Any

from plait.errors import Corrupt, TooLarge

MAX_REQUEST_ITEMS = 200_000  # of all its arrays together; enough to name every topic and partition
MAX_STRING_BYTES = (1 << 15) - 1

INT16 = Struct(">h")
INT32 = Struct(">i")
_CLIENT_ID_AT = 8  # after key, version and correlation id


class Reader:
    """A place in a request: `at`, or else past its header. `flexible` versions have varints and tags."""

    __slots__ = ("_at", "_flexible", "_frame", "_items_left", "client_id")

    def __init__(self, frame: memoryview, *, flexible: bool = False, at: int | None = None) -> None:
        self._frame = frame
        self._at = _CLIENT_ID_AT if at is None else at
        self._flexible = flexible
        self._items_left = MAX_REQUEST_ITEMS
        if at is None:
            size = self.unpack(INT16)[0]  # never a varint
            self.client_id = self.take(0 if size == -1 else size)
            self.skip_tags()

    def take(self, size: int) -> memoryview:
        start = self._at
        end = self._at = start + size
        if size < 0 or end > len(self._frame):
            raise Corrupt(f"the request has {len(self._frame)} bytes, and none for {size} more at {start}")
        return self._frame[start:end]

    def unpack(self, layout: Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def optional_string(self) -> str | None:
        size = self._length(INT16)
        if size == -1:
            return None
        if size > MAX_STRING_BYTES:
            raise TooLarge(f"the request has a string of {size} bytes; the limit is {MAX_STRING_BYTES}")
        try:
            return str(self.take(size), "utf-8")
        except UnicodeDecodeError:
            raise Corrupt("the request has a string that is not UTF-8") from None

    def string(self) -> str:
        if (text := self.optional_string()) is None:
            raise Corrupt("the request has a null where a string must be")
        return text

    def blob(self) -> bytes:
        size = self._length(INT32)
        return b"" if size == -1 else self.take(size).tobytes()

    def optional_count(self) -> int | None:
        count = self._length(INT32)
        return None if count == -1 else self._admit(count)

    def count(self) -> int:
        return self._admit(self._length(INT32))

    def skip_tags(self) -> None:
        """No version that is served has a tagged field in its request."""
        if self._flexible and (tags := self._varint()):
            for _ in range(self._admit(tags)):
                self._varint()
                self.take(self._varint())

    def finish(self, *, spare_bytes: int = 0) -> None:
        if (left := len(self._frame) - self._at) > spare_bytes:
            raise Corrupt(f"the request goes on for {left} bytes past its end")

    def _admit(self, count: int) -> int:
        if not 0 <= count <= len(self._frame) - self._at:
            raise Corrupt(f"the request declares {count} items, which its bytes cannot hold")
        self._items_left -= count
        if self._items_left < 0:
            raise TooLarge(f"the request has more than {MAX_REQUEST_ITEMS} items")
        return count

    def _length(self, layout: Struct) -> int:
        length: int = self._varint() - 1 if self._flexible else self.unpack(layout)[0]
        return length

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 35, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Corrupt("the request has a number that does not end")


def pack_string(text: str) -> bytes:
    data = text.encode()
    return INT16.pack(len(data)) + data
