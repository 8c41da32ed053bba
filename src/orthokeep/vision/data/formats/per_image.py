"""What the formats with a label file for each image share: finding each file's image."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath

from orthokeep.errors import InputError
from orthokeep.vision.data.directories import shared_start
from orthokeep.vision.data.images import images_in
from orthokeep.vision.data.sample import Sample, spelling, unescaped
from orthokeep.vision.data.splits import USUAL, WHOLE, Split, Splits, canonical, readable

LABEL_FOLDERS = ("Annotations", "annotations", "labels")
IMAGE_FOLDERS = ("JPEGImages", "images")


class Pairing:
    """A label's image has its stem. It lies beside it, or at the same place in a sibling tree."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def image_of(self, label: Path, named: str = "") -> Path | None:
        """`named` is what the file calls its image. Renaming leaves that stale, so it is second."""
        written = PureWindowsPath(named.strip())
        found = self.nearest(label, label.stem) or self.nearest(label, written.stem)
        found = [image for image in found if image.name == written.name] or found
        if len(found) > 1:
            raise InputError(f"{label}: fits several images")
        return found[0] if found else None

    def nearest(self, label: Path, stem: str) -> list[Path]:
        images = self._by_stem.get(spelling(unescaped(stem)), [])
        if beside := [image for image in images if image.parent == label.parent]:
            return [image for image in beside if image.stem == stem] or beside
        # Where labels lie among images, one with no image must not take another folder's.
        if label.parent in self._folders and label.parent != self.root:
            return []
        distances = {image: distance(label, image) for image in images}
        near = {one: far for one, far in distances.items() if far[0] <= 2 + (len(images) == 1)}
        return [image for image, far in near.items() if far == min(near.values())]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for image in images_in(self.root, deep=True):
            images[spelling(unescaped(image.stem))].append(image)
        return images

    @cached_property
    def _folders(self) -> set[Path]:
        return {image.parent for images in self._by_stem.values() for image in images}


def distance(label: Path, image: Path) -> tuple[int, int]:
    """The folders in which their paths differ, and then how many of those have no usual name."""
    rests = [label.parent.parts, image.parent.parts]
    for _ in ("from the start", "from the end"):
        shared = shared_start(*rests)
        rests = [parts[shared:][::-1] for parts in rests]
    differing = [part for parts in rests for part in parts]
    return len(differing), sum(part not in LABEL_FOLDERS + IMAGE_FOLDERS for part in differing)


Reader = Callable[[Pairing, Path], Sample | None]  # None if the label has no image


def by_folder(root: Path, labels: Iterable[Path], read: Reader) -> Splits:
    """A label is in the split that a folder above it, or above its image, is named after."""
    groups, pairing = defaultdict[str, list[Path]](list), Pairing(root)
    for label in labels:
        paths = label, *pairing.nearest(label, label.stem)[:1]
        names = (canonical(part) for one in paths for part in one.parts[len(root.parts) : -1])
        groups[next((name for name in names if name in USUAL), WHOLE)].append(label)
    return {name: split_of(pairing, own, read) for name, own in groups.items()}


def split_of(pairing: Pairing, labels: Sequence[Path], read: Reader) -> Split:
    return Split(partial(_read, pairing, labels, read), partial(_files, pairing, labels))


def _read(pairing: Pairing, labels: Sequence[Path], read: Reader) -> list[Sample]:
    """Of several label files for one image, the nearest counts."""
    samples = readable(partial(read, pairing), labels)
    farthest_first = sorted(samples, key=lambda s: distance(s.label or s.image, s.image))[::-1]
    chosen = {sample.image: sample for sample in farthest_first}
    return [sample for sample in samples if chosen[sample.image] is sample]


def _files(pairing: Pairing, labels: Sequence[Path]) -> Iterator[Path]:
    for label in labels:
        yield from (label, *pairing.nearest(label, label.stem))
