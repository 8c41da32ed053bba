"""The folder that timm's `save_for_hf` writes."""

import json
from pathlib import Path

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from orthokeep.arrays import all_to_torch
from orthokeep.errors import InputError, validating
from orthokeep.io import tensorfile
from orthokeep.io.files import read_text
from orthokeep.vision.models.classifier.preprocessing import Preprocessing

CONFIG = "config.json"
_SHOWN_BY_WEIGHTS = ("num_classes", "in_chans", "img_size")


class Config(BaseModel):
    architecture: str
    num_classes: PositiveInt
    label_names: list[str] | None = None
    pretrained_cfg: Preprocessing
    model_args: dict[str, object] = {}

    def check_arguments(self, stock: nn.Module) -> None:
        """Our file holds only the architecture's name, from which it must be built again."""
        for key, value in self.model_args.items():
            own = getattr(stock, key, None)
            if key not in _SHOWN_BY_WEIGHTS and value != getattr(own, "pool_type", own):
                raise InputError(f"model_args sets {key}; load it in Python, and use add_classes")


def is_one(folder: Path) -> bool:
    """transformers' folders have the same files, and name a `model_type`."""
    if not (folder / CONFIG).is_file():
        return False
    try:
        return "model_type" not in json.loads(read_text(folder / CONFIG))
    except (json.JSONDecodeError, TypeError):
        return True  # and reading it says what is wrong


def read(folder: Path) -> tuple[Config, dict[str, Tensor]]:
    text = read_text(folder / CONFIG)
    with validating(folder / CONFIG):
        config = Config.model_validate_json(text)
    safe, pickled = folder / "model.safetensors", folder / "pytorch_model.bin"
    if safe.exists() or not pickled.exists():
        return config, all_to_torch(tensorfile.read_plain(safe))
    tensorfile.require_safe_unpickling(pickled)
    try:
        return config, dict(torch.load(pickled, "cpu", weights_only=True))
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(f"{pickled}: its weights are damaged, or hold code") from error
