"""What the simulated plant lets anyone see: noisy scales, frames, and an operator's samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from orthokeep.plant.layout import Conveyor, Layout, Scale
from orthokeep.plant.simulator.simulation import Second


class Scales:
    def __init__(self, layout: Layout, seed: int) -> None:
        self.scales = {name: node.scale for name, node in layout.nodes.items() if node.scale}
        self.rng = np.random.default_rng([seed % 2**64, 2])
        self.masses, self.last = defaultdict[str, float](float), dict[str, float]()

    def read(self, second: Second) -> Iterator[tuple[str, int, float]]:
        """The node, the start of the interval and the kg/s of each reading that is due."""
        for name, scale in self.scales.items():
            self.masses[name] += sum(item.mass for item in second.entered[name])
            if (second.time + 1) % scale.every == 0:
                value = self._shown(name, scale, self.masses.pop(name) / scale.every, second.time)
                if self.rng.random() >= scale.missing:
                    yield name, second.time + 1 - scale.every, value

    def _shown(self, name: str, scale: Scale, flow: float, time: int) -> float:
        fault = scale.fault if scale.fault and time >= scale.fault.at else None
        value = flow * (fault.gain if fault else 1) + self.rng.normal(0, scale.noise or 0)
        if not (fault and fault.stuck and name in self.last):
            self.last[name] = value
        elif fault.reads is not None:
            return fault.reads
        return self.last[name]


class Counters:
    """Cameras that give flows by material, as another maker's sensor would."""

    def __init__(self, layout: Layout, seed: int) -> None:
        self.materials, self.rng = layout.materials, np.random.default_rng([seed % 2**64, 4])
        self.noises = {
            name: node.camera.noise
            for name, node in layout.nodes.items()
            if isinstance(node, Conveyor) and node.camera and node.camera.counting
        }

    def read(self, second: Second) -> Iterator[tuple[str, dict[str, float]]]:
        """A miscounted object is missed, or counts twice."""
        for name, noise in self.noises.items():
            flows = dict.fromkeys(self.materials, 0.0)
            for item in second.entered[name]:
                times = self.rng.choice(3, p=[noise / 2, 1 - noise, noise / 2])
                flows[item.name] += times * self.materials[item.name].mass
            yield name, flows


class Operator:
    def __init__(self, layout: Layout, seed: int) -> None:
        self.samplings, self.materials = layout.samples, list(layout.materials)
        self.rng = np.random.default_rng([seed % 2**64, 3])
        self.by_hand = layout.by_hand()
        self.bins = defaultdict[tuple[int, int], Counter[str]](Counter)

    def turn(self, time: int) -> Iterator[tuple[str, str, float]]:
        """The set-points that are moved by hand get a new value every minute."""
        for (name, key), bounds in self.by_hand.items() if time % 60 == 0 else ():
            yield name, key, self.rng.uniform(*bounds)

    def sort(self, second: Second) -> Iterator[tuple[str, int, int, dict[str, float]]]:
        """The node, the span and the weighed masses of each sample that ends with this second."""
        for index, plan in enumerate(self.samplings):
            for number in range(plan.count):
                start = plan.start + number * plan.every
                if not start <= second.time < start + plan.seconds:
                    continue
                for item in second.entered[plan.node]:
                    self.bins[index, number][item.name] += item.mass  # type: ignore[assignment]
                if second.time + 1 == start + plan.seconds:
                    true = self.bins.pop((index, number), Counter())
                    errors = plan.slip * self.rng.normal(1, plan.noise, len(self.materials)).clip(0)
                    masses = {n: true[n] * e for n, e in zip(self.materials, errors, strict=True)}
                    yield plan.node, start, start + plan.seconds, masses
