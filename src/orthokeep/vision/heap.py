"""When freed memory goes back to the system."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_GROWTH = 300 * 10**6  # bytes
# glibc's numbers for the sizes from which it trims the heap, and maps a block by itself. With each,
# the largest value that it chooses when left alone.
_THRESHOLDS = {-1: 64 * 2**20, -3: 32 * 2**20}
_NEVER = 2**31 - 1


def trim() -> None:
    """Give back what has been freed between blocks that are still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class HeapTrimmer:
    """Keeps images of many sizes from taking a gigabyte of RAM that nothing uses.

    For each new size, oneDNN keeps small records of its convolutions. They land between the large
    tensors, so glibc can neither reuse the gaps for the next size nor give them back by itself.
    """

    def __init__(self) -> None:
        self._resident = _resident_bytes()

    def trim_if_grown(self) -> None:
        """Not each time, since the pages that are given back are slow to get again."""
        if _resident_bytes() > self._resident + _GROWTH:
            trim()
            self._resident = _resident_bytes()


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """A training step frees large tensors that the next one needs again.

    glibc would hand them back each time, and getting the pages again takes a fifth of the step.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    library = ctypes.CDLL(None)
    for setting in _THRESHOLDS:
        library.mallopt(setting, _NEVER)
    try:
        yield
    finally:
        for setting, usual in _THRESHOLDS.items():
            library.mallopt(setting, usual)
        library.malloc_trim(0)


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
