"""The commands that write a model file: `train`, `remember` and `learn`."""

import random
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypedDict

from orthokeep.errors import InputError, listing
from orthokeep.files import StrPath, check_writable
from orthokeep.memory.memory import header_of
from orthokeep.vision import defaults
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.devices import choose_device, seeded
from orthokeep.vision.guard import Check, Checker, Estimate, allowed_forgetting, estimate
from orthokeep.vision.images import open_image
from orthokeep.vision.labels import unlabelled_classes
from orthokeep.vision.learning import taught
from orthokeep.vision.memorising import check_budget, memorise, memory_settings, spread
from orthokeep.vision.model import Model
from orthokeep.vision.naming import statistics_of
from orthokeep.vision.scoring import Scores
from orthokeep.vision.training import choose_threshold, fit, new_detector


class Written(TypedDict):
    classes: list[str]
    images: int
    method: str
    memory_bytes: int


class Trained(Written):
    threshold: float
    validation: Scores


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
    """Train a detector on the training split of `data`, and write it with its memory to `out`.

    Args:
        exclude: Leave out the images that show any of these classes.
        backbone: A timm model, pretrained and frozen; or from scratch: tiny, vgg11, vgg11-quarter.
        image_size: The longer side of the input. By default it follows the size of the objects.
    """
    check_writable(Path(out))
    settings, place = memory_settings(method, budget), choose_device(device)
    exclude = [exclude] if isinstance(exclude, str) else exclude
    training, validation = DataSet(data).training_and_validation(exclude)
    for sample in validation:
        open_image(sample.image)  # a broken one should not wait until the training is over
    with seeded(seed):
        detector = new_detector(training, backbone, image_size).to(place)
        check_budget(detector, training, settings)
        statistics = fit(detector, training, seed)
        scores = choose_threshold(detector, validation)
        model = Model(detector, memorise(detector, training, settings, statistics=statistics))
    written = _write(model, out, len(training))
    return {**written, "threshold": detector.threshold, "validation": scores}


def remember(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Written:
    """Make a model's memory again from the training split of `data`. The weights stay the same.

    Without `method`, the model's own method and budget are the defaults.
    """
    check_writable(Path(out))
    old = Model.load(model, choose_device(device))
    if method is None:
        method, budget = old.memory.method, budget or header_of(old.memory).settings.budget
    settings, known = memory_settings(method, budget), set(old.detector.classes)
    everything = DataSet(data).training()
    samples = [sample for sample in everything if known.issuperset(sample.names)]
    if absent := known.difference(class_names(samples)):
        raise InputError(
            f"{data}: no usable image shows {listing(sorted(absent))}, which the new memory would "
            "leave unprotected"
        )
    if len(samples) < len(everything):
        unknown = listing(name for name in class_names(everything) if name not in known)
        warnings.warn(
            f"{data}: skipped images with classes that the model lacks ({unknown}): "
            f"{len(everything) - len(samples)}",
            stacklevel=2,
        )
    with seeded(seed):
        solved = old.detector.backbone.frozen and settings.method == "input"
        statistics = statistics_of(old.detector, samples) if solved else None
        memory = memorise(old.detector, samples, settings, statistics=statistics)
    return _write(Model(old.detector, memory), out, len(spread(samples, settings.samples)))


def learn(
    model: StrPath,
    data: StrPath,
    out: StrPath,
    *,
    containing: str | None = None,
    limit: int | None = None,
    labels: str = "auto",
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
        check: A data set on which to measure the old classes' F1, before and after.
        max_forgetting: The most that this F1 may fall, by default 0.05.

    Raises:
        ForgettingError: If it falls further. Nothing is written.
    """
    check_writable(Path(out))
    allowed = allowed_forgetting(check, max_forgetting)
    old = Model.load(model, choose_device(device))
    dataset = DataSet(data)
    samples = dataset.training()
    if containing is not None:
        dataset.require([containing], samples)
    stream = choose_stream(samples, containing, limit, seed)
    new = [name for name in class_names(stream) if name not in old.detector.classes]
    spellings = {name.casefold(): name for name in old.detector.classes}
    for name in new:
        if known := spellings.get(name.casefold()):
            raise InputError(f"{data}: has the class {name!r} and the model {known!r}; rename it")
    unlabelled = unlabelled_classes(old.detector.classes, class_names(stream), labels)
    checker = None if check is None else Checker(check, old.detector, allowed)
    with seeded(seed):
        lesson = taught(old, stream, unlabelled)
        detector = lesson.detector()
        checked = checker.passed(detector) if checker else None
        written = _write(lesson.model(), out, len(stream))
    objects, seen = (Counter(n for s in part for n in s.names) for part in (stream, lesson.seen))
    return {
        **written,
        "new_classes": new,
        "objects": dict(sorted(objects.items())),
        "filled": {name: seen[name] - objects[name] for name in unlabelled},
        "estimate": estimate(old, detector),
        "check": checked,
    }


def choose_stream(
    samples: Sequence[Sample], containing: str | None, limit: int | None, seed: int
) -> list[Sample]:
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    stream = [sample for sample in samples if containing is None or containing in sample.names]
    random.Random(seed).shuffle(stream)
    return stream[:limit]


def _write(model: Model, out: StrPath, images: int) -> Written:
    model.save(out)
    return {
        "classes": model.detector.classes,
        "images": images,
        "method": model.memory.method,
        "memory_bytes": model.memory.nbytes,
    }
