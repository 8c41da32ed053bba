"""The page's files, and its JSON routes. No route takes a path from the client."""

import shutil
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, StrictBool, TypeAdapter
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

from orthokeep.errors import InputError, printable, validating
from orthokeep.page.dealing import Card
from orthokeep.page.errors import ConflictError, GoneError
from orthokeep.page.feed import Feed
from orthokeep.page.state import cards_view, frame_view, lookalikes_view, state_of
from orthokeep.page.station import Station

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_BODY = TypeAdapter(dict[str, Any])
_STATUSES: dict[type, int] = {ConflictError: 409, GoneError: 404}

_Name = Annotated[str, Field(max_length=60)]
_Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
_Card = Annotated[tuple[str, tuple[int, int], _Box], AfterValidator(Card._make)]
_AnswerId = Annotated[int, Field(ge=0, lt=2**63)]


class _Nothing(BaseModel):
    pass


class _Named(BaseModel):
    id: str


class _By(BaseModel):
    by: _Name | None = None  # a browser


class _Decision(_Named, _By):
    pass


class _Discarding(_Decision):
    keep: StrictBool = False


class _Topic(BaseModel):
    name: _Name


class _Lesson(BaseModel):
    names: list[_Name] | None = None


class _Hand(_Topic):
    by: _Name
    held: list[_Card] = []
    skipped: list[_Card] = []


class _Step(_Named):
    step: int = 0


class _Search(_Topic):
    count: Annotated[int, Field(ge=0, le=2000)] = 16


class _Answer(_By):
    frame: str
    box: _Box
    name: _Name
    right: StrictBool
    replaces: _AnswerId | None = None


class _Ids(_By):
    ids: list[_AnswerId]


def app_for(station: Station, feed: Feed) -> Starlette:
    def picture(id: str) -> Response:
        cached = {"Cache-Control": "private, max-age=3600, immutable"}
        return Response(station.frame(id).jpeg, headers=cached, media_type="image/jpeg")

    def answer(**given: Any) -> object:
        return {"id": station.answer(**given), "name": station.known_name(given["name"])}

    routes: list[tuple[str, str, type[BaseModel], Callable[..., object]]] = [
        ("GET", "state", _Nothing, lambda: state_of(station, feed)),
        ("GET", "frames/{id}.jpg", _Named, picture),
        ("GET", "frames/{id}", _Step, lambda id, step: frame_view(station, id, step)),
        ("GET", "lookalikes", _Search, lambda name, count: lookalikes_view(station, name, count)),
        ("GET", "answers.zip", _Nothing, lambda: _download(station)),
        ("POST", "answers", _Answer, answer),
        ("POST", "cards", _Hand, partial(cards_view, station)),
        ("POST", "answers/withdraw", _Ids, station.withdraw),
        ("POST", "answers/restore", _Topic, station.restore),
        ("POST", "answers/delete-set-aside", _Topic, station.delete_set_aside),
        ("POST", "lessons", _Lesson, lambda names: {"id": station.learn(names)}),
        ("POST", "lessons/{id}/accept", _Decision, station.accept),
        ("POST", "lessons/{id}/discard", _Discarding, station.discard),
        ("POST", "undo", _Decision, station.undo),
    ]
    static = [
        _static(one.name, one.read_bytes()) for one in (files(__package__) / "static").iterdir()
    ]
    return Starlette(routes=[*static, *(_route(*one) for one in routes)])


def _static(name: str, content: bytes) -> Route:
    kind = _TYPES.get(name.rpartition(".")[2])
    path = "/" if name == "index.html" else f"/static/{name}"
    return Route(path, lambda _: Response(content, media_type=kind))


def _route(method: str, path: str, given: type[BaseModel], work: Callable[..., object]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            with validating("The request"):
                own = _BODY.validate_json(await request.body() or b"{}") if method == "POST" else {}
                arguments = given.model_validate(
                    {**request.query_params, **own, **request.path_params}
                )
            result = await run_in_threadpool(work, **dict(arguments))
        except (InputError, OSError) as error:
            return JSONResponse({"error": printable(error)}, _STATUSES.get(type(error), 400))
        return result if isinstance(result, Response) else JSONResponse(result or {})

    return Route(f"/api/{path}", endpoint, methods=[method])


def _download(station: Station) -> Response:
    folder = Path(mkdtemp())
    try:
        station.write_answers(archive := folder / "answers.zip")
    except BaseException:
        shutil.rmtree(folder)
        raise
    cleaning = BackgroundTask(shutil.rmtree, folder)
    return FileResponse(archive, filename=archive.name, background=cleaning)
