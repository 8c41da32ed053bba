"""Reading text, and writing files so that a failure leaves the old file as it was."""

import itertools
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from orthokeep.errors import InputError

StrPath = str | os.PathLike[str]

LARGEST_FILE = 10**9  # bytes, of labels or a table
LARGEST_SETTINGS = 10**7  # of YAML or TOML, whose parsers are slow


def sized(path: Path, most: int = LARGEST_FILE) -> Path:
    """Refuse a file before it is read."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if (size := path.stat().st_size) > most:
        raise InputError(f"{path}: has {size:,} bytes, and the limit is {most:,}")
    return path


def read_text(path: Path, most: int = LARGEST_FILE) -> str:
    try:
        return sized(path, most).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def check_writable(path: Path) -> None:
    """Refuse a destination now, rather than after the work that fills it."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot write into {folder}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds."""
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = path.with_name(f"{_scratch_name(path)}{uuid.uuid4().hex}")
    temporary = folder / path.name
    try:
        folder.mkdir()
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _scratch_name(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of `path`. The system frees the lock if the process dies."""
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{path}: another orthokeep is writing it") from error
    try:
        for left in path.parent.glob(f"{_scratch_name(path)}*"):  # by a writer that was killed
            shutil.rmtree(left, ignore_errors=True)
        yield
    finally:
        lock.release()


def beside(path: Path) -> Path:
    """A free name for the next version of a file: belt-1, belt-2 and so on."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
