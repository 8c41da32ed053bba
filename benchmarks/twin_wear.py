"""The neural model of a magnetic sorter that follows its wear, in examples/twin/wear.toml.

    python benchmarks/twin_wear.py

The error is the root mean square in each material's kg/s at the metal exit, against what the
simulator gives on average. The baselines get the same residuals, and are tuned on another seed.
"""

import runpy
import shutil
from copy import deepcopy
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from common import SEEDS, print_table, spread
from safetensors.torch import save_file

from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator import curves
from orthokeep.plant.simulator.items import Item
from orthokeep.twin.run.run import operate
from orthokeep.twin.run.sources import Simulated
from orthokeep.twin import Twin
from orthokeep.twin.learning import model_update
from orthokeep.twin.learning.refitting import refitted

EXAMPLES = Path(__file__).parents[1] / "examples" / "twin"
LAYOUT = read_layout(EXAMPLES / "wear.toml")
RANGES = {"changed": (0.75, 1.0), "the others": (0.05, 0.6), "between": (0.6, 0.7)}
TUNING_SEED = 100


def last_lesson(seed: int) -> tuple:
    """The arguments of the twin's last call of `refitted`."""
    example, calls = runpy.run_path(str(EXAMPLES / "magnet.py")), []
    torch.manual_seed(seed)
    weights = example["trained"](*example["logged"](1000 + seed)).state_dict()

    def noted(*arguments):
        calls.append(deepcopy(arguments))
        return refitted(*arguments)

    with TemporaryDirectory() as folder, patch.object(model_update, "refitted", noted):
        save_file(weights, Path(folder, "magnet.safetensors"))
        shutil.copy(EXAMPLES / "magnet.py", folder)
        layout = read_layout(shutil.copy(LAYOUT.path, folder))
        for statuses in operate(layout, Twin(layout), Simulated(layout, seed), layout.twin.seconds):
            for status in statuses.values():
                for event in status.events:
                    print(f"seed {seed}, {status.period * layout.twin.step} s: {event.text}")
    return calls[-1]


def errors(model, flows: torch.Tensor) -> np.ndarray:
    rng, magnet, found = np.random.default_rng(0), LAYOUT.nodes["magnet"], []
    items = [[Item.draw(*named, rng) for _ in range(20)] for named in LAYOUT.materials.items()]

    def share(own: list[Item], field: float, load: float) -> float:
        field *= 1 - magnet.wear.loses * (field > magnet.wear.above)
        chances = [curves.magnet(one.material.magnetic, one.mass, field, load)[0] for one in own]
        return np.average(chances, weights=[one.mass for one in own])

    for low, high in RANGES.values():
        fields = torch.tensor(rng.uniform(low, high, len(flows)))
        loads = flows.sum(1) / magnet.capacity
        true = [
            [share(own, *at) for own in items] for at in torch.stack([fields, loads], 1).tolist()
        ]
        said = model(flows, {"field": fields}, None)[:, 0]
        found.append(float(((said - torch.tensor(true)) * flows).square().mean().sqrt()))
    return np.array(found)


def changes(lesson: tuple, **settings) -> np.ndarray:
    """In per cent, for each range."""
    flows = torch.stack([one.flows for one in lesson[1][:200]])
    return 100 * (errors(refitted(*lesson, **settings), flows) / errors(lesson[0], flows) - 1)


def tuned(lesson: tuple, method: str | None) -> dict:
    """The least harm to the other ranges, of the settings that come nearest to the target."""

    def cost(settings: dict) -> tuple[float, float]:
        changed, others, _ = changes(lesson, **settings)
        return max(changed, -80), others

    grid = product((0.003, 0.01, 0.03), (0.01, 0.1, 1.0) if method else (1.0,))
    return min(({"method": method, "rate": r, "damping": d} for r, d in grid), key=cost)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tuning, *lessons = map(last_lesson, (TUNING_SEED, *SEEDS))
    methods = {"`neig`": {}, "`fisher`": tuned(tuning, "fisher"), "SGD": tuned(tuning, None)}
    rows = []
    for name, settings in methods.items():
        runs = [changes(lesson, **settings) for lesson in lessons]
        rows.append([name, *(f"{spread(own, 0)}%" for own in zip(*runs, strict=True))])
    print_table(["change in the error", *RANGES], rows)
