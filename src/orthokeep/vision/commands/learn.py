"""The commands that write a model file: `train`, `remember` and `learn`."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypedDict, overload

from torch import nn

from orthokeep.core.memory.memory import Memory, header_of, load
from orthokeep.core.memory.settings import resolve
from orthokeep.errors import InputError
from orthokeep.io.files import StrPath, locked
from orthokeep.vision import defaults
from orthokeep.vision.commands.add_classes import memory_of
from orthokeep.vision.data import DataSet
from orthokeep.vision.data.images import open_image
from orthokeep.vision.devices import choose_device, seeded
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.classifier.classifier import Classifier, Transform
from orthokeep.vision.head.class_head import remembered
from orthokeep.vision.lesson.guard import Check, Checker, Estimate, allowed_forgetting, estimate
from orthokeep.vision.lesson.lesson import taught
from orthokeep.vision.lesson.memory import check_budget, memorise, memory_settings, spread
from orthokeep.vision.lesson.new_images import Stream
from orthokeep.vision.lesson.old_images import old_scene
from orthokeep.vision.lesson.watch_record import Watched
from orthokeep.vision.model import Model, load_detector
from orthokeep.vision.runtime.scoring import Scores
from orthokeep.vision.training.pipeline import choose_threshold, fit, new_model


class Written(TypedDict):
    classes: list[str]
    images: int
    method: str
    memory_bytes: int


class Trained(Written):
    threshold: float
    validation: Scores


class Remembered(Written):
    self_labelled: bool  # the images had no labels, and the model's predictions served


class Learned(Written):
    new_classes: list[str]
    objects: dict[str, int]  # labelled, by class
    filled: dict[str, int]  # for each class taken as unlabelled, the model's own detections
    estimate: Estimate
    check: Check | None


def train(
    data: StrPath,
    out: StrPath,
    *,
    exclude: Collection[str] = (),
    backbone: str = defaults.BACKBONE,
    image_size: int | None = None,
    method: str = "auto",
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Trained:
    """Train on the training split of `data`, and write the model with its memory to `out`.

    Boxes make a detector, and a folder for each class makes a classifier.

    Args:
        exclude: Leave out the images that show any of these classes.
        backbone: A timm model, pretrained and frozen; or from scratch: tiny, vgg11, vgg11-quarter.
        image_size: The longer side of the input. By default it follows the size of the objects.
    """
    settings, place = memory_settings(method, budget), choose_device(device)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    dataset = DataSet(data)
    training, validation = dataset.training_and_validation(exclude)
    dataset.require_boxes(training + validation, exclude)
    for sample in validation:
        open_image(sample.image)  # a broken one should not wait until the training is over
    with locked(Path(out)), seeded(seed):
        detector = new_model(training, backbone, image_size, place, boxes=dataset.has_boxes)
        check_budget(detector, training, settings)
        statistics = fit(detector, training, seed)
        scores = choose_threshold(detector, validation)
        model = Model(detector, memorise(detector, training, settings, statistics=statistics))
        written = _write(model, out, len(training))
    return {**written, "threshold": detector.threshold, "validation": scores}


@overload
def remember(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Remembered: ...


@overload
def remember(
    model: nn.Module | Adapter,
    data: StrPath,
    *,
    classes: Sequence[str] | None = None,
    transform: Transform | None = None,
    previous: Memory | None = None,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
) -> Memory: ...


def remember(
    model: StrPath | nn.Module | Adapter,
    data: StrPath,
    out: StrPath | None = None,
    *,
    classes: Sequence[str] | None = None,
    transform: Transform | None = None,
    previous: Memory | None = None,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Remembered | Memory:
    """Make a model's memory from the training split of `data`. The weights stay the same.

    If the images have no labels, the model's own predictions serve. A model file is written to
    `out` with its new memory, whose method and budget are by default the old one's. For a model in
    Python the memory is returned, for `add_classes`.

    Args:
        classes: A name for each of the model's outputs, in order.
        transform: A classifier's own way from a PIL image to its input.
        previous: The memory that `add_classes` was given, to bring it up to date with `data`.
    """
    if isinstance(model, nn.Module | Adapter):
        if out is not None or device is not None:
            raise InputError("out and device are for a model file; call save on the memory")
        settings = memory_settings(method or "auto", budget)
        if previous:
            settings = resolve(method or "auto", header_of(previous).settings, budget=budget)
        with seeded(seed):
            return memory_of(model, data, settings, classes, transform, previous)
    if out is None or classes or transform or previous:
        raise InputError("a model file needs out, and takes no classes, transform or previous")
    with locked(Path(out)), seeded(seed):
        return _remember_in_file(Path(model), data, out, method, budget, device)


def _remember_in_file(
    model: Path,
    data: StrPath,
    out: StrPath,
    method: str | None,
    budget: int | str | None,
    device: str | None,
) -> Remembered:
    detector = load_detector(model, choose_device(device))
    if method is None and model.is_file():
        own = header_of(load(model)).settings
        method, budget = own.method, budget or own.budget
    settings = memory_settings(method or "auto", budget)
    needed = [] if isinstance(detector, Classifier) else detector.classes
    samples, self_labelled = old_scene(detector, data, needed)
    statistics = None
    if detector._frozen_name and settings.method == "input":
        statistics = remembered(detector, samples, self_labelled=self_labelled)
    memory = memorise(detector, samples, settings, statistics=statistics)
    watched = Watched.read(model) if model.is_file() else None
    written = _write(
        Model(detector, memory, watched=watched), out, len(spread(samples, settings.samples))
    )
    return {**written, "self_labelled": self_labelled}


def learn(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    containing: str | None = None,
    limit: int | None = None,
    labels: str = "auto",
    totals: StrPath | None = None,
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Learned:
    """Teach a model the training split of `data`, one image at a time, and write it to `out`.

    Args:
        containing: Take only the images that show this class.
        limit: Take at most so many, chosen at random by `seed`.
        labels: "all" if every object is labelled, or "new" if known classes may not be; the model's
            own detections then fill them in. "auto" guesses from the classes that `data` names.
        totals: A CSV file of counts or masses for groups of the images, in place of their boxes.
        check: A data set on which to measure the old classes' F1, before and after.
        max_forgetting: The most that this F1 may fall, by default 0.05.

    Raises:
        ForgettingError: If it falls further. Nothing is written.
    """
    allowed = allowed_forgetting(check, max_forgetting)
    if totals is not None and (containing, limit, labels) != (None, None, "auto"):
        raise InputError("totals hold for whole groups, and take no containing, limit or labels")
    with locked(Path(out)), seeded(seed):  # from before the model is read, which may be `out`
        old = Model.load(model, choose_device(device))
        checker = None if check is None else Checker(check, old.detector, allowed)
        if totals is not None:
            stream = Stream.of_totals(old, data, totals)
        else:
            stream = Stream.read(
                old.detector, data, containing=containing, limit=limit, labels=labels, seed=seed
            )
        lesson = taught(old, stream.samples, stream.unlabelled)
        detector = lesson.detector()
        checked = checker.passed(detector) if checker else None
        written = _write(lesson.model(), out, len(stream.samples))
    objects, seen = (
        Counter(n for s in part for n in s.names) for part in (stream.samples, lesson.seen)
    )
    return {
        **written,
        "new_classes": stream.new,
        "objects": dict(sorted(objects.items())),
        "filled": {name: seen[name] - objects[name] for name in stream.unlabelled if not totals},
        "estimate": estimate(old, detector),
        "check": checked,
    }


def _write(model: Model, out: StrPath, images: int) -> Written:
    model.save(out)
    return {
        "classes": model.detector.classes,
        "images": images,
        "method": model.memory.method,
        "memory_bytes": model.memory.nbytes,
    }
