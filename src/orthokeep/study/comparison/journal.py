"""A folder of finished work, so that an interrupted run can go on from where it was."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from orthokeep.errors import InputError
from orthokeep.io.files import read_text, write_text

T = TypeVar("T")

_VERSION = 1


class Journal:
    def __init__(self, folder: Path, setup: Mapping[str, object]) -> None:
        """`setup` is all that the work depends on. Work done under another is refused."""
        self.folder = folder
        setup = {"version": _VERSION, **setup}
        earlier = self.once("setup", lambda: setup)
        if changed := [key for key in setup if earlier.get(key) != setup[key]]:
            raise InputError(
                f"{folder}: holds work with another {changed[0]}; remove it or use another folder"
            )

    def has(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def once(self, name: str, work: Callable[[], T]) -> T:
        """What `work` returns, or returned before. It must be JSON."""
        path = self.folder / f"{name}.json"
        if not self.has(name):
            write_text(path, json.dumps(work()))
        try:
            return json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}: damaged; remove it, and that work is done again") from error
