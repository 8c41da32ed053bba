"""MQTT: the topics, the envelope around every message, and a connection that checks them."""

import contextlib
import itertools
import os
import queue
import socket
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import unquote, urlsplit

from pydantic import Field

from orthokeep.errors import InputError, extra, validating, warn
from orthokeep.io.files import StrPath
from orthokeep.twin.messages import Message, Period, Reading, Record, Sample, Status

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage
    from paho.mqtt.reasoncodes import ReasonCode

LARGEST_MESSAGE = 16 * 10**6  # bytes
PASSWORD_VARIABLE = "ORTHOKEEP_BROKER_PASSWORD"
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_MOST_WAITING = 2000  # messages, in either direction
_CONNECTING_SECONDS = 10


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
        self.root, self.node = root, node
        self._topics = {topic_of(root, *one) for one in listens}
        self._sequence = itertools.count(time.time_ns() // 1000)  # so it rises across restarts
        self._inbox = queue.Queue["MQTTMessage"](_MOST_WAITING)
        self._answers = queue.Queue["ReasonCode"](1)
        self._seen = OrderedDict[tuple[str, str, int], None]()
        self._client = self._new_client()
        self._connect(url, ca_file)

    def send(self, node: str, body: Body, run: str, period: int) -> None:
        topic, text = topic_of(self.root, type(body), node), self._sealed(body, run, period)
        self._client.publish(topic, text, qos=1, retain=isinstance(body, Online))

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
        self._client.disconnect()
        self._client.loop_stop()

    def _sealed(self, body: Body, run: str, period: int) -> str:
        sender, sequence = self.node or "plant", next(self._sequence)
        return Envelope(
            version=1, run=run, sender=sender, period=period, sequence=sequence, body=body
        ).model_dump_json()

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
        if len(self._seen) > _MOST_WAITING:
            self._seen.popitem(last=False)
        return envelope

    def _new_client(self) -> "Client":
        with extra("mqtt"):
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion

        client = Client(CallbackAPIVersion.VERSION2)
        client.max_queued_messages_set(_MOST_WAITING)
        client.reconnect_delay_set(1, 5)
        client.on_connect = lambda _, __, ___, answer, ____: self._connected(answer)
        client.on_subscribe = lambda _, __, ___, answers, ____: self._subscribed(answers)
        client.on_message = lambda _, __, message: self._arrived(message)
        client.on_socket_open = lambda _, __, stream: _without_delay(stream)
        if self.node:
            will = self._sealed(Online(online=False), "", 0)
            client.will_set(topic_of(self.root, Online, self.node), will, qos=1, retain=True)
        return client

    def _connect(self, url: str, ca_file: StrPath | None) -> None:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port or _PORTS[parts.scheme]
            secure = _PORTS[parts.scheme] == _PORTS["mqtts"]
        except (ValueError, KeyError) as error:
            raise InputError("the broker must be mqtt://HOST[:PORT], or mqtts://…") from error
        if ca_file and not secure:
            raise InputError(f"{ca_file}: is for TLS, which needs an mqtts:// broker")
        if parts.username:
            password = unquote(parts.password or "") or os.environ.get(PASSWORD_VARIABLE)
            self._client.username_pw_set(unquote(parts.username), password)
        try:
            if secure:
                self._client.tls_set(os.fspath(ca_file) if ca_file else None)
        except OSError as error:
            raise InputError(f"{ca_file}: not a certificate file: {error}") from error
        try:
            self._client.connect(host, port, keepalive=15)
            self._client.loop_start()
            if (answer := self._answers.get(timeout=_CONNECTING_SECONDS)).is_failure:
                raise ConnectionError(str(answer))
        except (OSError, ValueError, queue.Empty) as error:
            self._client.disconnect()
            self._client.loop_stop()
            cause = str(error) or "it does not answer"
            raise InputError(f"the broker at {host}:{port}: {cause}") from error

    # The rest run in the client's own thread.

    def _connected(self, answer: "ReasonCode") -> None:
        if answer.is_failure:
            return self._subscribed([answer])
        self._client.subscribe([(topic, 1) for topic in self._topics])

    def _subscribed(self, answers: Sequence["ReasonCode"]) -> None:
        worst = max(answers, key=lambda answer: answer.is_failure)
        if self.node and not worst.is_failure:
            self.send(self.node, Online(online=True), "", 0)
        with contextlib.suppress(queue.Full):  # only the first is waited for
            self._answers.put_nowait(worst)

    def _arrived(self, message: "MQTTMessage") -> None:
        if len(message.payload) > LARGEST_MESSAGE:
            message.payload = b""
        if self._inbox.full():
            with contextlib.suppress(queue.Empty):
                self._inbox.get_nowait()
        self._inbox.put_nowait(message)


def _without_delay(stream: object) -> None:
    """A period is a long chain of small messages, and Nagle's algorithm would hold up each."""
    assert isinstance(stream, socket.socket)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
