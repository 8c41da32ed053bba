"""Signals as MQTT topics, whose payloads are plain numbers."""

from typing import TYPE_CHECKING

from orthokeep.errors import InputError
from orthokeep.io.broker import Broker, Outgoing
from orthokeep.io.files import StrPath
from orthokeep.plant.description import Description
from orthokeep.twin.signals.base import Signals

if TYPE_CHECKING:
    from paho.mqtt.client import MQTTMessage


class MqttSignals(Signals):
    """A set-point is written to its topic with /set added."""

    def __init__(self, plant: Description, url: str, ca_file: StrPath | None) -> None:
        super().__init__(plant)
        usual = {name: f"{plant.twin.topic}/{name.replace('.', '/')}" for name in self.signals}
        self._topics = usual | plant.tags
        for name, topic in plant.tags.items():
            if not topic or {*topic} & {*"+#\0"}:
                raise InputError(f"{plant.path}: tags.{name}: {topic!r} is not one MQTT topic")
        self._names = {topic: name for name, topic in self._topics.items()}
        self._broker = Broker(url, ca_file, self._names, self._arrived)

    def write(self, signal: str, value: float) -> None:
        """One that waited out a break would come too late."""
        if self._broker.is_up:
            self._broker.publish(Outgoing(f"{self._topics[signal]}/set", f"{value:.6g}".encode()))

    def close(self) -> None:
        self._broker.close()

    def _arrived(self, message: "MQTTMessage") -> None:
        """A retained flow is of an unknown time. A retained set-point still holds."""
        name = self._names.get(message.topic)
        if name and (not message.retain or self.signals[name].field == "set_points"):
            try:
                self.take(name, float(message.payload[:100]))
            except ValueError:
                self.take(name, None)
