"""A node's scale and camera: their recent readings, and the detection of their faults."""

from collections.abc import Mapping

from orthokeep.plant.description import Camera, Scale
from orthokeep.twin.estimate import observations
from orthokeep.twin.estimate.cusum import Cusum, CusumState
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.messages import Band, Reading, Report

_MOST_READINGS = 10_000  # that wait for a period, of one sensor


class SensorsState(CusumState):
    scale: dict[float, float] = {}  # readings, by time
    camera: dict[float, dict[str, float]] = {}


class Sensors:
    def __init__(
        self,
        state: SensorsState,
        node: str,
        scale: Scale | None,
        camera: Camera | None,
        report: Report,
    ) -> None:
        self._state, self._node, self._report = state, node, report
        self._scale, self._camera = scale, camera
        self._rows: dict[str, list[observations.Row]] = {}  # this period's, by sensor
        self.residuals: dict[str, Band] = {}  # the same

    def take(self, reading: Reading, counted: Mapping[float, dict[str, float]]) -> None:
        """`counted` has the flows, by time, that the camera's detector found in the frame."""
        state = self._state
        if reading.scale is not None and self._scale:
            state.scale[reading.time] = reading.scale
        if reading.camera is not None and self._camera:
            state.camera[reading.time] = state.camera.get(reading.time, {}) | reading.camera
        state.camera.update(counted)
        for readings in (state.scale, state.camera):
            if len(readings) > _MOST_READINGS:
                del readings[next(iter(readings))]

    def begin(self, at: Horizon) -> None:
        """Drop the readings that the window has left, and turn the others into observations."""
        state, start = self._state, at.first * at.window.seconds
        state.camera = {time: one for time, one in state.camera.items() if time >= start}
        self._rows = {}
        if self._scale:
            oldest = start - observations.STUCK_READINGS * self._scale.every
            state.scale = {time: one for time, one in state.scale.items() if time >= oldest}
            self._rows["scale"] = observations.scale_rows(state.scale, self._scale, at)
        if self._camera:
            self._rows["camera"] = observations.camera_rows(state.camera, self._camera, at)

    def evidence(self, at: Horizon, without: str = "") -> Likelihood:
        """A flagged sensor is left out, until it agrees with the others again."""
        left_out = {without, *self._state.flagged()}
        rows = [row for name, own in self._rows.items() if name not in left_out for row in own]
        return observations.likelihood(rows, at)

    def compare(self, without_sensors: Gaussian, at: Horizon) -> None:
        """Find each sensor's residual against what the rest of the plant says."""
        self.residuals = {}
        for name, rows in self._rows.items():
            others = without_sensors
            if name == "camera" and "scale" in self._rows:  # a camera cannot outvote a scale
                others = others.given(self.evidence(at, without=name))
            if found := observations.residual(rows, others, at.window.lag):
                self.residuals[name] = found
            if at.warmed_up:
                self._test(name, found)

    def _test(self, sensor: str, residual: Band | None) -> None:
        stuck = sensor == "scale" and observations.is_stuck(self._state.scale)
        before = self._state.watches.get(sensor, Cusum())
        now = self._state.watches[sensor] = before.after(residual, stuck=stuck)
        if now.flagged != before.flagged:
            way = "more" if now.above > now.below else "less"
            cause = "is stuck" if stuck else f"disagrees with the plant: it reads {way}"
            self._report(now.event(f"{self._node}.{sensor}", cause))
