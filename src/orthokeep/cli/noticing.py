"""The commands that notice what is new: `discover`, `serve` and `answers`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from orthokeep import page, vision
from orthokeep.cli import options
from orthokeep.cli.printing import print_json, print_table, say
from orthokeep.cli.stopping import until_interrupted
from orthokeep.vision import defaults


def discover(
    model: options.ModelFile,
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="A folder of unlabelled images, or a video.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    like: Annotated[
        str | None,
        Option(metavar="IMAGE:x0,y0,x1,y1", help="Search for what looks like this one object."),
    ] = None,
    json: options.Json = False,
    device: options.Device = None,
) -> None:
    """Say whether images show something new, and group the unfamiliar objects."""
    found = vision.discover(model, images, out, like=like, device=device)
    if json:
        return print_json(found)
    if like:
        say(f"Searched {found['images']:,} images for look-alikes.")
    else:
        verdict = "Something new is" if found["new"] else "Nothing new stands out"
        say(f"{verdict} in these {found['images']:,} images.")
    if not found["groups"]:
        return say("They have too few objects for a group.")
    say("")
    print_table(
        ["contact sheet", "the model", "notable", "objects"],
        (
            [
                out / f"group-{number}.jpg",
                f"calls them {one['taken_for']}" if one["taken_for"] else "misses them",
                "yes" if one["notable"] else "no",
                len(one["objects"]),
            ]
            for number, one in enumerate(found["groups"], 1)
        ),
        names=3,
    )
    say("", f"Pre-labelled for CVAT: {out / 'coco.zip'}")
    say(f"For Label Studio:      {out / 'label-studio.json'}")


def serve(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="An accepted lesson is written to this model.")
    ],
    source: Annotated[
        str,
        Argument(metavar="SOURCE", help="A folder, a video, a camera's number or a stream's URL."),
    ],
    host: options.Host = defaults.HOST,
    port: options.Port = defaults.PORT,
    keep: Annotated[
        str,
        Option(
            metavar="SIZE", help="The most for recent frames in RAM, and answered ones on disk."
        ),
    ] = defaults.KEEP,
    ssl_certfile: Annotated[
        Path | None, Option(metavar="FILE", help="A certificate in PEM, to serve over HTTPS.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    device: options.Device = None,
) -> None:
    """Serve a page on which an operator sees what is new, and teaches it."""
    with until_interrupted() as stop:
        page.serve(
            model,
            source,
            host=host,
            port=port,
            keep=keep,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
            report=say_url,
            stop=stop,
            device=device,
        )


def answers(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model that `serve` has been given.")],
    out: Annotated[Path, Option(metavar="FILE.zip", help="Where to write the data set.")],
    device: options.Device = None,
) -> None:
    """Write the answers from a model's page as a data set, for `learn` or a labelling tool."""
    labels = ", ".join(
        f"{name} {n}" for name, n in page.export_answers(model, out, device=device).items()
    )
    say(f"Wrote {out}, with {f'these labels: {labels}' if labels else 'only false detections'}.")


def say_url(url: str) -> None:
    say(f"The page is at {url}", "Stop with Ctrl-C.")
