"""Has glibc's heap follow what a process needs now, and not the most that each thread has ever needed."""

import ctypes
import platform
import threading
import time

TRIM_SECONDS = 10.0  # in between, freed memory is reused without a page fault
_M_ARENA_MAX = -8  # in malloc.h


def keep_heap_small() -> None:
    """Only for a process of our own, before its threads start."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        threading.Thread(target=_trim, args=(libc,), name="plait-heap", daemon=True).start()


def _trim(libc: ctypes.CDLL) -> None:
    """By itself glibc gives back only the end of the heap, which one small block can hold in place."""
    while True:
        time.sleep(TRIM_SECONDS)
        libc.malloc_trim(ctypes.c_size_t(0))
