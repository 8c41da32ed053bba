"""Arrays that wait on disk, so that they take no RAM."""

import os
from collections.abc import Callable, Sequence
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
        start = self._file.seek(0, os.SEEK_END)
        try:
            for array in arrays:
                np.save(self._file, np.asarray(array, order="C"))
        except OSError as error:
            raise OSError(
                f"{gettempdir()}: is full ({error}); set TMPDIR to a roomier folder"
            ) from error
        return partial(self._read, start, len(arrays))

    def _read(self, start: int, count: int) -> list[NDArray[Any]]:
        self._file.seek(start)
        return [np.load(self._file) for _ in range(count)]
