"""`count`: the objects that pass a camera, and their mass."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from threading import Event

from orthokeep.errors import InputError, about, listing, warn
from orthokeep.io.files import StrPath, check_apart
from orthokeep.vision import defaults
from orthokeep.vision.counting import outputs
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.counting.periods import Period, Periods
from orthokeep.vision.data.live_names import is_live
from orthokeep.vision.data.pictures import Picture
from orthokeep.vision.data.sources import Source, annotated_video, film_of, frames_of, is_video
from orthokeep.vision.models.following import ModelFile
from orthokeep.vision.models.loading import ModelSource, name_of, open_model, path_of
from orthokeep.vision.models.model import Threshold


def count(
    model: ModelSource,
    source: Source,
    *,
    line: Sequence[float] | None = None,
    masses: Mapping[str, float] | None = None,
    every: float = defaults.PERIOD,
    csv: StrPath | None = None,
    publish: str | None = None,
    ca_file: StrPath | None = None,
    out: StrPath | None = None,
    threshold: Threshold = None,
    crossing: float = 1.0,
    limit: int | None = None,
    report: Callable[[Period], object] | None = None,
    stop: Event | None = None,
    device: str | None = None,
) -> list[Period]:
    """Count each object once as it passes, in a video, a camera (its number) or a stream (its URL).

    A model's file that another program replaces is taken up.

    Args:
        line: x0, y0, x1, y1 in pixels, for a scene that is no belt. What crosses it counts.
        masses: The kilograms of one object, for some classes.
        every: The seconds of a period.
        csv: A file for the periods.
        publish: mqtt://HOST[:PORT]/TOPIC, or mqtts://, to which each goes as JSON.
        ca_file: For mqtts, the certificate of the broker's authority.
        out: A folder for a video with the tracks and the totals.
        threshold: The score from which a detection counts, or such scores for some classes by name.
        crossing: For a folder of images, the seconds from one to the next.
        limit: Stop after so many frames.
        report: Is given each period as it ends. They are then not kept or returned.
        stop: Ends a camera or a stream when it is set.
    """
    masses, live, path = masses or {}, is_live(source), path_of(model)
    _check_numbers(line, [every, crossing, *masses.values()], limit)
    if live and not (limit or stop or report):
        raise InputError("a camera or a stream has no end; give limit, report or stop")
    check_apart([Path(csv)] if csv else [], [path, None if live else Path(str(source))])
    file, opened = path and ModelFile(path, device), open_model(model, device, with_memory=False)
    with about(name_of(model)):
        counter = Counter(opened, line, threshold)
        if unknown := masses.keys() - opened.classes:
            raise InputError(f"has no class {min(unknown)!r}, only {listing(opened.classes)}")
    periods, kept = Periods(every, masses, lambda: counter.model.classes), list[Period]()
    with ExitStack() as stack:
        sinks: list[Callable[[Period], object]] = [report or kept.append]
        if publish:
            sinks += [stack.enter_context(outputs.to_mqtt(publish, ca_file))]
        if csv:
            sinks += [outputs.to_csv(Path(csv), live=live)]
        if out is not None:
            film = annotated_video(source, Path(out))
            draw = stack.enter_context(outputs.to_video(film, counter, live=live))

        def give(ended: Iterator[Period]) -> None:
            for period in ended:
                for sink in sinks:
                    sink(period)

        now = None
        for now, picture in islice(_timed(source, crossing, stop), limit):
            give(periods.until(now, lost=not picture))
            if picture:
                _check_line(line, picture)
                counter.model = (file and file.replaced(counter.model)) or counter.model
                periods.add(counter.see(now, picture))
                if out is not None:
                    draw(now, picture)
        periods.add(counter.finish())
        give(periods.last(now))
    if not counter.totals and counter.tracker.tracks(now or 0):
        warn("nothing has passed, though there are objects in the frame")
    return kept


def weigh(
    model: ModelSource,
    source: Source,
    masses: Mapping[str, float],
    *,
    crossing: float = 1.0,
    out: StrPath | None = None,
    threshold: Threshold = None,
    limit: int | None = None,
    stop: Event | None = None,
    device: str | None = None,
) -> dict[str, float]:
    """The mean flow in kg/s of each class in `masses`, from what `count` counts."""
    if is_live(source) and not (limit or stop):
        raise InputError("a camera or a stream has no end; give limit or stop")
    kilograms, seconds = dict.fromkeys(masses, 0.0), 0.0

    def add(period: Period) -> None:
        nonlocal seconds
        if (own := period["kg"]) is not None:
            seconds += period["end"] - period["start"]
            kilograms.update({name: kilograms[name] + own[name] for name in masses})

    shared = {"out": out, "threshold": threshold, "limit": limit, "stop": stop, "device": device}
    count(model, source, masses=masses, crossing=crossing, report=add, **shared)  # type: ignore[arg-type]
    return {name: own / (seconds or crossing) for name, own in kilograms.items()}


def _timed(
    source: Source, crossing: float, stop: Event | None
) -> Iterator[tuple[float, Picture | None]]:
    if is_live(source):
        start = None
        for seconds, picture in film_of(source, stop):
            start = start or time.time()
            yield start + seconds, picture
    elif is_video(path := Path(str(source))):
        yield from film_of(path, stop)
    elif path.is_dir():
        yield from ((n * crossing, one.picture) for n, one in enumerate(frames_of(path, stop)))
    else:
        cause = "is no video; nothing passes in one image" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}")


def _check_numbers(line: Sequence[float] | None, amounts: list[float], limit: int | None) -> None:
    if not all(0 < one < math.inf for one in amounts):
        raise InputError("the masses and the seconds must be numbers above zero")
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    if line is not None and not (
        len(line) == 4 and all(map(math.isfinite, line)) and [*line[:2]] != [*line[2:]]
    ):
        raise InputError("a line is X0,Y0,X1,Y1 in pixels, with two different ends")


def _check_line(line: Sequence[float] | None, picture: Picture) -> None:
    for ends, side in zip((line[::2], line[1::2]), picture.size, strict=True) if line else ():
        if max(ends) <= 1 or min(ends) >= side:
            size = "×".join(map(str, picture.size))
            raise InputError(f"the line is not inside the frame, which has {size} pixels")
