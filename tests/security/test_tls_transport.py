"""Under TLS, a connection's back-pressure and its limits on strangers work as they do without."""

import asyncio
import os
from contextlib import asynccontextmanager

import pytest
import uvloop

from plait.cli.init import init
from plait.runtime import tls_listener
from plait.runtime.system import SystemRuntime
from plait.runtime.tls import server_contexts

LARGE = 24 << 20  # far more than the kernel holds
LOOPS = pytest.mark.parametrize("run", [uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])


class End(asyncio.Protocol):
    def __init__(self):
        self.received, self.paused = bytearray(), False
        self.made, self.lost = asyncio.Event(), asyncio.Event()

    def connection_made(self, transport):
        self.transport = transport
        self.made.set()

    def data_received(self, data):
        self.received += data

    def pause_writing(self):
        self.paused = True

    def resume_writing(self):
        self.paused = False

    def connection_lost(self, error):
        self.lost.set()


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    init(folder := tmp_path_factory.mktemp("tls"))
    files = (str(folder / name) for name in ("server.pem", "server.key", "ca.pem"))
    contexts = server_contexts(*files)()
    return SystemRuntime(lambda: contexts.dialing, lambda: contexts.accepting)


@asynccontextmanager
async def pair(runtime):
    client, server = End(), End()
    listener = await runtime.listen("127.0.0.1", 0, lambda: server)
    try:
        async with asyncio.timeout(30):
            await runtime.connect("127.0.0.1", listener.port, client)
            await server.made.wait()
            yield client, server
    finally:
        listener.close()


@LOOPS
@pytest.mark.parametrize("upload", [False, True])
def test_what_the_other_end_has_not_read_is_counted(runtime, run, upload):
    async def main():
        async with pair(runtime) as ends:
            sender, receiver = ends if upload else reversed(ends)
            receiver.transport.pause_reading()
            data = os.urandom(LARGE)
            sender.transport.writelines([data[:10], memoryview(data)[10:]])
            await asyncio.sleep(0.05)
            assert sender.paused and sender.transport.get_write_buffer_size() > LARGE // 3
            sender.transport.close()
            receiver.transport.resume_reading()
            await receiver.lost.wait()
            await sender.lost.wait()
            assert receiver.received == data

    run(main())


@LOOPS
def test_an_abort_ends_both_sides_though_nothing_is_read(runtime, run):
    async def main():
        async with pair(runtime) as (client, server):
            client.transport.pause_reading()
            server.transport.write(bytes(LARGE))
            server.transport.abort()
            await server.lost.wait()
            assert server.transport.is_closing()
            client.transport.resume_reading()
            await client.lost.wait()
            assert len(client.received) < LARGE

    run(main())


def test_a_handshake_that_stalls_gives_way_or_runs_out_of_time(runtime, monkeypatch, caplog):
    monkeypatch.setattr(tls_listener, "MAX_HANDSHAKES", 2)

    async def stall(port, opening):
        transport, end = await asyncio.get_running_loop().create_connection(End, "127.0.0.1", port)
        transport.write(opening)
        await asyncio.sleep(0.02)
        return end

    async def main():
        listener = await runtime.listen("127.0.0.1", 0, End)
        async with asyncio.timeout(8):
            garbled = await stall(listener.port, b"\x16" + bytes(100))
            await garbled.lost.wait()
            oldest, newer = [await stall(listener.port, opening) for opening in (b"\x16", b"")]
            monkeypatch.setattr(tls_listener, "HANDSHAKE_SECONDS", 0.2)
            late = await stall(listener.port, b"\x16")
            await oldest.lost.wait()
            await late.lost.wait()
            assert not newer.lost.is_set()
            listener.close()
            await newer.lost.wait()

    uvloop.run(main())
    assert "no TLS handshake with 127.0.0.1: wrong version number" in caplog.text
