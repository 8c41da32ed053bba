"""Following a model's file, which `serve`, `--watch` or any lesson may replace."""

import time
from pathlib import Path

from orthokeep.errors import InputError, warn
from orthokeep.vision.models.model import Model

_PAUSE = 1.0  # seconds between two looks


def version_of(path: Path) -> tuple[int, int] | None:
    """It changes whenever the model is written. None if there is none at the moment."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class ModelFile:
    """Make it before the model is opened, so that no change is missed."""

    def __init__(self, path: Path, device: str | None) -> None:
        self._path, self._device, self._version, self._due = path, device, version_of(path), 0.0

    def replaced(self, present: Model) -> Model | None:
        """The new model, once. One that cannot take the `present` one's place is passed over."""
        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + _PAUSE
        if (version := version_of(self._path)) in (None, self._version):
            return None
        self._version = version
        try:
            model = Model.load(self._path, self._device, with_memory=False)
            if model.adapter.traits.has_boxes != present.adapter.traits.has_boxes:
                raise InputError(f"{self._path}: is now another kind of model")
        except (InputError, OSError) as error:
            warn(f"going on with the earlier model: {error}")
            return None
        warn(f"{self._path}: was replaced at {time.strftime('%H:%M:%S')}, and is taken up")
        return model
