"""`twin run`: a twin at work on the simulator, or on recorded readings."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import TypedDict

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath
from orthokeep.plant.layout import Layout, describe, read_layout
from orthokeep.progress import track
from orthokeep.twin.messages import Sample, Status
from orthokeep.twin.run.logbook import Logbook
from orthokeep.twin.run.recordings import Recorded, read_samples
from orthokeep.twin.run.shifts import write_outputs
from orthokeep.twin.run.sources import Simulated
from orthokeep.twin.run.summary import FlowError, flow_errors, to_do
from orthokeep.twin.run.tables import check_outputs
from orthokeep.twin.topology import Topology
from orthokeep.twin.transport.local import Twin
from orthokeep.twin.transport.remote import RemoteTwin


class Operated(TypedDict):
    seconds: int
    set_points: dict[str, float]  # the last, as NODE.KEY
    loss: list[float]  # the twin's forecast, over the first and the last tenth of the run
    flagged: list[str]  # at the end, as NODE.SENSOR
    to_do: list[str]  # what the report opens with, in sentences
    flow_errors: list[FlowError]  # before and after a simulated camera's lesson


def run_twin(
    plant: StrPath | None = None,
    out: StrPath = "twin",
    *,
    seconds: int | None = None,
    readings: StrPath | None = None,
    quality: StrPath | None = None,
    advisory: bool = False,
    broker: str | None = None,
    ca_file: StrPath | None = None,
    seed: int = 0,
    report: Callable[[int, Status], object] | None = None,
) -> Operated:
    """Run a plant's twin, and write its tables and `report.html` to `out`, also if interrupted.

    Args:
        seconds: Of plant time. By default the plant file's, or all of the readings.
        readings: A CSV file or a workbook that takes the simulator's place.
        quality: A CSV file of hand-sorted masses.
        advisory: Do not apply the set-points.
        broker: Play the plant's part there, for nodes that run as `orthokeep twin node`.
        report: Called with the time and each status.
    """
    layout, out = read_layout(plant), Path(out)
    check_outputs(out, plant, readings, quality)
    source = Simulated(layout, seed) if readings is None else Recorded(Path(readings), layout)
    samples = [] if quality is None else read_samples(Path(quality), layout, source.clock)
    step = layout.twin.step
    if seconds is None:
        whole = max(math.ceil(source.end - source.start), step) if readings else 0
        seconds = whole or layout.twin.seconds
    if seconds < step:
        raise InputError(f"the run must last a step, {step} s, not {seconds} s")
    advisory, applied = advisory or readings is not None, False
    known, end = describe(layout), min(source.start + seconds, source.end)
    twin = RemoteTwin(known, broker, ca_file) if broker else Twin(known, advisory=advisory)
    book, periods = Logbook(layout, source.truth, source.clock, source.start, end), 0
    try:
        with closing(twin):
            if isinstance(twin, RemoteTwin):
                twin.wait_for_nodes()
            for statuses in operate(layout, twin, source, seconds, samples, advisory=advisory):
                book.add(statuses)
                periods += bool(statuses)
                applied |= bool(twin.set_points) if isinstance(twin, RemoteTwin) else not advisory
                for status in statuses.values() if report else ():
                    report(status.period * step, status)  # type: ignore[misc]
            last = math.ceil(end / step)
            for period in range(last, last + Topology(known).window.lag):
                book.finish(twin.step(period + 1))
    finally:
        if book.end > book.start:
            write_outputs(book, out, advisory=not applied)
    if not periods:
        raise InputError("no node answered")
    if late := [one for one in samples if one.end > last * step]:
        warn(f"{quality}: skipped samples that end after {end:.0f} s: {len(late)}")
    return {
        "seconds": periods * step,
        "set_points": {name: values[-1][1] for name, values in book.set_points().items()},
        "loss": book.first_and_last_loss(),
        "flagged": book.flagged(),
        "to_do": [*to_do(book)],
        "flow_errors": flow_errors(book),
    }


def operate(
    layout: Layout,
    twin: Twin | RemoteTwin,
    source: Simulated | Recorded,
    seconds: int,
    samples: Sequence[Sample] = (),
    *,
    advisory: bool = False,
) -> Iterator[dict[str, Status]]:
    """Each period's statuses. The `samples` are in the order of their ends."""
    step = layout.twin.step
    first, last = source.start // step + 1, min(source.start + seconds, source.end) / step
    for period in track(range(int(first), math.ceil(last) + 1), "Running"):
        now = period * step
        due = list(takewhile(lambda sample, now=now: sample.end <= now, samples))  # type: ignore[misc]
        samples = samples[len(due) :]
        statuses = twin.step(period, [*source.until(now), *due])
        wanted = {name: status.set_points for name, status in statuses.items()}
        if advisory and isinstance(twin, RemoteTwin) and twin.set_points:
            raise InputError(f"start `twin node` for {listing(twin.set_points)} without --apply")
        if isinstance(source, Simulated) and not advisory:
            for name, own in (twin.set_points if isinstance(twin, RemoteTwin) else wanted).items():
                source.adjust(name, own)
        yield statuses
