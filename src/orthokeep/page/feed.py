"""The threads that bring frames to a station, and keep its index up to date."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from typing import Literal

from PIL import Image

from orthokeep.errors import InputError, printable, warn
from orthokeep.page.station import Station
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.data.directories import subfolders
from orthokeep.vision.data.images import images_in
from orthokeep.vision.data.live_names import is_live, shown_name
from orthokeep.vision.data.pictures import Still
from orthokeep.vision.data.sources import Source, SourceFrame, distinct_frames
from orthokeep.vision.models.following import version_of

_PAUSE, _RETRY = 0.5, 3.0  # seconds
_QUIET = 10.0  # seconds without a frame, after which the source counts as waiting
_SETTLING = 1.0  # seconds for which a file must be unchanged


class Feed:
    """Whatever is wrong with its source is its `error`, until the source has recovered."""

    def __init__(self, source: Source | Iterable[Image.Image]) -> None:
        self.frames, self.error = 0, ""
        self.trouble = ""  # with the model or the store
        self._stop, self._ended, self._last = Event(), False, -_QUIET
        self._threads: list[Thread] = []
        self._station: Station | None = None
        self._counter: Counter | None = None
        self.passed: dict[str, int] | None = None  # by class, for a video or a stream
        if not isinstance(source, str | int | os.PathLike):
            self.name, self._source = "camera", self._guarded(_numbered(source))
        elif isinstance(source, int) or is_live(source):
            self.name, self._source = shown_name(str(source)), self._camera(source)
        elif not (path := Path(source)).exists():
            raise InputError(f"{path}: no such file or folder")
        else:
            self.name = printable(path.resolve().name)
            self._source = self._arrivals(path) if path.is_dir() else self._versions(path)

    @property
    def status(self) -> Literal["waiting", "running", "ended", "failed"]:
        if self.error or self._ended:
            return "failed" if self.error else "ended"
        return "running" if time.monotonic() - self._last < _QUIET else "waiting"

    def start(self, station: Station) -> None:
        self._station = station
        for work in (self._feed, self._tidy):
            self._threads.append(Thread(target=work, args=(station,), daemon=True))
            self._threads[-1].start()

    def stop(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join(_QUIET)

    def _feed(self, station: Station) -> None:
        try:
            for name, seconds, picture, _ in self._source:
                if self._stop.is_set():
                    return
                name = name if seconds is None else f"{name}, {_clock(seconds)}"
                station.see(printable(name), picture.image)
                self.frames, self._last = self.frames + 1, time.monotonic()
                self._ended, self.error = False, ""
        except Exception as error:  # The page stays up, to say so and for the frames that it has.
            self._fail(error)
            raise

    def _fail(self, error: object) -> None:
        if (text := printable(error) or type(error).__name__) != self.error:
            warn(text)
        self.error = text

    def _guarded(self, frames: Iterator[SourceFrame]) -> Iterator[SourceFrame]:
        try:
            yield from frames
            self._ended = True
        except (InputError, OSError) as error:
            self._fail(error)
        if self._counter:
            self._counter.finish()
            self.passed = dict(self._counter.totals)

    def _camera(self, source: Source) -> Iterator[SourceFrame]:
        """One that cannot be opened yet is tried again."""
        while not (self._ended or self._stop.is_set()):
            yield from self._guarded(distinct_frames(source, self._stop, self._count))
            self._stop.wait(_RETRY)

    def _versions(self, path: Path) -> Iterator[SourceFrame]:
        """A file's frames, and again whenever it has been replaced."""
        read, before = None, (now := version_of(path))
        while not self._stop.is_set():
            if now is None:
                self._fail(f"{path}: the file is gone")
                read = None
            elif read != now == before:
                read, self.frames, self._counter = now, 0, None
                yield from self._guarded(distinct_frames(path, None, self._count))
            self._stop.wait(_SETTLING)
            before, now = now, version_of(path)

    def _count(self, frame: SourceFrame) -> None:
        self._last = time.monotonic()  # also of a belt that stands still
        assert self._station
        index = self._station.index
        if frame.time is not None and index.model.adapter.traits.has_boxes:
            counter = self._counter = self._counter or Counter(index.model)
            with index.running:
                counter.model = index.model
                counter.see(frame.time, frame.picture)
            self.passed = dict(counter.totals)

    def _tidy(self, station: Station) -> None:
        while not self._stop.is_set():
            try:
                busy, self.trouble = station.tidy(idle=self.status != "running"), ""
            except (InputError, OSError) as error:  # such as a model that is half replaced
                busy, self.trouble = False, printable(error)
            self._stop.wait(0 if busy else _PAUSE)

    def _arrivals(self, folder: Path) -> Iterator[SourceFrame]:
        """A folder's images, and then those that are added or changed."""
        seen: dict[Path, float] = {}  # also while the folder is away
        faults: dict[Path, InputError] = {}
        while not self._stop.is_set():
            present = {}
            for path in (paths := images_in(folder)):
                with suppress(OSError):
                    if abs(time.time() - (changed := path.stat().st_mtime)) >= _SETTLING:
                        present[path] = changed
                        if seen.get(path) != changed:
                            yield from _readable(path, faults)
            if present:
                seen, faults = present, {path: faults[path] for path in faults.keys() & present}
            if fault := _fault_of(folder, paths, faults):
                self._fail(f"{folder}: {fault}")
            else:
                self._ended, self.error = bool(self.frames), ""
            self._stop.wait(2 * _PAUSE)


def _fault_of(folder: Path, images: list[Path], faults: dict[Path, InputError]) -> str:
    if not folder.is_dir():
        return "the folder is gone"
    if not os.access(folder, os.R_OK | os.X_OK):
        return "there is no permission to read the folder"
    if not images:
        return "the folder has no images yet" + "; those in its subfolders are not read" * bool(
            subfolders(folder)
        )
    return "" if {*images} - faults.keys() else f"no image can be read, such as {faults[images[0]]}"


def _readable(path: Path, faults: dict[Path, InputError]) -> Iterator[SourceFrame]:
    try:
        frame = SourceFrame(path.name, None, Still(path))
    except InputError as error:
        faults[path] = error
        warn(f"skipped {error}")
    else:
        faults.pop(path, None)
        yield frame


def _numbered(images: Iterable[Image.Image]) -> Iterator[SourceFrame]:
    return (SourceFrame(f"Frame {n}", None, Still(one)) for n, one in enumerate(images, 1))


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
