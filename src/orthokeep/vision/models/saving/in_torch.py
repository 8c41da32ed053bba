"""Opening and writing a PyTorch model: from its library's file, or as a section of our own."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from orthokeep.arrays import all_to_numpy
from orthokeep.errors import InputError, about
from orthokeep.io import tensorfile
from orthokeep.io.files import restore_folder
from orthokeep.io.tensorfile import Section
from orthokeep.vision.models.protocols import Editable, Predictor
from orthokeep.vision.models.pytorch.adapter import Adapter, FromSection, load_weights
from orthokeep.vision.models.registry import families, family_of_file, ready
from orthokeep.vision.runtime import seeded

_VERSION = 1
_WEIGHTS = "weights"  # the section for a network that only its user's code can build


class _WeightsHeader(BaseModel):
    network: str
    classes: list[str]


@seeded(0)  # A network starts with random weights, which must not use the caller's numbers.
def read(path: Path, like: Predictor | None) -> tuple[Adapter, Mapping[str, object]]:
    restore_folder(path)
    if not tensorfile.is_one(path) and (reader := family_of_file(path)):
        foreign = reader.read_file(path)
        with about(path):
            return ready(foreign), {}
    names = tensorfile.section_names(path)
    stored = (
        one for one in families() if issubclass(one, FromSection) and one.file_section in names
    )
    versions = {version: one for one in stored for version in one.file_versions}
    if _WEIGHTS not in names and not versions:
        raise InputError(f"{path}: holds no orthokeep detector or classifier")
    newest = max(versions, default=_VERSION)
    section = tensorfile.read(path, versions[newest].file_section if versions else _WEIGHTS, newest)
    family = versions.get(section.version)
    with about(path):
        adapter = family.from_section(section) if family else _filled_copy(like, section)
        return ready(adapter), section.header


def section_of(adapter: Editable, header: Mapping[str, object]) -> dict[str, Section]:
    """The one that holds its weights, under its name."""
    plain = _WeightsHeader(network=adapter.network_summary()[0], classes=adapter.classes)
    name, version, own = _WEIGHTS, _VERSION, plain.model_dump()
    if isinstance(adapter, FromSection) and (built := adapter.file_header()):
        name, version, own = adapter.file_section, adapter.file_versions[-1], built
    return {name: Section(version, own | dict(header), all_to_numpy(adapter.stored_weights()))}


def _filled_copy(like: Predictor | None, section: Section) -> Adapter:
    header = _WeightsHeader.model_validate(section.header)
    if like is None:
        raise InputError(
            f"holds the weights of a {header.network} that only your own code can build; open it "
            "in Python, with load_model(path, like=model)"
        )
    adapter, known = Adapter.of(like).copy(), len(like.classes)
    if header.classes[known:]:
        adapter.add_classes(header.classes[known:])
    load_weights(adapter, section)
    adapter.name_outputs(header.classes)
    return adapter
