"""Kafka's framing, which Plait's own calls share: each message follows its length."""

import struct

from plait.errors import TooLarge

MAX_FRAME_BYTES = 32 << 20
LENGTH = struct.Struct(">I")


class FrameSplitter:
    """Cuts a byte stream into frames. It holds only what has arrived, whatever a length claims."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self.held_bytes = 0
        self._needed = LENGTH.size

    @property
    def partial_frame_bytes(self) -> int:
        """The full size of the frame that has begun to arrive, or 0."""
        return self._needed if self.held_bytes else 0

    def feed(self, data: bytes) -> list[memoryview]:
        """The frames that `data` completes, without their lengths."""
        if self.held_bytes:
            self._pieces.append(data)
            self.held_bytes += len(data)
            if self.held_bytes < self._needed:
                return []
            data = b"".join(self._pieces)
        view = memoryview(data)
        frames = []
        at, end = 0, len(data)
        self._needed = LENGTH.size
        while end - at >= LENGTH.size:
            size = LENGTH.unpack_from(data, at)[0]
            if size > MAX_FRAME_BYTES:
                raise TooLarge(f"a frame declares {size} bytes; the limit is {MAX_FRAME_BYTES}")
            start = at + LENGTH.size
            if start + size > end:
                self._needed += size
                break
            at = start + size
            frames.append(view[start:at])
        self.held_bytes = end - at
        # A short rest is copied so that it does not keep the whole frames before it alive.
        self._pieces = [bytes(view[at:]) if self.held_bytes < at else view[at:]] if self.held_bytes else []
        return frames
