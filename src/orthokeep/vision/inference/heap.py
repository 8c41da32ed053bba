"""Giving freed memory back to the system."""

import ctypes
import platform

import psutil

_GROWTH = 300 * 10**6  # bytes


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
            if platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)
            self._resident = _resident_bytes()


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
