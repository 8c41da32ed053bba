"""A node's scale and camera."""

from typing import TYPE_CHECKING

from orthokeep.plant.layout import Camera, Conveyor
from orthokeep.twin.estimate import observations as sensors
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.messages import Band, Reading
from orthokeep.twin.state import Watch

if TYPE_CHECKING:
    from orthokeep.twin.camera.sensor import Eye
    from orthokeep.twin.node import Node

_MOST_READINGS = 10_000  # that wait for a period, of one sensor


class Instruments:
    def __init__(self, node: "Node") -> None:
        self.node = node
        self.camera: Camera | None = node.spec.camera if isinstance(node.spec, Conveyor) else None
        self.eye: Eye | None = None
        if self.camera and self.camera.model:
            from orthokeep.twin.camera import sensor as camera  # the only node that needs `vision`

            self.eye = camera.Eye(node, self.camera)
        self.rows: dict[str, list[sensors.Row]] = {}  # by sensor
        self.residuals: dict[str, Band] = {}

    def take(self, reading: Reading) -> None:
        state = self.node.state
        if reading.scale is not None and self.node.spec.scale:
            state.scale[reading.time] = reading.scale
        if reading.camera is not None and self.camera:
            state.camera[reading.time] = state.camera.get(reading.time, {}) | reading.camera
            self.node.hear_of(reading.camera)
        if reading.frame is not None and self.eye:
            state.camera |= self.eye.look(reading.time, reading.frame)
        for readings in (state.scale, state.camera):
            if len(readings) > _MOST_READINGS:
                del readings[next(iter(readings))]

    def begin(self) -> None:
        state, at, scale = self.node.state, self.node.frame, self.node.spec.scale
        start = at.first * at.window.seconds
        state.camera = {time: one for time, one in state.camera.items() if time >= start}
        self.rows = {}
        if scale:
            oldest = start - sensors.STUCK_READINGS * scale.every
            state.scale = {time: one for time, one in state.scale.items() if time >= oldest}
            self.rows["scale"] = sensors.scale_rows(state.scale, scale, at)
        if self.camera:
            self.rows["camera"] = sensors.camera_rows(state.camera, self.camera, at)

    def evidence(self, without: str = "") -> Likelihood:
        """A flagged sensor is left out, until it agrees with the others again."""
        left_out = {without, *(name for name, w in self.node.state.watches.items() if w.flagged)}
        rows = [row for name, own in self.rows.items() if name not in left_out for row in own]
        return sensors.likelihood(rows, self.node.frame)

    def watch(self, without_sensors: Gaussian) -> None:
        node, self.residuals = self.node, {}
        for name, rows in self.rows.items():
            others = without_sensors
            if name == "camera" and "scale" in self.rows:  # a camera cannot outvote a scale
                others = others.given(self.evidence(without=name))
            if found := sensors.residual(rows, others, node.window.lag):
                self.residuals[name] = found
            if not node.warmed_up:
                continue
            stuck = name == "scale" and sensors.is_stuck(node.state.scale)
            before = node.state.watches.get(name, Watch())
            now = node.state.watches[name] = sensors.watched(before, found, stuck=stuck)
            if now.flagged != before.flagged:
                node.events.append(sensors.event(f"{node.name}.{name}", now, stuck=stuck))
