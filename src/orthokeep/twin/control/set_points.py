"""The loss at an outlet, and a set-point's step down its gradient."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.plant.layout import Outlet, SetPoint
from orthokeep.twin.gaussians import tensor

_NEXT_TO_NOTHING = 1e-4  # kg/s
_CROSSING_SECONDS = 200  # for a set-point's whole range, where it has no rate limit of its own
_NEWTON_SHARE = 0.4  # all nodes move at once, each as if the others stood still
_LEAST_CURVATURE = 0.05  # over the whole range, so that it does not wander where the loss is flat


def outlet_loss(
    outlet: Outlet, flows: Tensor, materials: Sequence[str], supply: Mapping[str, float]
) -> tuple[Tensor, Tensor]:
    """The weighted shortfalls in purity and recovery, and their curvature in each flow."""
    wants = tensor([name in outlet.wants for name in materials])
    flows = flows.clamp(min=0)
    wanted, total = flows @ wants, flows.sum() + _NEXT_TO_NOTHING
    fed = sum(max(supply.get(name, 0), 0) for name in outlet.wants) + _NEXT_TO_NOTHING
    loss = outlet.purity * (1 - wanted / total) + outlet.recovery * (1 - wanted / fed)
    with torch.no_grad():
        return loss, 2 * outlet.purity * (wants * total - wanted).abs() / total**3


def stepped(point: SetPoint, value: float, slope: float, curvature: float, seconds: int) -> float:
    """A damped Newton step, within the rate limit and the bounds."""
    span = point.max - point.min
    if not span or not tensor([slope, curvature]).isfinite().all():
        return value
    most = seconds * (point.rate or span / _CROSSING_SECONDS)
    move = -_NEWTON_SHARE * slope / (abs(curvature) + _LEAST_CURVATURE / span**2)
    return bounded(point, value + min(max(move, -most), most))


def bounded(point: SetPoint, value: float) -> float:
    return min(max(value, point.min), point.max)
