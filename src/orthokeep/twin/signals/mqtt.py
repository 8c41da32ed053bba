"""Signals as MQTT topics, whose payloads are plain numbers."""

import re
from typing import TYPE_CHECKING
from urllib.parse import quote

from orthokeep.errors import InputError
from orthokeep.io.broker import Broker, Outgoing
from orthokeep.io.files import StrPath
from orthokeep.plant.description import Description
from orthokeep.twin.signals.base import Signals

if TYPE_CHECKING:
    from paho.mqtt.client import MQTTMessage

_TRUTHS = {b"true": 1, b"false": 0}


class MqttSignals(Signals):
    """A set-point is written to its topic with /set added."""

    def __init__(self, plant: Description, url: str, ca_file: StrPath | None) -> None:
        root = plant.twin.topic
        usual = {name: _topic(root, *name.split(".", 2)) for name in plant.signals()}
        results = {n: _topic(root, own[0], "twin", *own[1:]) for n, own in plant.results().items()}
        super().__init__(plant, usual | plant.tags, results | plant.publish)
        written = [*self.results.values(), *filter(None, [plant.twin.heartbeat])]
        for topic in (*self.names, *written):
            if not topic or {*topic} & {*"+#\0"}:
                raise InputError(f"{plant.path}: the tag {topic!r} is not one MQTT topic")
        if both := {*written} & {*self.names, *(f"{self.tags[n]}/set" for n in plant.points())}:
            raise InputError(f"{plant.path}: the tag {min(both)!r} is a signal's topic already")
        self._broker = Broker(url, ca_file, self.names, self._arrived)

    @property
    def is_up(self) -> bool:
        return self._broker.is_up

    def set(self, set_point: str, value: float) -> None:
        self.put(f"{self.tags[set_point]}/set", value)

    def put(self, tag: str, value: float) -> None:
        self._broker.publish(Outgoing(tag, f"{value:.9g}".encode(), expiry=self.plant.twin.step))

    def close(self) -> None:
        self._broker.close()

    def _arrived(self, message: "MQTTMessage") -> None:
        """A retained value is of an unknown time. Only a set-point's may still hold."""
        text = bytes(message.payload[:100]).strip().lower()
        for name in self.names.get(message.topic, ()):
            if message.retain and self.is_flow(name):
                continue
            try:
                value = float(text if name in self.signals else _TRUTHS.get(text, text))
            except ValueError:
                value = None
            self.take(name, value, fresh=not message.retain)


def _topic(root: str, *names: str) -> str:
    """A material's name stays one level, and no wildcard."""
    levels = (re.sub("[%/+#]", lambda found: quote(found[0], safe=""), one) for one in names)
    return "/".join([root, *levels])
