"""Keeping a few huge gradients, as from a faulty reading, from drowning all the others.

A memory is scaled by its trace and cut by its largest eigenvalue, and one sample can be both.
"""

import math
from collections import deque
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.core.factors import Factors

_FEW, _FEWEST = 0.05, 3  # of the samples may be outliers. The next largest is the usual limit.
OUTLIER = 100  # times that limit, in squared length
_LEAST_SAMPLES = 8  # to judge by
_WAITING_SAMPLES, _WAITING_NUMBERS = 256, 2**18  # at most, once there are those
_HISTORY = 2048


class _Measured(NamedTuple):
    factors: Factors
    owners: Tensor  # (samples or 1, positions): each position's sample
    sizes: Tensor  # (samples,): Σ‖δ‖²‖x‖²
    batch: int


class OutlierLimiter:
    """Scales one layer's outliers down to the usual limit, and leaves all other samples alone.

    The first samples wait until there are enough to judge them.
    """

    def __init__(self) -> None:
        self.sizes = torch.empty(0, dtype=torch.float64)  # the latest that are not zero
        self.input_squares: deque[float] = deque(maxlen=_HISTORY)  # each batch's median
        self.waiting: list[_Measured] = []
        self.samples = self.numbers = 0
        self.batches: set[int] = set()  # in which there were outliers

    def __call__(self, factors: Factors, samples: int, batch: int) -> Iterator[Factors]:
        squares = _squares(factors.inputs)
        self.input_squares.append(float(squares.median()))
        squares = squares if factors.deltas is None else squares * _squares(factors.deltas)
        squares = squares.sum(1).cpu()
        owners = owners_of(squares.numel(), samples)
        sizes = squares.new_zeros(samples).index_add_(0, owners, squares.flatten())
        self.sizes = torch.cat([self.sizes[-_HISTORY:], sizes[sizes > 0]])
        self.waiting.append(_Measured(factors, owners.view(squares.shape), sizes, batch))
        self.samples += samples
        self.numbers += factors.inputs.numel()
        full = self.samples >= _WAITING_SAMPLES or self.numbers >= _WAITING_NUMBERS
        if full and self.samples >= _LEAST_SAMPLES:
            yield from self.release()

    def release(self) -> Iterator[Factors]:
        waiting, self.waiting, limit = self.waiting, [], math.inf
        if (count := len(self.sizes)) >= _LEAST_SAMPLES:
            limit = float(self.sizes.kthvalue(count - max(int(_FEW * count), _FEWEST)).values)
        for factors, owners, sizes, batch in waiting:
            if (outliers := sizes > OUTLIER * limit).any():
                self.batches.add(batch)
                shares = (limit / sizes).sqrt().where(outliers, 1)[owners][:, None, :, None]
                factors = self._scaled(factors, shares.to(factors.inputs.device))
            yield factors

    def _scaled(self, factors: Factors, shares: Tensor) -> Factors:
        """The factor that is out of line takes the scaling, since `kronecker` sums them apart."""
        inputs, deltas = factors
        if deltas is None:
            return Factors((inputs * shares).to(inputs), None)
        own = (median(self.input_squares) / _squares(inputs)[..., None]).sqrt()
        own = own.nan_to_num(1).clamp(max=1).maximum(shares)
        return Factors((inputs * own).to(inputs), (deltas * (shares / own)).to(deltas))


def owners_of(positions: int, samples: int) -> Tensor:
    """Each position's sample, if the samples lie one after another and are equally long."""
    return torch.arange(positions) * samples // max(positions, 1)


def _squares(part: Tensor) -> Tensor:
    lengths = part.norm(dim=3)
    return (lengths.double() if lengths.isfinite().all() else part.double().norm(dim=3)).square()
