"""The simulator, as a source of a twin's readings."""

import math
from collections import defaultdict
from collections.abc import Mapping
from io import BytesIO

from orthokeep.plant.layout import Conveyor, Layout
from orthokeep.plant.simulator.camera import Renderer
from orthokeep.plant.simulator.instruments import Counters, Operator, Scales
from orthokeep.plant.simulator.simulation import Plant, Second
from orthokeep.twin.messages import Reading, Sample
from orthokeep.twin.run.clock import Clock

_FPS = 2

Truth = dict[tuple[str, int], dict[str, float]]  # kg/s by material, for a node and a step


class Simulated:
    start, end = 0.0, math.inf  # the first and the last time that it has readings for
    clock, origin = Clock(), None

    def __init__(self, layout: Layout, seed: int) -> None:
        self.layout, self.plant = layout, Plant(layout, seed)
        self.scales, self.operator = Scales(layout, seed), Operator(layout, seed)
        self.counters = Counters(layout, seed)
        self.renderers = {
            name: Renderer(node.camera, seed)
            for name, node in layout.nodes.items()
            if isinstance(node, Conveyor) and node.camera and node.camera.model
        }
        self.truth: Truth = {}

    def until(self, time: int) -> list[Reading | Sample]:
        inputs: list[Reading | Sample] = []
        while self.plant.time < time:
            for move in self.operator.turn(self.plant.time):
                self.plant.adjust(*move)
            second = self.plant.step()
            self._note(second)
            inputs += self._settings(second.time)
            inputs += [
                Reading(node=n, time=t, scale=flow) for n, t, flow in self.scales.read(second)
            ]
            inputs += [
                Sample(node=node, start=start, end=end, masses=masses)
                for node, start, end, masses in self.operator.sort(second)
            ]
            inputs += [
                Reading(node=name, time=second.time, camera=flows)
                for name, flows in self.counters.read(second)
            ]
            for name, renderer in self.renderers.items():
                for frame in renderer.film(second.landed[name], second.time, _FPS):
                    frame.image.save(jpeg := BytesIO(), "JPEG", quality=90)
                    inputs.append(Reading(node=name, time=frame.time, frame=jpeg.getvalue()))
        return inputs

    def adjust(self, node: str, set_points: Mapping[str, float]) -> None:
        for key, value in set_points.items():
            if (node, key) not in self.operator.by_hand:
                self.plant.adjust(node, key, value)

    def _settings(self, time: int) -> list[Reading]:
        by_node = defaultdict[str, dict[str, float]](dict)
        for (node, key), value in self.plant.set_points.items():
            by_node[node][key] = value
        due = time % self.layout.twin.step == 0
        return [Reading(node=n, time=time, set_points=own) for n, own in by_node.items() if due]

    def _note(self, second: Second) -> None:
        seconds = self.layout.twin.step
        for name, items in second.entered.items():
            empty = dict.fromkeys(self.layout.materials, 0.0)
            flows = self.truth.setdefault((name, second.time // seconds), empty)
            for item in items:
                flows[item.name] += item.mass / seconds
