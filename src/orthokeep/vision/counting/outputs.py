"""Where counts go: a CSV file, an MQTT topic, and an annotated video."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from PIL import ImageDraw

from orthokeep.errors import InputError, extra
from orthokeep.io.broker import Broker, Outgoing
from orthokeep.io.files import StrPath, beside
from orthokeep.io.tables import appending
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.counting.periods import Period
from orthokeep.vision.data.pictures import Picture

TOPIC = "orthokeep/counts"

_COLUMNS = "start", "end", "status", "class", "count", "kg", "total"
_RECORDING = 3600  # seconds in one file of a camera


def to_csv(path: Path, *, live: bool) -> Callable[[Period], None]:
    """A row for each class that has passed so far. A camera's rows are added to earlier ones."""
    add = appending(path, _COLUMNS, afresh=not live)

    def write(period: Period) -> None:
        times: list[object] = [period["start"], period["end"]]
        if live:
            clocks = (
                datetime.fromtimestamp(one).astimezone() for one in (period["start"], period["end"])
            )
            times = [one.isoformat(" ", "seconds") for one in clocks]
        counts, kg, totals = period["counts"], period["kg"] or {}, period["totals"]
        if counts is None:
            return add([[*times, "gap", "", "", "", ""]])
        names = [name for name in counts if totals[name] or name in kg]
        rows = [
            [*times, "ok", name, counts[name], kg.get(name, ""), totals[name]] for name in names
        ]
        return add(rows or [[*times, "ok", "", 0, "", 0]])

    return write


@contextmanager
def to_mqtt(url: str, ca_file: StrPath | None) -> Iterator[Callable[[Period], None]]:
    """The URL's path is the topic."""
    topic = unquote(urlsplit(url).path).lstrip("/") or TOPIC
    if "#" in url or {*topic} & {*"+#\0"}:
        raise InputError("the URL to publish to must end in one MQTT topic, with no + or #")
    with closing(Broker(url, ca_file, [], id)) as broker:
        yield lambda period: broker.publish(Outgoing(topic, json.dumps(period).encode()))


@contextmanager
def to_video(
    path: Path, counter: Counter, *, live: bool
) -> Iterator[Callable[[float, Picture], None]]:
    """With each object's class and number, and the totals. A camera gets a new file each hour."""
    with extra("video"):
        from orthokeep.vision.data.video import writing
    with extra("pictures"):
        from orthokeep.vision.data.drawing import annotated, with_legend  # slow to import
    files: list[tuple[float, Callable[..., None]]] = []

    def write(time: float, picture: Picture) -> None:
        if not files or (live and time - files[0][0] >= _RECORDING):
            file.close()
            files[:] = [(time, file.enter_context(writing(beside(path) if live else path)))]
        found, numbers = counter.tracks(time, picture)
        image = annotated(picture.image, found, [f"#{number}" for number in numbers])
        if counter.line:
            ImageDraw.Draw(image).line(tuple(counter.line), "white", max(image.width // 300, 2))
        totals = {name: counter.totals[name] for name in counter.model.classes}
        files[0][1](time - files[0][0], with_legend(image, totals))

    with ExitStack() as file:
        yield write
