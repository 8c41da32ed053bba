"""Where a model's weights and our state are stored.

Our own file holds both. A model whose library has a format of its own keeps that format, and our
state is in a `side_file`.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from orthokeep.arrays import all_to_numpy
from orthokeep.errors import InputError, about, has_torch
from orthokeep.io import tensorfile
from orthokeep.io.files import check_writable, replacing, replacing_folder, restore_folder
from orthokeep.io.tensorfile import Section
from orthokeep.vision.families import exported
from orthokeep.vision.families.base import BaseAdapter, digest_of
from orthokeep.vision.families.registry import families, family_of_file, ready
from orthokeep.vision.families.traits import FOLDER
from orthokeep.vision.models import side_file
from orthokeep.vision.models.side_file import State
from orthokeep.vision.seeding import seeded

if TYPE_CHECKING:
    from orthokeep.vision.families.adapter import Adapter

_VERSION = 1
_WEIGHTS = "weights"  # the section for a network that only its user's code can build


class _WeightsHeader(BaseModel):
    network: str
    classes: list[str]


def read_adapter(
    path: Path, like: BaseAdapter | None = None
) -> tuple[BaseAdapter, Mapping[str, object]]:
    """And the header of its section. `like` supplies a network that the file cannot build."""
    if exported.is_one(path):
        return exported.read(path), {}
    if not has_torch():
        raise InputError(
            f"{path}: only ONNX models open without PyTorch; run `orthokeep export --learnable` "
            "on a machine that has the full orthokeep"
        )
    families()  # which imports torch
    with seeded(
        0
    ):  # A network starts with random weights, which must not use the caller's numbers.
        return _read_in_torch(path, like)


def _read_in_torch(
    path: Path, like: BaseAdapter | None
) -> tuple[BaseAdapter, Mapping[str, object]]:
    restore_folder(path)
    if not tensorfile.is_one(path) and (family := family_of_file(path)):
        adapter = family.read_file(path)
        with about(path):
            return ready(adapter), {}
    names = tensorfile.section_names(path)
    versions = {one.file_version: one for one in families() if one.file_section in names}
    if _WEIGHTS not in names and not versions:
        raise InputError(f"{path}: holds no orthokeep detector or classifier")
    newest = max(versions, default=_VERSION)
    name = versions[newest].file_section if versions else None
    section = tensorfile.read(path, name or _WEIGHTS, newest)
    family = versions.get(section.version)
    with about(path):
        adapter = family.from_section(section) if family else _filled_copy(like, section)
        return ready(adapter), section.header


def _filled_copy(like: BaseAdapter | None, section: Section) -> "Adapter":
    header = _WeightsHeader.model_validate(section.header)
    if like is None:
        raise InputError(
            f"holds the weights of a {header.network} that only your own code can build; open it "
            "in Python, with load_model(path, like=model)"
        )
    adapter, known = like.in_torch().copy(), len(like.classes)
    if header.classes[known:]:
        adapter.add_classes(header.classes[known:])
    adapter.load_section(section)
    adapter.name_outputs(header.classes)
    return adapter


def state_of(path: Path, adapter: BaseAdapter) -> State | None:
    """Ours for the model at `path`, if it has any."""
    if not adapter.traits.saved_as:
        return State(path) if path.is_file() else None
    if not (state := side_file.find(path)) and adapter.stamp:
        raise side_file.StaleStateError(
            f"{path}: has had a lesson, but {side_file.path_of(path)} with its memory and history "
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


def fingerprint(adapter: BaseAdapter) -> int:
    """64 bits that tell a model's weights from others, also where it has no file."""
    return int.from_bytes(digest_of(adapter.weights())[:8], "little", signed=True)


def file_name(adapter: BaseAdapter, stem: str) -> str:
    """A name under which this kind of model can be saved."""
    return stem + (adapter.traits.saved_as or ".safetensors").removesuffix(FOLDER)


def check_destination(adapter: BaseAdapter, path: Path) -> None:
    """Refuse a place that does not suit this kind of model, before the work that fills it."""
    suffix, name = adapter.traits.saved_as, adapter.network_summary()[0]
    if not suffix:
        check_replaceable(path)
    elif suffix != FOLDER:
        check_writable(path)
        if path.suffix != suffix:
            raise InputError(f"{path}: {name} is saved as a {suffix} file; give such a name")
        side_file.check_free(path)
    elif path.is_file():
        raise InputError(f"{path}: is a file, but {name} is saved as a folder")
    elif Path.cwd().is_relative_to(path.resolve()):
        raise InputError(f"{path}: is replaced as a whole, so run the command outside of it")
    adapter.check_destination(path)


def write(
    path: Path,
    adapter: BaseAdapter,
    state: Mapping[str, Section],
    header: Mapping[str, object],
    stamp: str | None = None,
) -> None:
    """Whenever this is interrupted, `path` has either the old weights and state or the new."""
    check_destination(adapter, path)
    if not adapter.traits.saved_as:
        network = adapter.in_torch()
        name, own = network.file_section, network.file_header()
        if name is None or own is None:
            plain = _WeightsHeader(network=adapter.network_summary()[0], classes=adapter.classes)
            name, own = _WEIGHTS, plain.model_dump()
        section = Section(
            network.file_version, own | dict(header), all_to_numpy(network.file_tensors())
        )
        tensorfile.write(path, {name: section, **state})
    elif adapter.traits.saved_as == FOLDER:
        with replacing_folder(path) as folder:
            adapter.write_file(folder, stamp)
            side_file.write(folder, folder, state, header)
    else:
        replaces = path.exists()
        with replacing(path) as file:
            adapter.write_file(file, stamp)
            side_file.write(path, file, state, header)
        if replaces:  # The former state can go now.
            side_file.write(path, path, state, header)


def remove(path: Path, adapter: BaseAdapter) -> None:
    """A model of this kind that we wrote, with its state."""
    if adapter.traits.saved_as == FOLDER:
        return shutil.rmtree(path, ignore_errors=True)
    if adapter.traits.saved_as:
        side_file.path_of(path).unlink(missing_ok=True)
    path.unlink(missing_ok=True)
