"""`serve`: the page, for one model and one source of frames."""

import math
import socket
import ssl
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address
from pathlib import Path
from threading import Event, Thread
from typing import Annotated

import psutil
import uvicorn
from PIL import Image
from pydantic import ByteSize, Field, TypeAdapter

from orthokeep.errors import InputError, validating
from orthokeep.io.files import StrPath, locked
from orthokeep.page.access import Gate, token_in
from orthokeep.page.answered import Answered
from orthokeep.page.feed import Feed
from orthokeep.page.routes import app_for
from orthokeep.page.station import Station
from orthokeep.vision import defaults
from orthokeep.vision.data.sources import Source

_SIZES: TypeAdapter[int] = TypeAdapter(Annotated[ByteSize, Field(gt=0)])


def serve(
    model: StrPath,
    source: Source | Iterable[Image.Image],
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    keep: str | int = defaults.KEEP,
    ssl_certfile: StrPath | None = None,
    ssl_keyfile: StrPath | None = None,
    report: Callable[[str], object] = print,
    stop: Event | None = None,
    device: str | None = None,
) -> None:
    """Serve the operator's page, until Ctrl-C or `stop`. An accepted lesson is written to `model`.

    Args:
        source: A folder, a video, a camera's number, a stream's URL, or frames of your own.
        host: Any address but loopback needs a token, which is made.
        port: With 0, a free one.
        keep: The most that the recent frames take in RAM, and the answered ones on disk.
        ssl_certfile: A certificate in PEM, with which the page is served over HTTPS.
        ssl_keyfile: Its private key, unless that is in the same file.
        report: Is given the page's URL, with any token, once it is open.
    """
    if not (path := Path(model)).exists():
        raise InputError(
            f"{path}: no such file or folder; the page needs a model that it can write"
        )
    with validating("keep"):
        most_bytes = _SIZES.validate_python(keep)
    _check_certificate(ssl_certfile, ssl_keyfile)
    feed, stop = Feed(source), stop or Event()
    folder = _folder_of(path)
    with ExitStack() as undo:
        listener = undo.enter_context(_listening(host, port))
        undo.enter_context(locked(folder))
        station = Station(path, folder, most_bytes, device)
        undo.callback(station.close)
        token = None if ip_address(listener.getsockname()[0]).is_loopback else token_in(folder)
        app = Gate(app_for(station, feed), host, token)
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            timeout_graceful_shutdown=5,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
        )
        server = uvicorn.Server(config)
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        feed.start(station)
        undo.callback(feed.stop)
        thread.start()
        undo.callback(thread.join)
        undo.callback(setattr, server, "should_exit", True)
        with suppress(KeyboardInterrupt):
            report(_url(listener, token, secure=bool(ssl_certfile)))
            while thread.is_alive() and not stop.wait(0.2):
                pass


def export_answers(model: StrPath, out: StrPath, *, device: str | None = None) -> dict[str, int]:
    """Write the answers from a model's page as a COCO data set, which any model can `learn`.

    The page may be running. Returns the number of labels of each class.
    """
    if Path(out).suffix.lower() != ".zip":
        raise InputError(f"{out}: give a name that ends in .zip")
    if not (folder := _folder_of(Path(model))).is_dir():
        raise InputError(f"{model}: has no answers, since there is no {folder.name} beside it")
    with closing(Answered(Path(model), folder, math.inf, device)) as answered:
        samples = answered.write_answers(Path(out))
    return dict(sorted(Counter(name for one in samples for name in one.names).items()))


def _folder_of(model: Path) -> Path:
    return (whole := model.resolve()).with_name(f"{whole.name}.page")


def _check_certificate(certificate: StrPath | None, key: StrPath | None) -> None:
    if key and not certificate:
        raise InputError(f"{key}: a key needs its certificate; give --ssl-certfile too")
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, lambda: "")
    except OSError as error:
        files = " and ".join(str(one) for one in (certificate, key) if one)
        cause = "not a certificate in PEM with its own, unencrypted key"
        raise InputError(
            f"{files}: {cause if isinstance(error, ssl.SSLError) else error.strerror}"
        ) from error


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from error


def _url(listener: socket.socket, token: str | None, *, secure: bool) -> str:
    address, port = listener.getsockname()[:2]
    if ip_address(address).is_unspecified:
        cards = (one for own in psutil.net_if_addrs().values() for one in own)
        own = [ip_address(one.address) for one in cards if one.family == listener.family]
        reachable = (one for one in own if not one.is_loopback and not one.is_link_local)
        address = str(next(reachable, "localhost"))
    host = f"[{address}]" if ":" in address else address
    return f"http{'s' * secure}://{host}:{port}/{f'?token={token}' if token else ''}"
