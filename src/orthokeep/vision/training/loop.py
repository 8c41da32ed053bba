"""The one loop of optimizer steps, for `train` and for lessons with a schedule."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.devices import fast_arithmetic

BATCH_SIZE = 8
WEIGHT_DECAY = 0.05
QUICK = 0.2  # of the steps, in a quick run
_WARM_UP = 0.05  # of the steps
_LONGEST_GRADIENT = 5.0


def descend(
    next_loss: Callable[[], Tensor],
    optimizers: Sequence[Optimizer],
    peak: float,
    steps: int,
    label: str = "Training",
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
            with fast_arithmetic(loss.device):
                optimizer.step()
            optimizer.zero_grad()
        yield step
