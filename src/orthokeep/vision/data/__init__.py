"""Labelled data sets: recognise the format, then choose the split and the images."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.data import accounting, archive, recognition
from orthokeep.vision.data.formats import folders, yolo
from orthokeep.vision.data.images import SUFFIXES, images_in
from orthokeep.vision.data.recognition import FORMATS, NoLabelsError
from orthokeep.vision.data.sample import Sample, class_name, spelling
from orthokeep.vision.data.splits import WHOLE, Split, canonical

__all__ = ["DataSet", "NoLabelsError", "Sample", "class_names", "hold_out", "photos_in", "spread"]

T = TypeVar("T")

_HELD_OUT_ONE_IN = 8
_LONGEST_BLOCK = 20


def _root_of(data: StrPath) -> Path:
    path = Path(data)
    return archive.unpacked(path) if path.is_file() and path.suffix.lower() == ".zip" else path


def photos_in(data: StrPath) -> list[Sample]:
    """Every image under a folder. Any labels are not read."""
    root = _root_of(data)
    root = recognition.of_file(root)[0] if root.is_file() else root
    if not (photos := folders.unlabelled(images_in(root, deep=True))):
        raise InputError(f"{data}: {'has no images' if root.exists() else 'no such folder'}")
    pictures = accounting.files_under(root, labels=False)
    unused = accounting.without(pictures, (one.image for one in photos))
    accounting.warn_of_unused(root, unused, "that were not there at first", data)
    return photos


class DataSet:
    """Given by its folder, one split's folder, or the file that describes it.

    A split is read when asked for. Each image and label file is then in a split, or in a warning.
    """

    def __init__(self, source: StrPath) -> None:
        self.source, self.root, self.has_boxes = source, _root_of(source), True
        self._all_of_the_folder, self._known = self.root.is_dir(), dict[str, str]()
        if self._all_of_the_folder:
            splits, self.has_boxes = recognition.of_folder(self.root)
        elif self.root.is_file():
            self.root, splits = recognition.of_file(self.root)
        else:
            raise InputError(f"{self.root}: no such folder")
        self.splits = {canonical(name): split for name, split in splits.items()}

    def requiring(self, *, boxes: bool, classes: Collection[str] = ()) -> "DataSet":
        """Itself, if it has boxes for a detector, or class folders for a classifier.

        A label that looks just like one of a model's `classes` is then written as that is.
        """
        if self.has_boxes and not boxes:
            raise InputError(
                f"{self.source}: has boxes, but a classifier needs a folder for each class"
            )
        if boxes and not self.has_boxes:
            found = accounting.summary_of(self.root, accounting.files_under(self.root), "images")
            raise InputError(
                f"{self.source}: found no {FORMATS} boxes for a detector. It has {found}"
            )
        self._known = {own: name for name in classes if (own := class_name(name)) not in classes}
        return self

    def read(self, *preferred: str) -> list[Sample]:
        """The first of the `preferred` splits that exists."""
        name = next((name for name in map(canonical, preferred) if name in self.splits), None)
        if name is None:
            raise InputError(
                f"{self.root}: has no {preferred[0]} split, only {listing(self.splits)}"
            )
        samples = self.splits[name].read()
        where = self.root if name == WHOLE else f"{self.root} ({name})"
        unused = self._unused(name, samples)
        if not samples:
            found = accounting.summary_of(self.root, unused, "images with no label")
            raise InputError(f"{where}: has no images{found and f' to use. It has {found}'}")
        why = "with no label, or in no split" if self.has_boxes else "in no class's folder"
        accounting.warn_of_unused(self.root, unused, why)
        _warn_of_boxes(where, samples)
        if self._known:
            samples = [
                replace(s, names=tuple(self._known.get(n, n) for n in s.names)) for s in samples
            ]
        spellings: dict[str, str] = {}
        for own in class_names(samples):
            if (first := spellings.setdefault(spelling(own), own)) != own:
                warnings.warn(f"{where}: {first!r} and {own!r} count as two classes", stacklevel=2)
        return samples

    def _unused(self, name: str, samples: Sequence[Sample]) -> list[Path]:
        """Of this split's files, and the first time also of those that are in no split."""
        used = [path for sample in samples for path in (sample.image, sample.label) if path]
        files = [*_files_of(self.splits[name])]
        files += accounting.files_under(self.root) if self._all_of_the_folder else []
        self._all_of_the_folder, unused = False, accounting.without(files, used)
        for other, split in self.splits.items():
            if unused and other != name:
                unused = accounting.without(unused, _files_of(split))
        return unused

    def require_boxes(self, samples: list[Sample], known: Collection[str]) -> None:
        """For learning: YOLO's list may name a new class whose labels were lost in the export."""
        if lost := yolo.lost_classes(self.root, samples, known):
            if lost.surely:
                raise InputError(f"{lost.message}. If that is as meant, give --labels")
            warnings.warn(lost.message, stacklevel=2)

    def has_label_files(self) -> bool:
        """A YOLO data set is recognised by its list of classes alone."""
        files = (path for split in self.splits.values() for path in _files_of(split))
        return any(path.suffix.lower() not in SUFFIXES for path in files)

    def training(self) -> list[Sample]:
        odd = self.splits.keys() - {"train", "trainval", "val", "test"}
        for name in sorted(odd) if "train" in self.splits else ():
            own, used = (_files_of(self.splits[one]) for one in (name, "train"))
            which = "beside the splits" if name == WHOLE else f"of the split {name}"
            if images := [p for p in accounting.without(own, used) if p.suffix.lower() in SUFFIXES]:
                accounting.warn_of_unused(self.root, images, f"{which}, with their labels")
        return self.read("train", "trainval", WHOLE, *self._only())

    def testing(self) -> list[Sample]:
        return self.read("test", "val", WHOLE, *self._only())

    def training_and_validation(
        self, exclude: Collection[str] = ()
    ) -> tuple[list[Sample], list[Sample]]:
        """Both without the images that show a class in `exclude`."""
        training = self.training()
        separate = {"train", "val"} <= self.splits.keys()
        validation = self.read("val") if separate else []
        self.require(exclude, training + validation)
        training, validation = (
            [sample for sample in samples if set(exclude).isdisjoint(sample.names)]
            for samples in (training, validation)
        )
        if not class_names(training):
            raise InputError(f"{self.root}: no labelled object is left to train on")
        return (training, validation) if class_names(validation) else hold_out(training)

    def require(self, names: Iterable[str], samples: Sequence[Sample]) -> None:
        known = class_names(samples)
        for name in names:
            if name not in known:
                raise InputError(
                    f"{self.root}: has no class {name!r}; it has {listing(known) or 'none'}"
                )

    def _only(self) -> list[str]:
        return list(self.splits) if len(self.splits) == 1 else []


