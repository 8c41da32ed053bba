"""Reading text, and writing files so that a failure leaves the old file as it was."""

import itertools
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO, TextIOWrapper
from pathlib import Path

from filelock import FileLock, Timeout

from orthokeep.errors import InputError, WriteError

StrPath = str | os.PathLike[str]

LARGEST_FILE = 10**9  # bytes, of labels or a table
LARGEST_SETTINGS = 10**7  # of YAML or TOML, whose parsers are slow

_POINTER, _POINTER_SIZES = b"version https://git-lfs.github.com/spec/", range(120, 1024)
_encodings = ["utf-8"]  # The last is in use, in all threads.


def sized(path: Path, most: int = LARGEST_FILE) -> Path:
    """Refuse a file before it is read."""
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if (size := path.stat().st_size) > most:
        raise InputError(f"{path}: has {size:,} bytes, and the limit is {most:,}")
    return fetched(path)


def fetched(path: Path) -> Path:
    """Refuse the few lines that a clone has in a file's place until Git LFS has fetched it."""
    with suppress(OSError):
        if path.stat().st_size in _POINTER_SIZES and path.read_bytes().startswith(_POINTER):
            raise InputError(f"{path}: is a Git LFS pointer, and not the file; run `git lfs pull`")
    return path


def read_text(path: Path, most: int = LARGEST_FILE) -> str:
    """Of a format that is always UTF-8."""
    try:
        return sized(path, most).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


@contextmanager
def text_encoding(name: str) -> Iterator[None]:
    """Within the block, labels and tables are read in this encoding, such as cp1252 or gbk.

    A file that names its own, as with a byte order mark, is still read in that.
    """
    try:
        TextIOWrapper(BytesIO(), name)
    except LookupError:
        raise InputError(f"no text encoding is named {name!r}; try cp1252 or gbk") from None
    _encodings.append(name)
    try:
        yield
    finally:
        _encodings.pop()


def read_data(path: Path, most: int = LARGEST_FILE, declared: str = "") -> str:
    """The text of labels or a table, which a user's tool may have saved in any encoding."""
    content = sized(path, most).read_bytes()
    marked = json.detect_encoding(content)
    encoding = (declared or _encodings[-1]) if marked == "utf-8" else marked
    try:
        return TextIOWrapper(BytesIO(content), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path}: not {encoding.upper()} text; name its encoding, as with --encoding cp1252, "
            "or save it as UTF-8"
        ) from error


def check_writable(path: Path) -> None:
    """Refuse a destination now, rather than after the work that fills it."""
    if path.is_dir():
        raise InputError(f"{path}: is a folder; give a file name")
    _check_parent(path)


def _check_parent(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: cannot write into {folder}")


def check_apart(outputs: Iterable[Path], inputs: Iterable[StrPath | None]) -> None:
    """Refuse to write over an input, under whichever name."""
    for output, given in itertools.product(outputs, [Path(one) for one in inputs if one]):
        both_exist = output.exists() and given.exists()
        if output.samefile(given) if both_exist else output.resolve() == given.resolve():
            what = "is read or written too" if output == given else f"is the same as {given}"
            raise InputError(f"{output}: {what}; choose another place for this output")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block succeeds.

    It gets the old file's mode. Of a link, it replaces the target.
    """
    check_writable(target := path.resolve() if path.is_symlink() else path)
    folder = target.with_name(f"{_scratch_name(target)}{uuid.uuid4().hex}")
    temporary = folder / path.name
    with _scratch(folder, path):
        yield temporary
        _flush(temporary)
        _take_mode(temporary, target)
        temporary.replace(target)
        sync_folder(target.parent)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """The same for a folder. Whatever else the old one holds is moved into the new one."""
    path = path.resolve()
    _check_parent(path)
    temporary = path.with_name(f"{_scratch_name(path)}{uuid.uuid4().hex}")
    with _scratch(temporary, path):
        restore_folder(path)
        yield temporary
        for one in temporary.rglob("*"):
            if one.is_file():
                _flush(one)
            _take_mode(one, path / one.relative_to(temporary))
        sync_folder(temporary)
        _take_mode(temporary, path)
        if path.exists():
            path.rename(_set_aside(path))
        temporary.rename(path)
        sync_folder(path.parent)
        restore_folder(path)


@contextmanager
def _scratch(folder: Path, destination: Path) -> Iterator[None]:
    """Only its owner may look into it, since what it is to replace may be private."""
    try:
        folder.mkdir(0o700 if destination.exists() else 0o777, parents=True)
        yield
    except OSError as error:
        raise WriteError(f"{destination}: cannot write: {error.strerror or error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _take_mode(new: Path, old: Path) -> None:
    if old.exists():
        shutil.copymode(old, new)


def restore_folder(path: Path) -> None:
    """Finish or take back the replacing of a folder, whose writer may have been killed."""
    if not (old := _set_aside(path := path.resolve())).is_dir():
        return
    if not path.exists():
        old.rename(path)
        return
    with suppress(FileNotFoundError):  # Another process is doing the same.
        for one in [*old.iterdir()]:
            if not os.path.lexists(path / one.name):
                one.rename(path / one.name)
        shutil.rmtree(old)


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
    path = path.resolve() if path.is_dir() or path.is_symlink() else path  # "." has no name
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
