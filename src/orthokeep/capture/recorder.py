"""Watching a model's forward pass, and turning a loss into each layer's factors."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokeep.capture.rules import Rule, rule_for
from orthokeep.layer import Factors, Layer


class _Call(NamedTuple):
    layer: str
    inputs: Tensor
    outputs: Tensor


def _deltas(loss: Tensor, calls: list[_Call]) -> list[Tensor | None]:
    outputs = [call.outputs for call in calls]
    return (
        [*torch.autograd.grad(loss, outputs, retain_graph=True, allow_unused=True)] if calls else []
    )


def _uses(losses: Tensor) -> Counter[Tensor]:
    """For each leaf of the autograd graph, the number of operations that read it."""
    uses, waiting = Counter[Tensor](), [losses.grad_fn]
    seen = set(waiting)
    while waiting:
        for child, _ in getattr(waiting.pop(), "next_functions", ()):
            if hasattr(child, "variable"):
                uses[child.variable] += 1
            elif child not in seen:
                seen.add(child)
                waiting.append(child)
    return uses


class Recorder:
    """Captures every layer that has a rule, and notes the other parameters that a loss uses."""

    def __init__(self, model: nn.Module) -> None:
        self.trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.layers: dict[str, Layer] = {}
        self.uncaptured: set[str] = set()
        self._modules: dict[str, tuple[nn.Module, Rule]] = {}
        self._calls: list[_Call] = []
        owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
        for name, module in model.named_modules():
            own = dict(module.named_parameters(name, recurse=False))
            learning = {key: tuple(p.shape) for key, p in own.items() if key in self.trainable}
            plain = all(owners[p] == 1 for p in own.values()) and any(
                p is module.weight for p in own.values() if hasattr(module, "weight")
            )  # neither tied to another module nor reparametrised
            if learning and plain and (rule := rule_for(module)):
                self.layers[name] = Layer(parameters=learning, groups=getattr(module, "groups", 1))
                self._modules[name] = module, rule

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, (module, _) in self._modules.items():
                record = partial(self._record, name)
                hooks.enter_context(
                    module.register_forward_hook(record, prepend=True, with_kwargs=True)
                )
            yield

    def factors(
        self, losses: Tensor, count: int, *, by_sample: bool
    ) -> Iterator[tuple[str, Factors]]:
        """Each layer's factors for the first `count` samples of the pass that gave `losses`.

        Without `by_sample`, the caller only sums over positions and need not know whose they are.
        """
        calls, self._calls = self._calls, []
        if not losses.requires_grad:
            return
        self._note_uncaptured(losses, calls)
        deltas = _deltas(losses.sum(), calls)
        if len(losses) == 1 or (count == len(losses) and not by_sample):
            yield from self._by_layer(calls, deltas, pool=True)
        elif self._rows_are_samples(losses, calls, deltas):
            for name, factors in self._by_layer(calls, deltas, pool=False):
                first = Factors(*(part[:count] for part in factors))
                yield name, first if by_sample else first.pooled()
        else:
            for loss in losses[:count] if by_sample else [losses[:count].sum()]:
                yield from self._by_layer(calls, _deltas(loss, calls), pool=True)

    def _record(
        self, name: str, _: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Tensor
    ) -> Tensor:
        if outputs.requires_grad:
            inputs = (*args, *kwargs.values())[0]
            self._calls.append(_Call(name, inputs.detach(), outputs))
            return outputs.clone()  # so that an in-place activation cannot overwrite the record
        return outputs

    def _note_uncaptured(self, losses: Tensor, calls: list[_Call]) -> None:
        """Find the parameters that the loss uses more often than the recorded calls explain."""
        uses = _uses(losses)
        calls_of = Counter(name for call in calls for name in self.layers[call.layer].parameters)
        self.uncaptured.update(n for n, p in self.trainable.items() if uses[p] > calls_of[n])

    def _rows_are_samples(
        self, losses: Tensor, calls: list[_Call], deltas: list[Tensor | None]
    ) -> bool:
        """Whether row i of every layer's output serves sample i alone.

        Sizes cannot tell: a layer may run on boxes, or on sequences with the batch second. But
        where it holds, weighting each sample's loss weights its row of the gradient alike.
        """
        weights = torch.randperm(len(losses), generator=torch.Generator().manual_seed(0))
        weights = (1 + weights / len(losses)).to(losses)
        for plain, weighted in zip(deltas, _deltas(losses @ weights, calls), strict=True):
            if plain is None or weighted is None:
                continue
            if plain.ndim < 2 or len(plain) != len(losses):
                return False
            expected = plain.flatten(1) * weights[:, None].to(plain)
            tolerance = torch.finfo(plain.dtype).eps ** 0.5 * expected.norm()
            if (weighted.flatten(1) - expected).norm() > tolerance:
                return False
        return True

    def _by_layer(
        self, calls: list[_Call], deltas: list[Tensor | None], *, pool: bool
    ) -> Iterator[tuple[str, Factors]]:
        for name in self.layers:
            parts = [
                self._factors(name, call.inputs, delta)
                for call, delta in zip(calls, deltas, strict=True)
                if call.layer == name and delta is not None
            ]
            parts = [part.pooled() for part in parts] if pool else parts
            if len(parts) == 1:
                yield name, parts[0]
            elif parts:
                yield name, Factors(*(torch.cat(side, 2) for side in zip(*parts, strict=True)))

    def _factors(self, name: str, inputs: Tensor, deltas: Tensor) -> Factors:
        module, rule = self._modules[name]
        learning = {key.rpartition(".")[2] for key in self.layers[name].parameters}
        dtype = torch.promote_types(next(module.parameters()).dtype, torch.float32)
        inputs, deltas = rule(module, inputs.to(dtype), deltas.to(dtype))
        columns = [inputs] if "weight" in learning else []
        columns += [torch.ones_like(inputs[..., :1])] if "bias" in learning else []
        return Factors(torch.cat(columns, 3), deltas)
