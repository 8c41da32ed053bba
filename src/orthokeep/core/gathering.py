"""One pass over the old data, feeding each layer's builder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from orthokeep.core import distributed
from orthokeep.core.capture import Backward, Grouping, OutlierLimiter, Thinner, Tracer, ZeroStart
from orthokeep.core.capture.tracer import Call
from orthokeep.core.factors import Factors
from orthokeep.core.layer import Layer
from orthokeep.core.memory import ram
from orthokeep.core.memory.base import Builder, Load
from orthokeep.core.memory.memory import Header, Memory
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings
from orthokeep.core.modes import WithoutDropout, algebra_device, full_precision
from orthokeep.errors import InputError, listing, warn

_END = object()


class Gathering:
    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        settings: Settings,
        earlier: Mapping[str, Layer],
        *,
        for_vision: bool,
    ) -> None:
        """`for_vision` takes the gradients as they come.

        Pixels have no outliers, and a family's own loss already reaches behind its gates.
        """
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
        self.for_vision = for_vision
        self.limiters: dict[str, OutlierLimiter] = {}
        self.seen = 0  # samples, by all processes
        self.scalars = False

    def read(self, batches: Iterable[Any]) -> None:
        own = distributed.own_share(batches)
        rounds, remaining = _length(own), iter(own)
        with ExitStack() as gates:
            zero_start = ZeroStart(self.grouping, until=gates)
            for number in count(1):
                if not self._round(next(remaining, _END), number, rounds, zero_start):
                    break
        with self.algebra():
            for name, limiter in self.limiters.items():
                self._build(name, limiter.release())
        if not self.seen:
            raise InputError("there are no samples to remember")
        if self.scalars:
            warn(
                "the loss is a scalar, so each batch counts as one sample; return one value for "
                'each sample, with reduction="none"'
            )
        if odd := sorted(set[int]().union(*(one.batches for one in self.limiters.values()))):
            warn(
                "a few samples have far larger gradients than the others, and were scaled down so "
                "as not to drown them. They may hold faulty readings. Counted from 1, their "
                f"batches are: {listing(map(str, odd))}"
            )
        if zero_start.hidden and self.settings.alpha:
            warn(
                "these layers are in branches that start at zero, so `alpha` leaves them almost "
                f"free; use `damping`: {listing(sorted(zero_start.hidden), 30)}"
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

    def _round(self, batch: Any, number: int, rounds: int | None, zero_start: ZeroStart) -> bool:
        """One batch in each process. False once there is nothing more to take."""
        calls, losses = ([], torch.empty(0)) if batch is _END else self._traced(batch, number)
        while not self.for_vision and zero_start.opened(calls, losses):
            calls, losses = self._traced(batch, number)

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
                backward = Backward(self.grouping, calls, losses, taken, by_sample=by_sample)
                self._add(backward, number, max(expected, self.seen))
        return self.seen < most

    def _traced(self, batch: Any, number: int) -> tuple[list[Call], Tensor]:
        with Tracer(self.grouping.parameters) as tracer, WithoutDropout():
            losses = self.loss(self.model, batch)
        _check(losses, number)
        self.scalars |= losses.ndim == 0
        return tracer.calls, losses.reshape(-1)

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
        for name, factors, samples in backward.factors(self.thinner if thinning else None):
            if not factors.finite():
                raise InputError(f"the gradient of {name} is not finite in batch {number}")
            if name not in self.builders:
                self.builders[name] = self.method.builder(self.layers[name].shape, self.settings)
                self.limiters[name] = OutlierLimiter()
            factors, limit = factors.to(algebra_device(factors.inputs.device)), self.limiters[name]
            self._build(name, [factors] if self.for_vision else limit(factors, samples, number))

    def _build(self, name: str, parts: Iterable[Factors]) -> None:
        for factors in parts:
            if not factors.fit():
                raise InputError(f"the inputs or gradients of {name} are too large to be squared")
            self.builders[name].add(factors)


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
