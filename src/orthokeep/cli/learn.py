"""The `learn` command."""

from functools import partial
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from orthokeep import vision
from orthokeep.cli import options
from orthokeep.cli.printing import FEW_CLASSES, class_list, print_json, say, say_wrote
from orthokeep.cli.reviews import review_lines
from orthokeep.errors import InputError, printable
from orthokeep.progress import console
from orthokeep.vision import defaults

if TYPE_CHECKING:
    from orthokeep.vision.commands.learn import Learned
    from orthokeep.vision.commands.watch import Saved
    from orthokeep.vision.models.saving.records import Review


def learn(
    model: options.ModelFile,
    data: options.Data,
    out: options.OutModel,
    containing: Annotated[
        str | None, Option(metavar="CLASS", help="Take only the images that show this class.")
    ] = None,
    limit: Annotated[
        int | None, Option(metavar="N", help="Take at most N images, chosen at random.")
    ] = None,
    labels: Annotated[
        str,
        Option(
            metavar="auto|all|new",
            help="Whether all objects are labelled, or only the new classes. By default, those of "
            "the classes that have boxes.",
        ),
    ] = "auto",
    absent: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help="The images show none of this class: stop finding it there."),
    ] = None,
    image_size: Annotated[
        int | None, Option(metavar="N", help="The size at which a YOLO is to run, in pixels.")
    ] = None,
    old: Annotated[
        Path | None,
        Option(metavar="IMAGES", help="Unlabelled photos of the old scene, to protect it too."),
    ] = None,
    totals: Annotated[
        Path | None,
        Option(metavar="CSV", help="Counts or masses for groups of images, in place of boxes."),
    ] = None,
    replace: Annotated[
        str | None,
        Option(metavar="CLASS", help="Split this class into the new ones that the labels name."),
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Stay on, and learn each labelled image as it arrives.")
    ] = False,
    check: options.Check = None,
    max_forgetting: Annotated[
        float | None,
        Option(
            metavar="F",
            help=f"The drop in F1 that --check allows, by default {defaults.MAX_FORGETTING}.",
        ),
    ] = None,
    max_class_forgetting: Annotated[
        float | None,
        Option(
            metavar="F",
            help=f"The drop allowed in one class's F1, by default {defaults.MAX_CLASS_FORGETTING}.",
        ),
    ] = None,
    force: options.Force = False,
    report: options.Report = None,
    json: options.Json = False,
    seed: options.Seed = 0,
    device: options.Device = None,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Add a class, improve one or stop a false detection, with no old data."""
    shared: dict[str, Any] = {
        "containing": containing,
        "limit": limit,
        "labels": labels,
        "old": old,
        "image_size": image_size,
    }
    shared |= {"check": check, "max_forgetting": max_forgetting, "seed": seed, "device": device}
    shared |= {"max_class_forgetting": max_class_forgetting, "force": force}
    if watch and (absent or totals or replace or report):
        raise InputError("--watch takes no --absent, --totals, --replace or --report")
    if watch:
        console.out(printable(f"Watching {data}. Stop with Ctrl-C."), highlight=False)
        saves: list[Saved] = []
        tell = partial(_print_save, out, saves, json)
        return vision.watch(model, data, out, report=saves.append, on_review=tell, **shared)
    result = vision.learn(
        model,
        data,
        out,
        absent=absent or (),
        totals=totals,
        replace=replace,
        report=report,
        **shared,
    )
    if json:
        return print_json(result)
    _print_lesson(result, guessed=labels == "auto", assigned=totals is not None)
    say(*review_lines(result, judged=not totals))
    say_wrote(out, result["method"], result["memory_bytes"])
    if report:
        say(f"Wrote the report {report}.")


def _print_lesson(result: "Learned", *, guessed: bool, assigned: bool) -> None:
    new = ", ".join(result["new_classes"]) or "none"
    say(f"Learned from {result['images']} images. New classes: {new}.")
    objects = "Objects, as the totals name them" if assigned else "Labelled objects"
    say(f"{objects}: {_counts(result['objects']) or 'none'}.")
    if result["absent"]:
        say(f"Taken as absent: {class_list(result['absent'])}.")
    if filled := result["filled"]:
        say(f"Taken as unlabelled, and filled in by the model: {_counts(filled)}.")
        if guessed:
            say("If those classes are absent instead, give --absent or --labels all.")


def _print_save(out: Path, saves: list["Saved"], json: bool, review: "Review") -> None:
    saved = saves.pop()
    if json:
        return say(dumps({**saved, **review}))
    classes = class_list(saved["classes"])
    say(f"Learned {saved['images']} more, {saved['total']} in all. {out} has {classes}.")
    say(*(f"  {line}" for line in review_lines(review)))


def _counts(counts: dict[str, int]) -> str:
    """Of a model with many classes, only those that were seen."""
    shown = {name: count for name, count in counts.items() if count or len(counts) <= FEW_CLASSES}
    parts = [f"{name} {count:,}" for name, count in shown.items()]
    if unseen := len(counts) - len(shown):
        parts.append(f"none of {unseen} {'other ' * bool(parts)}classes")
    return ", ".join(parts)
