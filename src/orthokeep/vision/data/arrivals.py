"""The labelled images in a folder that is being filled."""

import time
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from orthokeep.errors import InputError, warn
from orthokeep.vision.data import Sample, canonical, split_folders
from orthokeep.vision.data.formats import coco, cvat, folders, voc, yolo
from orthokeep.vision.data.images import files_in, image_size, open_image

SETTLING_SECONDS = 2.0

_Stamp = tuple[tuple[int, int], ...]  # the sizes and times of an image and its label


def digest(path: Path) -> int:
    """Of a file's content, in 64 bits."""
    return int.from_bytes(sha256(path.read_bytes()).digest()[:8], "little", signed=True)


class Arrivals:
    """An image is in once it has a label, neither has changed for a while, and both open."""

    def __init__(self, folder: Path, *, boxes: bool) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: not a folder")
        if any(coco.find(one) or cvat.find(one) for one in (folder, *split_folders(folder))):
            raise InputError(f"{folder}: to be watched, each image needs its own VOC or YOLO file")
        self.folder, self.boxes = folder, boxes
        self._changed: dict[Path, tuple[_Stamp, float]] = {}
        self._read: dict[Path, tuple[_Stamp, int | None, Sample | None]] = {}

    def look(self) -> dict[int, Sample]:
        """By their digests."""
        found, images = dict[int, Sample](), files_in(self.folder, deep=True)
        for image in images:
            with suppress(FileNotFoundError):  # it was moved meanwhile
                if not self._held_out(image) and (label := self._label_of(image)):
                    stamp = tuple(
                        (s.st_size, s.st_mtime_ns) for s in map(Path.stat, (image, label))
                    )
                    if self._settled(image, stamp) and (one := self._opened(image, label, stamp)):
                        found.setdefault(*one)
        for gone in self._changed.keys() - set(images):
            del self._changed[gone]
            self._read.pop(gone, None)
        return found

    def _held_out(self, image: Path) -> bool:
        parts = image.relative_to(self.folder).parent.parts[: None if self.boxes else 1]
        return any(canonical(part) in ("val", "test") for part in parts)

    def _label_of(self, image: Path) -> Path | None:
        if self.boxes:
            return voc.label_of(image.absolute()) or yolo.label_of(image)
        return image if image.parent != self.folder else None

    def _settled(self, image: Path, stamp: _Stamp) -> bool:
        """By our own clock, since a copied file may keep an old time."""
        if image not in self._changed or self._changed[image][0] != stamp:
            self._changed[image] = stamp, time.monotonic()
            return False
        return time.monotonic() - self._changed[image][1] >= SETTLING_SECONDS

    def _opened(self, image: Path, label: Path, stamp: _Stamp) -> tuple[int, Sample] | None:
        stamp_then, _, sample = self._read.get(image, (None, None, None))
        if stamp_then == stamp and not sample and label.suffix.lower() == ".txt":
            with suppress(InputError):  # the list of classes may have come since
                self._read[image] = stamp, *self._whole(image, label)
        elif stamp_then != stamp:
            try:
                self._read[image] = stamp, *self._whole(image, label)
            except InputError as error:
                warn(f"skipped until it changes: {error}")
                self._read[image] = stamp, None, None
        _, key, sample = self._read[image]
        return (key, sample) if key is not None and sample else None

    def _whole(self, image: Path, label: Path) -> tuple[int, Sample]:
        sample = self._sample(image, label)
        open_image(image, 0.125)
        return digest(image), sample

    def _sample(self, image: Path, label: Path) -> Sample:
        if not self.boxes:
            if folders.of_a_detector(image, self.folder):
                raise InputError(f"{image}: a classifier needs a folder for each class")
            parts, size = image.relative_to(self.folder).parts, image_size(image)
            name = parts[1] if canonical(parts[0]) == "train" and len(parts) > 2 else parts[0]
            return Sample(image, size, (name,), ((0, 0, *size),))
        if label.suffix.lower() == ".xml":
            return voc.sample_of(label, {label.stem: [image]})
        return yolo.sample_of(image, label, yolo.names_near(image.parent)[1])
