"""Making a model's memory from labelled images."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from orthokeep.core.layer import Layer
from orthokeep.core.memory.budget import beside
from orthokeep.core.memory.inputs import InputCovariance
from orthokeep.core.memory.memory import Header, Memory
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.core.memory.spectrum import Spectrum
from orthokeep.core.memory.statistics import Statistics
from orthokeep.core.memory.summing import extended
from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.base import CORRECTION, BaseAdapter
from orthokeep.vision.families.traits import Schedule
from orthokeep.vision.inference.features import rough_features, view_features
from orthokeep.vision.inference.views import view_of

if TYPE_CHECKING:
    from torch import Tensor

    from orthokeep.vision.families.types import Loss

T = TypeVar("T")

SAMPLES_IF_KEPT = 256  # for the methods whose size grows with the samples
MOST_SAMPLES = 2000
_SUREST = 40  # logit, beyond which a cell's weight would be subnormal, and slow
_ALWAYS_ENOUGH = 100_000  # bytes, for the other methods, which can shrink to little but a header


def _output_column(adapter: BaseAdapter, sample: Sample, *, stand_in: bool) -> "Tensor":
    """The value whose gradient the memory records: one image's column of the matrix A."""
    view, network = view_of(adapter, sample), adapter.in_torch()
    inputs = rough_features(adapter, [view])
    return network.memory_probe(
        network.stand_in(inputs) if stand_in else inputs, view.objects(adapter)
    )


def image_loss(adapter: BaseAdapter, sample: Sample) -> "Loss":
    view = view_of(adapter, sample)
    return adapter.in_torch().loss_terms(view_features(adapter, [view]), view.objects(adapter))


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
        or (SAMPLES_IF_KEPT if keeps_samples else MOST_SAMPLES),
    )


def spread(samples: Sequence[T], most: int | None) -> list[T]:
    """At most so many, evenly spaced, since a folder is often sorted by class or by time."""
    count = min(most or len(samples), len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]


def make_memory(
    adapter: BaseAdapter,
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
    chosen = track(spread(samples, settings.samples), "Remembering")
    classes = adapter.classes if named else ()
    if not (network := adapter.differentiable()):
        raw = _without_gradients(adapter, chosen, settings)
        return beside(statistics, classes, settings, partial(extended, previous, raw))
    from orthokeep.core.remember import remember_beside  # which imports torch

    def column(_: object, sample: Sample) -> "Tensor":
        if of_loss:
            return image_loss(adapter, sample).mean()[None]
        return _output_column(adapter, sample, stand_in=sample in stand_ins)

    return remember_beside(statistics, settings, network.model, chosen, column, previous, classes)


def _without_gradients(
    adapter: BaseAdapter, samples: Iterable[Sample], settings: Settings
) -> Memory:
    """The raw sums for the one layer of an export that takes steps, if it has that layer.

    It is linear in each cell's features, so they are what the memory records, each weighted by the
    loss's curvature in its cell. That is what `memory_probe` gives through torch.
    """
    if settings.method != "input":
        raise InputError(
            f"an ONNX model's memory has the method auto or input, not {settings.method}"
        )
    layers, states, solvable = {}, {}, adapter.solvable()
    if solvable and (finding := solvable.with_finder()):
        layer = Layer(
            parameters={name: one.shape for name, one in finding.learning_weights().items()}
        )
        covariance = np.zeros((1, layer.shape.columns, layer.shape.columns))
        for sample in samples:
            cells = finding.cells(view_features(finding, [view_of(finding, sample)]))
            x = np.column_stack([np.concatenate(cells.features), np.ones_like(cells.logits)])
            x /= 2 * np.cosh(cells.logits[:, None].clip(-_SUREST, _SUREST) / 2)  # times √(p(1 − p))
            covariance += x.T @ x
        finding.rest()
        layers[CORRECTION] = layer
        states[CORRECTION] = InputCovariance(*Spectrum.of(covariance, np.float32))
    return Memory(Header(settings=settings, tasks=1, layers=layers, free=[]), states)


def check_budget(adapter: BaseAdapter, samples: Sequence[Sample], settings: Settings) -> None:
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
