"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from orthokeep.core.memory import method_names
from orthokeep.errors import InputError
from orthokeep.io.files import text_encoding

METHODS = ", ".join(["auto", *method_names.NAMES])
MASS_USAGE = "--mass takes CLASS=KG, such as can=0.03"

MODELS = (
    "Our own file or its ONNX export, an Ultralytics .pt, a timm or transformers folder, or a name "
    "on the hub."
)


def _use_encoding(context: Context, name: str) -> None:
    """For the whole command, which therefore need not pass it on."""
    context.with_resource(text_encoding(name))


ModelFile = Annotated[Path, Argument(metavar="MODEL", help=MODELS)]
Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="A data set (VOC, YOLO, COCO, CVAT, LabelMe, Label Studio, CSV or class folders): its "
        "folder, its ZIP, its data.yaml, or one split's folder or label file.",
    ),
]
OutModel = Annotated[
    Path, Option(metavar="MODEL", help="Where to write the model, in its own format.")
]
Budget = Annotated[
    str | None, Option(metavar="SIZE", help="The most that the memory may take, such as 8MB.")
]
Backbone = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A pretrained timm model; or, from random weights, small, tiny, vgg11, vgg11-quarter. "
        "By default MobileNetV3 for a detector, and ResNet-18 for a classifier.",
    ),
]
Describer = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A detector's embedding backbone: a frozen vision transformer, by default "
        "DINOv2-small. With none, it is faster and learns new classes less well.",
    ),
]
Quick = Annotated[bool, Option("--quick", help="Train for a fifth of the steps.")]
ImageSize = Annotated[
    int | None,
    Option(metavar="N", help="The input's longer side. By default it suits the objects' size."),
]
Seed = Annotated[int, Option(metavar="N", help="Fixes every random choice.")]
Device = Annotated[
    str | None, Option(metavar="NAME", help="Such as cpu or cuda:1. By default, CUDA if present.")
]
Host = Annotated[
    str,
    Option("--host", metavar="HOST", help="Where to listen. Beyond loopback, it needs a token."),
]
Port = Annotated[int, Option(metavar="N", help="With 0, any free one.")]
CaFile = Annotated[
    Path | None, Option(metavar="FILE", help="The certificate of the broker's authority.")
]
Encoding = Annotated[
    str,
    Option(
        "--encoding",
        metavar="NAME",
        help="Of labels and tables, such as cp1252 or gbk.",
        callback=_use_encoding,
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Check = Annotated[
    Path | None, Option(metavar="DATA", help="Labelled images on which to score the old classes.")
]
Force = Annotated[bool, Option("--force", help="Write the model even if old classes suffer.")]
Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write a page that shows how it went.")
]


def numbers_by_class(pairs: list[str], usage: str, *, for_all: bool = True) -> dict[str, float]:
    """By class. A number with no class is filed under the empty name."""
    numbers = {}
    for pair in pairs:
        name, _, number = pair.rpartition("=")
        try:
            numbers[name] = float(number if name or for_all else "")
        except ValueError:
            raise InputError(f"{usage}, not {pair}") from None
    return numbers
