"""A worker's process, as `plait run` starts it. Its input has its orders, and ends when it should."""

import logging
import os
import signal
import sys
import threading
import time

from plait.streams.launching import STOP_SECONDS, work


def main() -> None:
    logging.basicConfig(format="plait: %(message)s")
    orders = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the job's code must not read it
    data = orders.read(int.from_bytes(orders.read(8)))
    stopping = []

    def watch() -> None:
        os.read(orders.fileno(), 1)
        stopping.append(True)
        time.sleep(STOP_SECONDS)  # the server may be out of reach
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets it too, and decides
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    threading.Thread(target=watch, daemon=True).start()
    work(data, lambda: bool(stopping))
    sys.stdout.flush()


if __name__ == "__main__":
    main()
