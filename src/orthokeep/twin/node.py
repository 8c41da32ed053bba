"""One machine's node: it builds its parts, and hands what each gives to those that need it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from orthokeep.plant.description import Conveyor, Description, Outlet, Separator
from orthokeep.twin.checkpoint import Checkpoint
from orthokeep.twin.control.objective import outlet_loss
from orthokeep.twin.control.set_points import Controller, Sensitivity, Trajectory
from orthokeep.twin.estimate.estimator import Estimator, LinearModel
from orthokeep.twin.estimate.fusion import Fusion, in_one_step
from orthokeep.twin.estimate.hand_samples import Finding, HandSamples
from orthokeep.twin.estimate.history import History
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.model_drift import DriftDetector
from orthokeep.twin.estimate.parameters import FeedLevels, parameters_of
from orthokeep.twin.estimate.sensors import Sensors
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.learning.model_update import ModelUpdater, ModelUpdateState
from orthokeep.twin.machines import machine_of
from orthokeep.twin.materials import Materials, catalogue
from orthokeep.twin.messages import Event, Gradient, Reading, Sample, Status
from orthokeep.twin.topology import Topology

if TYPE_CHECKING:
    from orthokeep.twin.camera.learning import LearningCamera

_FORMER_RUNS = 100  # that are remembered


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
        self.resume(
            Checkpoint.load(self.path, state.progress.setup) if self.path.exists() else state
        )

    def resume(self, state: Checkpoint) -> None:
        """Build the parts, each on its own share of `state`."""
        spec, name, window, report = self.spec, self.name, self.window, self.report
        self.checkpoint, self.progress = state, state.progress
        self.materials = Materials(state.materials, catalogue(self.plant), self.topology)
        self.parameters = parameters_of(spec, state.parameters)
        self.estimator = Estimator(state.estimator, self.parameters, self.topology, name)
        self.history = History(state.history, window.seconds)
        self.sensors = Sensors(state.sensors, name, spec.scale, self._camera_spec, report)
        self.samples = HandSamples(
            state.samples, name, window, self.history, self.materials, report
        )
        self.controller = Controller(state.control, spec.points(), window)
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
        self.controller.take(item)

    def begin(self, period: int) -> tuple[LinearModel, Trajectory]:
        """Move the window on, and linearise the model at the last estimate."""
        progress = self.progress
        elapsed = 0 if progress.period is None else period - progress.period
        progress.period, progress.age = period, progress.age + 1
        while self.materials.pending:
            self.materials.take_up_next(progress.age)
            self.estimator.add_material(self.materials.properties)
        at = self.estimator.advance(period, elapsed, progress.age, self.materials.properties)
        self.sensors.begin(at)
        trajectory = self.controller.trajectory(at.first)
        set_points = trajectory.over_window()
        return self.estimator.linearise(self._machine, self.spec.lag(), at, set_points), trajectory

    def fusion(self, model: LinearModel, exits: Sequence[Likelihood]) -> Fusion:
        sensors, doubt = self.sensors.evidence(model.horizon), self.drift.doubt(model.horizon.flows)
        return Fusion(sensors, exits, model.routing, model.offsets, doubt)

    def conclude(
        self,
        model: LinearModel,
        trajectory: Trajectory,
        fusion: Fusion,
        prior: Gaussian,
        belief: Gaussian,
        sent: Sequence[Gaussian],
    ) -> None:
        """Keep the estimate, and test the sensors and the model against the rest of the plant."""
        at = model.horizon
        self.history.add(at.final, self.estimator.conclude(fusion, belief, sent, at))
        self.sensors.compare(prior.given(fusion.downstream), at)
        if self.camera:
            self.camera.compare(prior.given(fusion.sensors), fusion.downstream, at)
        if not (self._machine and model.routing):
            return
        error, final = fusion.model_residual(prior), self.window.lag
        if not self.updater:  # a model that learns must not have its errors hidden by offsets
            weight = self.window.reading_weight
            self.parameters.correct(error.through(model.routing.bias).weighted(weight))
        if at.warmed_up:
            flows = prior.given(fusion.sensors).mean.view(at.flows.shape)[final].clamp(min=0)
            self.drift.observe(in_one_step(error, final, at.flows.shape), flows)
            if self.updater:
                drifting = self.drift.cusum.flagged
                self.updater.collect(error, flows, model, trajectory.past, drifting=drifting)

    def loss(self, belief: Gaussian, at: Horizon) -> tuple[Tensor, Tensor] | None:
        """For an outlet that wants materials: its loss in the last step, and the curvature."""
        if not (isinstance(self.spec, Outlet) and self.spec.wants):
            return None
        flows = belief.mean[-len(at.materials) :]
        return outlet_loss(self.spec, flows, at.names, self.estimator.fed(at))

    def own_samples(self, at: Horizon) -> list[Gradient]:
        """The gradients, in the inlet's flows, of the samples that are due at this node."""
        findings = self.samples.due(at.age, self.plant.twin.weighing_noise)
        return [self._apply(finding, at) for finding in findings]

    def pass_on_sample(self, gradient: Gradient, exit: int, at: Horizon) -> list[Gradient]:
        """Apply a sample's gradient in an exit's flows, and give the one in the inlet's, if any."""
        offsets = self.parameters.estimate if self._machine else None
        finding = self.samples.trace_back(gradient, exit, self.spec.lag(), offsets)
        return [self._apply(finding, at)] if finding else []

    def steer(self, model: LinearModel, trajectory: Trajectory, loss: Sensitivity) -> None:
        self.controller.steer(trajectory, model.exits, loss)

    def finish(self, at: Horizon, belief: Gaussian, loss: float | None) -> Status:
        """Give any lesson that is due, and report on the step that has become final."""
        if not self.advisory:
            self.controller.assume_applied(at.period)
        if self.updater:
            self.updater.learn_if_due(at.materials)
        if self.camera:
            self.camera.learn_if_due(at)
        count = len(at.materials)
        final = belief.part(self.window.lag * count + torch.arange(count))
        mean, covariance = final.mean.detach(), final.covariance.detach()
        bands = zip(mean.tolist(), covariance.diag().clamp(min=0).sqrt().tolist(), strict=True)
        events, self._events[:] = [*self._events], []
        return Status(
            node=self.name,
            period=at.period,
            time=at.final * self.window.seconds,
            flows=dict(zip(at.names, bands, strict=True)),
            total=(float(mean.sum()), float(covariance.sum().clamp(min=0).sqrt())),
            residuals=self.sensors.residuals,
            flagged=self.checkpoint.flagged(),
            set_points=self.controller.values,
            loss=loss if at.age > self.window.past else None,  # before, it rests on guesses
            events=events,
        )

    def _apply(self, finding: Finding, at: Horizon) -> Gradient:
        if finding.offsets:
            self.parameters.correct(finding.offsets)
        if isinstance(self.parameters, FeedLevels):
            self.parameters.follow_sample(finding.target, finding.end - finding.start, at)
        if self.camera:
            self.camera.take_sample(finding, at)
        return finding.gradient()

    def _make_camera(self, state: Checkpoint) -> "LearningCamera | None":
        if not (spec := self._camera_spec) or not spec.model:
            return None
        from orthokeep.twin.camera.learning import LearningCamera  # only this node needs `vision`

        frames = self.folder / "frames"
        camera = LearningCamera(
            state.camera, state.unseen, self.plant, self.name, spec, frames, self.report
        )
        state.camera = camera.state
        self.materials.hear_of(camera.classes_beyond(self.materials.names))
        return camera

    def _make_updater(self, state: Checkpoint) -> ModelUpdater | None:
        if not (isinstance(self.spec, Separator) and self.spec.learn and self.spec.weights):
            return None
        assert isinstance(self._machine, nn.Module)  # as it has weights
        first = self.plant.path.parent / self.spec.weights
        own = state.model_update or ModelUpdateState(weights=first.name, base=first.name)
        state.model_update = own
        return ModelUpdater(own, self.name, self._machine, first, self.spec.points(), self.report)
