"""Finding files in folders, which may hold links and may change meanwhile."""

import os
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import Path

from orthokeep.errors import warn

_DIGITS = re.compile(r"\d+")
_NEVER_DATA = ("._", ".git", "__MACOSX")  # what macOS and git keep beside the real files


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort so that frame9 comes before frame10."""
    return sorted(paths, key=lambda path: _DIGITS.sub(lambda n: n[0].zfill(20), str(path)))


def files_in(folder: Path, suffixes: Collection[str], *, deep: bool = False) -> list[Path]:
    """The files with one of `suffixes` in any letter case, without hidden ones."""
    return in_natural_order(
        Path(entry) for entry in entries_in(folder, deep=deep) if suffix_of(entry) in suffixes
    )


def shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    """How many of their first parts two paths have in common."""
    return len([*takewhile(bool, map(eq, first, second))])


def subfolders(folder: Path) -> list[Path]:
    """Without hidden ones, and without a link that leads back up."""
    return sorted(Path(one) for one in _listed(folder, hidden=False) if _is_below(one, folder))


def suffix_of(entry: os.DirEntry[str]) -> str:
    """Empty for a folder."""
    return "" if _is_folder(entry) else os.path.splitext(entry.name)[1].lower()  # noqa: PTH122


def entries_in(folder: Path, *, deep: bool, hidden: bool = False) -> Iterator[os.DirEntry[str]]:
    """Files and folders. Links are followed last, and only to folders that are new."""
    waiting, seen = deque([folder]), set[Path]()
    while waiting:
        if (real := (current := waiting.popleft()).resolve()) in seen:
            continue
        seen.add(real)
        for entry in _listed(current, hidden):
            yield entry
            if deep and _is_below(entry, folder):
                (waiting.append if entry.is_symlink() else waiting.appendleft)(Path(entry))


def _listed(folder: Path, hidden: bool) -> list[os.DirEntry[str]]:
    left_out = _NEVER_DATA if hidden else (".", *_NEVER_DATA)
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(left_out)]
    except PermissionError:
        warn(f"{folder}: skipped, since there is no permission to list it")
    except (FileNotFoundError, NotADirectoryError):
        pass
    return []


def _is_below(entry: os.DirEntry[str], folder: Path) -> bool:
    leads_up = entry.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(entry))
    return _is_folder(entry) and not leads_up


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # a link to itself
        return entry.is_dir()
    return False
