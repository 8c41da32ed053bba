"""Signals as the variables of an OPC UA server, which are polled."""

import asyncio
import logging
import os
import time
from concurrent.futures import Future
from contextlib import suppress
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
_FRACTIONS = ua.VariantType.Float, ua.VariantType.Double


class OpcuaSignals(Signals):
    """`security` is as asyncua takes it: POLICY,MODE,CERTIFICATE,KEY[,SERVER_CERTIFICATE]."""

    def __init__(self, plant: Description, url: str, security: str | None) -> None:
        super().__init__(plant)
        if not plant.tags:
            raise InputError(f"{plant.path}: needs [tags], with a node id for each signal")
        self._ids = {}
        for name, tag in plant.tags.items():
            try:
                self._ids[name] = ua.NodeId.from_string(tag)
            except ua.UaError as error:
                raise InputError(f"{plant.path}: tags.{name}: {tag!r} is no node id") from error
        if untagged := [name for name in self.signals if name not in plant.tags]:
            warn(f"{plant.path}: has no tag for {listing(untagged)}, so those are not read")
        self._url, self._security = urlsplit(url), security
        self._address = self._url._replace(netloc=self._url.netloc.rpartition("@")[2]).geturl()
        if self._url.username and "SignAndEncrypt" not in (security or ""):
            warn(f"{self._address}: without SignAndEncrypt, the password may travel in clear")
        self._wanted: dict[str, float] = {}
        self._types: dict[str, Any] = {}
        self._closed, self._opened = Event(), Future[None]()
        logging.getLogger("asyncua").setLevel(logging.CRITICAL)  # What matters is said here.
        self._thread = Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()
        self._opened.result()

    def write(self, signal: str, value: float) -> None:
        self._wanted[signal] = value

    def close(self) -> None:
        self._closed.set()
        self._thread.join(3 * _TIMEOUT)

    async def _run(self) -> None:
        while not self._closed.is_set():
            try:
                async with await self._client() as client:
                    await self._poll(client)
            except Exception as error:  # asyncua raises many kinds, with no base of their own
                failure = f"{self._address}: {str(error) or type(error).__name__}"
                if not self._opened.done():
                    return self._opened.set_exception(InputError(failure))
                warn(f"lost {failure}; trying again")
                await asyncio.sleep(_RETRY)
        return None

    async def _client(self) -> Any:
        client = Client(self._address, _TIMEOUT)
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
        nodes, last = (
            {name: client.get_node(one) for name, one in self._ids.items()},
            dict[str, int](),
        )
        self._wanted.clear()  # They would come too late.
        while not self._closed.is_set():
            turns = {name: int(time.time() // self.seconds_of(name)) for name in nodes}
            if due := [name for name in nodes if turns[name] != last.get(name)]:
                values = await client.read_attributes([nodes[name] for name in due])
                for name, value in zip(due, values, strict=True):
                    self._note(name, value)
            last = turns
            if not self._opened.done():
                self._opened.set_result(None)
            with suppress(KeyError):
                while True:
                    await self._write(nodes, *self._wanted.popitem())
            await asyncio.sleep(_POLL)

    def _note(self, name: str, value: Any) -> None:
        if value.StatusCode.value == ua.StatusCodes.BadNodeIdUnknown and not self._opened.done():
            raise InputError(f"has no variable {self.plant.tags[name]!r}, for {name}")
        if good := value.StatusCode.is_good() and value.Value:
            self._types[name] = value.Value.VariantType
        self.take(name, value.Value.Value if good else None)

    async def _write(self, nodes: dict[str, Any], name: str, value: float) -> None:
        """In the variable's own type, and with no time stamp, which many servers refuse."""
        kind = self._types[name]
        try:
            variant = ua.Variant(value if kind in _FRACTIONS else round(value), kind)
            await nodes[name].write_value(ua.DataValue(variant))
        except ua.UaStatusCodeError as error:
            warn(f"{self._address} refuses to set {name}: {error}")


def _uri_in(certificate: bytes) -> str:
    """A server refuses a client whose application URI is not that of its certificate."""
    for extension in x509.load_der_x509_certificate(certificate).extensions:
        if isinstance(names := extension.value, x509.SubjectAlternativeName):
            for uri in names.get_values_for_type(x509.UniformResourceIdentifier):
                return uri
    raise InputError("the certificate has no URI among its subject alternative names")
