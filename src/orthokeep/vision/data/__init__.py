"""Labelled data sets: recognise the format, then choose the split and the images."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.vision.data import archive
from orthokeep.vision.data.formats import coco, cvat, folders, voc, yolo
from orthokeep.vision.data.sample import WHOLE, Sample, Splits, spelling

__all__ = ["DataSet", "NoLabelsError", "Sample", "class_names", "hold_out", "root_of"]

_FORMATS = (cvat, voc, coco, yolo)
_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
_HELD_OUT_ONE_IN = 8
_LONGEST_BLOCK = 20


def canonical(split: str) -> str:
    return _ALIASES.get(split.lower(), split.lower())


def _recognise(folder: Path) -> Splits:
    return next(filter(None, (reader.find(folder) for reader in _FORMATS)), {})


def split_folders(root: Path) -> list[Path]:
    names = "train", "val", "test"
    return [one for one in sorted(root.iterdir()) if canonical(one.name) in names and one.is_dir()]


def _in_folders(root: Path, find: Callable[[Path], Splits]) -> Splits:
    return {one.name: read for one in split_folders(root) for read in find(one).values()}


def root_of(data: StrPath) -> Path:
    path = Path(data)
    return archive.unpacked(path) if path.is_file() and path.suffix.lower() == ".zip" else path


class NoLabelsError(InputError):
    pass


class DataSet:
    """The root of a data set, or the folder of one split. A split is read when asked for."""

    def __init__(self, root: StrPath) -> None:
        self.source, self.root = root, root_of(root)
        if not self.root.is_dir():
            cause = "not a folder or a ZIP file" if self.root.exists() else "no such folder"
            raise InputError(f"{self.root}: {cause}")
        splits = _recognise(self.root) or _in_folders(self.root, _recognise)
        splits = splits or coco.find_above(self.root)
        self.has_boxes = bool(splits)  # or else a folder for each class
        if not splits and split_folders(self.root):
            splits = _in_folders(self.root, folders.find)
        elif not splits:
            splits = folders.find(self.root)
        if not splits:
            raise NoLabelsError(
                f"{self.root}: found no Pascal VOC, YOLO, COCO or CVAT labels, and no folder of "
                "images for each class"
            )
        self.splits = {canonical(name): read for name, read in splits.items()}

    def requiring(self, *, boxes: bool) -> "DataSet":
        """Itself, if it has boxes for a detector, or class folders for a classifier."""
        if self.has_boxes and not boxes:
            raise InputError(
                f"{self.source}: has boxes, but a classifier needs a folder for each class"
            )
        if boxes and not self.has_boxes:
            raise InputError(
                f"{self.source}: found no Pascal VOC, YOLO, COCO or CVAT boxes for a detector"
            )
        return self

    def read(self, *preferred: str) -> list[Sample]:
        """The first of the `preferred` splits that exists."""
        name = next((name for name in map(canonical, preferred) if name in self.splits), None)
        if name is None:
            raise InputError(
                f"{self.root}: has no {preferred[0]} split, only {listing(self.splits)}"
            )
        samples = self.splits[name]()
        where = self.root if name == WHOLE else f"{self.root} ({name})"
        if not samples:
            raise InputError(f"{where}: has no images")
        if skipped := sum(sample.skipped for sample in samples):
            warnings.warn(f"{where}: skipped boxes with no area: {skipped}", stacklevel=2)
        spellings: dict[str, str] = {}
        for own in class_names(samples):
            if (first := spellings.setdefault(spelling(own), own)) != own:
                warnings.warn(f"{where}: {first!r} and {own!r} count as two classes", stacklevel=2)
        return samples

    def require_boxes(self, samples: list[Sample], known: Collection[str]) -> None:
        """For learning: YOLO's list may name a new class whose labels were lost in the export."""
        if lost := yolo.lost_classes(self.root, samples, known):
            if lost.surely:
                raise InputError(f"{lost.message}. If that is as meant, give --labels")
            warnings.warn(lost.message, stacklevel=2)

    def training(self) -> list[Sample]:
        odd = self.splits.keys() - {"train", "trainval", "val", "test"}
        if odd and "train" in self.splits:
            warnings.warn(f"{self.root}: skipped the splits {listing(sorted(odd))}", stacklevel=2)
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
