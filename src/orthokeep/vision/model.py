"""The model file: a detector or a classifier, and its memory, in one safetensors file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from orthokeep.core.memory import memory as memories
from orthokeep.errors import InputError, validating
from orthokeep.io import tensorfile
from orthokeep.io.files import StrPath, read_text
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.adapter import Adapter, Solvable
from orthokeep.vision.families.classifier.classifier import Classifier, Preparation, timm_classifier
from orthokeep.vision.families.detector.backbones import make_backbone
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.lesson.steps import Rates
from orthokeep.vision.lesson.watch_record import SECTION as WATCHED
from orthokeep.vision.lesson.watch_record import Watched

_DETECTOR, _CLASSIFIER = "detector", "classifier"  # sections, of which a file has one
_VERSION = 1
_SHOWN_BY_WEIGHTS = ("num_classes", "in_chans", "img_size")


class Header(BaseModel):
    backbone: str
    classes: Annotated[list[str], Field(min_length=1)]
    rates: Rates | None = None


class _DetectorHeader(Header):
    image_size: PositiveInt
    threshold: Annotated[float, Field(ge=0, le=1)]


class _ClassifierHeader(Header):
    preparation: Preparation

    @property
    def image_size(self) -> int:
        return max(self.preparation.input_size)


class _TimmConfig(BaseModel):
    architecture: str
    num_classes: PositiveInt
    label_names: list[str] | None = None
    pretrained_cfg: Preparation
    model_args: dict[str, object] = {}


@dataclass(frozen=True)
class Model:
    detector: Adapter
    memory: memories.Memory
    rates: Rates | None = None  # set by a comparison, to learn exactly as the paper does
    watched: Watched | None = None

    def header(self) -> _DetectorHeader | _ClassifierHeader:
        own, shared = self.detector, {"classes": self.detector.classes, "rates": self.rates}
        if isinstance(own, Classifier):
            return _ClassifierHeader.model_validate(
                shared | {"backbone": own.name, "preparation": own.transform}
            )
        assert isinstance(own, Detector)
        sizes = {"image_size": own.image_size, "threshold": own.threshold}
        return _DetectorHeader.model_validate(shared | sizes | {"backbone": own.backbone.name})

    def save(self, path: StrPath) -> None:
        name = _CLASSIFIER if isinstance(self.detector, Classifier) else _DETECTOR
        weights = self.detector.model.state_dict()
        own = tensorfile.Section(_VERSION, self.header().model_dump(), weights)
        record = {WATCHED: self.watched.section()} if self.watched else {}
        tensorfile.write(Path(path), {name: own, **memories.sections_of(self.memory), **record})

    @classmethod
    def load(cls, path: StrPath, device: torch.device) -> "Model":
        detector, rates = _read(Path(path))
        memory = memories.load(path)
        statistics, (classes, size) = (
            memories.statistics_in(memory),
            detector._naming_layer.weight.shape,
        )
        if statistics and (len(statistics.counts) != classes or statistics.size > size):
            raise InputError(f"{path}: damaged: its class statistics do not fit its classifier")
        detector.model.to(device)
        return cls(detector, memory, rates, Watched.read(Path(path)))


def load_detector(path: StrPath, device: torch.device) -> Solvable:
    """Without the memory. `path` may also be a folder that timm's `save_for_hf` wrote."""
    path = Path(path)
    detector = _read_timm(path) if (path / "config.json").is_file() else _read(path)[0]
    detector.model.to(device)
    return detector


@seeded(0)  # the first weights are random, and must not use up the caller's random numbers
def _read(path: Path) -> tuple[Solvable, Rates | None]:
    if section := tensorfile.read_if_present(path, _CLASSIFIER, _VERSION):
        with _about(path):
            own = _ClassifierHeader.model_validate(section.header)
            return _classifier(own, section.tensors), own.rates
    section = tensorfile.read(path, _DETECTOR, _VERSION)
    with _about(path):
        header = _DetectorHeader.model_validate(section.header)
        backbone = make_backbone(header.backbone, download=False)
        detector = Detector(backbone, header.classes, header.image_size)
        detector.threshold = header.threshold
        _fill(detector, section.tensors, header)
    return detector, header.rates


@seeded(0)
def _read_timm(folder: Path) -> Classifier:
    weights = tensorfile.read_plain(folder / "model.safetensors")
    text = read_text(folder / "config.json")
    with _about(folder / "config.json"):
        config = _TimmConfig.model_validate_json(text)
        names = config.label_names or [str(index) for index in range(config.num_classes)]
        header = _ClassifierHeader(
            backbone=config.architecture, classes=names, preparation=config.pretrained_cfg
        )
        classifier = _classifier(header, weights)
        # A model file holds only the architecture's name, from which it must be built again.
        for key, value in config.model_args.items():
            if key not in _SHOWN_BY_WEIGHTS and value != _setting(classifier.model, key):
                raise InputError(f"model_args sets {key}; load it in Python, and use add_classes")
        return classifier


def _setting(model: torch.nn.Module, key: str) -> object:
    value = getattr(model, key, None)
    return getattr(value, "pool_type", value)


def _classifier(header: _ClassifierHeader, weights: Mapping[str, Tensor]) -> Classifier:
    classifier = timm_classifier(
        header.backbone, header.classes, download=False, preparation=header.preparation
    )
    _fill(classifier, weights, header)
    return classifier


def _fill(adapter: Adapter, weights: Mapping[str, Tensor], header: Header) -> None:
    try:
        adapter.model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"damaged: its weights do not fit {header.backbone}") from error


@contextmanager
def _about(path: Path) -> Iterator[None]:
    with validating(path):
        try:
            yield
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
