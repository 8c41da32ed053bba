"""Reading an Ultralytics `.pt` as data, without running anything that it names.

The file is a pickle of whole Python objects. An allow-list of the real classes would not be enough,
because a pickle may call them, and `DetectionModel` passes a string from its arguments to `eval`.
So every allowed name is bound to a stand-in that only records what it is given.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch

from orthokeep.errors import InputError, listing
from orthokeep.io.tensorfile import require_safe_unpickling

_ALLOWED = (
    "ultralytics.",
    "torch.nn.modules.",
    "torchvision.transforms.",
    "pathlib.",
    "types.SimpleNamespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "builtins.getattr",  # A fused layer holds one of its own methods.
    "dill._dill._load_type",  # Ultralytics 8.2 saves with dill wherever that is installed.
)
_YOLOV5 = "models.yolo."
_DILLS_CODE = b"dill._dill\n_create_"
_TRANSFORMS = "augmentations"  # an argument of training, which may hold objects of any library


class Record:
    """Stands in for an object. It has that object's attributes, and the name of its class."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


def starts_like_a_pickle(path: Path) -> bool:
    """Or like PyTorch's archive of one. Our own files were once allowed to be named `.pt` too."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        return False
    return start.startswith((b"PK\x03\x04", b"\x80\x02")) and not start.endswith(b"\0\0\0{")


def unpickle(path: Path) -> Any:
    """The file's tensors and plain values, with a `Record` in place of every other object."""
    require_safe_unpickling(path)
    names: list[str] = []
    try:
        with _own_allow_list():
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            _check_kind(names, path)
            torch.serialization.add_safe_globals([(_stand_in(name), name) for name in names])
            content = torch.load(path, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except Exception as error:  # Damage can make the unpickler raise nearly anything.
        _check_code(names, path)
        raise InputError(f"{path}: damaged, or not an Ultralytics checkpoint") from error
    if not _has_transforms(content):
        _check_code(names, path)
    return content


def _has_transforms(content: Any) -> bool:
    """Among the arguments of its training, which the file and each model in it may hold."""
    if isinstance(content, Record):
        content = vars(content)
    if not isinstance(content, dict):
        return False
    holders = (content.get(key) for key in ("train_args", "args", "model", "ema"))
    return bool(content.get(_TRANSFORMS)) or any(map(_has_transforms, holders))


def plain(value: Any) -> Any:
    """A copy with nothing but Python's own values. A path becomes text, and other objects None."""
    if isinstance(value, dict):
        kept = (key for key in value if isinstance(key, str | int) and key != _TRANSFORMS)
        return {key: plain(value[key]) for key in kept}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Record) and type(value).__name__.endswith("Path"):
        value = Path(*map(str, value.arguments))
    if isinstance(value, Path):
        return str(value)
    return value if isinstance(value, str | int | float) else None


def _check_kind(names: list[str], path: Path) -> None:
    if any(name.startswith(_YOLOV5) for name in names):
        raise InputError(
            f"{path}: is from the YOLOv5 or YOLOv7 repository; only the ultralytics package's "
            "models are supported, of which YOLOv5u is one"
        )
    if any(name.startswith("__torch__.") for name in names):
        raise InputError(f"{path}: is a TorchScript export; give the .pt that it was made from")


def _check_code(names: list[str], path: Path) -> None:
    with suppress(BadZipFile, OSError), ZipFile(path) as archive:
        pickles = (archive.read(one) for one in archive.namelist() if one.endswith("/data.pkl"))
        if any(_DILLS_CODE in one for one in pickles):
            raise InputError(
                f"{path}: refused, since dill has stored code in it. It is not damaged: if you "
                "trust it, open it with a current Ultralytics, and save it again"
            )
    if foreign := sorted(name for name in names if not name.startswith(_ALLOWED)):
        raise InputError(
            f"{path}: refused, since it names code that is no part of an Ultralytics detector: "
            f"{listing(foreign, 3)}"
        )


def _stand_in(name: str) -> Callable[..., Any]:
    if name == "dill._dill._load_type":
        return lambda kind: {"set": set}[kind]
    return type(name.rpartition(".")[2], (Record,), {})


@contextmanager
def _own_allow_list() -> Iterator[None]:
    """PyTorch has one list for the process, where others may have put the real classes."""
    theirs = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        yield
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(theirs)
