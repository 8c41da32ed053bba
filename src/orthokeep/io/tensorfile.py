"""The container of every stored format: safetensors, with versioned JSON in its metadata."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from orthokeep.arrays import Array, Named, all_to_numpy, bfloat16
from orthokeep.errors import InputError
from orthokeep.io.files import fetched, replacing

_PREFIX = "orthokeep."


@dataclass(frozen=True)
class Section:
    """One part of a file. A memory file has one; a model file has a detector's as well."""

    version: int
    header: dict[str, Any]
    tensors: Named = field(repr=False)


def write(path: Path, sections: Mapping[str, Section]) -> None:
    metadata = {
        _PREFIX + name: json.dumps(
            {"version": section.version, "crc32": _checksum(section), **section.header}
        )
        for name, section in sections.items()
    }
    tensors = {
        f"{name}/{key}": tensor
        for name, section in sections.items()
        for key, tensor in section.tensors.items()
    }
    for key, tensor in tensors.items():  # which reading would refuse
        if not np.isfinite(tensor).all():
            raise InputError(f"{path}: not written, since {key} is not finite")
    write_plain(path, tensors, metadata)


def write_plain(
    path: Path, tensors: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    arrays = {key: np.asarray(one, order="C") for key, one in all_to_numpy(tensors).items()}
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors would leave the file to its owner alone
        try:
            save_file(arrays, temporary, metadata)
        except SafetensorError as error:
            raise OSError(error) from error
        temporary.chmod(mode)


def read(path: Path, name: str, newest_version: int) -> Section:
    section = read_if_present(path, name, newest_version)
    if section is None:
        raise InputError(f"{path}: holds no orthokeep {name}")
    return section


def read_all(path: Path, newest_versions: Mapping[str, int]) -> dict[str, Section]:
    """Those of these sections that the file has."""
    found = ((name, read_if_present(path, name, one)) for name, one in newest_versions.items())
    return {name: section for name, section in found if section}


def is_one(path: Path) -> bool:
    """Whether a file begins as safetensors does, whatever its name: a length, and then JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(10)[7:] == b'\0{"'


def section_names(path: Path) -> set[str]:
    with _opened(path) as file:
        keys = file.metadata() or {}
        named = {key.removeprefix(_PREFIX) for key in keys if key.startswith(_PREFIX)}
        return named | {key.partition("/")[0] for key in file.keys() if "/" in key}  # noqa: SIM118


def read_plain(path: Path) -> Named:
    """All the tensors of a file that another program wrote."""
    with _opened(path) as file:
        return {key: _tensor(file, key) for key in list(file.keys())}


def require_safe_unpickling(path: Path) -> None:
    """Before `torch.load`, whose `weights_only` could be got round until torch 2.6."""
    import torch

    if not hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        raise InputError(
            f"{path}: a {path.suffix} file can be read safely only with torch 2.6 or later"
        )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not fetched(path).is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path}: cut off, damaged or not safetensors ({error})") from error


def _tensor(file: Any, key: str) -> Any:
    if file.get_slice(key).get_dtype() == "BF16":
        bfloat16()
    return file.get_tensor(key)


def read_if_present(path: Path, name: str, newest_version: int) -> Section | None:
    with _opened(path) as file:
        header = json.loads((file.metadata() or {}).get(_PREFIX + name, "null"))
        keys = file.keys()
        tensors = {
            key.removeprefix(f"{name}/"): _tensor(file, key)
            for key in keys
            if key.startswith(f"{name}/")
        }
    if not isinstance(header, dict):
        if tensors:
            raise InputError(f"{path}: damaged: its {name} has no header")
        return None
    version, checksum = header.pop("version", None), header.pop("crc32", None)
    if version not in range(1, newest_version + 1):
        raise InputError(
            f"{path}: has {name} format version {version}, and this orthokeep reads up to "
            f"version {newest_version}; upgrade orthokeep"
        )
    for key, tensor in tensors.items():
        if not np.isfinite(tensor).all():
            raise InputError(f"{path}: damaged: {key} is not finite")
    section = Section(version, header, tensors)
    if checksum not in (None, _checksum(section)):  # it is optional
        raise InputError(f"{path}: damaged: the checksum of its {name} is wrong")
    return section


def _checksum(section: Section) -> int:
    """It covers the header, each tensor's type by torch's name for it, and the bytes."""
    names = sorted(section.tensors)
    forms = [
        (name, f"torch.{(one := section.tensors[name]).dtype}", [*one.shape]) for name in names
    ]
    checksum = zlib.crc32(json.dumps([section.header, forms], sort_keys=True).encode())
    for name in names:
        checksum = zlib.crc32(section.tensors[name].tobytes(), checksum)
    return checksum
