"""What follows from a plant's description: its edges, its loops, and the window of time steps."""

import math
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NamedTuple

from orthokeep.errors import InputError
from orthokeep.plant.description import Description, Feed

MOST_UNKNOWNS = 280  # steps times materials, which keeps a message under 2 MB
_LEAST_LAG = 2
_BLOCK = 60  # seconds over which readings are averaged for the calibration, at least


class Edge(NamedTuple):
    source: str
    exit: str
    target: str


@dataclass(frozen=True)
class Window:
    """In period p, its steps end at the time p × seconds."""

    seconds: int  # of a step
    lag: int  # steps until all that was downstream of a step has been measured

    @property
    def steps(self) -> int:
        """The step in their middle is final, and is the one that is reported."""
        return 2 * self.lag + 1

    @property
    def reading_weight(self) -> float:
        """A reading stays for `steps` periods. At this weight in each, it counts once in all."""
        return 1 / self.steps


class Topology:
    def __init__(self, plant: Description) -> None:
        self.exits = {
            name: [Edge(name, key, target) for key, target in node.routes().items()]
            for name, node in plant.nodes.items()
        }
        self.inlets: dict[str, list[Edge]] = {name: [] for name in plant.nodes}
        for edge in (edge for own in self.exits.values() for edge in own):
            self.inlets[edge.target].append(edge)
        self.returns = self._returning_edges(plant)  # without them, no path comes back
        self.depths, self.arrivals = dict[str, int](), dict[str, float]()  # at each inlet
        leavings = dict[str, float]()
        before = {
            name: [edge.source for edge in own if edge not in self.returns]
            for name, own in self.inlets.items()
        }
        for name in TopologicalSorter(before).static_order():
            self.depths[name] = max((self.depths[one] + 1 for one in before[name]), default=0)
            self.arrivals[name] = max((leavings[one] for one in before[name]), default=0)
            leavings[name] = self.arrivals[name] + plant.nodes[name].lag()
        self.depth = max(self.depths.values())
        # On a tree from one feed, one round of messages is exact.
        self.rounds = min(max(map(len, self.inlets.values()), default=1), 2)
        readings = [node.scale.every for node in plant.nodes.values() if node.scale]
        longest = max([*self.arrivals.values(), *(every - plant.twin.step for every in readings)])
        lag = max(math.ceil(longest / plant.twin.step), _LEAST_LAG)
        self.window = Window(plant.twin.step, lag)
        if self.window.steps * len(plant.materials) > MOST_UNKNOWNS:
            raise InputError(
                f"{plant.path}: twin.step: {len(plant.materials)} materials over a window of "
                f"{self.window.steps} steps are more than {MOST_UNKNOWNS} unknowns; raise the step"
            )
        self.block = plant.twin.step * math.ceil(max([_BLOCK, *readings]) / plant.twin.step)
        self.leads, self.toward_lead = dict[str, str](), dict[str, Edge]()
        for name in (name for name, node in plant.nodes.items() if isinstance(node, Feed)):
            if name not in self.leads:
                self._span_from(name)
        self.weighing = {name: self._weighing(plant, lead) for name, lead in self.leads.items()}

    def _weighing(self, plant: Description, lead: str) -> list[str]:
        """The nodes with a scale in its part of the plant, or else those with a camera."""
        own = {name: node for name, node in plant.nodes.items() if self.leads[name] == lead}
        cameras = [name for name, node in own.items() if getattr(node, "camera", None)]
        return [name for name, node in own.items() if node.scale] or cameras or [lead]

    def _span_from(self, lead: str) -> None:
        """The first feed of each connected part leads its calibration, over a spanning tree."""
        self.leads[lead], reached = lead, [lead]
        for name in reached:
            for edge in sorted(self.exits[name] + self.inlets[name], key=self.returns.__contains__):
                for other in {edge.source, edge.target} - self.leads.keys():
                    self.leads[other], self.toward_lead[other] = lead, edge
                    reached.append(other)

    def on_a_loop(self, edge: Edge) -> bool:
        """Whether information can go round it: whether its ends are also joined another way."""
        reached, open_ = {edge.source}, [edge.source]
        while open_:
            name = open_.pop()
            for other in self.exits[name] + self.inlets[name]:
                new = {other.source, other.target} - reached if other != edge else set()
                reached |= new
                open_ += new
        return edge.target in reached

    def _returning_edges(self, plant: Description) -> set[Edge]:
        returns, reached = set[Edge](), set[str]()
        feeds = [name for name, node in plant.nodes.items() if isinstance(node, Feed)]
        for feed in feeds:
            path = {feed: iter(self.exits[feed])}
            reached.add(feed)
            while path:
                edge = next(next(reversed(path.values())), None)
                if edge is None:
                    path.popitem()
                elif edge.target in path:
                    returns.add(edge)
                elif edge.target not in reached:
                    reached.add(edge.target)
                    path[edge.target] = iter(self.exits[edge.target])
        if idle := [name for name in plant.nodes if name not in reached]:
            raise InputError(f"{plant.path}: nodes.{idle[0]}: no feed leads to it")
        return returns
