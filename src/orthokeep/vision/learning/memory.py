"""Making a model's memory from labelled images, and keeping it up to date."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from orthokeep.core.memory.budget import beside, warn_of_no_statistics
from orthokeep.core.memory.memory import Memory, blank, header_of, statistics_in
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError, listing, warn
from orthokeep.progress import track
from orthokeep.vision import defaults
from orthokeep.vision.data import Sample, class_names, spread
from orthokeep.vision.learning import class_head
from orthokeep.vision.learning.targets.old_images import unprotected_classes
from orthokeep.vision.learning.targets.pseudo_labels import pseudo_labelled
from orthokeep.vision.models.inference.features import mixed_precision_features, view_features
from orthokeep.vision.models.inference.views import View, view_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import DenseSolvable, Predictor, Solvable, Steppable
from orthokeep.vision.models.settings import Schedule

if TYPE_CHECKING:
    from torch import Tensor

    from orthokeep.vision.models.pytorch.tensors import Loss, Targets

SAMPLES_IF_KEPT = 256  # for the methods whose size grows with the samples
_ALWAYS_ENOUGH = 100_000  # bytes, for the other methods, which can shrink to little but a header


def view_loss(adapter: Steppable, view: View) -> "Loss":
    return adapter.loss_terms(view_features(adapter, [view]), _targets(adapter, view))


def image_loss(adapter: Steppable, sample: Sample) -> "Loss":
    return view_loss(adapter, view_of(adapter, sample))


def _targets(adapter: Steppable, view: View) -> "Targets":
    from orthokeep.vision.models.pytorch.tensors import Targets  # which imports torch

    return Targets.of(view.labels(adapter.classes), adapter.device)


def steps_can_harm(adapter: Predictor) -> bool:
    return not isinstance(adapter, Steppable) or adapter.fixed_classes() != adapter.classes


def memory_settings(
    method: str, budget: int | str | None, schedule: Schedule | None = None
) -> Settings:
    """A family's `schedule` has defaults of its own."""
    name = resolve(method).method  # Asking the method itself imports torch.
    keeps_samples = name != "input" and method_named(name).keeps_samples
    return resolve(
        method,
        budget=budget,
        damping=schedule and schedule.damping,
        samples=(schedule and schedule.samples)
        or (SAMPLES_IF_KEPT if keeps_samples else defaults.MOST_SAMPLES),
    )


def make_memory(
    adapter: Predictor,
    samples: Sequence[Sample],
    settings: Settings,
    previous: Memory | None = None,
    statistics: Statistics | None = None,
    *,
    named: bool = False,
    of_loss: bool = False,
    stand_ins: Collection[Sample] = (),
) -> Memory:
    """Of the model's outputs on these images, or as in the paper `of_loss`.

    `named` is for a memory that has no model file around it to name the classes. Of the samples,
    `stand_ins` are new images that are there for lack of old ones.
    """
    classes = adapter.classes if named else ()
    solved = statistics and settings.method == "input" and isinstance(adapter, DenseSolvable)
    if solved or not isinstance(adapter, Steppable):
        memory = _of_statistics(statistics, settings, previous, classes)
        if statistics_in(memory) or not isinstance(adapter, Steppable):
            return memory
        statistics = None  # They did not fit.
    from orthokeep.core.remember import remember_beside  # which imports torch

    def column(_: object, sample: Sample) -> "Tensor":
        """The value whose gradient the memory records: one image's column of the matrix A."""
        if of_loss:
            return image_loss(adapter, sample).mean()[None]
        inputs = mixed_precision_features(adapter, [view := view_of(adapter, sample)])
        inputs = adapter.synthetic_inputs(inputs) if sample in stand_ins else inputs
        return adapter.memory_probe(inputs, _targets(adapter, view))

    chosen = track(spread(samples, settings.samples), "Remembering")
    return remember_beside(statistics, settings, adapter.model, chosen, column, previous, classes)


def _of_statistics(
    statistics: Statistics | None,
    settings: Settings,
    previous: Memory | None,
    classes: Sequence[str],
) -> Memory:
    """For a model that takes no steps, and so needs no memory for its layers."""
    if settings.method != "input":
        raise InputError(
            f"an ONNX model's memory has the method auto or input, not {settings.method}"
        )
    tasks = header_of(previous).tasks + 1 if previous else 1
    return beside(statistics, classes, settings, partial(blank, names=(), tasks=tasks))


