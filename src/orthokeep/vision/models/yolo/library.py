"""Importing Ultralytics, which only a user's own YOLO needs."""

import os
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from types import ModuleType
from unittest.mock import patch

from PIL import Image

from orthokeep.errors import InputError, extra

# Ultralytics reads these once, as it is imported. Offline, it sends no analytics or crash reports.
_QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
_OLDEST = (8, 4, 190)  # Earlier releases build other layers from the same yaml.


@cache
def networks() -> ModuleType:
    """The module that builds Ultralytics' networks, with telemetry and self-installing off.

    Its settings file is left alone, and its log goes to standard error, away from our results.
    It also wraps Pillow's `open` to install a decoder for any unreadable file, which is undone.
    """
    with (
        extra("yolo"),
        patch.dict(os.environ, _QUIET),
        patch.object(Image, "open", Image.open),
        redirect_stdout(sys.stderr),
    ):
        installed = import_module("ultralytics").__version__
        if tuple(map(int, installed.split(".")[:3])) < _OLDEST:
            raise InputError(
                f"ultralytics {installed} is too old to rebuild a model; in orthokeep's folder, "
                "run: pip install '.[yolo]'"
            )
        return import_module("ultralytics.nn.tasks")
