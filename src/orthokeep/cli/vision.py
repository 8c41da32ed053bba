"""The commands that `orthokeep.vision` serves."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from orthokeep import vision
from orthokeep.cli import options
from orthokeep.cli.predict import predict
from orthokeep.cli.printing import print_json, print_table, size
from orthokeep.errors import InputError
from orthokeep.progress import console
from orthokeep.vision import defaults

if TYPE_CHECKING:
    from orthokeep.vision.commands.learn import Learned
    from orthokeep.vision.commands.watch import Saved
    from orthokeep.vision.runtime.scoring import Scores

app = Typer()

_FEW_CLASSES = 10


@app.command()
def train(
    data: options.Data,
    out: options.OutModel,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help="Leave out the images that show this class. Repeatable."),
    ] = None,
    backbone: options.Backbone = None,
    describer: options.Describer = None,
    image_size: options.ImageSize = None,
    overhead: Annotated[
        bool | None,
        Option(
            "--overhead/--upright",
            help="Whether the camera looks down, so that images may be mirrored top to bottom. "
            "By default, judged from the images.",
        ),
    ] = None,
    quick: options.Quick = False,
    method: Annotated[str, Option(metavar="NAME", help=f"One of {options.METHODS}.")] = "auto",
    budget: options.Budget = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Train a detector on boxes, or a classifier on class folders, with its memory."""
    result = vision.train(
        data,
        out,
        exclude=exclude or (),
        backbone=backbone,
        describer=describer,
        image_size=image_size,
        overhead=overhead,
        quick=quick,
        method=method,
        budget=budget,
        seed=seed,
        device=device,
    )
    print(f"Trained on {result['images']} images: {', '.join(result['classes'])}.")
    threshold = f" at threshold {result['threshold']}" if result["threshold"] else ""
    print(f"Validation F1 is {result['validation']['f1']:.3f}{threshold}.")
    _wrote(out, result["method"], result["memory_bytes"])


@app.command()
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
            help="Whether all objects are labelled, or only the new classes. By default, a guess.",
        ),
    ] = "auto",
    old: Annotated[
        Path | None,
        Option(metavar="IMAGES", help="Unlabelled photos of the old scene, to protect it too."),
    ] = None,
    totals: Annotated[
        Path | None,
        Option(metavar="CSV", help="Counts or masses for groups of images, in place of boxes."),
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Stay on, and learn each labelled image as it arrives.")
    ] = False,
    check: Annotated[
        Path | None,
        Option(metavar="DATA", help="Score the old classes here, and write nothing if they fall."),
    ] = None,
    max_forgetting: Annotated[
        float | None,
        Option(
            metavar="F",
            help=f"The fall in F1 that --check allows, by default {defaults.MAX_FORGETTING}.",
        ),
    ] = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Teach a model new images and their new classes, with no old data."""
    shared: dict[str, Any] = {
        "containing": containing,
        "limit": limit,
        "labels": labels,
        "old": old,
    }
    shared |= {"check": check, "max_forgetting": max_forgetting, "seed": seed, "device": device}
    if watch and totals:
        raise InputError("--watch learns from labelled images, and takes no --totals")
    if watch:
        console.out(f"Watching {data}. Stop with Ctrl-C.", highlight=False)
        return vision.watch(model, data, out, report=partial(_print_saved, out), **shared)
    result = vision.learn(model, data, out, totals=totals, **shared)
    _print_lesson(result, guessed=labels == "auto", assigned=totals is not None)
    _wrote(out, result["method"], result["memory_bytes"])


@app.command()
def remember(
    model: options.ModelFile,
    data: Annotated[
        Path, Argument(metavar="DATA", help="A data set, or unlabelled images of the old scene.")
    ],
    out: options.OutModel,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help=f"One of {options.METHODS}. By default, the model's own."),
    ] = None,
    budget: options.Budget = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Make a model's memory, without retraining."""
    result = vision.remember(
        model, data, out, method=method, budget=budget, seed=seed, device=device
    )
    labels = ", with the model's own predictions as labels" if result["self_labelled"] else ""
    print(f"Remembered {result['images']} images{labels}.")
    _wrote(out, result["method"], result["memory_bytes"])


