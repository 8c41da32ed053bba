"""Who may use the page.

Any site that the operator visits can make the browser send requests here. A check of `Origin` stops
those. A site can also point its own name at this address, which a check of `Host` stops.
"""

import secrets
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from orthokeep.io.files import read_text, replacing

_LARGEST_REQUEST = 200_000  # bytes
_LEAST_TOKEN = 16  # characters
_YEAR = 365 * 24 * 3600
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def token_in(folder: Path) -> str:
    """It is kept, so that a tablet still gets in after a power cut."""
    path = folder / "token"
    if not path.exists() or len(read_text(path).strip()) < _LEAST_TOKEN:
        with replacing(path) as temporary:
            temporary.touch(0o600)
            temporary.write_text(secrets.token_urlsafe(24))
    return read_text(path).strip()


class Gate:
    """Middleware. With no `token`, the server is on loopback, and answers only to such names."""

    def __init__(self, app: ASGIApp, host: str, token: str | None) -> None:
        machine = socket.gethostname().lower()
        self._app, self._token = app, token
        self._names = {"localhost", host.lower(), *([machine, f"{machine}.local"] if token else [])}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        app = self._own_response(Request(scope)) or self._app
        await app(scope, receive, send_with_headers)

    def _own_response(self, request: Request) -> Response | None:
        headers, host = request.headers, request.headers.get("host", "")
        if not self._is_ours(host):
            return _refusal(403, "This is not a name of this device. Use its IP address.")
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return _refusal(403, "Another site may not use this page.")
        cookie = f"orthokeep-{request.scope['server'][1]}"  # Cookies know no ports.
        if self._token and self._is_the_token(request.query_params.get("token")):
            response = RedirectResponse("./", 303)  # which takes it out of the address bar
            secure = request.scope["scheme"] == "https"
            response.set_cookie(cookie, self._token, _YEAR, httponly=True, secure=secure)
            return response
        given = (
            request.cookies.get(cookie),
            headers.get("authorization", "").removeprefix("Bearer "),
        )
        if self._token and not any(map(self._is_the_token, given)):
            return _refusal(401, "Open the address that orthokeep has printed, with its token.")
        if request.method == "POST":
            if headers.get("content-type", "").partition(";")[0] != "application/json":
                return _refusal(415, "The content type must be application/json.")
            length = int(headers.get("content-length", 0))
            if length > _LARGEST_REQUEST or "transfer-encoding" in headers:
                return _refusal(413, "The request is too long, or does not give its length.")
        return None

    def _is_ours(self, host: str) -> bool:
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ip_address(name).is_loopback or bool(self._token)
        return False

    def _is_the_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").encode(), (self._token or "").encode())


def _refusal(status: int, text: str) -> Response:
    return JSONResponse({"error": text}, status)
