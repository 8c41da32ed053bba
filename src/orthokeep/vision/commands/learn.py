"""`learn`: teach a model new images, and write it."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from orthokeep.errors import InputError, about, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.written import Written, check_report, rewriting, written
from orthokeep.vision.data import Sample
from orthokeep.vision.learning.classes import ready_to_replace
from orthokeep.vision.learning.lesson import Lesson, teach
from orthokeep.vision.learning.targets.new_images import NewImages
from orthokeep.vision.learning.targets.old_images import read_old_photos
from orthokeep.vision.models.loading import ModelSource, name_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Solvable
from orthokeep.vision.models.saving.records import Review
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.review import Reviewed, change_of, review
from orthokeep.vision.runtime import seeded


class Learned(Written, Review):
    new_classes: list[str]
    absent: list[str]
    objects: dict[str, int]  # labelled, by class
    filled: dict[str, int]  # for each class taken as unlabelled, the model's own detections


def learn(
    model: ModelSource,
    data: StrPath,
    out: StrPath,
    *,
    containing: str | None = None,
    limit: int | None = None,
    labels: str = "auto",
    absent: Collection[str] = (),
    image_size: int | None = None,
    old: StrPath | None = None,
    totals: StrPath | None = None,
    replace: str | None = None,
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    max_class_forgetting: float | None = None,
    force: bool = False,
    report: StrPath | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Learned:
    """Teach a model the training split of `data`, and write it to `out`.

    A model in Python is not changed. One that has no memory yet gets one from these images.

    Args:
        containing: Take only the images that show this class.
        limit: Take at most so many, chosen at random by `seed`.
        labels: "all" if every object is labelled, or "new" if known classes may not be; the model's
            own detections then fill them in. "auto" takes the classes that have boxes as complete.
        absent: Known classes that these images do not show, so that their detections there are
            false. The images then need no label files.
        image_size: For a YOLO, the size at which it is to run, if it was trained at another.
        old: Unlabelled photos of the old scene, which the lesson then protects too.
        totals: A CSV file of counts or masses for groups of the images, in place of their boxes.
        replace: A class to split. It goes, and the labels name those that take its objects.
        check: A data set on which to measure the old classes' F1, before and after.
        max_forgetting: The most that this F1 may fall, by default 0.05.
        max_class_forgetting: The most that any one class's may, by default 0.1.
        force: Accept the lesson whatever it costs.
        report: An HTML file to write, which says how the lesson went, even if it is refused.

    Raises:
        ForgettingError: If an F1 falls further. No model is written.
    """
    limits = Limits.of(check, max_forgetting, max_class_forgetting, force=force)
    absent, chosen = [absent] if isinstance(absent, str) else absent, (containing, limit, labels)
    if totals is not None and (chosen != (None, None, "auto") or absent or replace is not None):
        raise InputError(
            "totals hold for whole groups, and take no containing, limit, labels, absent or replace"
        )
    if report is not None:
        check_report(Path(report), out, model)
    with rewriting(model, out, device) as given, seeded(seed):
        with about(name_of(model)):
            start = given if replace is None else ready_to_replace(given, replace)
            start = start.at_size(image_size)
        if totals is not None:
            images = NewImages.of_totals(start, data, totals)
        else:
            images = NewImages.read(
                start.adapter,
                data,
                containing=containing,
                limit=limit,
                labels=labels,
                absent=absent,
                seed=seed,
            )
            images.require_something_to_learn(start.adapter, data)
        if replace is not None:
            _check_replacing(start, replace, images, data, old)
        lesson, reviewed = reviewed_lesson(start, images, old, limits)
        if report is not None:
            from orthokeep.vision.review.report.lesson import (
                write_report,  # jinja is slow to import
            )

            write_report(Path(report), lesson, reviewed, data)
        reviewed.raise_if_refused()
        change = change_of(
            lesson.labelled, images.new, reviewed.review, data, images.root, replace, absent
        )
        learned = lesson.model().after(given, change)
        learned.save(out)
    objects, seen = change["objects"], Counter(name for one in lesson.seen for name in one.names)
    filled = [] if totals else images.unlabelled
    return {
        **written(learned, len(images.samples)),
        "new_classes": images.new,
        "absent": [*absent],
        "objects": objects,
        "filled": {name: seen[name] - objects.get(name, 0) for name in filled},
        **reviewed.review,
    }


def reviewed_lesson(
    model: Model,
    images: NewImages,
    old: StrPath | None,
    limits: Limits,
    recent: Sequence[Sample] = (),
) -> tuple[Lesson, Reviewed]:
    """`recent` are a camera's frames, on which the lesson is reviewed too."""
    photos, guard = read_old_photos(old), Guard(limits, model.adapter)
    lesson = teach(model, images.samples, images.unlabelled, photos, reviewed=True)
    solvable = isinstance(model.adapter, Solvable) and model.adapter.frozen_key
    if solvable and not lesson.old.statistics:
        warn(
            "the memory has no class statistics, so this lesson takes steps, which learn less "
            "well than solving; `remember --method auto` makes them, if the budget allows"
        )
    return lesson, review(
        lesson, images.new, guard, absent=images.absent, recent=recent, by_totals=images.by_totals
    )


def _check_replacing(
    start: Model, name: str, images: NewImages, data: StrPath, old: StrPath | None
) -> None:
    if not images.new:
        raise InputError(f"{data}: names no new class to take the place of {name}")
    if old is not None and start.schedule.epochs:
        warn(f"{old}: any {name} in these photos will be learned as background")
