"""`learn`: teach a model new images, and write it."""

from collections import Counter
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath, locked
from orthokeep.vision.commands.written import Written, written
from orthokeep.vision.devices import seeded
from orthokeep.vision.lesson.guard import Check, Estimate, Guard, allowed_forgetting, estimate
from orthokeep.vision.lesson.lesson import Lesson, teach
from orthokeep.vision.lesson.new_images import NewImages
from orthokeep.vision.lesson.old_images import read_old_photos
from orthokeep.vision.models.loading import ModelSource, open_model
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.storage import check_destination


class Learned(Written):
    new_classes: list[str]
    objects: dict[str, int]  # labelled, by class
    filled: dict[str, int]  # for each class taken as unlabelled, the model's own detections
    estimate: Estimate
    check: Check | None


def learn(
    model: ModelSource,
    data: StrPath,
    out: StrPath,
    *,
    containing: str | None = None,
    limit: int | None = None,
    labels: str = "auto",
    old: StrPath | None = None,
    totals: StrPath | None = None,
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Learned:
    """Teach a model the training split of `data`, and write it to `out`.

    A model in Python is not changed. One that has no memory yet gets one from these images.

    Args:
        containing: Take only the images that show this class.
        limit: Take at most so many, chosen at random by `seed`.
        labels: "all" if every object is labelled, or "new" if known classes may not be; the model's
            own detections then fill them in. "auto" guesses from the classes that `data` names.
        old: Unlabelled photos of the old scene, which the lesson then protects too.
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
        start = open_model(model, device)
        check_destination(start.adapter, Path(out))
        if totals is not None:
            images = NewImages.of_totals(start, data, totals)
        else:
            images = NewImages.read(
                start.adapter, data, containing=containing, limit=limit, labels=labels, seed=seed
            )
        lesson, checked = guarded_lesson(start, images, old, check, allowed)
        learned = lesson.model()
        learned.save(out)
    objects, seen = (
        Counter(n for s in part for n in s.names) for part in (images.samples, lesson.seen)
    )
    filled = [] if totals else images.unlabelled
    return {
        **written(learned, len(images.samples)),
        "new_classes": images.new,
        "objects": dict(sorted(objects.items())),
        "filled": {name: seen[name] - objects[name] for name in filled},
        "estimate": estimate(lesson.old, learned.adapter),
        "check": checked,
    }


def guarded_lesson(
    model: Model, images: NewImages, old: StrPath | None, check: StrPath | None, allowed: float
) -> tuple[Lesson, Check | None]:
    """A finished lesson, unless it costs the old classes more on `check` than is `allowed`."""
    photos = read_old_photos(old)
    guard = None if check is None else Guard(check, model.adapter, allowed)
    lesson = teach(model, images.samples, images.unlabelled, photos)
    return lesson, guard.passed(lesson.adapter()) if guard else None
