"""`add_classes`: `learn` for a model in Python, which returns the model and writes nothing."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from orthokeep.core.memory.memory import Memory
from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.vision.commands.learn import reviewed_lesson
from orthokeep.vision.learning.targets.new_images import NewImages
from orthokeep.vision.models.loading import Held, open_model, path_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.pytorch.adapter import Adapter, FromModel, in_the_modes_of
from orthokeep.vision.models.pytorch.tensors import Transform
from orthokeep.vision.review.guard import Limits
from orthokeep.vision.review.review import change_of, warn_of_doubts
from orthokeep.vision.runtime import seeded

Given = TypeVar("Given", bound=Held | Model)

_ADVICE = "Check the labels. To measure it, give check=, and to accept it, force=True"


def add_classes(
    model: Given,
    memory: Memory | None,
    data: StrPath,
    *,
    classes: Sequence[str] | None = None,
    transform: Transform | None = None,
    labels: str = "auto",
    absent: Collection[str] = (),
    image_size: int | None = None,
    old: StrPath | None = None,
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    max_class_forgetting: float | None = None,
    force: bool = False,
    seed: int = 0,
) -> Given:
    """A copy of the model with an output for each new class in `data`, in the order of their names.

    It learns as `learn` does, and warns of each doubt. The model and memory are not changed.

    Args:
        model: A model of any family, an `Adapter`, or what `load_model` gave.
        memory: What `remember` returned. With None, the model's own serves, or one is made.
        data: A folder for each class, or for a detector a data set with boxes.
        classes: A name for each of the model's outputs, if the memory has none.
        transform: A classifier's own way from a PIL image to its input.
        labels: As for `learn`. Only the new classes need boxes.
        absent: Known classes that these images do not show.
        image_size: For a YOLO, the size at which it is to run.
        old: Unlabelled photos of the old scene, which the lesson then protects too.
        check: A data set on which to measure the old classes' F1, before and after.
        max_forgetting: The most that this F1 may fall, by default 0.05.
        max_class_forgetting: The most that any one class's may, by default 0.1.
        force: Accept the lesson whatever it costs.

    Raises:
        ForgettingError: If an F1 falls further.
    """
    limits = Limits.of(check, max_forgetting, max_class_forgetting, force=force)
    if path_of(model):
        raise InputError(f"{model}: add_classes takes a model in Python; for a file, use learn")
    given = open_model(model, classes=classes, transform=transform, memory=memory)
    start, absent = given.at_size(image_size), [absent] if isinstance(absent, str) else absent
    images = NewImages.read(start.adapter, data, labels=labels, absent=absent, seed=seed)
    images.require_something_to_learn(start.adapter, data)
    with seeded(seed):
        lesson, reviewed = reviewed_lesson(start, images, old, limits)
        reviewed.raise_if_refused(_ADVICE)
        warn_of_doubts(reviewed.review)
        if isinstance(model, Model):
            change = change_of(
                lesson.labelled, images.new, reviewed.review, data, images.root, absent=absent
            )
            return lesson.model().after(given, change)  # type: ignore[return-value]
        new = Adapter.of(lesson.adapter())
    if isinstance(model, Adapter):
        in_the_modes_of(new.model, model.model)
        return new  # type: ignore[return-value]
    return FromModel.of(new).returned_as(model)
