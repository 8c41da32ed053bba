"""Projecting with a 16-bit basis, whose rows are not quite orthonormal.

Where less of a direction is to be left than the basis's rounding error, one pass can overshoot and
send the step uphill. Shrinking by the square root twice cannot, and it squares the error.
"""

from typing import NamedTuple

from orthokeep.arrays import Array, cast, library_of, precision_of


class Pass(NamedTuple):
    """Scale the components along the rows of `basis` by `along`, and the others by `elsewhere`."""

    basis: Array  # (groups, kept, size)
    along: Array  # (groups, 1, kept), ascending
    elsewhere: Array  # (groups, 1, 1)

    def __call__(self, rows: Array) -> Array:
        basis = cast(self.basis, rows.dtype)
        components = (rows @ basis.swapaxes(1, 2)) * (self.along - self.elsewhere)
        result = components @ basis
        result += rows * self.elsewhere
        return result

    def split(self) -> list["Pass"]:
        """The same projection, with the directions at risk shrunk both first and last."""
        if self.basis.itemsize > 2:
            return [self]
        shares = self.along / self.elsewhere
        if not (n := int((shares < precision_of(self.basis)).any(0).sum())):
            return [self]
        xp = library_of(shares)
        root = Pass(self.basis[:, :n], xp.sqrt(shares[..., :n]), xp.ones_like(self.elsewhere))
        return [root, Pass(self.basis[:, n:], self.along[..., n:], self.elsewhere), root]
