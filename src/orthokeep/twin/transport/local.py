"""All the nodes of a twin in one process."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.plant.description import Description
from orthokeep.plant.layout import describe
from orthokeep.twin.messages import Message, Reading, Sample, Status
from orthokeep.twin.node import Node
from orthokeep.twin.period import Key, Period
from orthokeep.twin.topology import Topology


class Twin:
    """Readings go in, and estimates and set-points come out.

    Args:
        plant: A plant file, or what `read_layout` made of one. By default, the paper's plant.
            The twin keeps only its description, without the simulator's truth.
        advisory: The set-points that it gives are advice, and it does not take them as applied.
        state: A folder from which it resumes, and into which `save` writes.
    """

    def __init__(
        self,
        plant: StrPath | Description | None = None,
        *,
        advisory: bool = False,
        state: StrPath | None = None,
    ) -> None:
        plant = describe(plant)
        topology = Topology(plant)
        self._folder = TemporaryDirectory(prefix="orthokeep-")  # for the frames that wait
        self._nodes = {
            name: Node(
                plant, topology, name, Path(state or self._folder.name, name), advisory=advisory
            )
            for name in plant.nodes
        }
        self._periods: dict[str, Period] = {}
        self._last = max(node.progress.period or -1 for node in self._nodes.values())

    def step(self, period: int, inputs: Iterable[Reading | Sample] = ()) -> dict[str, Status]:
        """Run the period that ends at the time `period` × the plant's step, and give each node's
        status. `inputs` is what has come in since the last one.
        """
        if period <= self._last:
            raise InputError(f"period {period} does not come after period {self._last}")
        self._last = period
        for item in inputs:
            if item.node not in self._nodes:
                raise InputError(f"the plant has no node {item.node!r}")
            self._nodes[item.node].take(item)
        with torch.no_grad():
            statuses = self._exchange(period)
        return {name: statuses[name] for name in self._nodes}

    @property
    def period(self) -> int:
        """The last that was run, or −1."""
        return self._last

    def save(self) -> None:
        for node in self._nodes.values():
            node.save()

    def close(self) -> None:
        """Remove the frames that its cameras keep."""
        self._folder.cleanup()

    def _exchange(self, period: int) -> dict[str, Status]:
        sent, waiting, statuses = dict[Key, Message](), dict[Key, str](), dict[str, Status]()
        ready: list[tuple[str, Message | None]] = [(name, None) for name in self._nodes]

        def send(_: str, message: Message) -> None:
            if message.key in waiting:
                ready.append((waiting.pop(message.key), message))
            else:
                sent[message.key] = message

        self._periods = {name: Period(node, period, send) for name, node in self._nodes.items()}
        runs = {name: one.run() for name, one in self._periods.items()}
        while ready:
            name, message = ready.pop()
            try:
                key = runs[name].send(message).key
            except StopIteration as end:
                statuses[name] = end.value
                continue
            if key in sent:
                ready.append((name, sent.pop(key)))
            else:
                waiting[key] = name
        return statuses
