"""A node's scale and camera: their recent readings, and the detection of their faults."""

import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import median

from orthokeep.plant.description import Camera, Scale
from orthokeep.twin.estimate import observations
from orthokeep.twin.estimate.cusum import Cusum, CusumState
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.spreads import Spread
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.messages import Band, Calibration, Reading, Report, ScaleCheck

_MOST_READINGS = 10_000  # that wait for a period, of one sensor
_LEAST_GAIN = 0.3  # below which a scale is of no use
_FINEST = 1e-4  # kg/s
_FIRST_NOISE = 0.05  # of the first reading
_SILENT_READINGS = 3
_FROZEN_READINGS, _FROZEN_SECONDS = 4, 30  # of one value, which stop the writing of set-points
_LEAST_NOISE = 0.25  # of the readings' roughness


class SensorsState(CusumState):
    scale: dict[float, float] = {}  # readings, by time
    camera: dict[float, dict[str, float]] = {}
    gain: Band = (1, 0)  # of the scale, as are the rest
    zero: float | None = None
    repeated: bool = False  # as in its last reading, as is the next
    deadband: float = 0
    faulty: bool = False
    check: ScaleCheck | None = None
    roughness: float | None = None  # the usual change from one reading to the next
    noise: Spread = Spread()

    def flagged(self) -> list[str]:
        return [*dict.fromkeys(super().flagged() + ["scale"] * self.faulty)]


