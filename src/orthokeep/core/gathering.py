"""One pass over the old data, feeding each layer's builder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from orthokeep.core import distributed
from orthokeep.core.capture import Backward, Grouping, Thinner, Tracer
from orthokeep.core.layer import Layer
from orthokeep.core.memory import ram
from orthokeep.core.memory.base import Builder, Load
from orthokeep.core.memory.memory import Header, Memory
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings
from orthokeep.core.modes import WithoutDropout, algebra_device, full_precision
from orthokeep.errors import InputError, warn

_END = object()


class Gathering:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        settings: Settings,
        earlier: Mapping[str, Layer],
    ) -> None:
        self.model, self.loss, self.settings = model, loss, settings
        self.method = method_named(settings.method)
        self.grouping = Grouping(model, earlier)
        if not self.grouping.parameters:
            raise InputError("the model has no trainable parameter")
        self.like = next(iter(self.grouping.parameters.values()))
        self.free_ram = ram.available(self.like.device)
        self.layers: dict[str, Layer] = {}
        self.builders: dict[str, Builder] = {}
        self.positions: dict[str, int] = {}
        self.thinner = Thinner()
        self.seen = 0  # samples, by all processes
        self.scalars = False

    def read(self, batches: Iterable[Any]) -> None:
        own = distributed.own_share(batches)
        rounds, remaining = _length(own), iter(own)
        for number in count(1):
            if not self._round(next(remaining, _END), number, rounds):
                break
        if not self.seen:
            raise InputError("there are no samples to remember")
        if self.scalars:
            warn(
                "the loss is a scalar, so each batch counts as one sample; return one value for "
                'each sample, with reduction="none"'
            )

    def finish(self) -> Memory:
        """The raw sums over this process's samples."""
        names = dict.fromkeys(self.grouping.owners[key] for key in self.grouping.parameters)
        layers = {name: self.layers[name] for name in names if name in self.layers}
        free = [key for key in self.grouping.parameters if self.grouping.owners[key] not in layers]
        header = Header(settings=self.settings, tasks=1, layers=layers, free=free)
        return Memory(header, {name: self.builders.pop(name).finish() for name in layers})

    @contextmanager
    def algebra(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), full_precision(self.like.device):
            yield

    def _round(self, batch: Any, number: int, rounds: int | None) -> bool:
        """One batch in each process. False once there is nothing more to take."""
        tracer = Tracer(self.grouping.parameters)
        losses = torch.empty(0)
        if batch is not _END:
            with tracer, WithoutDropout():
                losses = self.loss(self.model, batch)
            _check(losses, number)
            self.scalars |= losses.ndim == 0
            losses = losses.reshape(-1)

        sizes = distributed.counts(-1 if batch is _END else len(losses))
        if max(sizes) < 0:
            return False
        sizes, most = [max(size, 0) for size in sizes], self.settings.samples or 2**63
        taken = min(len(losses), most - self.seen - sum(sizes[: distributed.place()[0]]))
        expected = min(self.seen + sum(sizes) * (rounds - number + 1 if rounds else 1), most)
        self.seen = min(self.seen + sum(sizes), most)
        if taken > 0 and losses.requires_grad:
            with full_precision(self.like.device):
                by_sample = self.method.by_sample
                backward = Backward(self.grouping, tracer.calls, losses, taken, by_sample=by_sample)
                self._add(backward, number, max(expected, self.seen))
        return self.seen < most

    def _add(self, backward: Backward, number: int, expected_samples: int) -> None:
        self.layers |= backward.layers
        self.positions |= {name: backward.positions(name) for name in backward.layers}
        loads = {
            name: Load(layer.shape, expected_samples, self.positions[name])
            for name, layer in self.layers.items()
        }
        if loads:
            ram.check_ram(loads, self.settings, self.like, self.free_ram)
        thinning = self.method.may_thin([load.shape for load in loads.values()], self.settings)
        for name, factors in backward.factors(self.thinner if thinning else None):
            if not factors.finite():
                raise InputError(f"the gradient of {name} is not finite in batch {number}")
            if name not in self.builders:
                self.builders[name] = self.method.builder(self.layers[name].shape, self.settings)
            self.builders[name].add(factors.to(algebra_device(factors.inputs.device)))


def _length(batches: Iterable[Any]) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over a stream
        return None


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
