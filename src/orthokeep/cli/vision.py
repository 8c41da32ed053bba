"""The commands that `orthokeep.vision` serves."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from orthokeep import vision
from orthokeep.cli import editing, noticing, options
from orthokeep.cli.count import count
from orthokeep.cli.evaluate import evaluate
from orthokeep.cli.learn import learn
from orthokeep.cli.predict import predict
from orthokeep.cli.printing import print_json, print_table, say, say_wrote, size

app = Typer()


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
    mirror: Annotated[
        bool, Option(help="Whether images may be mirrored at all. Not for text or arrows.")
    ] = True,
    quick: options.Quick = False,
    method: Annotated[str, Option(metavar="NAME", help=f"One of {options.METHODS}.")] = "auto",
    budget: options.Budget = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    encoding: options.Encoding = "utf-8",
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
        mirror=mirror,
        quick=quick,
        method=method,
        budget=budget,
        seed=seed,
        device=device,
    )
    say(f"Trained on {result['images']} images: {', '.join(result['classes'])}.")
    threshold = f" at threshold {result['threshold']}" if result["threshold"] else ""
    say(f"Validation F1 is {result['validation']['f1']:.3f}{threshold}.")
    say_wrote(out, result["method"], result["memory_bytes"])


app.command()(learn)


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
    encoding: options.Encoding = "utf-8",
) -> None:
    """Make a model's memory, without retraining."""
    result = vision.remember(
        model, data, out, method=method, budget=budget, seed=seed, device=device
    )
    labels = ", with the model's own predictions as labels" if result["self_labelled"] else ""
    say(f"Remembered {result['images']} images{labels}.")
    say_wrote(out, result["method"], result["memory_bytes"])


app.command()(evaluate)
app.command()(predict)
app.command()(count)
app.command()(noticing.discover)
app.command()(noticing.serve)
app.command()(noticing.answers)


@app.command()
def export(
    model: options.ModelFile,
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")],
    fixed: Annotated[
        str | None,
        Option(metavar="WxH", help="Fixed shapes for frames of this size, and no decoding."),
    ] = None,
    learnable: Annotated[
        bool, Option("--learnable", help="Let it go on learning, on a device without PyTorch.")
    ] = False,
    int8: Annotated[
        Path | None,
        Option(
            metavar="IMAGES", help="Put the frozen network into 8 bits, fitted to these images."
        ),
    ] = None,
    image_size: Annotated[
        int | None, Option(metavar="N", help="For a YOLO, the size at which it is to run.")
    ] = None,
) -> None:
    """Write a model as ONNX."""
    result = vision.export(
        model, out, fixed=fixed, learnable=learnable, int8=int8, image_size=image_size
    )
    for kind, ports in (("Input", result["inputs"]), ("Output", result["outputs"])):
        for name, shape in ports.items():
            say(f"{kind:6}  {name} [{', '.join(map(str, shape))}]")
    say(f"Wrote {out}, with the classes {', '.join(result['classes'])}.")
    if learnable:
        from orthokeep.vision.models.saving.side_file import path_of

        say(f"Its memory is {path_of(out)}. Keep the two together.")


@app.command()
def inspect(model: options.ModelFile, json: options.Json = False) -> None:
    """Show a model's classes, its method and the size of its memory."""
    about = vision.inspect(model)
    if json:
        return print_json(about)
    budget = f", within a budget of {size(about['budget'])}" if about["budget"] else ""
    say(f"Kind:       {about['kind']}")
    say(f"Classes:    {', '.join(about['classes'])}")
    say(f"Backbone:   {about['backbone']}, at {about['image_size']} pixels")
    if about["kind"] == "detector" or about["thresholds"]:
        own = "".join(f", {name} {value}" for name, value in about["thresholds"].items())
        say(f"Threshold:  {about['threshold']}{own}")
    if about["lessons"]:
        say(f"Lessons:    {about['lessons']}, with {size(about['undo_bytes'])} kept for undo")
    if not about["method"]:
        return say("Memory:     none yet; `learn` or `remember` makes one")
    say(f"Method:     {about['method']}")
    say(f"Tasks:      {about['tasks']}")
    say(f"Memory:     {size(about['memory_bytes'])}{budget}", "")
    print_table(["layer", "bytes"], ([name, f"{n:,}"] for name, n in about["layers"].items()))


for command in (editing.history, editing.undo, editing.classes, editing.merge):
    app.command()(command)
