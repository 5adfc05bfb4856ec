"""Reads an ordered view for a Kafka consumer: makes each stored batch one of the view's own."""

from collections.abc import Iterator

from msgspec.structs import replace

from plait.log.ordered_reads import OrderedReader
from plait.log.views import View
from plait.wire import records
from plait.wire.batch import NO_PRODUCER, TRANSACTIONAL, empty_batch, read_header, write_header
from plait.wire.kafka.fetch import NO_EPOCH
from plait.wire.messages import Cursor, Page, Span

TOPIC_HEADER = "plait.topic"
LABELLED_BATCH_BYTES = 2 << 20


async def read_view(
    reader: OrderedReader, view: View, cursor: Cursor, max_bytes: int
) -> list[memoryview] | None:
    """Batches from the cursor on, the first whatever its size. None if an open transaction is in the way."""
    page = await reader.page(view.topics, cursor)
    if page is None:
        return None
    batches: list[memoryview] = []
    for span, stored in _parts(page):
        batch = _restamped(span, stored) if view.topics else _labelled(span, stored)
        if batches and len(batch) > max_bytes:
            return batches
        batches.append(batch)
        max_bytes -= len(batch)
        if read_header(batch).end_offset < span.position + span.stop:
            return batches
    if not batches or read_header(batches[-1]).end_offset < page.next.position:
        batches.append(empty_batch(page.next.position))
    return batches


def _parts(page: Page) -> Iterator[tuple[Span, memoryview]]:
    at = 0
    for span in page.spans:
        yield span, page.data[at : at + span.size]
        at += span.size


def _restamped(span: Span, stored: memoryview) -> memoryview:
    """The consumer itself skips the records below its offset, and none from there on has been trimmed."""
    header, batch = read_header(stored), bytearray(stored)
    plain = replace(
        header,
        base_offset=span.position,
        leader_epoch=NO_EPOCH,
        attributes=header.attributes & ~TRANSACTIONAL,
        producer=NO_PRODUCER,
        producer_epoch=-1,
        sequence=-1,
    )
    write_header(batch, plain)
    return memoryview(batch)


def _labelled(span: Span, stored: memoryview) -> memoryview:
    base, label = read_header(stored).base_offset, [(TOPIC_HEADER, span.topic.encode())]
    builder = records.new_builder()
    empty, stop = True, span.stop
    for record in records.records(records.uncompressed(stored)):
        if span.skip <= (number := record.offset - base) < span.stop:
            builder.append(
                number, records.timestamp_of(record), record.key, record.value, record.headers + label
            )
            empty = False
            if builder.size() >= LABELLED_BATCH_BYTES:  # the next fetch goes on within the stored batch
                stop = number + 1
                break
    if empty:
        return empty_batch(span.position + span.stop)
    batch = builder.build()
    header = replace(read_header(batch), base_offset=span.position, last_offset_delta=stop - 1)
    write_header(batch, header)
    return memoryview(batch)
