"""Where a model's weights and our state are stored.

Our own file holds both. A model whose library has a format of its own keeps that format, and our
state is in a `side_file`.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from orthokeep.arrays import digest_of
from orthokeep.errors import InputError, has_torch
from orthokeep.io import tensorfile
from orthokeep.io.files import check_writable, fetched, replacing, replacing_folder, restore_folder
from orthokeep.io.tensorfile import Section
from orthokeep.vision.models import onnx
from orthokeep.vision.models.protocols import Editable, NativeFormat, Predictor
from orthokeep.vision.models.saving import side_file
from orthokeep.vision.models.saving.side_file import State


def read_adapter(
    path: Path, like: Predictor | None = None
) -> tuple[Predictor, Mapping[str, object]]:
    """And the header of its section. `like` supplies a network that the file cannot build."""
    if onnx.is_one(fetched(path)):
        return onnx.read(path), {}
    if not has_torch():
        raise InputError(
            f"{path}: only ONNX models open without PyTorch; run `orthokeep export --learnable` "
            "on a machine that has the full orthokeep"
        )
    from orthokeep.vision.models.saving import in_torch  # which imports torch

    return in_torch.read(path, like)


def state_of(path: Path, adapter: Predictor) -> State | None:
    """Ours for the model at `path`, if it has any."""
    if not isinstance(adapter, NativeFormat):
        return State(path) if isinstance(adapter, Editable) and path.is_file() else None
    expected = side_file.path_of(path, whole_name=adapter.shares_its_stem)
    state = side_file.find(path) if expected == side_file.path_of(path) else None
    if not state and adapter.stamp:
        raise side_file.StaleStateError(
            f"{path}: has had a lesson, but {expected} with its memory and history "
            "is missing; put that back, or start new ones with `orthokeep remember`"
        )
    return state


def is_empty(path: Path) -> bool:
    """Whether nothing would be lost by writing a model there."""
    restore_folder(path)
    return not path.exists() or not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def check_replaceable(path: Path) -> None:
    """Our own format takes any name, so it may replace only a model of ours."""
    check_writable(path)
    if is_empty(path):
        return
    if not tensorfile.is_one(path) or path.name.endswith(side_file.NAME):
        raise InputError(f"{path}: exists, and is not a model of orthokeep's; choose another file")


def fingerprint(adapter: Editable) -> int:
    """64 bits that tell a model's weights from others, also where it has no file."""
    return int.from_bytes(digest_of(adapter.weights())[:8], "little", signed=True)


def file_name(adapter: Predictor, stem: str) -> str:
    """A name under which this kind of model can be saved."""
    return stem + (adapter.suffix if isinstance(adapter, NativeFormat) else ".safetensors")


def check_destination(adapter: Editable, path: Path) -> None:
    """Refuse a place that does not suit this kind of model, before the work that fills it."""
    if not isinstance(adapter, NativeFormat):
        return check_replaceable(path)
    suffix, name = adapter.suffix, adapter.network_summary()[0]
    if suffix:
        check_writable(path)
        if path.suffix != suffix:
            raise InputError(f"{path}: {name} is saved as a {suffix} file; give such a name")
        if not adapter.shares_its_stem:
            side_file.check_free(path)
    elif path.is_file():
        raise InputError(f"{path}: is a file, but {name} is saved as a folder")
    elif Path.cwd().is_relative_to(path.resolve()):
        raise InputError(f"{path}: is replaced as a whole, so run the command outside of it")
    adapter.check_destination(path)


def write(
    path: Path,
    adapter: Editable,
    state: Mapping[str, Section],
    header: Mapping[str, object],
    stamp: str | None = None,
) -> None:
    """Whenever this is interrupted, `path` has either the old weights and state or the new."""
    check_destination(adapter, path)
    if not isinstance(adapter, NativeFormat):
        from orthokeep.vision.models.saving import in_torch  # which imports torch

        tensorfile.write(path, {**in_torch.section_of(adapter, header), **state})
    elif not adapter.suffix:
        with replacing_folder(path) as folder:
            adapter.write_file(folder, stamp)
            side_file.write(folder, folder, state, header)
    else:
        replaces = path.exists()
        with replacing(path) as file:
            adapter.write_file(file, stamp)
            side_file.write(path, file, state, header, whole_name=adapter.shares_its_stem)
        if replaces:  # The former state can go now.
            side_file.write(path, path, state, header)


def remove(path: Path, adapter: Predictor) -> None:
    """A model of this kind that we wrote, with its state."""
    if isinstance(adapter, NativeFormat):
        if not adapter.suffix:
            return shutil.rmtree(path, ignore_errors=True)
        side_file.path_of(path, whole_name=adapter.shares_its_stem).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
