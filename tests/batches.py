"""Record batches, good and bad, made with kafka-python so that they do not depend on Plait's builder."""

from kafka.record.default_records import DefaultRecordBatchBuilder
from msgspec.structs import replace

from plait.wire.batch import HEADER_BYTES, read_header, write_header


def batch(*values, producer=-1, sequence=-1):
    builder = DefaultRecordBatchBuilder(2, 0, False, producer, -1 if producer < 0 else 0, sequence, 1 << 30)
    for offset, value in enumerate(values):
        builder.append(offset, 1000 + offset, b"key", value, [("name", b"header")])
    return bytes(builder.build())


def altered(original, body=None, **fields):
    """The batch with other fields or another body, and a length and CRC to match."""
    data = bytearray(original[:HEADER_BYTES] + (original[HEADER_BYTES:] if body is None else body))
    write_header(data, replace(read_header(data), **{"length": len(data) - 12, **fields}))
    return bytes(data)