@app.command()
def evaluate(
    model: options.ModelFile,
    data: options.Data,
    split: Annotated[
        str | None, Option(metavar="NAME", help="By default test, else val, else the only one.")
    ] = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Score a model on labelled images."""
    scores = vision.evaluate(model, data, split=split, device=device)
    if json:
        return print_json(scores)
    _print_scores(scores)


app.command()(predict)


@app.command()
def export(
    model: options.ModelFile,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    fixed: Annotated[
        str | None,
        Option(metavar="WxH", help="Fixed shapes for frames of this size, and no decoding."),
    ] = None,
) -> None:
    """Write a model as ONNX."""
    result = vision.export(model, out, fixed=fixed)
    for kind, ports in (("Input", result["inputs"]), ("Output", result["outputs"])):
        for name, shape in ports.items():
            print(f"{kind:6}  {name} [{', '.join(map(str, shape))}]")
    print(f"Wrote {out}, with the classes {', '.join(result['classes'])}.")


@app.command()
def inspect(model: options.ModelFile, json: options.Json = False) -> None:
    """Show a model's classes, its method and the size of its memory."""
    about = vision.inspect(model)
    if json:
        return print_json(about)
    budget = f", within a budget of {size(about['budget'])}" if about["budget"] else ""
    print(f"Kind:       {about['kind']}")
    print(f"Classes:    {', '.join(about['classes'])}")
    print(f"Backbone:   {about['backbone']}, at {about['image_size']} pixels")
    if about["kind"] == "detector":
        print(f"Threshold:  {about['threshold']}")
    if not about["method"]:
        return print("Memory:     none yet; `learn` or `remember` makes one")
    print(f"Method:     {about['method']}")
    print(f"Tasks:      {about['tasks']}")
    print(f"Memory:     {size(about['memory_bytes'])}{budget}\n")
    print_table(["layer", "bytes"], ([name, f"{n:,}"] for name, n in about["layers"].items()))


def _print_scores(scores: "Scores") -> None:
    """Of a model with many classes, only those that are labelled or detected."""
    labels, counts = scores["confusion"]["labels"], scores["confusion"]["counts"]
    *classes, background = range(len(labels))
    if len(classes) > _FEW_CLASSES:
        classes = [one for one in classes if any(counts[one]) or any(row[one] for row in counts)]
    own = ((labels[one], scores["classes"][labels[one]]) for one in classes)
    print_table(
        ["class", "precision", "recall", "F1"],
        ([name, s["precision"], s["recall"], s["f1"]] for name, s in own),
    )
    if left_out := background - len(classes):
        print(f"{left_out} more classes are neither labelled nor detected.")
    print(f"\nF1 {scores['f1']:.3f}   mAP50 {scores['map50']:.3f}\n")
    shown = [*classes, background]
    rows = ([labels[truth], *(counts[truth][said] for said in shown)] for truth in shown)
    print_table(["truth \\ detected", *(labels[one] for one in shown)], rows)


def _print_lesson(result: "Learned", *, guessed: bool, assigned: bool) -> None:
    new = ", ".join(result["new_classes"]) or "none"
    print(f"Learned from {result['images']} images. New classes: {new}.")
    objects = "Objects, as the totals name them" if assigned else "Labelled objects"
    print(f"{objects}: {_counts(result['objects']) or 'none'}.")
    if filled := result["filled"]:
        print(f"Taken as unlabelled, and filled in by the model: {_counts(filled)}.")
        if guessed:
            print("If those classes are absent instead, give --labels all.")
    moved, forgetting = result["estimate"]["moved"], result["estimate"]["forgetting"]
    if moved:
        print(f"On old images, the layers' outputs are likely to have moved by {moved:.1%}.")
    elif forgetting is None:
        print("The old classes' scores should be as they were.")
    if forgetting is not None:
        print(f"The old classes' F1 is likely to change by {round(-forgetting, 2) + 0:+.2f}.")
    if check := result["check"]:
        print(
            f"Checked: the old classes' F1 was {check['before']:.3f} and is {check['after']:.3f}."
        )


def _print_saved(out: Path, saved: "Saved") -> None:
    classes = ", ".join(saved["classes"])
    if len(saved["classes"]) > _FEW_CLASSES:
        classes = f"{len(saved['classes'])} classes, the last being {saved['classes'][-1]}"
    print(
        f"Learned {saved['images']} more, {saved['total']} in all. {out} has {classes}.", flush=True
    )


def _counts(counts: dict[str, int]) -> str:
    """Of a model with many classes, only those that were seen."""
    shown = {name: count for name, count in counts.items() if count or len(counts) <= _FEW_CLASSES}
    parts = [f"{name} {count:,}" for name, count in shown.items()]
    if unseen := len(counts) - len(shown):
        parts.append(f"none of {unseen} {'other ' * bool(parts)}classes")
    return ", ".join(parts)


def _wrote(out: Path, method: str, memory_bytes: int) -> None:
    print(f"Wrote {out}, with a memory of {size(memory_bytes)} ({method}).")
