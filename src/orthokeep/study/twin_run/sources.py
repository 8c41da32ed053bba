"""Where a twin's readings come from: the simulator, or files."""

import math
from collections import defaultdict
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

from orthokeep.errors import InputError, listing, validating
from orthokeep.io.tables import read_table
from orthokeep.plant.layout import Conveyor, Layout
from orthokeep.plant.simulator.camera import Renderer
from orthokeep.plant.simulator.instruments import Counters, Operator, Scales
from orthokeep.plant.simulator.simulation import Plant, Second
from orthokeep.twin.messages import Reading, Sample

Truth = dict[tuple[str, int], dict[str, float]]  # kg/s by material, for a node and a step


class Simulated:
    start, end = 0.0, math.inf  # the first and the last time that it has readings for
    origin: float | None = None  # the date at which the time is zero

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
                if frame := renderer.film(second.landed[name], second.time):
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


class Recorded:
    """A row for each time, and a column for each sensor or set-point. An empty cell is no reading.

    Dates and clock times count from the first row's.
    """

    def __init__(self, path: Path, layout: Layout) -> None:
        places = _columns(layout)
        spellings = {name.lower(): name for name in places}
        table = read_table(path, ["time"], lambda name: spellings.get(name, name))
        if unknown := [name for name in table.columns if name not in {"time", *places}]:
            raise InputError(
                f"{path}: the plant has no sensor or set-point {unknown[0]}; it has "
                f"{listing(places)}"
            )
        times, dated = table.seconds(["time"])
        self.origin = min(times)[0] if dated else None
        self.readings: list[Reading] = []
        seen: dict[tuple[str, float], float] = {}
        for row, (time,) in zip(table.rows, times, strict=True):
            for column in (
                name for name in table.columns if name != "time" and row.cells.get(name)
            ):
                (node, field, key), value = places[column], table.number(row, column)
                if seen.setdefault((column, time), value) != value:
                    raise table.error(row, f"{column} has another value at the same time")
                content = {"node": node, "time": time - (self.origin or 0)}
                with validating(f"{path}: line {row.line}"):
                    own = {field: {key: value} if key else value}
                    self.readings.append(Reading.model_validate(content | own))
        if not self.readings:
            raise InputError(f"{path}: has no readings")
        self.readings.sort(key=lambda reading: -reading.time)
        self.start, self.end = self.readings[-1].time, self.readings[0].time + 1
        self.truth: Truth = {}

    def until(self, time: int) -> list[Reading | Sample]:
        due: list[Reading | Sample] = []
        while self.readings and self.readings[-1].time < time:
            due.append(self.readings.pop())
        return due


def _columns(layout: Layout) -> dict[str, tuple[str, str, str]]:
    """For each column, the node, the field of a reading, and the key within that."""
    columns = {}
    for name, node in layout.nodes.items():
        if node.scale:
            columns[f"{name}.scale"] = name, "scale", ""
        columns |= {f"{name}.{key}": (name, "set_points", key) for key in node.points()}
        if isinstance(node, Conveyor) and node.camera:
            columns |= {f"{name}.camera.{one}": (name, "camera", one) for one in layout.materials}
    return columns


def read_samples(path: Path, layout: Layout, origin: float | None) -> list[Sample]:
    """`origin` is the date at which the run's time is zero, if it has one."""
    table = read_table(path, ["node", "start", "end", "material", "mass"])
    spans, dated = table.seconds(["start", "end"])
    if dated and origin is None:
        raise InputError(f"{path}: has dates or clock times, but the run counts in seconds")
    samples: dict[str, Sample] = {}
    for row, span in zip(table.rows, spans, strict=True):
        node, material = table.text(row, "node"), table.text(row, "material")
        if node not in layout.nodes:
            raise table.error(row, f"no node is named {node!r}; there are {listing(layout.nodes)}")
        start, end = (time - (origin or 0) * dated for time in span)
        if start < 0:
            raise table.error(row, "it starts before the readings do")
        with validating(f"{path}: line {row.line}"):
            one = Sample(
                node=node, start=start, end=end, masses={material: table.number(row, "mass")}
            )
        if (first := samples.setdefault(one.name, one)) is not one:
            if material in first.masses:
                raise table.error(row, f"{one.name} lists {material} twice")
            first.masses |= one.masses
    return sorted(samples.values(), key=lambda sample: sample.end)
