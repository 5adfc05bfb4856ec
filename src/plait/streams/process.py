"""A worker's process, as `plait run` starts it. Its input has its orders, and ends when it should."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
import time

import plait
from plait.streams.launching import STOP_SECONDS, STOP_SIGNALS, work

# After each call of Polars, a stage waits this long for the interpreter if another is in a user's function.
SWITCH_SECONDS = 0.0005


def main() -> None:
    logging.basicConfig(format="plait: %(message)s")
    orders = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the job's code must not read it
    data = orders.read(size := int.from_bytes(orders.read(8)))
    if not 0 < size == len(data):  # the launcher has ended already
        return
    stopping = []

    def watch() -> None:
        os.read(orders.fileno(), 1)
        stopping.append(True)
        time.sleep(STOP_SECONDS)  # the server may be out of reach
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher gets it too, and decides
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # Python drops its handlers as it ends
    threading.Thread(target=watch, daemon=True).start()
    gc.freeze()  # or else an epoch with many keys or lists has every imported module searched many times
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        work(data, lambda: bool(stopping))
    except plait.Error:
        if not stopping:  # or else it is of an epoch that was cut short
            raise
    sys.stdout.flush()


if __name__ == "__main__":
    main()
