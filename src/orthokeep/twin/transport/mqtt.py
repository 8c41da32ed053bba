"""MQTT: the topics, the envelope around every message, and a connection that checks them."""

import contextlib
import itertools
import queue
import time
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from orthokeep.errors import InputError, validating, warn
from orthokeep.io.broker import MOST_WAITING, Broker, Outgoing
from orthokeep.io.files import StrPath
from orthokeep.twin.messages import Message, Period, Reading, Record, Sample, Status

if TYPE_CHECKING:
    from paho.mqtt.client import MQTTMessage

LARGEST_MESSAGE = 16 * 10**6  # bytes

_GREETING, _EXPIRY = 2, 5  # seconds


class Tick(Record):
    """The envelope's period has ended, and its readings have been sent."""

    kind: Literal["tick"] = "tick"


class SetPoints(Record):
    kind: Literal["set_points"] = "set_points"
    values: dict[str, float]


class Online(Record):
    kind: Literal["online"] = "online"
    online: bool


Body = Tick | Reading | Sample | Message | Status | SetPoints | Online


class Envelope(Record):
    version: Literal[1]
    run: Annotated[str, Field(max_length=100)]
    sender: Annotated[str, Field(max_length=200)]
    period: Period
    sequence: int
    body: Annotated[Body, Field(discriminator="kind")]


_CHANNELS: dict[type, str] = {
    Reading: "readings",
    Sample: "readings",
    Message: "messages",
    Status: "status",
    SetPoints: "set-points",
    Online: "online",
}


def topic_of(root: str, kind: type, node: str) -> str:
    return f"{root}/clock" if kind is Tick else f"{root}/{node}/{_CHANNELS[kind]}"


class Connection:
    """It reconnects by itself, and hands over each sound message once.

    `listens` gives the kind and the node of each topic to take. A `node` says that it is online.
    """

    def __init__(
        self,
        url: str,
        ca_file: StrPath | None,
        root: str,
        listens: Sequence[tuple[type, str]],
        node: str | None = None,
    ) -> None:
        self.root, self.node, self._greeted = root, node, time.monotonic()
        self._topics = {topic_of(root, *one) for one in listens}
        self._sequence = itertools.count(time.time_ns() // 1000)  # so it rises across restarts
        self._inbox = queue.Queue["MQTTMessage"](MOST_WAITING)
        self._seen = OrderedDict[tuple[str, str, int], None]()
        self._broker = Broker(
            url,
            ca_file,
            self._topics,
            self._arrived,
            identity=f"{root}/{node}" if node else "",
            will=partial(self._sealed, node, Online(online=False), "", 0) if node else None,
            greeting=partial(self._sealed, node, Online(online=True), "", 0) if node else None,
        )

    @property
    def is_up(self) -> bool:
        return self._broker.is_up

    def greet(self) -> None:
        """A broker that retains nothing has to be told again and again that the node is online."""
        due = time.monotonic() > self._greeted + _GREETING
        if self.node and due and self.is_up and not self._broker.retains:
            self._greeted = time.monotonic()
            self.send(self.node, Online(online=True), "", 0)

    def send(self, node: str, body: Body, run: str, period: int) -> None:
        message = self._sealed(node, body, run, period)
        if isinstance(body, Status) and not self._broker.fits(message):
            events = [one.model_copy(update={"pictures": []}) for one in body.events]
            message = self._sealed(node, body.model_copy(update={"events": events}), run, period)
            warn(f"{self._broker.name} has no room for the pictures in a status; they are left out")
        self._broker.publish(message)

    def receive(self, until: float) -> Envelope | None:
        """The next message, or None if there is none by that time of `time.monotonic`."""
        while True:
            try:
                message = self._inbox.get(timeout=max(until - time.monotonic(), 0))
            except queue.Empty:
                return None
            try:
                if envelope := self._opened(message):
                    return envelope
            except InputError as error:
                warn(f"ignored a message on {error}")

    def close(self) -> None:
        if self.node:
            self.send(self.node, Online(online=False), "", 0)
        self._broker.close()

    def _sealed(self, node: str, body: Body, run: str, period: int) -> Outgoing:
        sender, sequence = self.node or "plant", next(self._sequence)
        text = Envelope(
            version=1, run=run, sender=sender, period=period, sequence=sequence, body=body
        ).model_dump_json()
        topic, expiry = topic_of(self.root, type(body), node), isinstance(body, SetPoints) * _EXPIRY
        return Outgoing(topic, text.encode(), isinstance(body, Online), expiry)

    def _opened(self, message: "MQTTMessage") -> Envelope | None:
        if not message.payload:
            raise InputError(f"{message.topic}: empty, or larger than {LARGEST_MESSAGE:,} bytes")
        with validating(message.topic):
            envelope = Envelope.model_validate_json(message.payload)
        body = envelope.body
        node = getattr(body, "node", message.topic.split("/")[-2])
        if message.topic != topic_of(self.root, type(body), node):
            raise InputError(f"{message.topic}: this {body.kind} belongs on another topic")
        identity = envelope.run, envelope.sender, envelope.sequence
        if identity in self._seen or (message.retain and not isinstance(body, Online)):
            return None
        self._seen[identity] = None
        if len(self._seen) > MOST_WAITING:
            self._seen.popitem(last=False)
        return envelope

    def _arrived(self, message: "MQTTMessage") -> None:
        """In the client's own thread."""
        if len(message.payload) > LARGEST_MESSAGE:
            message.payload = b""
        if self._inbox.full():
            with contextlib.suppress(queue.Empty):
                self._inbox.get_nowait()
        self._inbox.put_nowait(message)
