"""One machine's node: it builds its parts, and hands what each gives to those that need it."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from orthokeep.plant.description import Conveyor, Description, Feed, Outlet, Separator
from orthokeep.twin.calibration.lead import Lead, LeadState
from orthokeep.twin.calibration.relay import Relay
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.checkpoint import Checkpoint
from orthokeep.twin.control.objective import TONNES_AN_HOUR, Objective
from orthokeep.twin.control.set_points import Controller, Sensitivity
from orthokeep.twin.estimate.estimator import Estimator, LinearModel
from orthokeep.twin.estimate.feeds import FeedLevels
from orthokeep.twin.estimate.fusion import Fusion, in_one_step
from orthokeep.twin.estimate.hand_samples import Finding, HandSamples
from orthokeep.twin.estimate.history import History
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.model_drift import DriftDetector
from orthokeep.twin.estimate.offsets import ModelOffsets
from orthokeep.twin.estimate.sensors import Sensors
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.learning.model_update import ModelUpdater, ModelUpdateState
from orthokeep.twin.machines import machine_of
from orthokeep.twin.materials import Materials, catalogue
from orthokeep.twin.messages import Band, Block, Event, Gradient, Reading, Sample, Status
from orthokeep.twin.topology import Topology

if TYPE_CHECKING:
    from orthokeep.twin.camera.learning import LearningCamera

_FORMER_RUNS = 100  # that are remembered
_MONEY_SCALE = 0.1  # of what the inlet would fetch at the best price


class Node:
    """`period.Period` calls `begin`, `fusion`, `conclude`, `steer` and `finish`, in that order.

    Each part changes only its own state. None of them knows the node.
    """

    def __init__(
        self, plant: Description, topology: Topology, name: str, folder: Path, *, advisory: bool
    ) -> None:
        self.plant, self.topology, self.name, self.advisory = plant, topology, name, advisory
        self.spec, self.window = plant.nodes[name], topology.window
        self.folder, self.path = folder, folder / "state.json"
        self._camera_spec = self.spec.camera if isinstance(self.spec, Conveyor) else None
        self._machine = machine_of(plant, name, [*catalogue(plant).values()])
        self._events: list[Event] = []
        self.report = self._events.append
        state = Checkpoint.fresh(plant, topology, name)
        self.resume(Checkpoint.load(self.path, state) if self.path.exists() else state)

    def resume(self, state: Checkpoint) -> None:
        """Build the parts, each on its own share of `state`."""
        spec, name, window, report = self.spec, self.name, self.window, self.report
        self.checkpoint, self.progress = state, state.progress
        self.materials = Materials(state.materials, catalogue(self.plant), self.topology)
        self.parameters: FeedLevels | ModelOffsets = (
            FeedLevels(state.parameters, spec)
            if isinstance(spec, Feed)
            else ModelOffsets(state.parameters, spec)
        )
        self.estimator = Estimator(state.estimator, self.parameters, self.topology, name)
        self.history = History(state.history, window.seconds)
        kept = self.topology.block + window.seconds
        self.sensors = Sensors(state.sensors, name, spec.scale, self._camera_spec, kept, report)
        self.samples = HandSamples(
            state.samples, name, window, self.history, self.materials, report
        )
        self.controller = Controller(
            state.control, name, spec, window, kept // window.seconds, report
        )
        self.relay, self.lead = Relay(state.relay, self.topology, name), None
        if self.topology.leads[name] == name:
            state.lead = state.lead or LeadState()
            self.lead = Lead(state.lead, Unknowns(self.plant, self.topology, name), report)
        self.camera, self.updater = self._make_camera(state), self._make_updater(state)
        self.drift = DriftDetector(
            state.drift, name, len(spec.routes()), report, learns=bool(self.updater)
        )

    def begin_run(self, run: str) -> None:
        """Start afresh, and remember that the run so far is over."""
        before, state = self.progress, Checkpoint.fresh(self.plant, self.topology, self.name)
        state.progress.run = run
        if before.run:
            state.progress.former_runs = [*before.former_runs, before.run][-_FORMER_RUNS:]
        self.resume(state)

    def save(self) -> None:
        self.checkpoint.save(self.path)

    def take(self, item: Reading | Sample) -> None:
        if isinstance(item, Sample):
            return self.samples.take(item)
        if item.camera and self._camera_spec:
            self.materials.hear_of(item.camera)
        if item.frame is not None and self.camera:
            self.sensors.take(item, self.camera.read(item.time, item.frame))
        else:
            self.sensors.take(item, {})
        self.controller.take(item, first=self.progress.age <= 1)

    def begin(self, period: int) -> LinearModel:
        """Move the window on, and linearise the model at the last estimate."""
        progress = self.progress
        elapsed = 0 if progress.period is None else period - progress.period
        progress.period, progress.age = period, progress.age + 1
        while self.materials.pending:
            self.materials.take_up_next(progress.age)
            self.estimator.add_material(self.materials.properties)
        if found := self.relay.own_calibration():
            self.parameters.take(found, self.materials.names)
            self.sensors.calibrate(found)
            self.controller.state.suspects = found.suspects
        at = self.estimator.advance(period, elapsed, progress.age, self.materials.properties)
        self.sensors.begin(at, self.camera.sensor.coarseness() if self.camera else {})
        self.controller.forget_before(at.first)
        model = self.estimator.linearise(self._machine, self.spec.lag(), at, self._past(at))
        if due := self.relay.due_block(at.now):
            self.relay.add(self._blocks(model, *due))
        return model

    def fusion(self, model: LinearModel, exits: Sequence[Likelihood]) -> Fusion:
        sensors, doubt = self.sensors.evidence(model.horizon), self.drift.doubt(model.horizon.flows)
        return Fusion(sensors, exits, model.routing, model.offsets, doubt)

    def conclude(
        self,
        model: LinearModel,
        fusion: Fusion,
        prior: Gaussian,
        belief: Gaussian,
        sent: Sequence[Gaussian],
    ) -> None:
        """Keep the estimate, and test the sensors and the model against the rest of the plant."""
        at, final = model.horizon, self.window.lag
        self.history.add(at.final, self.estimator.conclude(fusion, belief, sent, at))
        self.sensors.compare(prior, fusion.downstream, at, idle=self.estimator.idle)
        if self.camera:
            self.camera.compare(prior.given(fusion.sensors), fusion.downstream, at)
        if not (self._machine and model.routing and at.warmed_up) or self.estimator.idle:
            return
        # A model that learns is judged by itself, so that its offsets do not hide its errors.
        routing = (
            model.router.without_offsets().about(self._past(at)) if self.updater else model.routing
        )
        error = fusion.model_residual(prior, routing)
        flows = prior.mean_given(fusion.sensors).view(at.flows.shape)[final].clamp(min=0)
        self.drift.observe(in_one_step(error, final, at.flows.shape), flows)
        if self.updater:
            drifting, own = self.drift.cusum.flagged, model._replace(routing=routing)
            self.updater.collect(error, flows, own, self._past(at), drifting=drifting)

    def objective(self, at: Horizon) -> Objective | None:
        if not isinstance(self.spec, Outlet):
            return None
        return Objective(
            self.spec, at.names, self.estimator.fed(at), money=bool(self.plant.prices())
        )

    def scale_of_the_loss(self, steady: Tensor) -> float:
        if not (prices := self.plant.prices().values()):
            return 1
        return _MONEY_SCALE * max(map(abs, prices)) * TONNES_AN_HOUR * float(steady[-1].sum())

    def own_samples(self, at: Horizon) -> list[Gradient]:
        """The gradients, in the inlet's flows, of the samples that are due at this node."""
        findings = self.samples.due(at.age, self.plant.twin.weighing_noise)
        return [self._apply(finding, at) for finding in findings]

    def pass_on_sample(self, gradient: Gradient, exit: int, model: LinearModel) -> list[Gradient]:
        """Apply a sample's gradient in an exit's flows, and give the one in the inlet's, if any."""
        offsets = model.offsets if self._machine else None
        finding = self.samples.trace_back(gradient, exit, self.spec.lag(), offsets)
        return [self._apply(finding, model.horizon)] if finding else []

    def steer(
        self,
        model: LinearModel,
        path: Mapping[str, Tensor],
        flows: Tensor,
        loss: Sensitivity,
        silent: str,
    ) -> None:
        """`flows` come in the long run under the advice. `silent` names who was not heard from."""
        controller = self.controller
        controller.assess(path, loss)
        if outside := controller.leave_those_outside(model.horizon.period):
            controller.hold(outside)
        elif silent:
            controller.hold(f"nothing came from {silent}")
        elif self.estimator.idle:
            controller.hold("the feed has stopped")
        elif controller.state.suspects:
            controller.hold("the scales disagree, and it is not known which is wrong")
        else:
            controller.steer(path, partial(_exits, model, flows), loss)

    def finish(
        self, at: Horizon, belief: Gaussian, steady: Tensor, live: Collection[str]
    ) -> Status:
        """Give any lesson that is due, and report on the step that has become final.

        `live` has the nodes whose sensors are.
        """
        weighing = self.topology.weighing[self.name]
        dead = [name for name in weighing if name not in live]
        as_run = self.controller.as_run(at.period)
        if not self.advisory:
            self.controller.assume_applied(at.period)
        if self.updater:
            self.updater.learn_if_due(at.materials)
        if self.camera:
            self.camera.watch(at.now)
            self.camera.learn_if_due(at)
        if self.lead:
            self.lead.take(*self.relay.collected())
            self.relay.distribute(self.lead.calibrations(at))
        count = len(at.materials)
        total, flows = _not_negative(belief.part(self.window.lag * count + torch.arange(count)))
        # At first, the outlook rests on guesses.
        objective = self.objective(at) if at.age > self.window.steps else None
        events, self._events[:] = [*self._events], []
        return Status(
            node=self.name,
            period=at.period,
            time=at.final * self.window.seconds,
            flows=dict(zip(at.names, flows, strict=True)),
            total=total,
            residuals=self.sensors.residuals,
            flagged=self.checkpoint.flagged(),
            set_points=self.controller.values,
            loss=float(objective.loss(steady)[-1]) if objective and objective.counts else None,
            events=events,
            gain=self.sensors.gain,
            check=self.checkpoint.sensors.check,
            noise=self.sensors.noise,
            suspects=self.controller.state.suspects,
            as_run=as_run,
            benefits=self.controller.benefits,
            held=self.controller.state.held,
            limited=self.controller.state.limited,
            outlooks=objective.outlooks(steady[[0, -1]]) if objective else [],
            reading=self.sensors.reading(at),
            filmed=self.sensors.has_filmed(at),
            zero=self.checkpoint.sensors.zero,
            stopped=isinstance(self.parameters, FeedLevels) and self.parameters.stopped,
            dead_scales=dead if 2 * len(dead) >= len(weighing) else [],
        )

    def _past(self, at: Horizon) -> dict[str, Tensor]:
        return self.controller.over(at.first, self.window.steps)

    def _blocks(self, model: LinearModel, number: int, start: float, end: float) -> list[Block]:
        at, seconds = model.horizon, self.window.seconds
        block = Block(
            node=self.name,
            number=number,
            materials=at.names,
            scale=self.sensors.scale_over(start, end),
            camera=self.sensors.camera_over(start, end, at),
        )
        if self._machine and isinstance(self.parameters, ModelOffsets):
            first, count = math.floor(start / seconds + 0.5), self.topology.block // seconds
            points = self.controller.over(first, count)
            flows = at.flows[(torch.arange(count) + first - at.first).clamp(0, len(at.flows) - 1)]
            block.shares = model.router.own_shares(flows, points).mean(0)
            block.basis = self.parameters.basis(points).mean(0)
            block.in_range = not self.controller.outside(first, count)
            block.model = own.weights if (own := self.checkpoint.model_update) else ""
        return [block] if self.spec.scale or self._camera_spec or self._machine else []

    def _apply(self, finding: Finding, at: Horizon) -> Gradient:
        if finding.sample:
            self.relay.add(samples=[finding.sample])
        if isinstance(self.parameters, FeedLevels):
            self.parameters.follow_sample(finding, at)
        if self.camera:
            self.camera.take_sample(finding, at)
        return finding.gradient()

    def _make_camera(self, state: Checkpoint) -> "LearningCamera | None":
        if not (spec := self._camera_spec) or not spec.model:
            return None
        from orthokeep.twin.camera.learning import LearningCamera  # only this node needs `vision`

        frames = self.folder / "frames"
        self.materials.hear_of(spec.classes.values())
        camera = LearningCamera(
            state.camera,
            state.unseen,
            self.plant,
            self.name,
            spec,
            frames,
            self._known,
            self.report,
        )
        state.camera = camera.state
        return camera

    def _known(self) -> list[str]:
        return self.materials.names + self.materials.pending

    def _make_updater(self, state: Checkpoint) -> ModelUpdater | None:
        if not (isinstance(self.spec, Separator) and self.spec.learn and self.spec.weights):
            return None
        assert isinstance(self._machine, nn.Module)  # as it has weights
        first = self.plant.path.parent / self.spec.weights
        own = state.model_update or ModelUpdateState(weights=first.name, base=first.name)
        state.model_update = own
        return ModelUpdater(own, self.name, self._machine, first, self.spec.points(), self.report)


def _exits(model: LinearModel, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
    rows = len(next(iter(set_points.values())))
    return model.router.steady(flows.expand(rows, -1), set_points).transpose(0, 1).flatten(1)


def _not_negative(flows: Gaussian) -> tuple[Band, list[Band]]:
    """The total and each material. What is cut off below zero is taken from the others."""
    total, each = flows.mean.sum().clamp(min=0), flows.mean.clamp(min=0)
    each = each * total / (each.sum() + 1e-18)
    deviations = flows.covariance.diag().clamp(min=0).sqrt()
    bands = zip(each.tolist(), deviations.tolist(), strict=True)
    return (float(total), float(flows.covariance.sum().clamp(min=0).sqrt())), [*bands]
