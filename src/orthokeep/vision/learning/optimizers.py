"""Muon, and the one loop of optimizer steps, for `train` and for lessons with epochs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.devices import mixed_precision

BATCH_SIZE = 8
WEIGHT_DECAY = 0.05
QUICK = 0.2  # of the steps, in a quick run
_WARM_UP = 0.05  # of the steps
_LONGEST_GRADIENT = 5.0

_MOMENTUM = 0.9
_QUINTIC = (3.4445, -4.7750, 2.0315)  # iterated, it takes any value in (0, 1] to near 1
_ITERATIONS = 5


def training_steps(
    next_loss: Callable[[], Tensor],
    optimizers: Sequence[Optimizer],
    peak: float,
    steps: int,
    label: str,
) -> Iterator[int]:
    """Yields the number of each finished step. The learning rate rises to `peak` and falls to 0.

    A group of parameters may have a "peak" of its own.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    for step in track(range(1, steps + 1), label):
        if not (loss := next_loss()).isfinite():
            raise InputError(f"the loss is not finite at training step {step}")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, _LONGEST_GRADIENT)
        done = step / (steps + 1)
        for group in groups:
            group["lr"] = group.get("peak", peak) * min(done / _WARM_UP, 1 - done)
        for optimizer in optimizers:
            with mixed_precision(loss.device):
                optimizer.step()
            optimizer.zero_grad()
        yield step


def minimise(
    next_loss: Callable[[], Tensor], optimizers: Sequence[Optimizer], peak: float, steps: int
) -> None:
    for _ in training_steps(next_loss, optimizers, peak, steps, "Training"):
        pass


def _orthogonalised(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Momentum with equal singular values. torch's own does not take convolutions.

    Each step has the size that AdamW's typically has, so both can share their settings.
    """

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            gradient = weight.grad.flatten(1)
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            step = _orthogonalised(gradient.lerp(momentum, _MOMENTUM)).view_as(weight)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(step, alpha=group["lr"] * 0.2 * max(gradient.shape) ** 0.5)


class MuonAndAdam(torch.optim.Optimizer):
    """Muon for the weights that mix channels, and Adam for the rest and the class layers' `rows`.

    They are one optimizer, since a memory protects a layer's weight and bias together.
    """

    def __init__(
        self, parameters: Iterable[Tensor], rows: Sequence[Tensor], peak: float, *, muon: bool
    ) -> None:
        last, learning = {*rows}, [*parameters]
        mixing = {
            one for one in learning if muon and one.ndim > 1 and min(one.shape[:2]) > 1
        } - last
        groups: list[dict[str, Any]] = [
            {"params": [one for one in learning if one not in mixing and one not in last]},
            {"params": [one for one in learning if one in last], "peak": peak},
        ]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True),
            *([Muon([one for one in learning if one in mixing], 0)] if mixing else []),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()
