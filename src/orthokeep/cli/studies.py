"""The commands that simulate the plant and compare methods."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option, Typer

from orthokeep import study
from orthokeep.cli import options
from orthokeep.cli.noticing import say_url
from orthokeep.cli.printing import print_table, say, size
from orthokeep.cli.stopping import until_interrupted
from orthokeep.study.comparison import catalogue
from orthokeep.vision import defaults

if TYPE_CHECKING:
    from orthokeep.study.comparison.results import Results

app = Typer()


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="For the data, model and report.")] = Path(
        "demo"
    ),
    serve: Annotated[
        bool, Option("--serve", help="Open the operator's page on the belt, and teach it yourself.")
    ] = False,
    host: options.Host = defaults.HOST,
    port: options.Port = defaults.PORT,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Watch a detector on a simulated belt learn cans from 30 frames, in about a minute."""
    if serve:
        from orthokeep.study.demonstration.belt import serve_the_belt

        with until_interrupted() as stop:
            return serve_the_belt(
                out, seed, host=host, port=port, report=_open_page, stop=stop, device=device
            )
    shown = study.demo(out, seed=seed, device=device)
    _print_results(shown["results"], {"auto": "protected"})
    say("", "The last minute of belt, as the protected model weighs it:", "")
    print_table(
        ["material", "true kg", "measured kg", "±"],
        ([name, w["true"], w["measured"], w["deviation"]] for name, w in shown["minute"].items()),
    )
    say("", f"Model:  {out / 'model.safetensors'}", f"Report: {out / 'report.html'}")


@app.command()
def simulate(
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    seconds: Annotated[int, Option(metavar="N", help="One frame for each.")] = 600,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="CLASS", help="Take this material out of the feed. Repeatable."),
    ] = None,
    plant: Annotated[
        Path | None,
        Option(metavar="FILE", help="A plant's TOML file. By default, the paper's plant."),
    ] = None,
    format: Annotated[str, Option(metavar="yolo|coco", help="How to write the labels.")] = "yolo",
    seed: options.Seed = 0,
) -> None:
    """Film the simulated sorting plant, as a labelled data set with its true mass flows."""
    from orthokeep.plant import simulate

    sizes = simulate(
        out, seconds=seconds, exclude=exclude or (), plant=plant, format=format, seed=seed
    )
    say(f"Wrote {out}: {', '.join(f'{n} {split} frames' for split, n in sizes.items())}.")


@app.command()
def compare(
    data: options.Data,
    new: Annotated[str, Option(metavar="CLASS", help="The class to leave out, and then learn.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the report. A run there is resumed.")],
    model: Annotated[
        Path | None,
        Option(
            "--model", metavar="MODEL", help="Start from this model. By default, one is trained."
        ),
    ] = None,
    stream: Annotated[
        str, Option(metavar="mixed|new", help="Any images, or only those with the new class.")
    ] = "mixed",
    methods: Annotated[
        str,
        Option(
            metavar="NAME,...",
            help=f"Of {', '.join(catalogue.ALL)}; all; or default: {', '.join(catalogue.DEFAULT)}.",
        ),
    ] = "default",
    budget: Annotated[str, Option(metavar="SIZE", help="The bytes that you can spare.")] = "8MB",
    limit: Annotated[
        int | None,
        Option(metavar="N", help="The stream's length; by default 300 mixed or 150 new."),
    ] = None,
    backbone: options.Backbone = None,
    describer: options.Describer = None,
    image_size: options.ImageSize = None,
    quick: options.Quick = False,
    seed: options.Seed = 0,
    device: options.Device = None,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Compare ways to learn a new class on your own data, and write a report."""
    results = study.compare(
        data,
        out,
        new=new,
        model=model,
        stream=stream,
        methods=[name.strip() for name in methods.split(",")],
        budget=budget,
        limit=limit,
        backbone=backbone,
        describer=describer,
        image_size=image_size,
        quick=quick,
        seed=seed,
        device=device,
    )
    _print_results(results, {})
    advice = results["recommendation"]
    say("", advice["text"], *(["", f"    {advice['command']}"] if advice["command"] else []))
    say("", f"Report: {out / 'report.html'}")


def _open_page(url: str) -> None:
    say_url(url)
    if sys.stdout.isatty():
        typer.launch(url)


def _print_results(results: "Results", labels: dict[str, str]) -> None:
    before, new = results["before"], results["new"]
    rows = [["before learning", before["f1"], before["classes"][new]["f1"], "", ""]]
    for name, one in results["methods"].items():
        keeps = size(one["cost"]["bytes"]) if one["cost"] else "all images"
        rows.append([labels.get(name, name), one["f1"], one["new_f1"], one["stability"], keeps])
    print_table(["method", "F1", f"F1, {new}", "stability", "keeps"], rows)
