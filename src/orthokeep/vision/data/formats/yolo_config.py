"""Ultralytics' data.yaml, and the lists of class names that Darknet and labelling tools write."""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Annotated

import yaml
from pydantic import BaseModel, Field

from orthokeep.errors import InputError, validating
from orthokeep.io.files import LARGEST_SETTINGS, read_data
from orthokeep.vision.data.directories import files_in

SUFFIXES = {".yaml", ".yml"}
SPLITS = ("train", "val", "valid", "validation", "test")

_NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
_NULLS = ("", "~", "null", "Null", "NULL")


class Config(BaseModel):
    file: Path
    names: list[str] | dict[int, str] = []
    nc: Annotated[int, Field(ge=0, le=10**5)] = 0
    path: str = ""
    entries: dict[str, list[str]]  # for each split, its folders or its lists of images

    def base(self) -> Path:
        """The folder that `path` names, or that its end names here, and else the file's own.

        Ultralytics takes a relative one from the working folder, or from its folder of data sets.
        """
        folder, written = self.file.parent, PureWindowsPath(self.path).as_posix()
        starts = folder, folder.absolute().parent, folder / "datasets", Path()
        first = PureWindowsPath(next(iter(self.entries.values()), [""])[0]).as_posix()
        parts = [part for part in written.split("/")[1:] if part != ".."]
        places = [start / written for start in starts if self.path]
        places += [folder.joinpath(*parts[n:]) for n in range(len(parts))]
        return next((one for one in places if os.path.exists(one / first)), folder)  # noqa: PTH110

    def class_names(self) -> dict[int, str]:
        """Left out, they are in a list beside the file, or else numbered as Ultralytics does."""
        if self.names:
            return self.names if isinstance(self.names, dict) else dict(enumerate(self.names))
        for listed in _name_lists(self.file.parent):
            return _names_in(listed)
        if not self.nc:
            raise InputError(f"{self.file}: has neither names nor nc")
        return {index: f"class_{index}" for index in range(self.nc)}


def config_in(folder: Path) -> Config | None:
    paths = sorted(files_in(folder, SUFFIXES), key=lambda path: path.stem != "data")
    return next(filter(None, map(read_config, paths)), None)


def read_config(path: Path) -> Config | None:
    """None if it is some other YAML file."""
    try:  # BaseLoader keeps every scalar as text, so the classes `no` and `010` survive
        content = yaml.load(read_data(path, LARGEST_SETTINGS), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: broken YAML: {' '.join(str(error).split())}") from error
    pairs = content.items() if isinstance(content, dict) else ()
    given = {str(key).lower(): value for key, value in pairs if value not in _NULLS}
    if "names" not in given and not isinstance(given.get("train"), str | list):
        return None
    if "kpt_shape" in given:
        raise InputError(f"{path}: has keypoint labels; export boxes or polygons")
    entries = {key: given[key] for key in SPLITS if given.get(key)}
    entries = {key: [one] if isinstance(one, str) else one for key, one in entries.items()}
    with validating(path):
        return Config.model_validate(given | {"file": path, "entries": entries})


def names_near(folder: Path) -> tuple[Path, dict[int, str]]:
    """The file that names the classes, and the names."""
    for place in (folder, *folder.absolute().parents[:3]):
        if config := config_in(place):
            return config.file, config.class_names()
        for listed in _name_lists(place):
            return listed, _names_in(listed)
    raise no_names(folder)


def no_names(folder: Path) -> InputError:
    return InputError(
        f"{folder}: YOLO labels need a data.yaml or classes.txt that names the classes"
    )


def _name_lists(folder: Path) -> Iterator[Path]:
    usual = (base / name for base in (folder, folder / "labels") for name in _NAME_LISTS)
    yield from (path for path in usual if path.is_file())
    yield from files_in(folder, {".names"})


def _names_in(path: Path) -> dict[int, str]:
    return dict(enumerate(read_data(path).splitlines()))


def located(folder: Path, written: str, base: Path) -> Path | None:
    """Find a path that may begin with `../`, or with another machine's folders."""
    path = PureWindowsPath(written)
    parts = [part for part in path.parts if part not in ("..", path.anchor)]
    # Never shorten a path past the name of its split, or `test/images` would find all `images`.
    last = max(
        (i for i, part in enumerate(parts) if part.lower() in SPLITS), default=len(parts) - 1
    )
    tails = [start.joinpath(*parts[n:]) for start in (base, folder) for n in range(last + 1)]
    candidates = [*tails[:1], base / path.as_posix(), *tails[1:]]
    return next((one for one in candidates if os.path.exists(one)), None)  # noqa: PTH110
