"""`remember`: from a model and its old data to a memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from orthokeep.core import distributed
from orthokeep.core.gathering import Gathering
from orthokeep.core.memory.budget import beside
from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.memory import Memory, empty_layers, header_of, states_of
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.core.memory.statistics import Statistics
from orthokeep.core.memory.summing import added, as_one_task, completed
from orthokeep.core.modes import repeatable, unwrapped
from orthokeep.core.signed import SignedOutputs
from orthokeep.errors import InputError, listing, warn

Model = TypeVar("Model", bound=nn.Module)


def remember(
    model: Model,
    batches: Iterable[Any],
    loss: Callable[[Model, Any], Tensor] | None = None,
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

    The model, its mode and its gradients are left as they were. In a process group, as under
    `torchrun`, every process must call this: they share the batches, and all get the same memory.

    Args:
        model: Its trainable parameters are the ones remembered.
        batches: The old data, read once.
        loss: `loss(model, batch)` gives one differentiable value for each sample. By default it is
            the `signed_sum` of the model's outputs, which needs no labels. The model is then called
            on a tensor, on the first item of a tuple or list, or with a dict's items by name.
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
    loss = SignedOutputs(distributed.place()[0]) if loss is None else loss
    return _remember(settings, model, batches, loss, previous, for_vision=False)


def _remember(
    settings: Settings,
    model: Model,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    previous: Memory | None,
    *,
    for_vision: bool,
) -> Memory:
    inner = unwrapped(model)
    old = fitted(previous, inner) if previous else None
    earlier = header_of(old).layers if old else {}
    gathering = Gathering(inner, loss, settings, earlier, for_vision=for_vision)
    with torch.inference_mode(False), torch.enable_grad(), repeatable(inner):
        gathering.read(batches)
    with gathering.algebra():
        memory = as_one_task(reduce(added, distributed.exchanged(gathering.finish())))
        if not states_of(memory):
            raise InputError("the loss does not depend on any trainable parameter of the model")
        empty = empty_layers(memory)
        memory = completed(added(memory, old) if old else memory)
    if empty and not for_vision:  # There, a layer is empty while it has no object or no class.
        warn(
            f"every gradient of {listing(empty.values(), 30)} is zero, so this task's memory of "
            "them is empty and protects nothing; if the loss is zero, call `remember` without it"
        )
    if free := [name for name in header_of(memory).free if name in gathering.grouping.parameters]:
        warn(f"the loss does not use these parameters, so they stay free: {listing(free, 30)}")
    return memory


def remember_beside(
    statistics: Statistics | None,
    settings: Settings,
    model: Model,
    batches: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    previous: Memory | None = None,
    classes: Sequence[str] = (),
) -> Memory:
    """For images: with the classes' names, and under `input` their statistics."""
    return beside(
        statistics,
        classes,
        settings,
        lambda reduced: _remember(reduced, model, batches, loss, previous, for_vision=True),
    )
