"""A Kafka client that sends exactly what a test tells it to. kafka-python's classes are its codec."""

import socket
import struct

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from kafka.protocol import admin, consumer, metadata, producer, sasl

from plait.wire.address import Address
from plait.wire.batch import HEADER_BYTES, read_header, write_header

CLASSES = vars(admin) | vars(consumer) | vars(metadata) | vars(producer) | vars(sasl)
FOR_EVER_MS = 600_000  # a fetch that waits this out fails its test


def batch(*values, producer=-1, epoch=0, sequence=0, timestamps=None):
    if producer == -1:
        epoch = sequence = -1
    builder = DefaultRecordBatchBuilder(2, 0, 0, producer, epoch, sequence, 1 << 30)
    for offset, value in enumerate(values):
        builder.append(offset, timestamps[offset] if timestamps else 1000, None, value, [])
    return bytes(builder.build())


def altered(data, body=None, **fields):
    """The batch with another body or other header fields, under a CRC that fits."""
    changed = bytearray(data if body is None else data[:HEADER_BYTES] + body)
    header = read_header(changed)
    for name, value in {"length": len(changed) - 12, **fields}.items():
        setattr(header, name, value)
    write_header(changed, header)
    return bytes(changed)


def batches_in(data):
    records = MemoryRecords(bytes(data))
    return list(iter(records.next_batch, None))


def values_in(data):
    return [record.value for found in batches_in(data) if not found.is_control_batch for record in found]


def produce_request(topic, *batches, acks=-1, version=8, **fields):
    """Batch n goes to partition n."""
    topics = [(topic, list(enumerate(batches)))]
    return producer.ProduceRequest(version=version, acks=acks, timeout_ms=1000, topic_data=topics, **fields)


def fetch_request(topic, *offsets, epoch=-1, partition_max_bytes=1 << 20, version=11, **fields):
    """Offset n is that of partition n."""
    kind = consumer.FetchRequest.FetchTopic
    partitions = [
        kind.FetchPartition(
            partition=index,
            current_leader_epoch=epoch,
            fetch_offset=offset,
            partition_max_bytes=partition_max_bytes,
        )
        for index, offset in enumerate(offsets)
    ]
    fields = {"max_wait_ms": 0, "min_bytes": 1, **fields}
    return consumer.FetchRequest(version=version, topics=[kind(topic=topic, partitions=partitions)], **fields)


def metadata_request(*names, create=False, version=12):
    topics = [metadata.MetadataRequest.MetadataRequestTopic(name=name) for name in names]
    return metadata.MetadataRequest(version=version, topics=topics, allow_auto_topic_creation=create)


def offsets_request(topic, timestamp, epoch=-1, version=7):
    kind = consumer.ListOffsetsRequest.ListOffsetsTopic
    query = kind.ListOffsetsPartition(partition_index=0, current_leader_epoch=epoch, timestamp=timestamp)
    return consumer.ListOffsetsRequest(version=version, topics=[kind(name=topic, partitions=[query])])


def epoch_request(topic, epoch, current=-1, version=4):
    return consumer.OffsetForLeaderEpochRequest(version=version, topics=[(topic, [(0, current, epoch)])])


def create_request(name, partitions=1, replicas=1, assignments=(), settings=None, version=4, **fields):
    topic = (name, partitions, replicas, list(assignments), list((settings or {}).items()))
    return admin.CreateTopicsRequest(version=version, topics=[topic], **fields)


def encode(request, correlation=0):
    """The request's frame, without its length."""
    request.with_header(correlation_id=correlation, client_id="test")
    return bytes(request.encode(header=True))


def framed(frame):
    return struct.pack(">i", len(frame)) + frame


class RawClient:
    def __init__(self, address):
        self.socket = socket.create_connection(Address.parse(address), timeout=30)
        self._file = self.socket.makefile("rb")
        self._correlation = 0
        self._unanswered = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, *requests):
        """All in one write."""
        frames = []
        for request in requests:
            self._correlation += 1
            frames.append(framed(encode(request, self._correlation)))
            if request.expect_response():
                self._unanswered.append((self._correlation, request))
        self.socket.sendall(b"".join(frames))

    def read_frame(self):
        """None if the server has closed the connection."""
        try:
            length = self._file.read(4)
        except ConnectionResetError:
            return None
        return self._file.read(int.from_bytes(length)) if length else None

    def receive(self):
        correlation, request = self._unanswered.pop(0)
        kind = CLASSES[request.name.replace("Request", "Response")]
        frame = self.read_frame()
        assert frame is not None, "the server closed the connection"
        reply = kind.decode(frame, version=request.version, header=True)
        assert reply.header.correlation_id == correlation
        return reply

    def call(self, request):
        self.send(request)
        return self.receive()

    def produce(self, topic, data, **options):
        return self.call(produce_request(topic, data, **options)).responses[0].partition_responses[0]

    def fetch(self, topic, offset, **options):
        return self.call(fetch_request(topic, offset, **options)).responses[0].partitions[0]

    def offset(self, topic, timestamp, **options):
        return self.call(offsets_request(topic, timestamp, **options)).topics[0].partitions[0]

    def describe(self, topic, **options):
        return self.call(metadata_request(topic, **options)).topics[0]
