"""A connection to an MQTT broker, which comes back after any break and says what is refused."""

import contextlib
import os
import queue
import socket
import time
from collections import deque
from collections.abc import Callable, Collection
from threading import Event, Lock, Thread
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from orthokeep.errors import InputError, extra, warn
from orthokeep.io.files import StrPath

if TYPE_CHECKING:
    from paho.mqtt.client import Client, MQTTMessage
    from paho.mqtt.properties import Properties
    from paho.mqtt.reasoncodes import ReasonCode

PASSWORD_VARIABLE = "ORTHOKEEP_BROKER_PASSWORD"
PORTS = {"mqtt": 1883, "mqtts": 8883}
MOST_WAITING = 2000  # messages

_CONNECTING_SECONDS, _RETRY_SECONDS, _KEEP_ALIVE = 10, 1, 15
_HEADER = 16  # bytes of a packet, besides its topic and its payload
_SAFE = 100_000  # bytes that any broker takes
_OLD_BROKER = "Unsupported protocol version"
_NO_SUCH_WILL = "QoS not supported", "Retain not supported"


class Outgoing(NamedTuple):
    topic: str
    payload: bytes
    retain: bool = False
    expiry: int = 0  # seconds. A message that has one never waits for a link.


class Broker:
    """Messages wait while the link is down. They have QoS 1, or are retained, if it allows that.

    Each link has a client of its own. paho's would resend for ever a message over which the broker
    hangs up.

    Args:
        identity: With one that stays the same, the broker ends an old link as soon as a new one
            comes. Otherwise the old link's `will` could come after the new link's `greeting`.
        greeting: Gives what to publish on each new link.
    """

    def __init__(
        self,
        url: str,
        ca_file: StrPath | None,
        topics: Collection[str],
        arrived: Callable[["MQTTMessage"], object],
        *,
        identity: str = "",
        will: Callable[[], Outgoing] | None = None,
        greeting: Callable[[], Outgoing] | None = None,
    ) -> None:
        try:
            self._url = urlsplit(url)
            self._host, self._port = (
                self._url.hostname or "",
                self._url.port or PORTS[self._url.scheme],
            )
            self._secure = PORTS[self._url.scheme] == PORTS["mqtts"]
        except (ValueError, KeyError) as error:
            raise InputError("the broker must be mqtt://HOST[:PORT], or mqtts://…") from error
        if ca_file and not self._secure:
            raise InputError(f"{ca_file}: is for TLS, which needs an mqtts:// broker")
        self.name = f"the broker at {self._host}:{self._port}"
        self._ca_file, self._topics, self._arrived = ca_file, topics, arrived
        self._identity, self._will, self._greeting = identity, will, greeting
        self._version_5, self._largest, self._qos, self.retains = True, float("inf"), 1, True
        self._client: Client | None = None
        self._waiting = deque[Outgoing](maxlen=MOST_WAITING)
        self._sent: dict[int, Outgoing] = {}  # and not yet acknowledged
        self._answers: dict[int, ReasonCode] = {}
        self._lock, self._down, self._closed, self._why = Lock(), Event(), Event(), ""
        self._connect()
        self._keeper = Thread(target=self._keep_up, daemon=True)
        self._keeper.start()

    @property
    def is_up(self) -> bool:
        return bool(self._client) and not self._down.is_set()

    def fits(self, message: Outgoing) -> bool:
        return len(message.topic.encode()) + len(message.payload) + _HEADER <= self._largest

    def publish(self, message: Outgoing) -> None:
        with self._lock:
            self._publish(message)

    def close(self) -> None:
        self._closed.set()
        self._keeper.join()
        until = time.monotonic() + 1
        while self._sent and not self._down.is_set() and time.monotonic() < until:
            time.sleep(0.01)
            self._read_answers()
        _end(self._client)

    def _publish(self, message: Outgoing) -> None:
        if not self.fits(message):
            warn(
                f"{self.name} takes at most {self._largest:,} bytes, so messages on "
                f"{message.topic} are dropped; raise its max_packet_size"
            )
        elif self._client and len(self._sent) < MOST_WAITING:
            retain, expiry = message.retain and self.retains, self._version_5 and message.expiry
            sent = self._client.publish(*message[:2], self._qos, retain, _expiring(expiry))
            self._sent[sent.mid] = message
        elif not message.expiry:
            self._waiting.append(message)

    def _read_answers(self) -> None:
        with self._lock:
            for number in self._sent.keys() & [*self._answers]:
                message, answer = self._sent.pop(number), self._answers.pop(number)
                if answer.is_failure:
                    warn(f"{self.name} refuses messages on {message.topic}: {answer}")

    def _keep_up(self) -> None:
        while not self._closed.wait(0.1):
            self._read_answers()
            if not self._down.is_set():
                continue
            self._give_up_the_link()
            while not self._closed.wait(_RETRY_SECONDS):
                try:
                    self._connect()
                    break
                except InputError as error:
                    warn(f"{error}; trying again")

    def _give_up_the_link(self) -> None:
        """A broker that does not announce its limit hangs up over a message that is too large."""
        with self._lock:
            client, self._client, unanswered, self._sent = self._client, None, self._sent, {}
            lasting = (one for one in unanswered.values() if not one.expiry)
            self._waiting.extend(one for one in lasting if len(one.payload) <= _SAFE)
        _end(client)
        large = sorted({one.topic for one in unanswered.values() if len(one.payload) > _SAFE})
        dropped = (
            f"; dropped a message on {large[0]}, which may be too large for it" if large else ""
        )
        warn(f"lost {self.name} ({self._why}){dropped}")

    def _connect(self) -> None:
        answers = queue.Queue["ReasonCode"]()
        client = self._new_client(answers)
        try:
            client.connect(self._host, self._port, _KEEP_ALIVE)
            client.loop_start()
            if (answer := answers.get(timeout=_CONNECTING_SECONDS)).is_failure:
                raise ConnectionError(str(answer))
        except (OSError, ValueError, queue.Empty) as error:
            _end(client)
            if self._version_5 and str(error) == _OLD_BROKER:
                warn(f"{self.name} has no MQTT 5, so it will not say when it refuses a message")
                self._version_5 = False
                return self._connect()
            if self._will and (self._qos or self.retains) and str(error) in _NO_SUCH_WILL:
                self._qos, self.retains = 0, False  # until it has said which of them it allows
                return self._connect()
            raise InputError(f"{self.name}: {str(error) or 'it does not answer'}") from error
        with self._lock:
            self._client, waiting = client, [*self._waiting]
            self._waiting.clear()
            for message in [self._greeting(), *waiting] if self._greeting else waiting:
                self._publish(message)
        return None

    def _new_client(self, answers: "queue.Queue[ReasonCode]") -> "Client":
        with extra("mqtt"):
            from paho.mqtt.client import Client
            from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

        protocol = MQTTProtocolVersion.MQTTv5 if self._version_5 else MQTTProtocolVersion.MQTTv311
        client = Client(
            CallbackAPIVersion.VERSION2,
            self._identity,
            protocol=protocol,
            reconnect_on_failure=False,
        )
        down = self._down = Event()
        self._answers = acknowledged = {}

        def connected(answer: "ReasonCode", properties: Any) -> None:
            if not answer.is_failure:
                self._largest = getattr(properties, "MaximumPacketSize", float("inf"))
                self._qos = min(getattr(properties, "MaximumQoS", 1), 1)
                self.retains = bool(getattr(properties, "RetainAvailable", True))
            if answer.is_failure or not self._topics:
                answers.put(answer)
            else:
                client.subscribe([(topic, 1) for topic in self._topics])

        def disconnected(reason: "ReasonCode") -> None:
            self._why = str(reason)
            down.set()

        client.on_connect = lambda _, __, ___, answer, more: connected(answer, more)
        client.on_subscribe = lambda _, __, ___, own, ____: answers.put(
            max(own, key=lambda answer: answer.is_failure)
        )
        client.on_publish = lambda _, __, number, answer, ___: acknowledged.update({number: answer})
        client.on_disconnect = lambda _, __, ___, reason, ____: disconnected(reason)
        client.on_message = lambda _, __, message: self._arrived(message)  # type: ignore[assignment]
        client.on_socket_open = lambda _, __, stream: _without_delay(stream)
        if self._will:
            will = self._will()
            client.will_set(will.topic, will.payload, self._qos, will.retain and self.retains)
        if user := self._url.username:
            password = unquote(self._url.password or "") or os.environ.get(PASSWORD_VARIABLE)
            client.username_pw_set(unquote(user), password)
        try:
            if self._secure:
                client.tls_set(os.fspath(self._ca_file) if self._ca_file else None)
        except OSError as error:
            raise InputError(f"{self._ca_file}: not a certificate file: {error}") from error
        return client


def _expiring(seconds: int) -> "Properties | None":
    """So that the broker does not keep it for a subscriber that is away."""
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties

    if not seconds:
        return None
    properties = Properties(PacketTypes.PUBLISH)
    properties.MessageExpiryInterval = seconds
    return properties


def _end(client: "Client | None") -> None:
    if client:
        with contextlib.suppress(OSError):
            client.disconnect()
        client.loop_stop()


def _without_delay(stream: object) -> None:
    """A period is a long chain of small messages, and Nagle's algorithm would hold up each."""
    assert isinstance(stream, socket.socket)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
