"""What the commands that write a model share: opening it, and what they report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from typing_extensions import TypedDict

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath, check_apart, check_writable, locked
from orthokeep.vision.models.loading import ModelSource, open_model, path_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.saving.records import Entry
from orthokeep.vision.models.saving.storage import check_destination, is_empty


class Written(TypedDict):
    classes: list[str]
    images: int
    method: str
    memory_bytes: int


class Edited(TypedDict):
    classes: list[str]
    entry: Entry  # of the history, which was added or taken back


@contextmanager
def rewriting(model: ModelSource, out: StrPath, device: str | None = None) -> Iterator[Model]:
    """Open a model whose successor goes to `out`. That is locked first, since it may be `model`."""
    with locked(Path(out)):
        start = open_model(model, device)
        check_destination(start.editable, Path(out))
        if path_of(model):
            start.adapter.spare_ram()
        yield start


def check_report(path: Path, *models: ModelSource) -> None:
    """Before the work that fills it. It may replace only another page."""
    check_writable(path)
    check_apart([path], map(path_of, models))
    if not is_empty(path) and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path}: exists, and is no report; give a name that ends in .html")


def written(model: Model, images: int) -> Written:
    memory = model.required_memory
    return {
        "classes": model.classes,
        "images": images,
        "method": memory.method,
        "memory_bytes": memory.nbytes,
    }


def edited(model: Model, changed: Model) -> Edited:
    return {"classes": model.classes, "entry": changed.history.entries[-1]}
