"""Projecting with a 16-bit basis, whose rows are not quite orthonormal.

Where less of a direction is to be left than the basis's rounding error, one pass can overshoot and
send the step uphill. Shrinking by the square root twice cannot, and it squares the error.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Pass(NamedTuple):
    """Scale the components along the rows of `basis` by `along`, and the others by `elsewhere`."""

    basis: Tensor  # (groups, kept, size)
    along: Tensor  # (groups, 1, kept), ascending
    elsewhere: Tensor  # (groups, 1, 1)

    def __call__(self, rows: Tensor) -> Tensor:
        basis = self.basis.to(rows.dtype)
        components = (rows @ basis.mT).mul_(self.along - self.elsewhere)
        return (rows * self.elsewhere).baddbmm_(components, basis)

    def split(self) -> list["Pass"]:
        """The same projection, with the directions at risk shrunk both first and last."""
        if self.basis.element_size() > 2:
            return [self]
        shares = self.along / self.elsewhere
        if not (n := int((shares < torch.finfo(self.basis.dtype).eps).any(0).sum())):
            return [self]
        root = Pass(self.basis[:, :n], shares[..., :n].sqrt(), torch.ones_like(self.elsewhere))
        return [root, Pass(self.basis[:, n:], self.along[..., n:], self.elsewhere), root]
