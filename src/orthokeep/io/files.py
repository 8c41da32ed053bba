"""Reading text, and writing files so that a failure leaves the old file as it was."""

import itertools
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    _check_parent(path)


def _check_parent(path: Path) -> None:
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
        _flush(temporary)
        temporary.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """The same for a folder. Files of the old one that the block does not write are kept."""
    path = path.resolve()
    _check_parent(path)
    temporary, old = path.with_name(f"{_scratch_name(path)}{uuid.uuid4().hex}"), _set_aside(path)
    try:
        temporary.mkdir(parents=True)
        yield temporary
        written = {one.name for one in temporary.iterdir()}
        for one in temporary.rglob("*"):
            if one.is_file():
                _flush(one)
        if path.exists():
            shutil.copytree(
                path,
                temporary,
                symlinks=True,
                ignore=lambda folder, _: written if Path(folder) == path else (),
                dirs_exist_ok=True,
            )
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        sync_folder(temporary)
        temporary.rename(path)
        sync_folder(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def restore_folder(path: Path) -> None:
    """Put back a folder whose writer was killed just as it had set the old one aside."""
    if not path.exists() and _set_aside(path).is_dir():
        _set_aside(path).rename(path)


def _set_aside(path: Path) -> Path:
    """Where a folder lies for the moment in which it is replaced."""
    return path.parent / f".{path.name}.replaced"


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make a renaming in it outlast a power cut. Windows and some network drives cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _scratch_name(path: Path) -> str:
    return f".partial-{zlib.crc32(os.fsencode(path.name)):08x}-"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of `path`. The system frees the lock if the process dies."""
    path = path.resolve() if path.is_dir() else path  # "." has no name
    _check_parent(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{path}: another orthokeep is writing it") from error
    try:
        restore_folder(path)
        for left in path.parent.glob(f"{_scratch_name(path)}*"):  # by a writer that was killed
            shutil.rmtree(left, ignore_errors=True)
        yield
    finally:
        lock.release()


def beside(path: Path) -> Path:
    """A free name for the next version of a file: belt-1, belt-2 and so on."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
    return next(name for name in names if not name.exists())