def _warn_of_boxes(where: object, samples: Sequence[Sample]) -> None:
    for what, counts in (
        ("boxes with no area", [sample.skipped for sample in samples]),
        ("repeated boxes", [sample.repeated for sample in samples]),
    ):
        if names := [one.image.name for one, count in zip(samples, counts, strict=True) if count]:
            warn(f"{where}: skipped {what}: {sum(counts)}, such as in {names[0]}")


def _files_of(split: Split) -> list[Path]:
    """As far as they can be found. A split's faults are said when it is read."""
    files: list[Path] = []
    with suppress(InputError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        files.extend(split.files())
    return files


def class_names(samples: Iterable[Sample]) -> list[str]:
    return sorted({name for sample in samples for name in sample.names})


def hold_out(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Split off validation images in blocks, since neighbouring frames look alike.

    A block stays if it holds all that is left of a class. If none can go, the training images
    have to serve for validation too.
    """
    size = min(max(len(samples) // (4 * _HELD_OUT_ONE_IN), 1), _LONGEST_BLOCK)
    classes = class_names(samples)
    training, validation = list(samples), list[Sample]()
    period = size * _HELD_OUT_ONE_IN
    for start in reversed(range(period // 2, len(samples), period)):
        rest = training[:start] + training[start + size :]
        if class_names(rest) == classes:
            training, validation = rest, samples[start : start + size] + validation
    if not class_names(validation):
        warnings.warn("too few images to hold some out: validating on all of them", stacklevel=2)
        return samples, samples
    return training, validation


def spread(samples: Sequence[T], most: int | None) -> list[T]:
    """At most so many, evenly spaced, since a folder is often sorted by class or by time."""
    count = min(most or len(samples), len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]
