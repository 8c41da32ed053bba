"""The models that `train --quick` makes for a scenario, each trained once and then kept."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from orthokeep.vision.data import Sample
from orthokeep.vision.devices import choose_device
from orthokeep.vision.learning.memory import make_memory
from orthokeep.vision.learning.memory import memory_settings
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime import seeded
from orthokeep.vision.learning.training.pipeline import Recipe


def trained(
    path: Path, samples: Sequence[Sample], validation: Sequence[Sample], *, with_memory: bool = True
) -> Model:
    device = choose_device(None)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".training")), seeded(0):
        if not path.exists():
            recipe = Recipe(None, None, 0, device, quick=True)
            adapter, statistics, _ = recipe.train(samples, validation)
            model, settings = Model(adapter), memory_settings("auto", None)
            if with_memory:
                memory = make_memory(adapter, samples, settings, statistics=statistics)
                model = Model(adapter, memory)
            model.save(path)
    return Model.load(path, device)
