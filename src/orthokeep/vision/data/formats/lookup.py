"""Finding the images that a label file names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath

from orthokeep.errors import InputError
from orthokeep.vision.data.directories import shared_start
from orthokeep.vision.data.images import images_in
from orthokeep.vision.data.sample import Box, Label, spelling, unescaped

_ANY_IMAGES = {"", "..", "data", "image", "images", "img", "imgs", "jpegimages", "photos"}


@dataclass
class Listed:
    """One image of a file that labels many."""

    names: Sequence[str]  # by which its file may go, the likeliest first
    size: tuple[float, float] | None = None
    objects: list[Label] = field(default_factory=list)
    crowds: list[tuple[str, Box]] = field(default_factory=list)
    refuted: list[Box] = field(default_factory=list)
    unit: float | None = None  # see `labelled`
    split: str = ""  # in a file that has several


class ImageLookup:
    """It looks in the likely `folders`, and then anywhere in `root`."""

    def __init__(self, root: Path, folders: Sequence[Path]) -> None:
        self.root, self.folders = root, folders

    def image(self, names: Sequence[str], source: object) -> Path:
        # PureWindowsPath splits at either kind of slash.
        found = next(filter(None, map(self._images, map(PureWindowsPath, names))), [])
        if len(found) != 1:
            cause = "is in several folders" if found else "is missing"
            raise InputError(f"{source}: its image {names[0]} {cause}")
        return found[0]

    def _images(self, written: PureWindowsPath) -> list[Path]:
        for folder in self.folders:
            if os.path.isfile(path := folder / written.as_posix()):  # noqa: PTH113  (never raises)
                return [path]
        fitting = [
            one
            for one in self._by_name.get(spelling(unescaped(written.name)), [])
            if self._may_be(written, one)
        ]
        depths = {one: shared_start(written.parts[-2::-1], one.parts[-2::-1]) for one in fitting}
        best = [one for one in fitting if depths[one] == max(depths.values())]
        likely = ([one for one in best if one.parent == folder] for folder in self.folders)
        best = next(filter(None, likely), best)
        return [one for one in best if one.name == written.name] or best

    def _may_be(self, written: PureWindowsPath, image: Path) -> bool:
        """Files are often moved, but another batch's image of the same name is another image."""
        theirs, own = spelling(written.parent.name), spelling(image.absolute().parent.name)
        if theirs == own or theirs in _ANY_IMAGES:
            return True
        numbered_alike = re.sub(r"\d+", "0", theirs) == re.sub(r"\d+", "0", own)
        moved = written.anchor or ".." in written.parts or image.parent in self.folders
        return bool(moved) and not numbered_alike

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for image in images_in(self.root, deep=True):
            for name in (image.name, image.stem):  # CVAT names a video's frames with no suffix
                images[spelling(unescaped(name))].append(image)
        return images
