"""The plant's side of MQTT: a twin whose nodes run elsewhere."""

import time
import uuid
from collections.abc import Iterable

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.plant.description import Description
from orthokeep.twin.messages import Reading, Sample, Status
from orthokeep.twin.transport.mqtt import Connection, Online, SetPoints, Tick

_STARTING_SECONDS = 120
_GRACE = 1.5  # times a period's timeout


class RemoteTwin:
    def __init__(self, plant: Description, broker: str, ca_file: StrPath | None = None) -> None:
        self.plant, self.run = plant, uuid.uuid4().hex
        self.online: set[str] = set()
        self.set_points: dict[str, dict[str, float]] = {}  # as published in the last period
        listens = [(kind, name) for kind in (Online, Status, SetPoints) for name in plant.nodes]
        self.connection = Connection(broker, ca_file, plant.twin.topic, listens)

    def wait_for_nodes(self) -> None:
        until = time.monotonic() + _STARTING_SECONDS
        while missing := [name for name in self.plant.nodes if name not in self.online]:
            if not self._hear(until, 0, {}):
                raise InputError(f"start `orthokeep twin node` for {listing(missing)}")

    def step(self, period: int, inputs: Iterable[Reading | Sample] = ()) -> dict[str, Status]:
        """As `Twin.step`, without the nodes that do not answer in time."""
        for item in inputs:
            self.connection.send(item.node, item, self.run, period)
        self.connection.send("", Tick(), self.run, period)
        statuses: dict[str, Status] = {}
        self.set_points = {}
        until = time.monotonic() + _GRACE * self.plant.twin.timeout
        while (not statuses or self.online - statuses.keys()) and self._hear(
            until, period, statuses
        ):
            pass
        return {name: statuses[name] for name in self.plant.nodes if name in statuses}

    def close(self) -> None:
        self.connection.close()

    def _hear(self, until: float, period: int, statuses: dict[str, Status]) -> bool:
        if not (envelope := self.connection.receive(until)):
            return False
        body, sender = envelope.body, envelope.sender
        if sender not in self.plant.nodes:
            return True
        if isinstance(body, Online):
            (self.online.add if body.online else self.online.discard)(sender)
        elif (envelope.run, envelope.period) == (self.run, period):
            known = self.plant.nodes[sender].points().keys()
            if isinstance(body, SetPoints) and body.values.keys() <= known:
                self.set_points[sender] = body.values
            elif isinstance(body, Status) and body.set_points.keys() == known:
                statuses[sender] = body
        return True
