import struct
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.partitioner import murmur2

import plait
from plait.client.partitioner import partitions_for
from plait.cluster.messages import PeerCall, Replicate
from plait.wire import messages, native
from plait.wire.address import Address
from plait.wire.frames import MAX_FRAME_BYTES, FrameSplitter


@given(st.lists(st.binary(max_size=40)), st.lists(st.integers(1, 30), min_size=1))
def test_frames_survive_any_splitting(frames, steps):
    stream = b"".join(struct.pack(">I", len(frame)) + frame for frame in frames)
    splitter, found, turn = FrameSplitter(), [], 0
    while stream:
        step = steps[turn % len(steps)]
        found += splitter.feed(stream[:step])
        stream, turn = stream[step:], turn + 1
    assert found == frames
    assert splitter.held_bytes == 0


@pytest.mark.parametrize("size", [0, 1, 255, 256, 70_000])
def test_a_request_may_be_followed_by_the_bytes_of_its_last_field(size):
    data = b"x" * size
    head = native.encode_head(Replicate(1, 2, 3, [4], native.LATER), size)
    [frame] = FrameSplitter().feed(bytes(head) + data)
    assert native.decode_request(native.VERSION, frame, PeerCall) == Replicate(1, 2, 3, [4], memoryview(data))


def test_an_oversized_frame_is_refused_at_its_length():
    with pytest.raises(plait.TooLarge):
        FrameSplitter().feed(struct.pack(">I", MAX_FRAME_BYTES + 1))


REQUESTS = [
    messages.Append([messages.OutgoingBatch(1, 2, memoryview(b"data"), 3, 4)]),
    messages.Read(["a", "b"], messages.Cursor("log", 1, None, 2), 3),
    messages.ConfigureTopic("a", {"ms": 5}),
]


@pytest.mark.parametrize("request_", REQUESTS)
def test_requests_round_trip(request_):
    assert native.decode_request(0, memoryview(native.encode_request(1, request_))[4:]) == request_


@settings(max_examples=1000)
@given(st.sampled_from(REQUESTS), st.integers(10, 50), st.binary(max_size=8), st.integers(0, 8))
def test_a_mangled_request_is_refused_or_well_typed(request_, at, junk, removed):
    frame = native.encode_request(1, request_)[4:]
    frame[at : at + removed] = junk
    with suppress(plait.Invalid):
        assert isinstance(native.decode_request(0, memoryview(frame)), messages.Request)


def test_errors_keep_their_details_across_the_wire():
    frame = memoryview(native.encode_reply(1, plait.Conflict("no", 17)))[4:]
    error = native.decode_reply(messages.Tail(), frame)
    assert (type(error), str(error), error.next_offset) == (plait.Conflict, "no", 17)


@given(st.lists(st.binary(max_size=23)), st.integers(1, 10_000))
def test_keys_map_to_partitions_as_in_kafka(keys, partitions):
    assert partitions_for(keys, partitions) == [(murmur2(key) & 0x7FFFFFFF) % partitions for key in keys]


def test_lanes_do_not_carry_into_each_other():
    keys = [bytes([255]) * 8, bytes(8), bytes([255, 254]) * 4]
    assert partitions_for(keys, 1 << 31) == [murmur2(key) & 0x7FFFFFFF for key in keys]


@pytest.mark.parametrize("text", ["host:1", "[::1]:9092"])
def test_addresses_round_trip(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize("text", ["", "host", ":1", "host:", "host:65536", "host:-1", "http://host:1"])
def test_a_bad_address_is_refused(text):
    with pytest.raises(plait.Invalid, match="HOST:PORT"):
        Address.parse(text)


def test_a_server_that_does_not_know_a_call_is_said_to_be_older():
    class Known(messages.Call):
        pass

    class Only(Known):
        pass

    class Other(Known):
        pass

    with pytest.raises(plait.Invalid) as refusal:
        native.decode_call(msgspec.msgpack.encode(messages.Tail()), Known)
    reply = native.decode_answer(
        messages.Tail(), msgspec.msgpack.encode(messages.Failure.of(refusal.value)), failed=True
    )
    assert "does not know the call Tail; if its release is older" in str(reply)
