"""A node's estimate of the flows into it, carried from one period to the next."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.twin.estimate.aligning import aligned, later_steps, moved_on, widened
from orthokeep.twin.estimate.feeds import FeedLevels, usual_flows
from orthokeep.twin.estimate.fusion import Fusion, Inlets
from orthokeep.twin.estimate.history import Step
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.offsets import ModelOffsets
from orthokeep.twin.estimate.routing import Router, Routing
from orthokeep.twin.gaussians import Gaussian, Likelihood, identity, zeros
from orthokeep.twin.machines import Machine
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import PATH, Array, Message, Record
from orthokeep.twin.topology import Topology

Supply = dict[str, dict[str, float]]  # kg/s in the long run, by feed and by material

_PEAK_SECONDS = 3600


class EstimatorState(Record):
    flows: Array  # (steps, materials): the last estimate of the inlet
    forecasts: list[Message] = []  # the last from each inlet, moved on to this period
    peak: Array | None = None  # see `Horizon`


def first_estimate(topology: Topology, name: str, known: Sequence[Properties]) -> EstimatorState:
    """The state before any reading, in which every inlet brings a vague guess."""
    steps, usual = topology.window.steps, usual_flows({}, known)
    forecasts = [
        Message(
            kind="forecast",
            source=edge.source,
            exit=edge.exit,
            round=0,
            materials=[one.name for one in known],
            vector=usual.repeat(steps) * (edge not in topology.returns),
            matrix=torch.kron(identity(steps) / 4 + 1, usual.square().diag()),
        )
        for edge in topology.inlets[name]
    ]
    return EstimatorState(flows=usual.repeat(steps, 1), forecasts=forecasts)


class LinearModel(NamedTuple):
    """A node's model in one period, linearised at the flows that it expects."""

    horizon: Horizon
    router: Router
    routing: Routing | None  # None for an outlet
    offsets: Gaussian  # in the order (exit, material)


class Estimator:
    def __init__(
        self,
        state: EstimatorState,
        parameters: FeedLevels | ModelOffsets,
        topology: Topology,
        name: str,
    ) -> None:
        self._state, self._parameters = state, parameters
        self._feed = parameters if isinstance(parameters, FeedLevels) else None
        self._name, self._window = name, topology.window
        inlets = topology.inlets[name]
        self._looped = len(inlets) > 1 and any(map(topology.on_a_loop, inlets))
        self._has_exits = bool(topology.exits[name])
        self._onward = [edge not in topology.returns for edge in inlets]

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
        if self._feed:
            self._feed.forget(by * window.seconds, materials)
        flows = state.flows[later_steps(window.steps, by)].clamp(min=0)
        peak = flows.mean(0)
        if state.peak is not None and age > window.steps:
            kept = 1 - window.seconds / _PEAK_SECONDS
            peak = peak.maximum(kept * widened(state.peak, len(materials)))
        state.peak = peak
        return Horizon(window, period, age, materials, flows, peak)

    def linearise(
        self, machine: Machine | None, delay: float, at: Horizon, set_points: Mapping[str, Tensor]
    ) -> LinearModel:
        count, own = len(at.materials), self._parameters
        if isinstance(own, ModelOffsets):
            router = Router(machine, delay, at, lambda points: own.mean_at(points, count))
            offsets = own.at(set_points, count)
        else:  # A feed has one exit, so no offset matters.
            router = Router(None, delay, at, lambda _: zeros(1))
            offsets = Gaussian(zeros(count), identity(count))
        return LinearModel(
            at, router, router.about(set_points) if self._has_exits else None, offsets
        )

    @property
    def forecasts(self) -> list[Gaussian]:
        """The last that came from each inlet."""
        return [Gaussian(*one.arrays()) for one in self._state.forecasts]

    def keep_forecast(self, inlet: int, forecast: Message) -> None:
        self._state.forecasts[inlet] = forecast

    def merged(self) -> Inlets:
        return Inlets(self.forecasts, looped=self._looped)

    def prior(self, evidence: Likelihood, at: Horizon) -> Gaussian:
        """What is known of the flows before the node's own sensors and its exits are heard."""
        return self._feed.flows(evidence, at) if self._feed else self.merged().total()

    def steady(self, at: Horizon) -> Tensor:
        """(PATH, materials): what comes in the long run, on the way to the advised set-points."""
        inlets = (one.steady for one in self._state.forecasts if one.steady is not None)
        own = self._feed.levels if self._feed else 0
        return sum(inlets, zeros(PATH, len(at.materials)) + own).clamp(min=0)

    def supply(self, at: Horizon) -> Supply:
        """The levels of the feeds upstream, against which an outlet measures its recovery."""
        if self._feed:
            levels = self._feed.levels.clamp(max=1e6).tolist()
            return {self._name: dict(zip(at.names, levels, strict=True))}
        # What comes back round a loop is older, so it gives way.
        inlets = sorted(
            zip(self._onward, self._state.forecasts, strict=True), key=lambda one: one[0]
        )
        return {feed: own for _, one in inlets for feed, own in one.supply.items()}

    def fed(self, at: Horizon) -> dict[str, float]:
        """Each material's flow from all the feeds upstream."""
        feeds = self.supply(at).values()
        return {name: sum(own.get(name, 0) for own in feeds) for name in at.names}

    @property
    def idle(self) -> bool:
        inlets = compress(self._state.forecasts, self._onward)
        return self._feed.idle if self._feed else all(one.idle for one in inlets)

    def conclude(
        self, fusion: Fusion, belief: Gaussian, sent: Sequence[Gaussian], at: Horizon
    ) -> Step:
        """Keep the period's estimate, and give the step of it that is final."""
        shape, final = at.flows.shape, self._window.lag
        flows = self._state.flows = belief.mean.view(shape)
        if self._feed:
            self._feed.follow(fusion.evidence, at)
        exits = [
            one.mean_given(seen).view(shape) for one, seen in zip(sent, fusion.exits, strict=True)
        ]
        return Step(
            inlet=flows[final],
            deviation=belief.covariance.diag().view(shape)[final].clamp(min=0).sqrt(),
            exits=torch.stack(exits or [flows])[:, final],
            shares=fusion.routing.shares[final] if fusion.routing else zeros(1, shape[1]) + 1,
        )
