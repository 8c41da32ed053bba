"""One node's fusion of its inlets, its sensors, its model and what its exits have seen.

A message to a neighbour leaves out that neighbour's own (belief propagation), which is exact where
no loop exists. Every loop passes a node with several inlets, and covariance intersection there
keeps what comes back around from counting twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from orthokeep.twin.estimate.routing import Routing
from orthokeep.twin.gaussians import Gaussian, Likelihood, intersection_weights


class Inlets:
    def __init__(self, messages: Sequence[Gaussian], *, looped: bool) -> None:
        self.weights = intersection_weights(messages) if looped else [1.0] * len(messages)
        self.parts = [
            Gaussian(one.mean, one.covariance / weight)
            for one, weight in zip(messages, self.weights, strict=True)
        ]

    def total(self) -> Gaussian:
        return self.parts[0].plus(*self.parts[1:])

    def evidence_for(self, index: int, evidence: Likelihood) -> Likelihood:
        """What evidence about their sum says of one of them."""
        if others := self.parts[:index] + self.parts[index + 1 :]:
            evidence = evidence.against(others[0].plus(*others[1:]))
        return evidence.weighted(self.weights[index])


@dataclass(frozen=True)
class Fusion:
    sensors: Likelihood  # of the inlet
    exits: Sequence[Likelihood]
    routing: Routing | None  # None for an outlet
    offsets: Gaussian
    doubt: Gaussian | None = None  # a further error of the model, while it seems to drift

    @cached_property
    def downstream(self) -> Likelihood:
        """What the exits' evidence says of the inlet."""
        if self.routing is None:
            return Likelihood.flat(len(self.sensors.information))
        evidence = Likelihood.side_by_side(self.exits)
        return evidence.against(self._noise).through(self.routing.matrix)

    @cached_property
    def evidence(self) -> Likelihood:
        return self.sensors.times(self.downstream)

    def belief(self, prior: Gaussian) -> Gaussian:
        """The MAP estimate of the inlet, with its covariance."""
        return prior.given(self.evidence)

    def forecasts(self, prior: Gaussian) -> list[Gaussian]:
        """For each exit, all that is known of its flow except from that exit."""
        if self.routing is None:
            return []
        joint = prior.given(self.sensors).through(self.routing.matrix).plus(self._noise)
        if len(self.exits) == 1:
            return [joint]
        places, forecasts = torch.arange(len(joint.mean)).view(len(self.exits), -1), []
        for index, own in enumerate(places):
            others = [other for other in range(len(places)) if other != index]
            seen = places[others].flatten()
            evidence = Likelihood.side_by_side([self.exits[other] for other in others])
            cross = joint.covariance[own][:, seen]
            forecasts.append(joint.part(own).informed(joint.part(seen), cross, evidence))
        return forecasts

    def model_residual(self, prior: Gaussian, routing: Routing) -> Likelihood:
        """What the exits' evidence says of an error that is added to that model's output."""
        joint = prior.given(self.sensors).through(routing.matrix).plus(routing.rest)
        return Likelihood.side_by_side(self.exits).against(joint)

    @cached_property
    def _noise(self) -> Gaussian:
        assert self.routing
        noise = self.routing.besides_inlet(self.offsets)
        return noise.plus(self.doubt) if self.doubt else noise


def in_one_step(error: Likelihood, step: int, shape: torch.Size) -> Likelihood:
    """Of an error in that step's exits alone. `shape` is (steps, materials)."""
    places = torch.arange(len(error.information)).view(-1, *shape)[:, step].flatten()
    return Likelihood(error.information[places], error.precision[places][:, places])