class Sensors:
    """A scale's gain comes from the calibration. `kept` is the seconds for which readings stay."""

    def __init__(
        self,
        state: SensorsState,
        node: str,
        scale: Scale | None,
        camera: Camera | None,
        kept: float,
        report: Report,
    ) -> None:
        self._state, self._node, self._report = state, node, report
        self._scale, self._camera, self._kept = scale, camera, kept
        self._rows: dict[str, list[observations.Row]] = {}  # this period's, by sensor
        self._evidence: dict[str, Likelihood] = {}  # the same
        self.residuals: dict[str, Band] = {}  # the same
        self._miscounted: dict[str, float] = {}  # by the camera, as a share of each material

    @property
    def gain(self) -> Band | None:
        return self._state.gain if self._scale else None

    @property
    def noise(self) -> float | None:
        """Of one reading of the scale. Its roughness is an upper bound, as the flow changes too."""
        if not self._scale or self._scale.noise:
            return self._scale.noise if self._scale else None
        first = _FIRST_NOISE * max(map(abs, self._state.scale.values()), default=0)
        rough = max(self._state.roughness or first, _FINEST)
        return min(self._state.noise.deviation(0.7 * rough, _LEAST_NOISE * rough), rough)

    def take(self, reading: Reading, counted: Mapping[float, dict[str, float]]) -> None:
        """`counted` has the flows, by time, that the camera's detector found in the frame."""
        state = self._state
        if reading.scale is not None and self._scale:
            state.scale[reading.time] = reading.scale
            state.repeated, state.deadband = reading.held, reading.deadband
        if reading.camera is not None and self._camera:
            state.camera[reading.time] = state.camera.get(reading.time, {}) | reading.camera
        state.camera.update(counted)
        for readings in (state.scale, state.camera):
            if len(readings) > _MOST_READINGS:
                del readings[next(iter(readings))]

    def calibrate(self, found: Calibration) -> None:
        state, (gain, _) = self._state, found.gain
        if self._scale and found.faulty != state.faulty:
            cause = f"disagrees with the plant: it reads {abs(gain - 1):.0%} "
            cause += "more" if gain > 1 else "less"
            self._report(Cusum(flagged=found.faulty).event(f"{self._node}.scale", cause))
        state.gain, state.faulty, state.check = found.gain, found.faulty, found.check
        state.zero = found.zero

    def begin(self, at: Horizon, coarseness: Mapping[str, float]) -> None:
        """Drop the readings that are too old, and turn the others into observations.

        A camera that counts one object for several has that `coarseness` as further noise.
        """
        state, oldest = self._state, at.first * at.window.seconds - self._kept
        state.camera = {time: one for time, one in state.camera.items() if time >= oldest}
        self._rows, self._evidence = {}, {}
        if self._scale:
            oldest -= observations.STUCK_READINGS * self._scale.every
            state.scale = {time: one for time, one in state.scale.items() if time >= oldest}
            gain = max(state.gain[0], _LEAST_GAIN)
            corrected = {
                time: (one - (state.zero or 0)) / gain for time, one in state.scale.items()
            }
            rows = observations.scale_rows(
                corrected, self._scale.every, (self.noise or 0) / gain, at
            )
            self._rows["scale"] = rows
            if state.gain[0] >= _LEAST_GAIN:
                self._evidence["scale"] = observations.likelihood(rows, at, state.gain[1] / gain)
        if self._camera:
            self._miscounted = {n: self._camera.noise + coarseness.get(n, 0) for n in at.names}
            self._rows["camera"] = observations.camera_rows(state.camera, self._miscounted, at)
            self._evidence["camera"] = observations.likelihood(self._rows["camera"], at)

    def evidence(self, at: Horizon, without: str = "") -> Likelihood:
        """A stuck scale and a flagged camera are left out, until they are sound again."""
        used = (
            one for name, one in self._evidence.items() if name != without and self._is_sound(name)
        )
        return Likelihood.flat(at.flows.numel()).times(*used)

    def is_live(self, at: Horizon) -> bool:
        """Whether its scale has read lately, and moves. Without a scale, its camera serves."""
        state, every = self._state, self._scale.every if self._scale else 1
        readings = sorted(state.scale if self._scale else state.camera)
        silence = _SILENT_READINGS * max(every, at.window.seconds)
        if not readings or readings[-1] + every < at.now - silence:
            return False
        if not self._scale:
            return self._is_sound("camera")
        count = min(max(_FROZEN_SECONDS // every, _FROZEN_READINGS), observations.STUCK_READINGS)
        values = {state.scale[time] for time in readings[-count:]}
        return state.gain[0] >= _LEAST_GAIN and (len(values) > 1 or values == {0})

    def reading(self, at: Horizon) -> Band | None:
        """Of a scale that is in use, in the final step, as it was read."""
        if "scale" not in self._evidence or not self._is_sound("scale"):
            return None
        gain, zero = self._state.gain[0], self._state.zero or 0
        for row in self._rows["scale"]:
            if share := float(row.weights[at.window.lag, 0]):  # of a reading of several steps
                return row.value * gain + zero, (row.variance / share) ** 0.5 * gain
        return None

    def has_filmed(self, at: Horizon) -> bool:
        """In the final step."""
        return any(row.last == at.window.lag for row in self._rows.get("camera", []))

    def scale_over(self, start: float, end: float) -> Band | None:
        """As it reads, with no correction."""
        if not (self._scale and self._is_sound("scale")):
            return None
        readings, every = self._state.scale, self._scale.every
        mean = observations.mean_over(readings, every, self.noise or 0, start, end)
        return mean and (mean[0], math.hypot(mean[1], self._state.deadband))

    def camera_over(self, start: float, end: float, at: Horizon) -> dict[str, Band]:
        means = {}
        for name, lumps in zip(at.names, at.lumps().mean(0).tolist(), strict=True):
            own = {time: one[name] for time, one in self._state.camera.items() if name in one}
            if self._camera and self._is_sound("camera"):
                noise = (self._miscounted[name] * lumps * at.window.seconds) ** 0.5
                if mean := observations.mean_over(own, 1, noise, start, end):
                    means[name] = mean
        return means

    def compare(self, prior: Gaussian, downstream: Likelihood, at: Horizon, *, idle: bool) -> None:
        """Find each sensor's residual against what the rest of the plant says."""
        self.residuals = {}
        for name, rows in self._rows.items():
            # A camera cannot outvote a scale.
            own = [self.evidence(at, without=name)] if name == "camera" else []
            others = prior.given(downstream.times(*own))
            if found := observations.residual(rows, others, at.window.lag):
                self.residuals[name] = found
            if name == "scale" and not idle:
                self._estimate_noise(found, at)
            if at.warmed_up:
                self._test(name, found, idle=idle)

    def _is_sound(self, sensor: str) -> bool:
        return not self._state.watches.get(sensor, Cusum()).flagged

    def _estimate_noise(self, residual: Band | None, at: Horizon) -> None:
        state, noise = self._state, self.noise or 0
        values = [value for _, value in sorted(state.scale.items())]
        changes = [abs(b - a) for a, b in pairwise(values) if a != b]
        if len(changes) > 2 and self._is_sound("scale"):
            rough = median(changes) / 0.95  # of Gaussian noise
            share = max(1 / at.age, at.window.seconds / 600)
            state.roughness = (1 - share) * (state.roughness or rough) + share * rough
        if residual and at.warmed_up and self._is_sound("scale"):
            count = sum(row.readings for row in self._rows["scale"] if row.last == at.window.lag)
            surprise = min(residual[0] ** 2, 9 * residual[1] ** 2) - residual[1] ** 2
            precision = 0.5 / (count * residual[1] ** 2) ** 2
            state.noise.add(noise**2 + count * surprise, precision, at.window.seconds)

    def _test(self, sensor: str, residual: Band | None, *, idle: bool) -> None:
        """An idle belt's scale may well show the same small tare all the time."""
        before = self._state.watches.get(sensor, Cusum())
        if sensor == "scale":
            stuck = observations.is_stuck(self._state.scale) and not self._state.repeated
            stuck = stuck and (before.flagged or not idle)
            now, cause = Cusum(flagged=stuck), "is stuck"
        else:
            now = before.after(residual)
            cause = (
                f"disagrees with the plant: it reads {'more' if now.above > now.below else 'less'}"
            )
        self._state.watches[sensor] = now
        if now.flagged != before.flagged:
            self._report(now.event(f"{self._node}.{sensor}", cause))
