"""The models that `train` makes for a scenario, each trained once and then kept."""

from collections.abc import Sequence
from pathlib import Path

import torch

from orthokeep.vision.data import Sample
from orthokeep.vision.defaults import BACKBONE
from orthokeep.vision.devices import seeded
from orthokeep.vision.models.memory import make_memory, memory_settings
from orthokeep.vision.models.model import Model
from orthokeep.vision.training.pipeline import Recipe

CPU = torch.device("cpu")


def trained(
    path: Path,
    samples: Sequence[Sample],
    validation: Sequence[Sample],
    seed: int,
    *,
    with_memory: bool = True,
) -> Model:
    if not path.exists():
        with seeded(seed):
            adapter, statistics, _ = Recipe(BACKBONE, None, seed, CPU).train(samples, validation)
            model, settings = Model(adapter), memory_settings("auto", None)
            if with_memory:
                memory = make_memory(adapter, samples, settings, statistics=statistics)
                model = Model(adapter, memory)
        model.save(path)
    return Model.load(path, CPU)
