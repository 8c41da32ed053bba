"""The model file: a detector and its memory in one safetensors file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import BaseModel, Field, PositiveInt

from orthokeep import tensorfile
from orthokeep.errors import InputError, validating
from orthokeep.files import StrPath
from orthokeep.memory import memory as memories
from orthokeep.vision.backbones import make_backbone
from orthokeep.vision.detector import Detector
from orthokeep.vision.steps import Rates

_SECTION = "detector"
_VERSION = 1


class _Header(BaseModel):
    backbone: str
    classes: Annotated[list[str], Field(min_length=1)]
    image_size: PositiveInt
    threshold: Annotated[float, Field(ge=0, le=1)]
    rates: Rates | None = None


@dataclass(frozen=True)
class Model:
    detector: Detector
    memory: memories.Memory
    rates: Rates | None = None  # set by a comparison, to learn exactly as the paper does

    def save(self, path: StrPath) -> None:
        detector = self.detector
        header = _Header(
            backbone=detector.backbone.name,
            classes=detector.classes,
            image_size=detector.image_size,
            threshold=detector.threshold,
            rates=self.rates,
        )
        own = tensorfile.Section(_VERSION, header.model_dump(), detector.state_dict())
        tensorfile.write(Path(path), {_SECTION: own, **memories.sections_of(self.memory)})

    @classmethod
    def load(cls, path: StrPath, device: torch.device) -> "Model":
        detector, rates = _read(path)
        memory = memories.load(path)
        statistics, (classes, size) = (
            memories.statistics_in(memory),
            detector.classifier.weight.shape,
        )
        if statistics and (len(statistics.counts) != classes or statistics.size > size):
            raise InputError(f"{path}: damaged: its class statistics do not fit its classifier")
        return cls(detector.to(device), memory, rates)


def load_detector(path: StrPath, device: torch.device) -> Detector:
    return _read(path)[0].to(device)


def _read(path: StrPath) -> tuple[Detector, Rates | None]:
    section = tensorfile.read(Path(path), _SECTION, _VERSION)
    with validating(path):
        header = _Header.model_validate(section.header)
    try:
        backbone = make_backbone(header.backbone, download=False)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    detector = Detector(backbone, header.classes, header.image_size)
    detector.threshold = header.threshold
    try:
        detector.load_state_dict(section.tensors)
    except RuntimeError as error:
        raise InputError(f"{path}: damaged: its weights do not fit {header.backbone}") from error
    return detector, header.rates
