"""A node's estimate of the flows into it, carried from one period to the next."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.twin.estimate import priors
from orthokeep.twin.estimate.aligning import aligned, later_steps, moved_on, widened
from orthokeep.twin.estimate.fusion import Fusion, Inlets
from orthokeep.twin.estimate.history import Step
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.parameters import FeedLevels, Parameters
from orthokeep.twin.estimate.routing import Router, Routing
from orthokeep.twin.gaussians import Gaussian, identity, zeros
from orthokeep.twin.machines import Machine
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Array, Message, Record
from orthokeep.twin.topology import Topology

Supply = dict[str, dict[str, float]]  # forecast kg/s, by feed and by material


class EstimatorState(Record):
    flows: Array  # (steps, materials): the last estimate of the inlet
    forecasts: list[Message] = []  # the last from each inlet, moved on to this period


def first_estimate(topology: Topology, name: str, known: Sequence[Properties]) -> EstimatorState:
    """The state before any reading, in which every inlet brings a vague guess."""
    window, guess = topology.window, priors.level_prior({}, known)
    vague = guess.through(priors.over_steps(window, len(known)))
    vague = vague.plus(priors.about_level(guess.mean, window, known))
    forecasts = [
        Message(
            kind="forecast",
            source=edge.source,
            exit=edge.exit,
            round=0,
            materials=[one.name for one in known],
            vector=vague.mean * (edge not in topology.returns),
            matrix=vague.covariance,
        )
        for edge in topology.inlets[name]
    ]
    return EstimatorState(flows=guess.mean.repeat(window.steps, 1), forecasts=forecasts)


class LinearModel(NamedTuple):
    """A node's model in one period, linearised at the flows that it expects."""

    horizon: Horizon
    router: Router
    routing: Routing | None  # None for an outlet
    offsets: Gaussian

    def exits(self, set_points: Mapping[str, Tensor]) -> Tensor:
        """The expected flows at the exits, under other set-points."""
        return self.router.exits(self.horizon.flows, set_points)


class Estimator:
    def __init__(
        self, state: EstimatorState, parameters: Parameters, topology: Topology, name: str
    ) -> None:
        self._state, self._parameters = state, parameters
        self._name, self._window = name, topology.window
        inlets = topology.inlets[name]
        self._looped = len(inlets) > 1 and any(map(topology.on_a_loop, inlets))
        self._has_exits = bool(topology.exits[name])

    def add_material(self, materials: Sequence[Properties]) -> None:
        """The last of the `materials` is new."""
        self._state.flows = widened(self._state.flows, len(materials))
        self._parameters.add_material(materials)

    def advance(
        self, period: int, elapsed: int, age: int, materials: Sequence[Properties]
    ) -> Horizon:
        """Move the window on to `period`, which is `elapsed` periods after the last."""
        state, window, names = self._state, self._window, [one.name for one in materials]
        by = min(elapsed, window.steps)
        state.forecasts = [
            moved_on(aligned(one, names, window.steps), window.steps, by) for one in state.forecasts
        ]
        self._parameters.forget(by * window.seconds, materials)
        flows = state.flows[later_steps(window.steps, by)].clamp(min=0)
        return Horizon(window, period, age, materials, flows)

    def linearise(
        self, machine: Machine | None, delay: float, at: Horizon, set_points: Mapping[str, Tensor]
    ) -> LinearModel:
        count, offsets = len(at.materials), self._parameters.estimate
        if isinstance(self._parameters, FeedLevels):  # it has one exit, so no offset matters
            offsets = Gaussian(zeros(count), identity(count))
        router = Router(machine, delay, self._window, at.materials, offsets.mean.view(-1, count))
        routing = router.about(at.flows, set_points) if self._has_exits else None
        return LinearModel(at, router, routing, offsets)

    @property
    def forecasts(self) -> list[Gaussian]:
        """The last that came from each inlet."""
        return [Gaussian(*one.arrays()) for one in self._state.forecasts]

    def keep_forecast(self, inlet: int, forecast: Message) -> None:
        self._state.forecasts[inlet] = forecast

    def merged(self, forecasts: Sequence[Gaussian]) -> Inlets:
        past = slice(self._window.past * self._state.flows.shape[1])
        return Inlets(forecasts, looped=self._looped, past=past)

    def prior(self, forecasts: Sequence[Gaussian], at: Horizon) -> Gaussian:
        """What is known of the flows before the node's own sensors and its exits are heard."""
        if isinstance(self._parameters, FeedLevels):
            return self._parameters.flows(at)
        return self.merged(forecasts).total()

    def supply(self, fusion: Fusion, prior: Gaussian, at: Horizon) -> Supply:
        """The forecasts of the feeds upstream, against which an outlet measures its recovery."""
        if not isinstance(self._parameters, FeedLevels):
            return self._supply_upstream()
        flows = fusion.belief(prior).mean[-len(at.materials) :].clamp(0, 1e6)
        return {self._name: dict(zip(at.names, flows.tolist(), strict=True))}

    def fed(self, at: Horizon) -> dict[str, float]:
        """Each material's forecast flow from all the feeds upstream."""
        feeds = self._supply_upstream().values()
        return {name: sum(own.get(name, 0) for own in feeds) for name in at.names}

    def conclude(
        self, fusion: Fusion, belief: Gaussian, sent: Sequence[Gaussian], at: Horizon
    ) -> Step:
        """Keep the period's estimate, and give the step of it that is final."""
        shape, final = at.flows.shape, self._window.lag
        flows = self._state.flows = belief.mean.detach().view(shape)
        if isinstance(self._parameters, FeedLevels):
            self._parameters.follow(fusion.evidence, at)
        exits = [
            one.given(seen).mean.view(shape) for one, seen in zip(sent, fusion.exits, strict=True)
        ]
        return Step(
            inlet=flows[final],
            deviation=belief.covariance.diag().view(shape)[final].clamp(min=0).sqrt(),
            exits=torch.stack(exits or [flows])[:, final],
            shares=fusion.routing.shares[final] if fusion.routing else zeros(1, shape[1]) + 1,
        )

    def _supply_upstream(self) -> Supply:
        return {feed: own for one in self._state.forecasts for feed, own in one.supply.items()}
