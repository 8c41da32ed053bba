"""`remember`: from a model and its old data to a memory."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from orthokeep.capture import Recorder
from orthokeep.errors import InputError, listing
from orthokeep.memory.base import Builder, LayerMemory
from orthokeep.memory.budget import fit_budget
from orthokeep.memory.memory import Header, Memory, fitted, header_of, states_of
from orthokeep.memory.methods import method_named
from orthokeep.memory.settings import Settings, resolve
from orthokeep.modes import repeatable

Model = TypeVar("Model", bound=nn.Module)


def remember(
    model: Model,
    batches: Iterable[Any],
    loss: Callable[[Model, Any], Tensor],
    *,
    method: str = "auto",
    budget: int | str | None = None,
    samples: int | None = None,
    damping: float | None = None,
    alpha: float | None = None,
    rank: int | None = None,
    omega: float | None = None,
    previous: Memory | None = None,
) -> Memory:
    """Record which changes of the weights would alter the model's behaviour on `batches`.

    The model, its mode and its gradients are left as they were.

    Args:
        model: Its trainable parameters are the ones remembered.
        batches: The old data, read once.
        loss: `loss(model, batch)` gives one differentiable value for each sample.
        method: `auto`, `input`, `kronecker`, `full`, `fisher`, `lowrank` or `neig`.
        budget: The most that the memory may take: bytes, or a string like "8MB".
        samples: Stop after this many.
        damping: α as a fraction of one task's mean eigenvalue. Less protects more.
        alpha: Instead of `damping`, α itself, over raw sums.
        rank: The directions that `lowrank` keeps in each layer.
        omega: The extra weight that `neig` gives to the null space.
        previous: The memory of earlier tasks. It is not changed, and its settings carry over.
    """
    settings = resolve(
        method,
        header_of(previous).settings if previous else None,
        budget=budget,
        samples=samples,
        damping=damping,
        alpha=alpha,
        rank=rank,
        omega=omega,
    )
    return remember_with(settings, model, batches, loss, previous)


def remember_with(
    settings: Settings,
    model: Model,
    batches: Iterable[Any],
    loss: Callable[[Model, Any], Tensor],
    previous: Memory | None = None,
) -> Memory:
    recorder = Recorder(model)
    if not recorder.trainable:
        raise InputError("the model has no trainable parameter")
    old = fitted(previous, model) if previous else None
    layers = dict(header_of(old).layers) if old else {}
    states: dict[str, LayerMemory] = dict(states_of(old)) if old else {}
    for name in layers.keys() & recorder.layers.keys():
        if layers[name] != recorder.layers[name]:
            raise InputError(f"{name} trains other parameters than the previous memory has of it")

    builders = _gather(settings, recorder, model, batches, loss)
    for name in list(builders):
        layers[name] = recorder.layers[name]
        states[name] = builders.pop(name).finish(states.get(name))

    held = recorder.uncaptured.union(header_of(old).held if old else ())
    for name, layer in list(layers.items()):
        if not held.isdisjoint(layer.parameters):
            held.update(layers.pop(name).parameters)
    if held:
        warnings.warn(
            "these parameters cannot be projected, so they will be held still: "
            + listing(sorted(held)),
            stacklevel=3,
        )
    covered = held.union(*(layer.parameters for layer in layers.values()))
    header = Header(
        settings=settings,
        tasks=header_of(old).tasks + 1 if old else 1,
        layers=layers,
        held=sorted(held),
        free=[name for name in recorder.trainable if name not in covered],
    )
    return Memory(header, fit_budget({name: states[name] for name in layers}, layers, settings))


def _gather(
    settings: Settings,
    recorder: Recorder,
    model: Model,
    batches: Iterable[Any],
    loss: Callable[[Model, Any], Tensor],
) -> dict[str, Builder]:
    method = method_named(settings.method)
    builders: dict[str, Builder] = {}
    seen, scalars = 0, False
    with recorder.watching(), repeatable(model), torch.enable_grad():
        for number, batch in enumerate(batches, 1):
            losses = loss(model, batch)
            _check(losses, number)
            scalars |= losses.ndim == 0
            losses = losses.reshape(-1)
            count = min(len(losses), settings.samples - seen) if settings.samples else len(losses)
            for name, factors in recorder.factors(losses, count, by_sample=method.by_sample):
                if not all(part.sum().isfinite() for part in factors):
                    raise InputError(f"the gradient of {name} is not finite in batch {number}")
                if name not in builders:
                    builders[name] = method.builder(recorder.layers[name].shape, settings)
                builders[name].add(factors)
            seen += count
            if seen == settings.samples:
                break
    if not seen:
        raise InputError("there are no samples to remember")
    if not builders and not recorder.uncaptured:
        raise InputError("the loss does not depend on any trainable parameter of the model")
    if scalars:
        warnings.warn(
            "the loss is a scalar, so each batch counts as one sample; return one value for each "
            'sample, with reduction="none"',
            stacklevel=4,
        )
    return {name: builders[name] for name in recorder.layers if name in builders}


def _check(losses: object, number: int) -> None:
    if not isinstance(losses, Tensor):
        raise InputError(f"the loss must return a tensor, not {type(losses).__name__}")
    if losses.shape[1:].numel() != 1:
        raise InputError(
            f"the loss must return one value for each sample, not the shape {list(losses.shape)}; "
            "sum over the other dimensions"
        )
    if not losses.isfinite().all():
        raise InputError(f"the loss is not finite in batch {number}")
