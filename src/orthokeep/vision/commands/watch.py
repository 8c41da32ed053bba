"""`learn --watch`: learning that stays on.

The record of what was learned is inside the model file, so one atomic write commits both.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from threading import Event
from typing import TypedDict

import torch

from orthokeep.errors import InputError, warn
from orthokeep.io.files import StrPath, locked
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.arrivals import Arrivals
from orthokeep.vision.data.formats import yolo
from orthokeep.vision.devices import choose_device, seeded
from orthokeep.vision.families.classifier.classifier import Classifier
from orthokeep.vision.lesson.guard import Checker, allowed_forgetting
from orthokeep.vision.lesson.lesson import Lesson
from orthokeep.vision.lesson.new_images import new_classes
from orthokeep.vision.lesson.old_images import predicted
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.lesson.watch_record import Watched, digest
from orthokeep.vision.model import Model, load_detector

POLLING_SECONDS = 1.0
BATCH = 25  # images, after which the model is saved at the latest
_TASK = 150  # images that enter the memory together, since it gives each task the same weight


class Saved(TypedDict):
    classes: list[str]
    images: int  # since the last save
    total: int  # since watching began, over all restarts


def watch(
    model: StrPath,
    folder: StrPath,
    out: StrPath,
    *,
    containing: str | None = None,
    limit: int | None = None,
    labels: str = "auto",
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    seed: int = 0,
    device: str | None = None,
    report: Callable[[Saved], object] | None = None,
    stop: Event | None = None,
) -> None:
    """Learn each labelled image in `folder` once, as it arrives, until `stop` is set.

    Called again with the same `model` and `out`, it goes on from where it was. The other arguments
    are as for `learn`, and `limit` ends it once so many images have been learned in all.
    """
    allowed, stop = allowed_forgetting(check, max_forgetting), stop or Event()
    unlabelled_classes([], [], labels)
    with locked(Path(out)), seeded(seed):
        place = choose_device(device)
        pupil = _Pupil(_resumed(Path(model), Path(out), place), labels)
        detector = pupil.saved.detector
        checker = None if check is None else Checker(check, load_detector(model, place), allowed)
        arrivals = Arrivals(Path(folder), boxes=not isinstance(detector, Classifier))
        while not stop.is_set():
            known = set(pupil.record.images)
            if (room := BATCH if limit is None else min(BATCH, limit - len(known))) <= 0:
                return
            present = {
                key: one
                for key, one in arrivals.look().items()
                if containing is None or containing in one.names
            }
            present = _without_lost_labels(present, pupil) if labels == "auto" else present
            fresh = (key for key in present if key not in known and key not in pupil.refused)
            if not (batch := list(islice(fresh, room))):
                stop.wait(POLLING_SECONDS)
            elif pupil.learned(batch, present):
                if checker:
                    checker.passed(pupil.saved.detector)
                pupil.saved.save(out)
                if report:
                    classes, total = pupil.saved.detector.classes, len(pupil.record.images)
                    report({"classes": classes, "images": len(batch), "total": total})


def _resumed(model: Path, out: Path, place: torch.device) -> Model:
    start = Model.load(model, place)
    record = replace(start.watched or Watched(0), origin=digest(model))
    if not out.exists() or not (theirs := Watched.read(out)):
        return replace(start, watched=record)
    if out.samefile(model):
        return start
    if theirs.origin != record.origin:
        raise InputError(
            f"{out}: has learned from a watched folder, and did not start as {model}; go on from "
            "it by giving it as the model too, or choose another file"
        )
    return Model.load(out, place)


def _without_lost_labels(present: dict[int, Sample], pupil: "_Pupil") -> dict[int, Sample]:
    """Nothing is learned from an export that dropped its polygons, so a new one still can be."""
    samples, classes = [*present.values()], pupil.saved.detector.classes
    lost = yolo.lost_classes(samples[0].image.parent, samples, classes) if samples else None
    if not lost or not lost.surely:
        return present
    warn(f"{lost.message}. Waiting for one; if that is as meant, give --labels")
    return {}


class _Pupil:
    """One lesson goes on over many saves, so that its steps are averaged as in `learn`."""

    def __init__(self, saved: Model, labels: str) -> None:
        self.saved, self.labels = saved, labels
        self.lesson: Lesson | None = None
        self.refused: set[int] = set()

    @property
    def record(self) -> Watched:
        assert self.saved.watched
        return self.saved.watched

    def learned(self, batch: list[int], present: dict[int, Sample]) -> bool:
        """False if an image was refused, and then none of the batch is learned."""
        known = self.saved.detector.classes
        for key in batch:
            try:
                named = class_names([present[key]])
                known = known + new_classes(known, named, present[key].image)
            except InputError as error:
                return self._refuse(key, error)
        lesson = self._lesson_for([present[key] for key in batch], present)
        for key in batch:
            try:
                if not lesson.see(present[key]):
                    raise InputError(f"{present[key].image}: the loss is not finite")
            except InputError as error:
                self.lesson = None
                return self._refuse(key, error)
        record = replace(self.record, images=(*self.record.images, *batch))
        model = lesson.unfolded()
        if len(record.images) - record.folded >= _TASK:
            earlier = record.images[record.folded : len(record.images) - len(lesson.seen)]
            there = [present[key] for key in earlier if key in present]
            try:
                model = lesson.model(predicted(model.detector, there, list(lesson.unlabelled)))
            except InputError as error:
                warn(f"the last images are learned, but the memory does not protect them: {error}")
            record, self.lesson = replace(record, folded=len(record.images)), None
        self.saved = replace(model, detector=model.detector.copy(), watched=record)
        return True

    def _lesson_for(self, batch: Sequence[Sample], present: dict[int, Sample]) -> Lesson:
        """A few labels cannot show that they are a correction, so `auto` never guesses that."""
        known = (self.lesson.old if self.lesson else self.saved).detector.classes
        named = class_names(present.values())
        filled = self.labels != "all" and not isinstance(self.saved.detector, Classifier)
        unlabelled = [name for name in known if name not in named] if filled else []
        more = set(class_names(batch)).difference(self.saved.detector.classes)
        if more or not self.lesson or self.lesson.unlabelled != unlabelled:
            self.lesson = Lesson(self.saved, batch, unlabelled)
        return self.lesson

    def _refuse(self, key: int, error: InputError) -> bool:
        warn(f"skipped until a restart: {error}")
        self.refused.add(key)
        return False
