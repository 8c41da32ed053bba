"""Fitting some rows of a classifier to class statistics, while its other rows stay.

This is for rows that were not solved from those statistics. They may know more than the statistics
do, as when a model was trained on thousands of images and remembered from fifty.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.core.memory.statistics import Statistics

_IMAGINED = 800  # objects of each class that is fitted
_IMAGINED_OF_THE_OTHERS = 8000  # at most, in all
_PENALTY = 3e-3  # on a row's change, with the features at unit variance
_ITERATIONS = 60


@torch.no_grad()
def fit_rows(layer: nn.Linear, free: Tensor, statistics: Statistics, solved: nn.Linear) -> None:
    """Move the `free` rows until they claim made-up objects as the `solved` classifier does.

    `solved` gives the log-odds of the classes' Gaussians. The fixed rows act as one output, so how
    they share an object among themselves is left to them.
    """
    seen = statistics.counts > 0
    each = min(_IMAGINED_OF_THE_OTHERS // max(int((seen & ~free).sum()), 1) + 1, _IMAGINED)
    counts = torch.where(free, _IMAGINED, each) * seen
    classes = torch.arange(len(counts)).repeat_interleave(counts)
    objects = statistics.means[classes].float() + statistics.imagine(len(classes))
    weights = 1 / (counts[classes] * seen.sum())

    def merged(logits: Tensor) -> Tensor:
        fixed = [logits[:, ~free].logsumexp(1, keepdim=True)] if not free.all() else []
        return torch.cat([*fixed, logits[:, free]], 1)

    start = merged(F.linear(objects, layer.weight[:, : statistics.size].cpu(), layer.bias.cpu()))
    targets = merged(solved(objects)).softmax(1)
    centre = objects.mean(0)
    scale = (objects - centre).square().mean().sqrt() + 1e-12
    rows, biases = _descended((objects - centre) / scale, start, targets, weights, int(free.sum()))
    rows = rows / scale
    layer.weight[free, : statistics.size] += rows.to(layer.weight)
    layer.bias[free] += (biases - rows @ centre).to(layer.bias)


@torch.enable_grad()
def _descended(
    inputs: Tensor, start: Tensor, targets: Tensor, weights: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The change of the last `count` outputs."""
    rows = torch.zeros(count, inputs.shape[1], requires_grad=True)
    biases = torch.zeros(count, requires_grad=True)
    search = torch.optim.LBFGS([rows, biases], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        logits = start + F.pad(F.linear(inputs, rows, biases), (start.shape[1] - count, 0))
        total = F.cross_entropy(logits, targets, reduction="none") @ weights
        total = total + _PENALTY * rows.square().sum()
        total.backward()
        return total

    search.step(loss)
    return rows.detach(), biases.detach()