def check_budget(adapter: Predictor, samples: Sequence[Sample], settings: Settings) -> None:
    """Refuse, before training, a budget that the memory could not meet afterwards."""
    if not settings.budget:
        return
    if method_named(settings.method).keeps_samples:
        column = make_memory(adapter, samples[:1], resolve(settings.method)).nbytes
        if (needed := column * len(spread(samples, settings.samples))) > settings.budget:
            raise InputError(
                f"a budget of {settings.budget:,} bytes is too small: this {settings.method} "
                f"memory needs about {needed:,}; raise the budget or choose another method"
            )
    elif settings.budget < _ALWAYS_ENOUGH:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            make_memory(adapter, samples[:1], settings)


def remembering(
    model: Model,
    samples: Sequence[Sample],
    settings: Settings,
    *,
    self_labelled: bool,
    named: bool = False,
) -> Model:
    """With a new memory of these images."""
    adapter, statistics = model.adapter, None
    solvable = adapter if isinstance(adapter, Solvable) and adapter.frozen_key else None
    if solvable and not solvable.names_every_object:  # Its statistics hold its lessons too.
        statistics = class_head.updated(solvable, samples, _lasting_statistics(model))
    elif solvable and settings.method != "input":
        warn_of_no_statistics(settings.method)
    elif solvable and class_names(samples):
        statistics = class_head.statistics_of(solvable, samples, self_labelled=self_labelled)
    memory = make_memory(adapter, samples, settings, statistics=statistics, named=named)
    return replace(model, memory=memory, rates=None)


def _lasting_statistics(model: Model) -> Statistics:
    if not model.statistics:
        raise InputError(
            "an ONNX YOLO's memory cannot be made again from photos; put its "
            ".orthokeep.safetensors file beside it, or export the YOLO again with --learnable"
        )
    return model.statistics


def remembering_too(
    model: Model, samples: Sequence[Sample], statistics: Statistics | None
) -> Model:
    """With these images added to its memory, as one more task."""
    if not steps_can_harm(model.adapter):
        return model
    previous = model.required_memory
    settings = header_of(previous).settings
    memory = make_memory(
        model.adapter, samples, settings, previous, statistics, of_loss=bool(model.schedule.rates)
    )
    return replace(model, memory=memory)


def ready_for_a_lesson(
    model: Model,
    new_images: Sequence[Sample],
    unlabelled: Collection[str],
    photos: Sequence[Sample],
) -> Model:
    """With the old `photos` in its memory. If it has none, one is made from what there is."""
    adapter = model.adapter
    settings = memory_settings("auto", None, model.schedule)
    if not steps_can_harm(adapter):  # The photos serve as backgrounds instead.
        parameters = Steppable.of(adapter).model.named_parameters()
        free = [name for name, one in parameters if one.requires_grad]
        return model if model.memory else replace(model, memory=blank(settings, free))
    if isinstance(adapter, Solvable) and not adapter.names_every_object:
        _lasting_statistics(model)
    samples = pseudo_labelled(adapter, photos, adapter.classes)
    if model.memory and samples:
        return remembering_too(
            model, samples, class_head.updated(adapter, samples, model.statistics)
        )
    if model.memory:
        return model
    if not samples and not isinstance(adapter, Steppable):
        raise InputError(
            "this ONNX model has no memory beside it; copy the .orthokeep.safetensors file that "
            "`export --learnable` wrote, or give --old with unlabelled photos of the old scene"
        )
    if not samples and not adapter.traits.has_boxes:
        raise InputError(
            "this classifier has no memory, and the new images show none of its old classes; give "
            "--old with unlabelled images of those, or run `remember` first"
        )
    if isinstance(adapter, Solvable) and samples:
        model = remembering(model, samples, settings, self_labelled=True)
    else:
        new = [s.only(adapter.classes) for s in pseudo_labelled(adapter, new_images, unlabelled)]
        samples += new
        model = replace(model, memory=make_memory(adapter, samples, settings, stand_ins={*new}))
    _say_what_is_unprotected(unprotected_classes(adapter, samples), with_photos=bool(photos))
    return model


def _say_what_is_unprotected(absent: list[str], *, with_photos: bool) -> None:
    if not with_photos:
        classes = f"{listing(absent)}, which it does not find in them, nor " if absent else ""
        warn(
            "the model had no memory, so one was made from the new images and its own detections. "
            f"That cannot protect {classes}scenes that look different, where a new class may be "
            "seen falsely; to protect those, give --old with unlabelled photos of the old scene"
        )
    elif absent:
        warn(f"the model finds no {listing(absent)} in the old photos, so those are less protected")
