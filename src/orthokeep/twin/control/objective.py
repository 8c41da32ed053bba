"""What the set-points are moved to lower: the loss at an outlet."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.plant.description import Outlet
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.messages import Outlook

TONNES_AN_HOUR = 3.6  # in 1 kg/s
_NEXT_TO_NOTHING = 1e-4  # kg/s
_MARGIN, _SOFTNESS = 0.01, 0.005  # of a purity limit
_WHOLE_STAKE = 0.05  # the shortfall in purity that is charged as the whole loss of price


class Objective:
    """Of one outlet, for flows of the shape (rows, materials). `supply` is what all feeds give."""

    def __init__(
        self, outlet: Outlet, materials: Sequence[str], supply: Mapping[str, float], *, money: bool
    ) -> None:
        self._outlet, self._money = outlet, money
        self._wants = tensor([name in outlet.wants for name in materials])
        self._fed = sum(max(supply.get(name, 0), 0) for name in outlet.wants) + _NEXT_TO_NOTHING

    @property
    def counts(self) -> bool:
        return self._outlet.price is not None if self._money else bool(self._outlet.wants)

    def loss(self, flows: Tensor) -> Tensor:
        """The weighted shortfalls in purity and recovery, or else money lost in an hour.

        A price that drops at a limit has no gradient. So a charge rises from just above the limit.
        """
        outlet, (purity, recovery) = self._outlet, self._shares(flows)
        if not self._money:
            return outlet.purity * (1 - purity) + outlet.recovery * (1 - recovery)
        charge = _SOFTNESS * F.softplus(self._shortfall(purity))
        return self._stake() * charge - TONNES_AN_HOUR * (outlet.price or 0) * flows.sum(1)

    @torch.no_grad()
    def curvature(self, flows: Tensor) -> Tensor:
        """Of the loss, in each flow."""
        purity, total = self._shares(flows)[0][:, None], flows.sum(1, True) + _NEXT_TO_NOTHING
        slope = (self._wants - purity).abs() / total  # of the purity
        if not self._money:
            return 2 * self._outlet.purity * slope / total
        steep = self._shortfall(purity).sigmoid()
        return self._stake() * steep * slope * (2 / total + (1 - steep) * slope / _SOFTNESS)

    @torch.no_grad()
    def outlooks(self, flows: Tensor) -> list[Outlook]:
        outlet, outlooks = self._outlet, []
        for flow, purity, recovery in torch.stack([flows.sum(1), *self._shares(flows)], 1).tolist():
            price = outlet.price if purity >= (outlet.min_purity or 0) else outlet.off_spec_price
            outlooks.append(
                Outlook(
                    flow=flow,
                    purity=purity if outlet.wants else None,
                    recovery=recovery if outlet.wants else None,
                    revenue=None if price is None else TONNES_AN_HOUR * flow * price,
                )
            )
        return outlooks

    def _shares(self, flows: Tensor) -> tuple[Tensor, Tensor]:
        wanted = flows @ self._wants
        return wanted / (flows.sum(1) + _NEXT_TO_NOTHING), wanted / self._fed

    def _shortfall(self, purity: Tensor) -> Tensor:
        return (min((self._outlet.min_purity or 0) + _MARGIN, 1) - purity) / _SOFTNESS

    def _stake(self) -> float:
        """The charge for each unit of shortfall in purity."""
        outlet = self._outlet
        lost = 0 if outlet.min_purity is None else (outlet.price or 0) - outlet.off_spec_price
        return TONNES_AN_HOUR * self._fed * lost / _WHOLE_STAKE
