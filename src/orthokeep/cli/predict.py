"""The `predict` command, whose source may have no end."""

from contextlib import nullcontext
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from orthokeep import vision
from orthokeep.cli import options
from orthokeep.cli.printing import print_json, print_table, say
from orthokeep.cli.stopping import until_interrupted

if TYPE_CHECKING:
    from orthokeep.vision.commands.predict import Prediction


def predict(
    model: options.ModelFile,
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="An image, a folder, a video, a camera's number or a stream's URL.",
        ),
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="Write annotated copies here.")] = None,
    threshold: Annotated[
        list[str] | None,
        Option(
            metavar="[CLASS=]T",
            help="The score from which a detection counts, for all classes or one. Repeatable.",
        ),
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", help="Stop after N images or frames.")] = None,
    mass: Annotated[
        list[str] | None,
        Option(
            metavar="CLASS=KG", help="One object's mass. Print the mean flow instead. Repeatable."
        ),
    ] = None,
    crossing: Annotated[
        float, Option(metavar="SECONDS", help="With --mass: from one image to the next.")
    ] = 1.0,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Detect objects in images, a video, a camera or a stream, or classify them."""
    from orthokeep.vision.data.live_names import is_live
    from orthokeep.vision.models.loading import open_model

    masses = options.numbers_by_class(mass or [], options.MASS_USAGE, for_all=False)
    scores = options.numbers_by_class(
        threshold or [], "--threshold takes T or CLASS=T, such as can=0.4"
    )
    loaded = open_model(model, device, with_memory=False)
    if "" in scores:
        scores = dict.fromkeys(loaded.classes, scores.pop("")) | scores
    with until_interrupted() if is_live(source) else nullcontext() as stop:
        shared: dict[str, Any] = {"out": out, "threshold": scores, "limit": limit, "stop": stop}
        if masses:
            flows = vision.weigh(loaded, source, masses, crossing=crossing, **shared)
            rows = ([name, f"{flow:.4f}", f"{3600 * flow:.1f}"] for name, flow in flows.items())
            return print_json(flows) if json else print_table(["class", "kg/s", "kg/h"], rows)
        if stop:
            report = _print_json_lines if json else _print_lines
            vision.predict(loaded, source, report=report, **shared)
        else:
            (print_json if json else _print_all)(vision.predict(loaded, source, **shared))


def _print_all(found: list["Prediction"]) -> None:
    if not found:
        return say("Found no objects.")
    place = "frame" if "frame" in found[0] else "image"
    lines = (
        [p.get("frame", p["image"]), p["class"], p["score"], *map(round, p.get("box", []))]
        for p in found
    )
    corners = ["x0", "y0", "x1", "y1"] if "box" in found[0] else []
    print_table([place, "class", "score", *corners], lines, names=2)


def _print_lines(found: list["Prediction"]) -> None:
    for one in found:
        box = " ".join(str(round(side)) for side in one.get("box", []))
        say(f"frame {one['frame']}  {one['class']}  {one['score']:.3f}  {box}".strip())


def _print_json_lines(found: list["Prediction"]) -> None:
    for one in found:
        say(dumps(one))
