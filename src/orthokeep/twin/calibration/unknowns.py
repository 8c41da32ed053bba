"""The calibration's lasting unknowns, as one array of the shape (slots, materials).

Each feed has a slot for the logarithm of its usual flows. Each machine has those of its offsets.
"""

from collections.abc import Mapping, Sequence

import torch

from orthokeep.plant.description import Description, Feed, Separator
from orthokeep.twin.estimate.feeds import usual_flows
from orthokeep.twin.estimate.offsets import Basis, deviations
from orthokeep.twin.gaussians import Gaussian, tensor, zeros
from orthokeep.twin.materials import Properties
from orthokeep.twin.topology import Topology

_EXPECTED, _UNEXPECTED, _ABSENT = 0.2, 1.0, 2.0  # deviations of the logarithm of a feed's flow
_SHARE_IF_ABSENT = 0.1


class Unknowns:
    """Of the part of the plant that is connected to `lead`."""

    def __init__(
        self,
        plant: Description,
        topology: Topology,
        lead: str,
        bases: Mapping[str, Basis] | None = None,
    ) -> None:
        self.plant, self.topology = plant, topology
        self.nodes = {
            name: one for name, one in plant.nodes.items() if topology.leads[name] == lead
        }
        self.places = {name: place for place, name in enumerate(self.nodes)}
        self.feeds = {name: one for name, one in self.nodes.items() if isinstance(one, Feed)}
        self.machines = {
            name: one
            for name, one in self.nodes.items()
            if isinstance(one, Separator) and len(one.routes()) > 1
        }
        self.scales = [name for name, one in self.nodes.items() if one.scale]
        self.bases = {name: Basis(one) for name, one in self.machines.items()} | dict(bases or {})
        self.slots, self.count = dict[str, slice](), 0
        for name in [*self.feeds, *self.machines]:
            size = self.bases[name].slots if name in self.machines else 1
            self.slots[name], self.count = slice(self.count, self.count + size), self.count + size

    def prior(self, materials: Sequence[Properties], errors: Mapping[str, float]) -> Gaussian:
        """`errors` has each machine's. The covariance is given as its diagonal."""
        mean, spread = zeros(2, self.count, len(materials))
        for name, feed in self.feeds.items():
            absent = torch.tensor(
                [not m.declared or feed.expected.get(m.name) == 0 for m in materials]
            )
            known = tensor(
                [_EXPECTED if m.name in feed.expected else _UNEXPECTED for m in materials]
            )
            usual = usual_flows(feed.expected, materials)
            mean[self.slots[name]] = usual.where(~absent, _SHARE_IF_ABSENT * usual).log()
            spread[self.slots[name]] = known.where(~absent, _ABSENT)
        for name in self.machines:
            spread[self.slots[name]] = deviations(errors[name], materials)
        return Gaussian(mean.flatten(), spread.flatten().square())

    def part(self, estimate: Gaussian, name: str) -> Gaussian:
        """Of one feed or machine."""
        places = torch.arange(len(estimate.mean)).view(self.count, -1)
        return estimate.part(places[self.slots[name]].flatten())
