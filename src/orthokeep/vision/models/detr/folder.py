"""Reading and writing the folder of a transformers model, which may come from the hub."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from orthokeep.errors import InputError, about, extra, listing, warn
from orthokeep.io.files import fetched, read_text

_CONFIG = "config.json"
_PROCESSOR = "preprocessor_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_BACKBONE = "backbone_config"  # in which building a model notes things of its own
_OLDEST = 5, 27
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".safetensors", ".pt", ".pth", ".bin", ".onnx", ".json"}


def is_model_folder(path: Path) -> bool:
    """timm's folders have the same files, but name no `model_type`."""
    return (path / _CONFIG).is_file() and '"model_type"' in read_text(path / _CONFIG)


def is_hub_name(path: Path) -> bool:
    """Whether it reads as owner/name, and is nothing on this disk."""
    fits = _HUB_NAME.fullmatch(path.as_posix()) and path.suffix not in _FILE_SUFFIXES
    return bool(fits) and not path.exists()


def require_transformers(source: object) -> None:
    with about(source), extra("transformers"):
        installed = import_module("transformers").__version__
    if not _OLDEST <= tuple(map(int, installed.split(".")[:2])) < (_OLDEST[0] + 1,):
        raise InputError(
            f"{source}: needs transformers {_OLDEST[0]}.x from {_OLDEST[0]}.{_OLDEST[1]} on, not "
            f"{installed}; in orthokeep's folder, run: pip install '.[transformers]'"
        )


def read(path: Path, kinds: Collection[str]) -> tuple[Any, Any, dict[str, Any]]:
    """The model, its image processor and its config, if its `model_type` is one of `kinds`."""
    require_transformers(
        path if path.is_dir() else f"{path}: no such file or folder; as a hub's name"
    )
    from transformers import AutoModelForObjectDetection

    if (config := _file(path, _CONFIG)) is None:
        raise InputError(f"{path}: has no {_CONFIG}")
    kind = _checked_kind(path, config, kinds)
    if not _file(path, *_WEIGHTS) and not path.is_dir():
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
    model._apply(torch.clone)  # Windows will not rename a folder with a mapped file.
    return model, _processor(path, kind, _file(path, _PROCESSOR)), json.loads(config.read_bytes())


def beside(model: Any) -> tuple[Any, dict[str, Any] | None]:
    """The processor and the config of a model in Python, from where it was loaded."""
    source, processor, config = Path(model.name_or_path), None, None
    if model.name_or_path and (source.is_dir() or is_hub_name(source)):
        with suppress(InputError):
            processor, config = _file(source, _PROCESSOR), _file(source, _CONFIG)
    name = model.name_or_path or type(model).__name__
    given = json.loads(config.read_bytes()) if config else None
    return _processor(name, model.config.model_type, processor), given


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


def write(path: Path, model: Any, processor: Any, given: dict[str, Any] | None) -> None:
    try:
        with _quiet():
            model.save_pretrained(path)
            processor.save_pretrained(path)
            if given:
                (path / _CONFIG).write_text(
                    json.dumps(_in_the_form_of(given, model.config), indent=2)
                )
    except SafetensorError as error:  # its name for a full disk too
        raise OSError(str(error)) from error
    for weights in path.glob("*.safetensors"):  # which safetensors lets only their owner read
        shutil.copymode(path / _CONFIG, weights)


def _in_the_form_of(given: dict[str, Any], config: Any) -> dict[str, Any]:
    """With only what has changed since. An older transformers refuses what a newer one adds."""
    loaded = type(config).from_dict(deepcopy(given))
    before, now = (json.loads(one.to_json_string()) for one in (loaded, config))
    result = {key: value for key, value in given.items() if key in now or key not in before}
    result |= {k: value for k, value in now.items() if value != before.get(k) and k != _BACKBONE}
    same = {"num_labels": config.num_labels, "torch_dtype": "float32"}
    return result | {key: same[key] for key in same.keys() & given.keys()}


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


def _file(path: Path, *names: str) -> Path | None:
    """The first of these files that the model has. The hub's land together in one cached folder."""
    if path.is_dir():
        return next((fetched(path / name) for name in names if (path / name).is_file()), None)
    import huggingface_hub as hub
    from huggingface_hub import errors

    failure = None
    for name in names:
        try:
            with _quiet():
                return Path(hub.hf_hub_download(path.as_posix(), name))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the hub's client passes on the errors of several libraries
            known_to_lack = (
                hub.try_to_load_from_cache(path.as_posix(), name) is hub._CACHED_NO_EXIST
            )
            failure = failure if known_to_lack else error
    if failure is None:
        return None
    status = getattr(getattr(failure, "response", None), "status_code", None)
    cause = (
        "has no model of that name, or none for you"
        if status in (401, 403, 404)
        else "cannot be reached"
    )
    kind = type(failure).__name__
    raise InputError(
        f"{path}: no such file or folder, and the Hugging Face hub {cause} ({kind})"
    ) from failure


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
