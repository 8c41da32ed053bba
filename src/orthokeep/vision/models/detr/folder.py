"""Reading and writing the folder of a transformers model, which may come from the hub."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from orthokeep.errors import InputError, extra, listing, warn
from orthokeep.io.files import read_text

_CONFIG = "config.json"
_PROCESSOR = "preprocessor_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".safetensors", ".pt", ".pth", ".bin", ".onnx", ".json"}


def is_model_folder(path: Path) -> bool:
    """timm's folders have the same files, but name no `model_type`."""
    return (path / _CONFIG).is_file() and '"model_type"' in read_text(path / _CONFIG)


def is_hub_name(path: Path) -> bool:
    """Whether it reads as owner/name, and is nothing on this disk."""
    fits = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix not in _FILE_SUFFIXES
    return bool(fits) and not path.exists()


def read(path: Path, kinds: Collection[str]) -> tuple[Any, Any]:
    """The model and its image processor, if its `model_type` is one of `kinds`."""
    config = _file(path, _CONFIG)
    with extra("transformers"):
        from transformers import AutoModelForObjectDetection

    if config is None:
        raise InputError(f"{path}: has no {_CONFIG}")
    kind = _checked_kind(path, config, kinds)
    weights = next(filter(None, (_file(path, name) for name in _WEIGHTS)), None)
    if weights is None and not path.is_dir():
        raise InputError(f"{path}: has no {' or '.join(_WEIGHTS)}")
    with _loading(path):
        model, report = AutoModelForObjectDetection.from_pretrained(
            config.parent,
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that they are in the report
            output_loading_info=True,
        )
    if unfit := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
        raise InputError(f"{path}: its weights do not fit {_CONFIG}: {listing(sorted(unfit), 3)}")
    return model, _processor(path, kind, _file(path, _PROCESSOR))


def processor_for(model: Any) -> Any:
    """A model in Python has no image processor, but remembers where it was loaded from."""
    source, file = Path(model.name_or_path), None
    if model.name_or_path:
        with suppress(InputError):
            file = _file(source, _PROCESSOR) if source.is_dir() or is_hub_name(source) else None
    return _processor(model.name_or_path or type(model).__name__, model.config.model_type, file)


def check_destination(path: Path, kinds: Collection[str]) -> None:
    """Only a detector of one of these `kinds` may be written over."""
    if path.suffix in _FILE_SUFFIXES:
        raise InputError(f"{path}: this model is saved as a folder, not as a {path.suffix} file")
    if path.is_dir() and any(path.iterdir()):
        try:
            _checked_kind(path, path / _CONFIG, kinds)
        except InputError as error:
            raise InputError(
                f"{path}: holds other files than such a model's; give a new folder"
            ) from error


def write(path: Path, model: Any, processor: Any) -> None:
    try:
        with _quiet():
            model.save_pretrained(path)
            processor.save_pretrained(path)
    except SafetensorError as error:  # its name for a full disk too
        raise OSError(str(error)) from error
    for weights in path.glob("*.safetensors"):  # which safetensors lets only their owner read
        shutil.copymode(path / _CONFIG, weights)


def check_task(source: object, architecture: str, kind: str, kinds: Collection[str]) -> None:
    if kind not in kinds or not architecture.endswith("ForObjectDetection"):
        raise InputError(
            f"{source}: {architecture} is not supported; of the models of transformers, orthokeep "
            "takes DETR, RT-DETR and D-FINE for object detection"
        )


def _checked_kind(path: Path, file: Path, kinds: Collection[str]) -> str:
    try:
        config = json.loads(file.read_bytes())
        kind = str(config["model_type"])
        (architecture, *_) = config.get("architectures") or [f"{kind}ForObjectDetection"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path}: its {_CONFIG} is not that of a transformers model") from error
    check_task(path, str(architecture), kind, kinds)
    if config.get("auto_map"):
        raise InputError(f"{path}: needs code of its own (auto_map), which orthokeep never runs")
    return kind


def _processor(source: object, kind: str, file: Path | None) -> Any:
    from transformers import AutoImageProcessor, DetrImageProcessor, RTDetrImageProcessor

    if file is None:
        default = DetrImageProcessor() if kind == "detr" else RTDetrImageProcessor()
        warn(f"{source}: has no {_PROCESSOR}, so {type(default).__name__}'s defaults are used")
        return default
    with _loading(source):
        return AutoImageProcessor.from_pretrained(file.parent, trust_remote_code=False)


def _file(path: Path, name: str) -> Path | None:
    """A file of the model, if it has one. The hub's files land together in one cached folder."""
    if path.is_dir():
        return path / name if (path / name).is_file() else None
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        with _quiet():
            return Path(huggingface_hub.hf_hub_download(path.as_posix(), name))
    except Exception as error:  # the hub's client passes on the errors of several libraries
        absent = isinstance(error, RemoteEntryNotFoundError | LocalEntryNotFoundError)
        if absent and name != _CONFIG:
            return None
        raise InputError(
            f"{path}: no such file or folder, and no model of that name could be fetched from the "
            f"Hugging Face hub ({type(error).__name__})"
        ) from error


@contextmanager
def _loading(source: object) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # each reader below transformers has errors of its own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if "weights_only" in str(error):
            cause = "its weights are damaged, or hold code"
        raise InputError(f"{source}: cannot be loaded: {cause}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the library's progress bars and reports. What matters in them is checked here."""
    from huggingface_hub.utils import logging as hub_logging
    from transformers.utils import logging

    levels = {module: module.get_verbosity() for module in (logging, hub_logging)}
    bars = logging.is_progress_bar_enabled()
    for module in levels:
        module.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        for module, level in levels.items():
            module.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
