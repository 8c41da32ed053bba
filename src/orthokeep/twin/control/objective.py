"""What the set-points are moved to lower: the loss at an outlet."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.plant.description import Outlet
from orthokeep.twin.gaussians import tensor

_NEXT_TO_NOTHING = 1e-4  # kg/s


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
