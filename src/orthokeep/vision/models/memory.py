"""Making a model's memory from labelled images."""

import warnings
from collections.abc import Callable, Sequence

from torch import Tensor

from orthokeep.core.memory.memory import Memory
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.core.memory.statistics import Statistics
from orthokeep.core.remember import remember_beside
from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.types import Loss, Schedule
from orthokeep.vision.inference.features import rough_features, view_features
from orthokeep.vision.inference.views import view_of

# For one image, the value whose gradient the memory records: that image's column of the matrix A.
Column = Callable[[Adapter, Sample], Tensor]

SAMPLES_IF_KEPT = 256  # for the methods whose size grows with the samples
MOST_SAMPLES = 2000
_ALWAYS_ENOUGH = 100_000  # bytes, for the other methods, which can shrink to little but a header


def output_column(adapter: Adapter, sample: Sample) -> Tensor:
    view = view_of(adapter, sample)
    return adapter.memory_probe(rough_features(adapter, [view]), view.objects(adapter))


def image_loss(adapter: Adapter, sample: Sample) -> Loss:
    view = view_of(adapter, sample)
    return adapter.loss_terms(view_features(adapter, [view]), view.objects(adapter))


def loss_column(adapter: Adapter, sample: Sample) -> Tensor:
    """The paper's choice."""
    return image_loss(adapter, sample).mean()[None]


def memory_settings(
    method: str, budget: int | str | None, schedule: Schedule | None = None
) -> Settings:
    """A family's `schedule` has defaults of its own."""
    keeps_samples = method_named(resolve(method).method).keeps_samples
    return resolve(
        method,
        budget=schedule.budget if schedule and budget is None and method == "auto" else budget,
        damping=schedule and schedule.damping,
        samples=SAMPLES_IF_KEPT if keeps_samples else MOST_SAMPLES,
    )


def spread(samples: Sequence[Sample], most: int | None) -> list[Sample]:
    """At most so many, evenly spaced, since a folder is often sorted by class or by time."""
    count = min(most or len(samples), len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]


def make_memory(
    adapter: Adapter,
    samples: Sequence[Sample],
    settings: Settings,
    column: Column = output_column,
    previous: Memory | None = None,
    statistics: Statistics | None = None,
    *,
    named: bool = False,
) -> Memory:
    """`named` is for a memory that has no model file around it to name the classes."""
    chosen = track(spread(samples, settings.samples), "Remembering")
    return remember_beside(
        statistics,
        settings,
        adapter.model,
        chosen,
        lambda _, sample: column(adapter, sample),
        previous,
        adapter.classes if named else (),
    )


def check_budget(adapter: Adapter, samples: Sequence[Sample], settings: Settings) -> None:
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
