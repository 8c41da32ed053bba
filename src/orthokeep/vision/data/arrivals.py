"""The labelled images in a folder that is being filled."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from zlib import crc32

from orthokeep.errors import InputError, warn
from orthokeep.vision.data import Sample
from orthokeep.vision.data.directories import entries_in, in_natural_order, suffix_of
from orthokeep.vision.data.formats import cvat, folders, labelme, per_split, voc, yolo, yolo_config
from orthokeep.vision.data.images import OTHER_SUFFIXES, SUFFIXES, image_size, open_image
from orthokeep.vision.data.sample import class_name
from orthokeep.vision.data.splits import canonical, split_folders

SETTLING_SECONDS = 2.0

_RESTING = 150  # times as long as a look takes, before the next one if no folder has changed

_Stamp = tuple[int, int] | None  # a file's size and time
_NamesNear = Callable[[Path], dict[int, str]]


def digest(path: Path) -> int:
    """Of a file's content, in 64 bits."""
    return int.from_bytes(sha256(path.read_bytes()).digest()[:8], "little", signed=True)


def labels_digest(sample: Sample) -> int:
    """It stays if a label file is only saved again, in another order or with other rounding."""
    boxes = ([round(side) for side in box] for box in sample.boxes)
    return crc32(repr(sorted(zip(sample.names, boxes, strict=True))).encode()) + 1


@dataclass
class _Arrival:
    image: Path
    label: Path
    stamps: tuple[_Stamp, _Stamp]
    since: float  # by our own clock, since a copied file may keep an old time
    key: int = 0
    sample: Sample | None = None
    fault: InputError | None = None  # that has not been said yet


class Arrivals:
    """An image is in once it has a label, and neither has changed for a while."""

    def __init__(self, folder: Path, *, boxes: bool) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: not a folder")
        places = folder, *split_folders(folder)
        if any(cvat.find(place) or per_split.find(place) for place in places):
            raise InputError(
                f"{folder}: to be watched, each image needs its own VOC, YOLO or LabelMe file"
            )
        self.folder, self.boxes = folder, boxes
        self._arrivals: dict[str, _Arrival] = {}
        self._by_key: dict[int, _Arrival] = {}
        self._folders: dict[Path, _Stamp] = {}
        self._next_look, self._unread = 0.0, set[str]()

    def look(self) -> dict[int, Sample]:
        """By their digests."""
        start, earlier, names = time.monotonic(), self._arrivals, cache(self._names_near)
        self._arrivals, self._by_key, self._folders = {}, {}, {}
        self._watch(self.folder)
        for entry in entries_in(self.folder, deep=True):
            if not (suffix := suffix_of(entry)):
                self._watch(Path(entry))
            elif suffix in OTHER_SUFFIXES and suffix not in self._unread:
                warn(f"{entry.path}: skipped, as are all {suffix} files; save them as JPEG or PNG")
                self._unread.add(suffix)
            elif suffix in SUFFIXES:
                with suppress(FileNotFoundError):  # it was moved meanwhile
                    if arrival := self._arrival(entry.path, earlier.get(entry.path), names):
                        self._arrivals[entry.path] = arrival
        last_settled = start - SETTLING_SECONDS
        settled = {one.image: one for one in self._arrivals.values() if one.since < last_settled}
        for arrival in map(settled.__getitem__, in_natural_order(settled)):
            if arrival.sample:
                self._by_key.setdefault(arrival.key, arrival)
            elif arrival.fault:
                warn(f"skipped until it changes: {arrival.fault}")
                arrival.fault = None
        resting = _RESTING * (time.monotonic() - start) * (len(settled) == len(self._arrivals))
        self._next_look = start + resting
        return {key: one.sample for key, one in self._by_key.items() if one.sample}

    def may_have_changed(self) -> bool:
        """A file that is rewritten in place leaves its folder's time alone, and is seen later."""
        changed = any(_stamp(folder) != stamp for folder, stamp in self._folders.items())
        return changed or time.monotonic() >= self._next_look

    def is_whole(self, key: int) -> bool:
        """Decoding takes long, so this is asked only of an image that is about to be learned."""
        arrival = self._by_key[key]
        try:
            open_image(arrival.image, 0.125)
        except InputError as error:
            warn(f"skipped until it changes: {error}")
            arrival.sample = None
        return bool(arrival.sample)

    def _watch(self, folder: Path) -> None:
        """Its labels may lie in a folder beside it."""
        self._folders[folder] = _stamp(folder)
        if self.boxes and folder.is_dir():
            beside = (*voc.label_folders(folder), *yolo.label_folders(folder))
            self._folders |= {one: _stamp(one) for one in beside}

    def _arrival(self, path: str, known: _Arrival | None, names: _NamesNear) -> _Arrival | None:
        if known and known.stamps == (_stamp(path), _stamp(known.label)):
            if not known.sample and not known.key and known.label.suffix.lower() == ".txt":
                with suppress(InputError):  # the list of classes may have come since
                    self._read(known, names)
            return known
        if self._held_out(image := Path(path)) or not (label := self._label_of(image)):
            return None
        arrival = _Arrival(image, label, (_stamp(image), _stamp(label)), time.monotonic())
        try:
            self._read(arrival, names)
        except InputError as error:
            arrival.fault = error
        return arrival

    def _held_out(self, image: Path) -> bool:
        parts = image.parts[len(self.folder.parts) : -1][: None if self.boxes else 1]
        return any(canonical(part) in ("val", "test") for part in parts)

    def _label_of(self, image: Path) -> Path | None:
        if self.boxes:
            return voc.label_of(image) or yolo.label_of(image) or labelme.label_of(image)
        return image if image.parent != self.folder else None

    def _names_near(self, folder: Path) -> dict[int, str]:
        with suppress(InputError):
            return yolo_config.names_near(folder)[1]
        return {}

    def _read(self, arrival: _Arrival, names: _NamesNear) -> None:
        image, label = arrival.image, arrival.label
        if not self.boxes:
            if folders.of_a_detector(image, self.folder):
                raise InputError(f"{image}: a classifier needs a folder for each class")
            parts, size = image.relative_to(self.folder).parts, image_size(image)
            name = parts[1] if canonical(parts[0]) == "train" and len(parts) > 2 else parts[0]
            sample = Sample(image, size, (class_name(name),), ((0, 0, *size),))
        elif label.suffix.lower() == ".txt":
            if not (known := names(image.parent)):
                raise yolo_config.no_names(image.parent)
            sample = yolo.sample_of(image, label, known)
        else:
            sample = (voc if label.suffix.lower() == ".xml" else labelme).sample_of(image, label)
        arrival.key, arrival.sample = digest(image), sample


def _stamp(path: Path | str) -> _Stamp:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116  (several times faster)
        return status.st_size, status.st_mtime_ns
    return None
