"""HOST:PORT, as users type it."""

from typing import NamedTuple

from plait.errors import Invalid

DEFAULT_ADDRESS = "127.0.0.1:9092"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        if not host or "/" in host or not (port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16):
            raise Invalid(f"{text!r} is not an address; write HOST:PORT, as in {DEFAULT_ADDRESS}")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
