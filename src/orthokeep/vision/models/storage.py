"""Where a model's weights and our state are stored.

Our own file holds both. A model whose library has a format of its own keeps that format, and our
state is a second file, beside it or in its folder. That file names the weights that it belongs to
by their SHA-256 digest.
"""

import shutil
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from orthokeep.arrays import all_to_numpy
from orthokeep.errors import InputError, about, has_torch
from orthokeep.io import tensorfile
from orthokeep.io.files import (
    check_writable,
    replacing,
    replacing_folder,
    restore_folder,
    sync_folder,
)
from orthokeep.io.tensorfile import Section
from orthokeep.vision.families import exported
from orthokeep.vision.families.base import BaseAdapter, digest_of
from orthokeep.vision.families.registry import families, family_of_file, ready
from orthokeep.vision.families.traits import FOLDER
from orthokeep.vision.seeding import seeded

if TYPE_CHECKING:
    from orthokeep.vision.families.adapter import Adapter

_VERSION = 1  # of each section that is named here
_WEIGHTS = "weights"  # the section for a network that only its user's code can build
_OWNER = "owner"
_STATE = "orthokeep.safetensors"


class StaleStateError(InputError):
    """The weights have changed since our state was written beside them."""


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


def state_of(path: Path, adapter: BaseAdapter) -> Path | None:
    """The file that holds our state for the model at `path`, if there is any."""
    if not adapter.traits.saved_as:
        return path if path.is_file() else None
    state = _state_path(path, adapter)
    if not (found := [one for one in (_staged(state), state) if one.is_file()]):
        return None
    digest = weights_digest(path)
    for one in found:
        if tensorfile.read(one, _OWNER, _VERSION).header.get("sha256") == digest:
            return one
    if state not in found:
        return None
    raise StaleStateError(
        f"{state}: was made for other weights than {path} has now; remove it, or make it again "
        "with `orthokeep remember`"
    )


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


def fingerprint(adapter: BaseAdapter) -> int:
    """64 bits that tell a model's weights from others, also where it has no file."""
    return int.from_bytes(digest_of(adapter.weights())[:8], "little", signed=True)


def file_name(adapter: BaseAdapter, stem: str) -> str:
    """A name under which this kind of model can be saved."""
    return stem + (adapter.traits.saved_as or ".safetensors").removesuffix(FOLDER)


def check_destination(adapter: BaseAdapter, path: Path) -> None:
    """Refuse a place that does not suit this kind of model, before the work that fills it."""
    suffix, name = adapter.traits.saved_as, adapter.network_summary()[0]
    if suffix != FOLDER:
        check_writable(path)
        if suffix and path.suffix != suffix:
            raise InputError(f"{path}: {name} is saved as a {suffix} file; give such a name")
    elif path.is_file():
        raise InputError(f"{path}: is a file, but {name} is saved as a folder")
    elif Path.cwd().is_relative_to(path.resolve()):
        raise InputError(f"{path}: is replaced as a whole, so run the command outside of it")
    adapter.check_destination(path)


def write(
    path: Path, adapter: BaseAdapter, state: Mapping[str, Section], header: Mapping[str, object]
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
        return tensorfile.write(path, {name: section, **state})
    if adapter.traits.saved_as == FOLDER:
        with replacing_folder(path) as folder:
            adapter.write_file(folder)
            _write_state(folder / _STATE, folder, state, header)
        return None
    final = _state_path(path, adapter)
    with replacing(path) as file:
        adapter.write_file(file)
        _write_state(_staged(final), file, state, header)
    _staged(final).replace(final)
    sync_folder(final.parent)
    return None


def write_beside(path: Path, adapter: BaseAdapter, state: Mapping[str, Section]) -> None:
    """Only our state, for another library's model whose own file stays as it is."""
    _write_state(final := _state_path(path, adapter), path, state, {})
    _staged(final).unlink(missing_ok=True)


def remove(path: Path, adapter: BaseAdapter) -> None:
    """A model of this kind that we wrote, with its state."""
    if adapter.traits.saved_as == FOLDER:
        return shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)
    if adapter.traits.saved_as:
        _state_path(path, adapter).unlink(missing_ok=True)


def _write_state(
    path: Path, weights: Path, state: Mapping[str, Section], header: Mapping[str, object]
) -> None:
    owner = Section(_VERSION, {"sha256": weights_digest(weights), **header}, {})
    tensorfile.write(path, {_OWNER: owner, **state})


def state_header(state: Path) -> Mapping[str, object]:
    """What `write` was given as its header, for another library's model."""
    return tensorfile.read(state, _OWNER, _VERSION).header


def _state_path(path: Path, adapter: BaseAdapter) -> Path:
    return path / _STATE if adapter.traits.saved_as == FOLDER else path.with_suffix(f".{_STATE}")


def _staged(state: Path) -> Path:
    """Where the next state waits until its weights are in place."""
    return state.with_name(f".{state.name}.next")
