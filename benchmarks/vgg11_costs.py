"""Each method's bytes and step on the real VGG11, all layers learning, with 256 samples in A.

    python benchmarks/vgg11_costs.py

It needs about 15 GB of RAM and an idle machine. Costs do not depend on training, so there is none.
"""

import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import print_table

from orthokeep.core.memory.columns import eigenpairs
from orthokeep.core.memory.memory import Memory, header_of, states_of
from orthokeep.core.memory.methods.lowrank import LowRank
from orthokeep.core.memory.methods.neig import NEig
from orthokeep.core.memory.settings import resolve
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.study.comparison import costs
from orthokeep.study.comparison.methods import Method, Projected, paper_memory
from orthokeep.vision.data import DataSet
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.learning.memory import make_memory
from orthokeep.vision.learning.memory import memory_settings
from orthokeep.vision.models.model import Model
from orthokeep.vision.learning.training.pipeline import Recipe

SAMPLES, FEW, STEPS, IMAGE_SIZE = 256, 16, 7, 270
STILL = {"locating": 0.0, "naming": 0.0, "damping": 1.0}


def main(folder: Path) -> None:
    record(read_layout(), folder, {"train": SAMPLES}, seed=0)
    frames = DataSet(folder).training()
    stream = frames[:STEPS]
    detector, rows = Recipe("vgg11", IMAGE_SIZE, 0, torch.device("cpu")).new_detector(frames), []

    def measure(name: str, memory: Memory) -> None:
        model = Model(detector, memory)
        sgd = Method(model, stream)
        method = sgd if name == "sgd" else Projected(model, stream, tuned=name != "auto")
        learner = method.learner({} if name == "auto" else STILL)
        cost = costs.measure(learner, sgd.learner(STILL), stream)
        size, operations = f"{cost['bytes'] / 1e6:,.0f}", f"{cost['operations'] / 1e9:.1f}"
        rows.append(
            [name, size, operations, f"{cost['seconds']:.2f}", f"{cost['against_sgd']:.2f}×"]
        )

    # The size of these two does not depend on the number of samples.
    fisher = paper_memory(detector, frames[:FEW], resolve("fisher"))
    measure("sgd", fisher)
    measure("fisher", fisher)
    measure("auto", make_memory(detector, frames[:FEW], memory_settings("auto", None)))

    # The other three are forms of one A. It is converted layer by layer, since two would not fit.
    memory = paper_memory(detector, frames, resolve("full"))
    measure("full", memory)
    header, states = header_of(memory), dict(states_of(memory))
    del memory
    for name in states:
        states[name] = NEig(*eigenpairs(states[name].factors.gradients().flatten(1)))
    measure("neig", Memory(header, states))
    rank = header.settings.rank
    states = {
        n: LowRank(s.values[:rank], s.basis[:rank], s.values.sum()) for n, s in states.items()
    }
    measure("lowrank", Memory(header, states))

    print(f"{sum(p.numel() for p in detector.parameters()):,} parameters")
    print_table(["method", "MB", "operations, 10⁹", "seconds a step", "against SGD"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*truncated")
    with TemporaryDirectory() as scratch, FeatureCache(varied=False):
        main(Path(scratch) / "belt")
