"""One node as a process of its own, over MQTT."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath, locked
from orthokeep.plant.layout import describe
from orthokeep.twin.control.writing import Writers
from orthokeep.twin.messages import Event, Message, Reading, Sample, Status
from orthokeep.twin.node import Node
from orthokeep.twin.period import Key, Period
from orthokeep.twin.topology import Topology
from orthokeep.twin.transport.mqtt import Connection, Envelope, SetPoints, Tick

_MOST_MAIL = 500  # messages that came before they were waited for


def serve(
    plant: StrPath,
    name: str,
    broker: str,
    *,
    state: StrPath = "twin-state",
    advisory: bool = True,
    ca_file: StrPath | None = None,
    report: Callable[[Status], object] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Run the node `name` until `stop` is set.

    Args:
        broker: mqtt://[USER[:PASSWORD]@]HOST[:PORT], or mqtts:// for TLS.
        state: The folder in which nodes keep what they resume from.
        advisory: Give the set-points in the status only. With False, they are published too.
        ca_file: The certificate of the broker's authority, if the system does not know it.
        report: Called after each period.
    """
    known = describe(plant)
    if name not in known.nodes:
        raise InputError(f"{plant}: no node is named {name!r}; there are {listing(known.nodes)}")
    folder = Path(state) / name
    with locked(folder / "state.json"):
        node = Node(known, Topology(known), name, folder, advisory=True)
        listens = [(kind, name) for kind in (Tick, Reading, Message)]
        with closing(Connection(broker, ca_file, known.twin.topic, listens, name)) as connection:
            server = _Server(node, connection, applies=not advisory)
            while not (stop and stop.is_set()):
                if (status := server.turn()) and report:
                    report(status)


class _Server:
    def __init__(self, node: Node, connection: Connection, *, applies: bool) -> None:
        self.node, self.connection, self.timeout = node, connection, node.plant.twin.timeout
        self.events: list[Event] = []  # of its writers
        self.writers = Writers(
            node.plant,
            [node.name] * applies,
            node.folder.parent,
            lambda _, event: self.events.append(event),
        )
        self.mail: dict[tuple[str, int, Key], Message] = {}  # by run and period
        self.from_plant: list[Envelope] = []  # kept out of a period that is under way

    def turn(self) -> Status | None:
        """Take in what has come. A node that has fallen behind skips to the last tick."""
        self.connection.greet()
        until = time.monotonic() + (0 if self.from_plant else 0.2)
        while envelope := self.connection.receive(until):
            self._sort(envelope)
            until = 0
        ticks = [at for at, one in enumerate(self.from_plant, 1) if isinstance(one.body, Tick)]
        end = max(ticks, default=len(self.from_plant))
        now, self.from_plant, due = self.from_plant[:end], self.from_plant[end:], None
        for envelope in now:
            if envelope.run in self.node.progress.former_runs:
                continue
            if envelope.run != self.node.progress.run:
                self.node.begin_run(envelope.run)
                for writer in self.writers.values():
                    writer.begin_run()
                due = None
            if isinstance(envelope.body, Reading | Sample):
                self._read_back(envelope)
                self.node.take(envelope.body)
            elif envelope.period > (self.node.progress.period or 0):
                due = max(envelope.period, due or 0)
        return self._period(due) if due else None

    def _sort(self, envelope: Envelope) -> None:
        if not isinstance(message := envelope.body, Message):
            return self.from_plant.append(envelope)
        try:
            message.check(self.node.window.steps)
        except ValueError as error:
            return warn(f"ignored a message from {envelope.sender!r}: {error}")
        self.mail.setdefault((envelope.run, envelope.period, message.key), message)
        if len(self.mail) > _MOST_MAIL:
            del self.mail[next(iter(self.mail))]

    @torch.no_grad()
    def _period(self, number: int) -> Status:
        node, run, start = self.node, self.node.progress.run, time.monotonic()

        def send(to: str, message: Message) -> None:
            self.connection.send(to, message, run, number)

        steps, message = Period(node, number, send).run(), None
        try:
            while True:
                key, turn = steps.send(message)
                message = self._awaited((run, number, key), start + turn * self.timeout)
        except StopIteration as end:
            status: Status = end.value
        node.save()  # first, so that a restart never runs this period again
        if self.writers:
            self._write(status)
        self.connection.send(node.name, status, run, number)
        return status

    def _read_back(self, envelope: Envelope) -> None:
        reading = envelope.body
        if not isinstance(reading, Reading) or envelope.run != self.node.progress.run:
            return
        for name, writer in self.writers.items():
            if (key := name.partition(".")[2]) in reading.set_points:
                writer.read(reading.time, reading.set_points[key])
            if key in reading.permits:
                writer.permit(reading.time, reading.permits[key])

    def _write(self, status: Status) -> None:
        """By the plant's clock, and after all that has come during the period."""
        while envelope := self.connection.receive(0):
            self._sort(envelope)
        obstacle = None if self.connection.is_up else "the broker is lost"
        for envelope in self.from_plant:
            self._read_back(envelope)
            if isinstance(envelope.body, Tick) and envelope.period > status.period:
                obstacle = "the node has fallen behind"
        self.writers.advise({status.node: status})
        now = status.period * (step := self.node.window.seconds)
        if moves := self.writers.moves(now, now - step, obstacle):
            values = {name.partition(".")[2]: value for name, value in moves.items()}
            run = self.node.progress.run
            self.connection.send(status.node, SetPoints(values=values), run, status.period)
        status.events += self.events
        self.events.clear()

    def _awaited(self, address: tuple[str, int, Key], until: float) -> Message | None:
        while address not in self.mail and (envelope := self.connection.receive(until)):
            self._sort(envelope)
        return self.mail.pop(address, None)
