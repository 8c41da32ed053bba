"""What a machine's log-odds are off by, as a smooth function of its set-points.

It is a weighted sum of a few basis functions. So what a hand sort shows at one setting says a
little about all settings, and leaves what was found at another one in place.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.plant import description
from orthokeep.twin.estimate.parameters import Parameters, ParametersState
from orthokeep.twin.gaussians import Gaussian, identity, tensor, zeros
from orthokeep.twin.materials import Properties

USUAL_ERROR = 0.25  # a standard deviation of the log-odds, as is the next
_ERROR_IF_UNDECLARED = 1.5
_BUMPS = 3
_VARYING, _VARYING_IN_A_TABLE = 0.25, 0.7  # the share of the variance that depends on a set-point


def contrasts(exits: int) -> Tensor:
    """(exits, ways), orthonormal. One way is lost, as the same offset everywhere does nothing."""
    return torch.linalg.qr((identity(exits) - 1 / exits)[:, :-1]).Q


class Basis:
    """A constant, and for each set-point a slope and some bumps. Coefficients have one variance."""

    def __init__(self, node: description.Node, bumps: int = _BUMPS) -> None:
        self._points = {key: one for key, one in node.points().items() if one.max > one.min}
        self._centres, exits = torch.linspace(0, 1, bumps).double(), max(len(node.routes()), 1)
        varying = _VARYING_IN_A_TABLE if getattr(node, "splits", None) else _VARYING
        self._varying = varying * bool(self._points)
        self.size = 1 + (1 + bumps) * len(self._points)
        self.contrasts, self._selective = contrasts(exits), getattr(node, "selective", True)

    @property
    def slots(self) -> int:
        """Coefficients for each material, in the order (function, way)."""
        return self.size * self.contrasts.shape[1]

    def __call__(self, set_points: Mapping[str, Tensor]) -> Tensor:
        """(rows, functions), or one row if it has no set-points."""
        parts, each = [], (self._varying / max(len(self._points), 1) / 2) ** 0.5
        for key, point in self._points.items():
            place = (set_points[key][:, None] - point.min) / (point.max - point.min)
            bumps = (-((place - self._centres) * (len(self._centres) - 1)).square() / 2).exp()
            parts += [each * 3 * (place - 0.5), each * bumps / bumps.norm(dim=1, keepdim=True)]
        constant = zeros(len(parts[0]) if parts else 1, 1) + (1 - self._varying) ** 0.5
        return torch.cat([constant, *parts], 1)

    def tie(self, count: int) -> Tensor:
        """From the materials' coefficients to their offsets, which may have to be all alike."""
        return identity(count) if self._selective else zeros(count, count) + count**-0.5

    def offsets(self, coefficients: Tensor, values: Tensor) -> Tensor:
        """(rows, exits, materials), from (slots, materials) and the functions' `values`."""
        shape = len(values), self.contrasts.shape[1], coefficients.shape[1]
        tied = (coefficients @ self.tie(shape[2])).view(self.size, shape[1] * shape[2])
        return self.contrasts @ (values @ tied).view(shape)


def deviations(error: float, materials: Sequence[Properties]) -> Tensor:
    return tensor([error if one.declared else _ERROR_IF_UNDECLARED for one in materials])


class ModelOffsets(Parameters):
    """They come from the calibration. A node with fewer than two exits has none."""

    def __init__(self, state: ParametersState, node: description.Node) -> None:
        super().__init__(state)
        self.basis, self._error = Basis(node), getattr(node, "model_error", None) or USUAL_ERROR

    def prior(self, materials: Sequence[Properties]) -> Gaussian:
        variances = deviations(self._error, materials).square().repeat(self.basis.slots)
        return Gaussian(0 * variances, variances.diag())

    def mean_at(self, set_points: Mapping[str, Tensor], count: int) -> Tensor:
        return self.basis.offsets(self.estimate.mean.view(-1, count), self.basis(set_points))

    def at(self, set_points: Mapping[str, Tensor], count: int) -> Gaussian:
        """In the order (exit, material), at the mean over these rows."""
        values = self.basis(set_points).mean(0, keepdim=True)
        ways = (self.basis.contrasts[:, None] * values.T).flatten(1)  # (exits, slots)
        return self.estimate.through(
            torch.kron(ways.clone(memory_format=torch.contiguous_format), self.basis.tie(count))
        )

    def _calibrate(self, found: Gaussian) -> None:
        self._keep(found)
