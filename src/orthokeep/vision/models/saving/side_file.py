"""The file that holds our state beside another library's model, or in that model's folder.

It names the weights that it belongs to by their SHA-256 digest. While a model's file is replaced,
it holds the former state too. So the two visible files fit each other at every moment.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import NamedTuple

from orthokeep.errors import InputError
from orthokeep.io import tensorfile
from orthokeep.io.tensorfile import Section

NAME = "orthokeep.safetensors"

_OWNER, _VERSION = "owner", 1
_FORMER = "former."  # before the names of the former state's sections
_ANY_VERSION = 1000


class StaleStateError(InputError):
    """Our state is not beside the weights, or they have changed since it was written."""


class State(NamedTuple):
    """Where our sections are."""

    path: Path
    header: Mapping[str, object] = {}  # as `write` was given it
    prefix: str = ""

    def read(self, newest_versions: Mapping[str, int]) -> dict[str, Section]:
        wanted = {self.prefix + name: version for name, version in newest_versions.items()}
        found = tensorfile.read_all(self.path, wanted)
        return {name.removeprefix(self.prefix): section for name, section in found.items()}


def path_of(model: Path, *, whole_name: bool = False) -> Path:
    """Beside the file that a link points to, unless there is one only beside the link.

    It is named after the model's stem, or after its `whole_name` if such a file is there.
    """
    if model.is_dir():
        return model / NAME

    def beside(file: Path) -> Path:
        longer = file.with_name(f"{file.name}.{NAME}")
        return longer if whole_name or longer.exists() else file.with_suffix(f".{NAME}")

    own, target = beside(model), beside(model.resolve())
    return target if model.is_symlink() and (target.exists() or not own.exists()) else own


def find(model: Path) -> State | None:
    """None if there is none."""
    path = path_of(model)
    files = [one for one in (_staged(path), path) if one.is_file()]
    digest = files and weights_digest(model)
    for file, prefix in product(files, ("", _FORMER)):
        owner = tensorfile.read_if_present(file, prefix + _OWNER, _VERSION)
        if owner and owner.header.get("sha256") == digest:
            return State(file, owner.header, prefix)
    if not path.is_file():
        return None
    raise StaleStateError(
        f"{path}: was made for other weights than {model} has now; put the right one back, or "
        "start a new memory and history with `orthokeep remember`"
    )


def write(
    model: Path,
    weights: Path,
    state: Mapping[str, Section],
    header: Mapping[str, object],
    *,
    whole_name: bool = False,
) -> None:
    """For the `weights`, which are the `model` or are about to take its place."""
    sections = {
        _OWNER: Section(_VERSION, {"sha256": weights_digest(weights), **header}, {}),
        **state,
    }
    if weights != model and model.is_file():
        sections |= {_FORMER + name: section for name, section in _present(model).items()}
    is_new = not (path := path_of(model, whole_name=whole_name)).exists()
    tensorfile.write(path, sections)
    if is_new and model.is_file():
        shutil.copymode(model, path)
    _staged(path).unlink(missing_ok=True)


def check_free(model: Path) -> None:
    """best.pt and best.onnx may not share one."""
    for other in model.parent.glob("*.*") if path_of(model).is_file() else ():
        if other.stem == model.stem and other != model and other.suffix in (".pt", ".onnx"):
            with suppress(StaleStateError):
                if path_of(other) == path_of(model) and find(other):
                    raise InputError(f"{model}: would take the memory of {other}; change its name")


def weights_digest(path: Path) -> str:
    """Of a model's file, or of the weight files in its folder."""
    files, digest = [path], sha256()
    if path.is_dir():
        files = sorted([*path.glob("model*.safetensors")] or path.glob("*.bin"))
    for file in files:
        with file.open("rb") as content:
            while chunk := content.read(2**20):
                digest.update(chunk)
    return digest.hexdigest()


def _present(model: Path) -> dict[str, Section]:
    """All its sections. One that has no usable state still gets an owner."""
    with suppress(InputError):
        if state := find(model):
            names = tensorfile.section_names(state.path)
            own = (name.removeprefix(_FORMER) for name in names)
            return state.read(dict.fromkeys(own, _ANY_VERSION))
    return {_OWNER: Section(_VERSION, {"sha256": weights_digest(model)}, {})}


def _staged(path: Path) -> Path:
    """Where release 0.1 may have left the right state, if it was killed."""
    return path.with_name(f".{path.name}.next")
