"""Arrays that wait on disk, so that they take no RAM."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any
from weakref import finalize

import numpy as np
from numpy.typing import NDArray


class Spool:
    """Its file has no name, so it goes with this object, or with a process that is killed."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile(buffering=0)  # noqa: SIM115
        finalize(self, file.close)
        return file

    def put(self, arrays: Sequence[NDArray[Any]]) -> Callable[[], list[NDArray[Any]]]:
        """Returns what reads them back."""
        with self._appending() as start:
            for array in arrays:
                np.save(self._file, np.asarray(array, order="C"))
        return partial(self._read, start, len(arrays))

    def put_bytes(self, content: bytes) -> Callable[[], bytes]:
        with self._appending() as start:
            np.frombuffer(content, np.uint8).tofile(self._file)
        return partial(self._read_bytes, start, len(content))

    @contextmanager
    def _appending(self) -> Iterator[int]:
        try:
            yield self._file.seek(0, os.SEEK_END)
        except OSError as error:
            raise OSError(
                f"{gettempdir()}: is full ({error}); set TMPDIR to a roomier folder"
            ) from error

    def _read(self, start: int, count: int) -> list[NDArray[Any]]:
        self._file.seek(start)
        return [np.load(self._file) for _ in range(count)]

    def _read_bytes(self, start: int, count: int) -> bytes:
        self._file.seek(start)
        return self._file.read(count)
