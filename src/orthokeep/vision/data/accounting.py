"""Saying which images and label files were not used, and why."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from orthokeep.errors import InputError, warn
from orthokeep.vision.data.directories import entries_in, in_natural_order, suffix_of
from orthokeep.vision.data.formats import kinds
from orthokeep.vision.data.images import OTHER_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, image_size

_PICTURES = SUFFIXES | OTHER_SUFFIXES


def files_under(root: Path, *, labels: bool = True) -> list[Path]:
    """Every picture, and every file that may hold labels. Hidden ones too."""
    wanted = _PICTURES | kinds.SUFFIXES if labels else _PICTURES
    return [Path(e) for e in entries_in(root, deep=True, hidden=True) if suffix_of(e) in wanted]


def without(files: Iterable[Path], used: Iterable[Path]) -> list[Path]:
    """The pictures and label files among them that were not `used`, under any path."""
    names = {*map(os.path.abspath, used)}
    by_name = {os.path.abspath(one): one for one in files}  # noqa: PTH100
    if not (left := [one for name, one in by_name.items() if name not in names and _counts(one)]):
        return []
    real = {*map(os.path.realpath, names)}
    return [
        one
        for name, one in {os.path.realpath(one): one for one in left}.items()
        if name not in real
    ]


def _counts(path: Path) -> bool:
    return path.suffix.lower() in _PICTURES or _kind_of(path) is not None


def _kind_of(path: Path) -> kinds.Kind | None:
    """An empty text file is YOLO's way to say that an image shows nothing."""
    if path.suffix.lower() == ".txt" and "labels" in path.parts[-3:-1] and not _size(path):
        return kinds.YOLO
    kind = kinds.kind_of(path)
    return None if kind in (kinds.UNKNOWN, kinds.CLASS_TABLE) else kind


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def warn_of_unused(
    root: Path, unused: Iterable[Path], of_images: str, source: object = None
) -> None:
    """In one warning. `of_images` is the reason for an image that has no fault of its own."""
    if summary := summary_of(root, unused, f"images {of_images}"):
        warn(f"{source or root}: skipped {summary}")


def summary_of(root: Path, files: Iterable[Path], of_images: str) -> str:
    reasons = defaultdict[str, list[Path]](list)
    for path in in_natural_order(files):
        shown = Path(os.path.relpath(path, root))
        if reason := _reason(path, shown, of_images):
            reasons[reason].append(shown)
    return "; ".join(f"{why}: {len(own):,}, such as {own[0]}" for why, own in reasons.items())


def _reason(path: Path, shown: Path, of_images: str) -> str | None:
    if not _counts(path):
        return None
    if any(part.startswith(".") and part != ".." for part in shown.parts):
        return "hidden files"
    if (suffix := path.suffix.lower()) in OTHER_SUFFIXES:
        return "pictures that must first be saved as JPEG or PNG"
    if suffix in SUFFIXES:
        return of_images if suffix in USUAL_SUFFIXES or _opens(path) else "images that do not open"
    kind = _kind_of(path)
    assert kind
    if kind.advice:
        return f"label files of {kind.name}, which is not read ({kind.advice})"
    return f"{kind.name} label files that fit no image, or none that needs them"


def _opens(path: Path) -> bool:
    try:
        image_size(path)
    except InputError:
        return False
    return True
