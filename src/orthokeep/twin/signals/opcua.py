"""Signals as the variables of an OPC UA server, which are polled."""

import asyncio
import logging
import os
import time
from concurrent.futures import Future
from datetime import datetime, timezone
from threading import Event, Thread
from typing import Any
from urllib.parse import unquote, urlsplit

from asyncua import Client, ua
from cryptography import x509

from orthokeep.errors import InputError, listing, warn
from orthokeep.plant.description import Description
from orthokeep.twin.signals.base import Signals

PASSWORD_VARIABLE = "ORTHOKEEP_OPCUA_PASSWORD"

_POLL, _RETRY, _TIMEOUT = 0.2, 1.0, 5.0  # seconds
_STALE, _STALE_READINGS = 30, 3  # seconds, or as many readings if that is longer
_FRACTIONS = ua.VariantType.Float, ua.VariantType.Double


class OpcuaSignals(Signals):
    """`security` is as asyncua takes it: POLICY,MODE,CERTIFICATE,KEY[,SERVER_CERTIFICATE]."""

    def __init__(self, plant: Description, url: str, security: str | None) -> None:
        super().__init__(plant, plant.tags, plant.publish)
        if not plant.tags:
            raise InputError(f"{plant.path}: needs [tags], with a node id for each signal")
        self._ids = {}
        for tag in (*self.names, *self.results.values(), *filter(None, [plant.twin.heartbeat])):
            try:
                self._ids[tag] = ua.NodeId.from_string(tag)
            except ua.UaError as error:
                raise InputError(f"{plant.path}: the tag {tag!r} is no node id") from error
        if untagged := [name for name in self.signals if name not in plant.tags]:
            warn(f"{plant.path}: has no tag for {listing(untagged)}, so those are not read")
        self._url, self._security = urlsplit(url), security
        self._address = self._url._replace(netloc=self._url.netloc.rpartition("@")[2]).geturl()
        if self._url.username and "SignAndEncrypt" not in (security or ""):
            warn(f"{self._address}: without SignAndEncrypt, the password may travel in clear")
        self._nodes: dict[str, Any] = {}  # by tag, while the link is up
        self._types, self._stamps = dict[str, Any](), dict[str, tuple[datetime, bool]]()
        self._closed, self._opened = Event(), Future[asyncio.AbstractEventLoop]()
        logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # What matters is said here.
        self._thread = Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()
        self._loop = self._opened.result()

    @property
    def is_up(self) -> bool:
        return bool(self._nodes)

    def is_whole(self, set_point: str) -> bool:
        return self._types.get(self.tags[set_point], _FRACTIONS[0]) not in _FRACTIONS

    def put(self, tag: str, value: float) -> None:
        if node := self._nodes.get(tag):
            asyncio.run_coroutine_threadsafe(self._write(tag, node, value), self._loop)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(3 * _TIMEOUT)

    async def _run(self) -> None:
        while not self._closed.is_set():
            try:
                async with await self._client() as client:
                    await self._poll(client)
            except Exception as error:  # asyncua raises many kinds, with no base of their own
                self._nodes = {}
                failure = f"{self._address}: {str(error) or type(error).__name__}"
                if not self._opened.done():
                    return self._opened.set_exception(InputError(failure))
                warn(f"lost {failure}; trying again")
                await asyncio.sleep(_RETRY)
        return None

    async def _client(self) -> Any:
        client = Client(self._address, _TIMEOUT, watchdog_intervall=_TIMEOUT)  # also its timeout
        if user := self._url.username:
            client.set_user(unquote(user))
            client.set_password(
                unquote(self._url.password or "") or os.environ.get(PASSWORD_VARIABLE, "")
            )
        if self._security:
            await client.set_security_string(self._security)
            client.application_uri = _uri_in(client.security_policy.host_certificate)
        return client

    async def _poll(self, client: Any) -> None:
        nodes, last = await self._found(client), dict[str, int]()
        self._stamps.clear()  # What changed while the link was down did not come late.
        clock, self._nodes = client.get_node(ua.ObjectIds.Server_ServerStatus_CurrentTime), nodes
        if not self._opened.done():
            self._opened.set_result(asyncio.get_running_loop())
        while not self._closed.is_set():
            turns = {name: int(time.time() // self.seconds_of(name)) for name in self.tags}
            if due := [name for name in turns if turns[name] != last.get(name)]:
                asked = [clock, *(nodes[self.tags[name]] for name in due)]
                now, *values = await client.read_attributes(asked)
                for name, value in zip(due, values, strict=True):
                    self._note(name, value, now.Value.Value or datetime.now(timezone.utc))
            last = turns
            await asyncio.sleep(_POLL)

    async def _found(self, client: Any) -> dict[str, Any]:
        """A namespace's number may change when the server restarts. Its URI does not."""
        namespaces, nodes = await client.get_namespace_array(), {}
        for tag, own in self._ids.items():
            if (uri := getattr(own, "NamespaceUri", None)) is not None:
                if not (known := [n for n in (uri, unquote(uri)) if n in namespaces]):
                    raise InputError(f"has no namespace {uri!r}, only {listing(namespaces)}")
                own = ua.NodeId(own.Identifier, namespaces.index(known[0]), own.NodeIdType)
            nodes[tag] = client.get_node(own)
        for tag, value in zip(nodes, await client.read_attributes([*nodes.values()]), strict=True):
            unknown = value.StatusCode.value == ua.StatusCodes.BadNodeIdUnknown
            if unknown and not self._opened.done():
                raise InputError(f"has no variable {tag!r}")
            if value.Value and value.Value.Value is not None:
                self._types[tag] = value.Value.VariantType
        return nodes

    def _note(self, name: str, value: Any, now: datetime) -> None:
        if not (value.StatusCode.is_good() and value.Value):
            return self.skip(name, "bad")
        self._types[self.tags[name]] = value.Value.VariantType
        if self._is_stale(name, value, now):
            return self.skip(name, "old")
        return self.take(name, value.Value.Value)

    def _is_stale(self, name: str, value: Any, now: datetime) -> bool:
        """A source's timestamp is that of its last change, and `now` is on the server's clock.

        So an old one is sound for what may stand still, unless it was old when it came.
        """
        if (stamp := value.SourceTimestamp) is None:
            return False
        old = (now - stamp).total_seconds() > max(_STALE, _STALE_READINGS * self.seconds_of(name))
        known, came_late = self._stamps.setdefault(name, (stamp, False))
        if stamp != known:
            self._stamps[name] = stamp, (came_late := old)
        scale = self.plant.scale_of(name)
        moves = self.is_flow(name) and value.Value.Value != 0 and not (scale and scale.counter)
        return came_late or (old and moves)

    async def _write(self, tag: str, node: Any, value: float) -> None:
        """In the variable's own type, and with no time stamp, which many servers refuse."""
        try:
            kind = self._types.get(tag) or await node.read_data_type_as_variant_type()
            own = value if kind in _FRACTIONS else round(value)
            own = bool(own % 2) if kind == ua.VariantType.Boolean else own
            await node.write_value(ua.DataValue(ua.Variant(own, kind)))
        except Exception as error:
            self.refusals.append(f"{tag} could not be written: {str(error) or 'no answer'}")


def _uri_in(certificate: bytes) -> str:
    """A server refuses a client whose application URI is not that of its certificate."""
    for extension in x509.load_der_x509_certificate(certificate).extensions:
        if isinstance(names := extension.value, x509.SubjectAlternativeName):
            for uri in names.get_values_for_type(x509.UniformResourceIdentifier):
                return uri
    raise InputError("the certificate has no URI among its subject alternative names")
