"""moto's S3 server, and a relay that can cut connections. Both stay on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

from tests.servers import wait_until

# No library may look for real credentials, or ask a metadata address for them.
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}

# moto disposes of an object while another thread still reads it, so it gets one request at a time.
_MOTO = """
import io, threading
from moto.server import DomainDispatcherApplication, create_backend_app
from moto.s3.exceptions import AccessDeniedByLock
from moto.s3.models import S3Backend
from werkzeug.serving import make_server
delete = S3Backend.delete_object
def delete_unless_kept(backend, bucket, key, *arguments, **options):  # as a bucket's policy may have it
    if key.endswith(".kept"):
        raise AccessDeniedByLock()
    return delete(backend, bucket, key, *arguments, **options)
S3Backend.delete_object = delete_unless_kept
moto, turn = DomainDispatcherApplication(create_backend_app), threading.Lock()
def app(request, respond):
    if "SQS" in request.get("HTTP_X_AMZ_TARGET", ""):  # a long poll
        return moto(request, respond)
    size = int(request.get("CONTENT_LENGTH") or 0)
    if len(body := request["wsgi.input"].read(size)) < size:  # its writer was killed
        return respond("400 Bad Request", []) and []
    request["wsgi.input"] = io.BytesIO(body)
    with turn:
        return list(moto(request, respond))
server = make_server("127.0.0.1", 0, app, threaded=True)
print("port", server.server_port, flush=True)
server.serve_forever()
"""


class Moto:
    def __init__(self, folder):
        self._output = folder / "moto.log"

    def __enter__(self):
        with self._output.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MOTO], stdout=output, stderr=output, env=os.environ | OFFLINE
            )

        def port():
            assert self._process.poll() is None, self._output.read_text()
            return re.search(r"port (\d+)", self._output.read_text())

        self.url = f"http://127.0.0.1:{wait_until(port, 60)[1]}"
        self.options = {"endpoint_url": self.url, "key": "dummy-key", "secret": "dummy-secret"}
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def requests(self):
        """As the server counts them."""
        return self._output.read_text().count(" HTTP/1.1")


class Relay:
    """Passes connections on to a server, except while it is cut."""

    def __init__(self, address):
        host, port = address.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = []
        self._lock = threading.Lock()
        self._is_cut = False
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        with self._lock:
            self._is_cut = True
            for each in self._sockets:
                _close(each)
            self._sockets = []

    def heal(self):
        self._is_cut = False

    @contextmanager
    def silent(self):
        """Connections stay open, but nothing passes."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                with self._lock:
                    try:
                        if self._is_cut:
                            raise ConnectionRefusedError
                        far = socket.create_connection(self._target)
                    except OSError:
                        near.close()
                        continue
                    self._sockets += [near, far]
                    for pair in ((near, far), (far, near)):
                        pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self._flowing.wait()
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def _close(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
