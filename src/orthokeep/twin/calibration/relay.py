"""A node's part in the calibration: its blocks, and passing on what goes to and from the lead."""

from collections.abc import Iterable

from orthokeep.twin.messages import Block, Calibration, Message, Record, Sample
from orthokeep.twin.topology import Edge, Topology

_MOST_WAITING = 500


class RelayState(Record):
    block: int | None = None  # the last one that this node has summed up
    blocks: list[Block] = []  # on their way to the lead, as are the hand sorts
    sorts: list[Sample] = []
    calibrations: dict[str, Calibration] = {}  # on their way from it, by node


class Relay:
    """They ride on the messages that go along the spanning tree anyway."""

    def __init__(self, state: RelayState, topology: Topology, name: str) -> None:
        self._state, self._topology, self._name = state, topology, name
        self._up = topology.toward_lead.get(name)
        self._sent: tuple[list[Block], list[Sample]] = [], []
        self._ways: dict[str, Edge] = {}  # to each node that lies beyond this one
        for node in topology.toward_lead:
            here = node
            while (edge := topology.toward_lead.get(here)) and here != name:
                here = edge.source if here == edge.target else edge.target
                if here == name:
                    self._ways[node] = edge

    def due_block(self, now: float) -> tuple[int, float, float] | None:
        """The number, start and end of a block that has ended here. It follows its material."""
        seconds, arrival = self._topology.block, self._topology.arrivals[self._name]
        last, self._state.block = self._state.block, int((now - arrival) // seconds) - 1
        if last is None or last == (number := self._state.block):
            return None
        return number, number * seconds + arrival, (number + 1) * seconds + arrival

    def add(self, blocks: Iterable[Block] = (), samples: Iterable[Sample] = ()) -> None:
        state = self._state
        state.blocks = [*state.blocks, *blocks][-_MOST_WAITING:]
        state.sorts = [*state.sorts, *samples][-_MOST_WAITING:]

    def distribute(self, calibrations: dict[str, Calibration]) -> None:
        beyond = {*self._ways, self._name}
        self._state.calibrations |= {
            name: one for name, one in calibrations.items() if name in beyond
        }

    def take(self, message: Message) -> Message:
        """Returns it without what it has carried."""
        if not (message.blocks or message.samples or message.calibrations):
            return message
        self.add(message.blocks, message.samples)
        self.distribute(message.calibrations)
        return message.model_copy(update={"blocks": [], "samples": [], "calibrations": {}})

    def own_calibration(self) -> Calibration | None:
        return self._state.calibrations.pop(self._name, None)

    def collected(self) -> tuple[list[Block], list[Sample]]:
        state = self._state
        both, state.blocks, state.sorts = (state.blocks, state.sorts), [], []
        return both

    def cargo(self, edge: Edge) -> dict[str, object]:
        """For a message along this edge."""
        if edge == self._up:
            blocks, samples = self.collected()
            self._sent = self._sent[0] + blocks, self._sent[1] + samples
            return {"blocks": blocks, "samples": samples}
        waiting = self._state.calibrations
        return {
            "calibrations": {n: waiting.pop(n) for n in [*waiting] if self._ways.get(n) == edge}
        }

    def end_period(self, unheard: set[str]) -> None:
        """What was sent to a silent neighbour is sent again."""
        if self._up and unheard & {self._up.source, self._up.target}:
            self.add(*self._sent)
        self._sent = [], []
