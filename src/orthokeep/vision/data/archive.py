"""A data set that is still in its ZIP file."""

import atexit
import shutil
import tempfile
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from orthokeep.errors import InputError

_MOST_FILES, _MOST_BYTES = 2 * 10**6, 10**11


def unpacked(path: Path) -> Path:
    """A temporary folder of the same name, so that messages still name the file."""
    return _unpacked(path.absolute(), path.stat().st_mtime_ns)


@cache
def _unpacked(path: Path, _changed: int) -> Path:
    scratch = tempfile.mkdtemp(prefix="orthokeep-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (root := Path(scratch, path.name)).mkdir()
    try:
        with ZipFile(path) as archive:
            members = [one for one in archive.infolist() if not one.filename.startswith("__MACOSX")]
            size = sum(member.file_size for member in members)
            most = min(_MOST_BYTES, shutil.disk_usage(scratch).free)
            if len(members) > _MOST_FILES or size > most:
                raise ValueError(
                    f"it has {len(members):,} files of {size:,} bytes, and there is room for "
                    f"{_MOST_FILES:,} of {most:,}"
                )
            for member in members:
                with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
                    member.filename = member.filename.encode("cp437").decode()
                member.filename = member.filename.replace("\\", "/")
                archive.extract(member, root)
    except (BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise InputError(f"{path}: cannot be unpacked: {error}") from error
    inside = [one for one in root.iterdir() if not one.name.startswith(".")]
    return inside[0] if len(inside) == 1 and _wraps(inside[0]) else root


def _wraps(folder: Path) -> bool:
    """Or else it is one class's folder of images."""
    return folder.is_dir() and any(
        one.is_dir() or one.suffix.lower() in (".xml", ".txt", ".json", ".csv")
        for one in folder.iterdir()
    )
