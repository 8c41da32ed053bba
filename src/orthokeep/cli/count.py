"""The `count` command."""

from contextlib import nullcontext
from datetime import datetime
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orthokeep import vision
from orthokeep.cli import options
from orthokeep.cli.printing import say
from orthokeep.cli.stopping import until_interrupted
from orthokeep.errors import InputError
from orthokeep.vision import defaults

if TYPE_CHECKING:
    from orthokeep.vision.counting.periods import Period


def count(
    model: options.ModelFile,
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A video, a camera's number or a stream's URL.")
    ],
    line: Annotated[
        str | None,
        Option(metavar="X0,Y0,X1,Y1", help="Where there is no belt: count what crosses this line."),
    ] = None,
    mass: Annotated[
        list[str] | None, Option(metavar="CLASS=KG", help="One object's mass. Repeatable.")
    ] = None,
    every: Annotated[float, Option(metavar="SECONDS", help="Of a period.")] = defaults.PERIOD,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the periods here too.")] = None,
    publish: Annotated[
        str | None, Option(metavar="URL", help="Send each period to mqtt://HOST[:PORT]/TOPIC.")
    ] = None,
    ca_file: options.CaFile = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Write a video with the tracks and totals here.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print a line of JSON for each period.")] = False,
    device: options.Device = None,
) -> None:
    """Count each object once as it passes a camera, and weigh it."""
    from orthokeep.vision.data.live_names import is_live

    masses = options.numbers_by_class(mass or [], options.MASS_USAGE, for_all=False)
    try:
        ends = None if line is None else [*map(float, line.split(","))]
    except ValueError:
        raise InputError(f"--line takes X0,Y0,X1,Y1 in pixels, not {line}") from None
    live, totals = is_live(source), dict[str, int]()

    def report(period: "Period") -> None:
        totals.update(period["totals"])
        say(dumps(period) if json else _in_words(period, live=live))

    with until_interrupted() if live else nullcontext() as stop:
        vision.count(
            model,
            source,
            line=ends,
            masses=masses,
            every=every,
            csv=csv,
            publish=publish,
            ca_file=ca_file,
            out=out,
            report=report,
            stop=stop,
            device=device,
        )
    if not json:
        say(f"In all: {', '.join(f'{name} {n:,}' for name, n in totals.items() if n) or 'nothing'}")


def _in_words(period: "Period", *, live: bool) -> str:
    start, end = (
        f"{datetime.fromtimestamp(one):%H:%M:%S}" if live else f"{one:.1f} s"
        for one in (period["start"], period["end"])
    )
    if (counts := period["counts"]) is None:
        return f"{start} to {end}: a gap, with no frames"
    kg = {name: f" ({mass:.3g} kg)" for name, mass in (period["kg"] or {}).items()}
    passed = ", ".join(f"{name} {n:,}{kg.get(name, '')}" for name, n in counts.items() if n)
    return f"{start} to {end}: {passed or 'nothing'}"
