"""One machine's node: what it knows, and how that changes in a period."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from orthokeep.plant.layout import Feed, Layout, Separator
from orthokeep.twin.control.set_points import bounded, stepped
from orthokeep.twin.estimate import priors
from orthokeep.twin.estimate.aligning import aligned, later_steps, moved_on, widened, with_one_more
from orthokeep.twin.estimate.fusion import Fusion, Inlets, moved
from orthokeep.twin.estimate.hand_samples import Inspector
from orthokeep.twin.estimate.model_drift import Suspicion, in_one_step
from orthokeep.twin.estimate.observations import Frame
from orthokeep.twin.estimate.quality import HISTORY_SECONDS
from orthokeep.twin.estimate.routing import Router
from orthokeep.twin.estimate.sensors import Instruments
from orthokeep.twin.gaussians import Gaussian, Likelihood, drifted, identity, tensor, zeros
from orthokeep.twin.learning.model_update import Apprentice
from orthokeep.twin.machines import Properties, catalogue, machine_of
from orthokeep.twin.messages import Event, Message, Reading, Sample, Status
from orthokeep.twin.state import State, Step
from orthokeep.twin.topology import MOST_UNKNOWNS, Wiring

_NUDGE = 0.01  # of a set-point's range, for the model's curvature in it


class Node:
    """`period.Period` calls `begin`, `fusion`, `conclude`, `steer` and `finish`, in that order."""

    def __init__(
        self, layout: Layout, wiring: Wiring, name: str, folder: Path, *, advisory: bool
    ) -> None:
        self.folder, self.path = folder, folder / "state.json"
        self.layout, self.wiring, self.name, self.advisory = layout, wiring, name, advisory
        self.spec, self.window = layout.nodes[name], wiring.window
        self.catalogue = catalogue(layout)
        self.machine = machine_of(layout, name, [*self.catalogue.values()])
        inlets = wiring.inlets[name]
        self.looped = len(inlets) > 1 and any(map(wiring.on_a_loop, inlets))
        self.events: list[Event] = []
        self.inspector, self.suspicion = Inspector(self), Suspicion(self)
        fresh = self.fresh_state()
        self.resume(State.load(self.path, fresh.setup) if self.path.exists() else fresh)

    def resume(self, state: State) -> None:
        self.state = state
        self.hear_of(self.catalogue)  # which may have grown since
        for key, point in self.spec.points().items():  # its bounds may have changed since
            state.set_points[key] = bounded(point, state.set_points[key])
        self.instruments = Instruments(self)
        learns = isinstance(self.spec, Separator) and self.spec.learn
        self.apprentice = Apprentice(self) if learns else None

    def fresh_state(self) -> State:
        known, steps = [*self.catalogue.values()], self.window.steps
        guess = priors.level_prior({}, known)
        vague = guess.through(priors.over_steps(self.window, len(known)))
        vague = vague.plus(priors.about_level(guess.mean, self.window, known))
        inlets, slow = self.wiring.inlets[self.name], self._slow_prior(known)
        setup = [inlets, self.wiring.exits[self.name], [*self.spec.points()], vars(self.window)]
        return State(
            setup=json.dumps(setup),
            materials=[*self.catalogue],
            flows=guess.mean.repeat(steps, 1),
            slow_mean=slow.mean,
            slow_covariance=slow.covariance,
            forecasts=[
                Message(
                    kind="forecast",
                    source=edge.source,
                    exit=edge.exit,
                    round=0,
                    materials=[*self.catalogue],
                    vector=vague.mean * (edge not in self.wiring.returns),
                    matrix=vague.covariance,
                )
                for edge in inlets
            ],
            set_points={key: point.value for key, point in self.spec.points().items()},
        )

    @property
    def materials(self) -> list[Properties]:
        return [*map(self.properties, self.state.materials)]

    def properties(self, name: str) -> Properties:
        usual = fmean(one.mass for one in self.catalogue.values())
        return self.catalogue.get(name, Properties(name, usual))

    @property
    def warmed_up(self) -> bool:
        """The first estimates rest on guesses, and are no ground for a flag."""
        return self.state.age > 2 * self.window.past

    @property
    def slow(self) -> Gaussian:
        """What outlasts the window: a feed's levels, or the offsets of a model's log-odds."""
        return Gaussian(self.state.slow_mean, self.state.slow_covariance)

    @slow.setter
    def slow(self, value: Gaussian) -> None:
        if all(part.isfinite().all() for part in value):
            self.state.slow_mean, self.state.slow_covariance = (part.detach() for part in value)

    def take(self, item: Reading | Sample) -> None:
        if isinstance(item, Sample):
            return self.inspector.take(item)
        self.instruments.take(item)
        points, step = self.spec.points(), int(item.time // self.window.seconds)
        for key in points.keys() & item.set_points.keys():
            self.state.applied.setdefault(step, {})[key] = bounded(
                points[key], item.set_points[key]
            )

    def hear_of(self, materials: Iterable[str]) -> None:
        state = self.state
        for name in materials:
            room = (len(state.materials) + len(state.heard_of) + 1) * self.window.steps
            if name not in state.materials + state.heard_of and room <= MOST_UNKNOWNS:
                state.heard_of.append(name)

    def begin(self, period: int) -> None:
        """Move the window on, and linearise the model at the last estimate."""
        state, window = self.state, self.window
        by = min(period - state.period, window.steps) if state.period is not None else 0
        state.period, state.age = period, state.age + 1
        while state.heard_of:
            self._take_up(state.heard_of.pop(0))
        materials = self.materials
        state.forecasts = [
            moved_on(aligned(one, state.materials, window.steps), window.steps, by)
            for one in state.forecasts
        ]
        lasts = priors.LEVEL_SECONDS if isinstance(self.spec, Feed) else priors.OFFSET_SECONDS
        memory = math.exp(-by * window.seconds / lasts)
        self.slow = drifted(self.slow, self._slow_prior(materials), memory)
        flows = state.flows[later_steps(window.steps, by)].clamp(min=0)
        self.frame = Frame(window, period - window.past, materials, flows)
        self.instruments.begin()

        self.past = self._applied()
        self.future = {key: tensor(u).requires_grad_() for key, u in state.set_points.items()}
        self.offsets = self._no_offsets() if isinstance(self.spec, Feed) else self.slow
        offsets = self.offsets.mean.view(-1, len(materials))
        self.router = Router(self.machine, self.spec.lag(), window, materials, offsets)
        self.routing = None
        if self.spec.routes():
            self.routing = self.router.about(flows, self._over_window(self.future))

    def fusion(self, exits: Sequence[Likelihood]) -> Fusion:
        doubt = self.suspicion.doubt()
        return Fusion(self.instruments.evidence(), exits, self.routing, self.offsets, doubt)

    def merged(self, forecasts: Sequence[Gaussian]) -> Inlets:
        past = slice(self.window.past * len(self.state.materials))
        return Inlets(forecasts, looped=self.looped, past=past)

    def prior(self, forecasts: Sequence[Gaussian]) -> Gaussian:
        if forecasts:
            return self.merged(forecasts).total()
        return self.slow.through(self._over_steps()).plus(self._about_level())

    def supply(self, fusion: Fusion, prior: Gaussian) -> dict[str, dict[str, float]]:
        """The forecasts of the feeds upstream, against which an outlet measures its recovery."""
        if not isinstance(self.spec, Feed):
            return {feed: own for one in self.state.forecasts for feed, own in one.supply.items()}
        flows = fusion.belief(prior).mean[-len(self.state.materials) :].clamp(0, 1e6)
        return {self.name: dict(zip(self.state.materials, flows.tolist(), strict=True))}

    def fed(self) -> dict[str, float]:
        feeds = {feed: own for one in self.state.forecasts for feed, own in one.supply.items()}
        return {
            name: sum(own.get(name, 0) for own in feeds.values()) for name in self.state.materials
        }

    def conclude(
        self, fusion: Fusion, prior: Gaussian, belief: Gaussian, sent: Sequence[Gaussian]
    ) -> None:
        """Keep the estimate, watch the sensors, and update what outlasts the window."""
        state, window, shape = self.state, self.window, self.frame.flows.shape
        self.belief, state.flows = belief, belief.mean.detach().view(shape)
        self.instruments.watch(prior.given(fusion.downstream))
        if eye := self.instruments.eye:
            eye.tutor.watch(prior.given(fusion.sensors), fusion.downstream)
        exits = [one.given(seen).mean.view(shape) for one, seen in zip(sent, fusion.exits)]  # noqa: B905
        final = self.frame.first + window.lag
        state.history[final] = Step(
            inlet=state.flows[window.lag],
            deviation=belief.covariance.diag().view(shape)[window.lag].clamp(min=0).sqrt(),
            exits=torch.stack(exits or [state.flows])[:, window.lag],
            shares=self.routing.shares[window.lag] if self.routing else zeros(1, shape[1]) + 1,
        )
        oldest = final - HISTORY_SECONDS // window.seconds
        state.history = {step: one for step, one in state.history.items() if step > oldest}
        # A reading stays for `past` periods. Intersecting the old estimate with the new one at
        # this weight lets it count once in all.
        weight = 1 / window.past
        if isinstance(self.spec, Feed):
            evidence = fusion.evidence.against(self._about_level()).through(self._over_steps())
            level = self.slow.given(evidence.weighted(weight))
            self.slow = Gaussian(level.mean.clamp(min=0), level.covariance)
        elif self.machine and self.routing:
            error = fusion.model_residual(prior)
            if not self.apprentice:
                self.slow = moved(self.slow, error.through(self.routing.bias).weighted(weight))
            if self.warmed_up:
                flows = prior.given(fusion.sensors).mean.view(shape)[window.lag].clamp(min=0)
                self.suspicion.note(in_one_step(error, window.lag, shape), flows)
                if self.apprentice:
                    self.apprentice.keep(error, flows)

    @torch.no_grad()
    def steer(self, slopes: dict[str, float], at_exits: Tensor, curvature: Tensor) -> None:
        """The curvature has two parts: the model's own, and that of the loss in the exits."""
        now = {key: value.detach() for key, value in self.future.items()}
        for key, point in self.spec.points().items():
            if not (nudge := _NUDGE * (point.max - point.min)):
                continue
            middle = min(max(float(now[key]), point.min + nudge), point.max - nudge)
            low, here, high = (
                self.router.exits(self.frame.flows, self._over_window(now | {key: tensor(u)}))
                for u in (middle - nudge, middle, middle + nudge)
            )
            bend = at_exits @ (low + high - 2 * here) + curvature @ ((high - low) / 2).square()
            self.state.set_points[key] = stepped(
                point, float(now[key]), slopes[key], float(bend) / nudge**2, self.window.seconds
            )

    def finish(self, loss: float | None) -> Status:
        state, count, final = self.state, len(self.state.materials), self.window.lag
        mean, covariance = (
            part.detach() for part in self.belief.part(final * count + torch.arange(count))
        )
        bands = zip(mean.tolist(), covariance.diag().clamp(min=0).sqrt().tolist(), strict=True)
        assert state.period is not None
        if not self.advisory:
            state.applied[state.period] = dict(state.set_points)
        if self.apprentice:
            self.apprentice.learn()
        if self.instruments.eye:
            self.instruments.eye.tutor.learn()
        events, self.events = self.events, []
        return Status(
            node=self.name,
            period=state.period,
            time=(self.frame.first + final) * self.window.seconds,
            flows=dict(zip(state.materials, bands, strict=True)),
            total=(float(mean.sum()), float(covariance.sum().clamp(min=0).sqrt())),
            residuals=self.instruments.residuals,
            flagged=[name for name, watch in state.watches.items() if watch.flagged],
            set_points=state.set_points,
            loss=loss if state.age > self.window.past else None,  # before, it rests on guesses
            events=events,
        )

    def _take_up(self, name: str) -> None:
        state, now = self.state, self.slow
        state.materials = [*state.materials, name]
        state.settled = state.age + 2 * (self.wiring.depth + 1)
        state.flows = widened(state.flows, len(state.materials))
        self.slow = with_one_more(now, self._slow_prior(self.materials), len(state.materials))

    def _slow_prior(self, materials: Sequence[Properties]) -> Gaussian:
        if isinstance(self.spec, Feed):
            return priors.level_prior(self.spec.expected, materials)
        return priors.offset_prior(max(len(self.spec.routes()), 1), materials)

    def _no_offsets(self) -> Gaussian:
        count = len(self.state.materials)
        return Gaussian(zeros(count), identity(count))

    def _over_steps(self) -> Tensor:
        return priors.over_steps(self.window, len(self.state.materials))

    def _about_level(self) -> Gaussian:
        return priors.about_level(self.slow.mean, self.window, self.frame.materials)

    def _applied(self) -> dict[str, Tensor]:
        """Each set-point over the past steps. One that was not reported has stayed as it was."""
        state, first = self.state, self.frame.first
        now, rows = {key: point.value for key, point in self.spec.points().items()}, []
        for step in sorted(step for step in state.applied if step < first):
            now |= state.applied.pop(step)
        state.applied[first - 1] = now
        for step in range(first, first + self.window.past):
            rows.append(now := now | state.applied.get(step, {}))
        return {key: tensor([row[key] for row in rows]) for key in now}

    def _over_window(self, future: dict[str, Tensor]) -> dict[str, Tensor]:
        steps = self.window.future
        return {key: torch.cat([self.past[key], u.expand(steps)]) for key, u in future.items()}
