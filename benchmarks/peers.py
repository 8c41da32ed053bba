"""Other libraries' methods on disjoint MNIST's two tasks, with their bytes and step times.

    pip install avalanche-lib infty
    python benchmarks/peers.py MNIST.npz [--out DIR]

It resumes, and shares its folder with `mnist.py`. The last part is timed, on an idle machine.
"""

import argparse
import copy
import math
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import mnist
import torch
import torch.nn.functional as F
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import as_taskaware_classification_dataset
from avalanche.training import Naive
from avalanche.training.plugins import (
    AGEMPlugin,
    EvaluationPlugin,
    EWCPlugin,
    LRSchedulerPlugin,
    ReplayPlugin,
)
from common import SEEDS, print_table, spread
from infty.optim import OGD
from mnist import TWO_TASKS, Protocol, Task
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader, TensorDataset

import orthokeep
from orthokeep.study.comparison.journal import Journal

CRITERIA = {"squared": mnist.squared_error, "entropy": F.cross_entropy}
SHORT = 5  # epochs, for the search; the best setting is then tried at full length too
IMAGE_BYTES, WEIGHT_BYTES = 784 + 1, 4 * (785 * 800 + 801 * 10)
OGD_GRADIENTS = 20  # its default; our bytes would hold two
TIMED_IMAGES = 8000


class Setting(NamedTuple):
    criterion: str
    rate: float
    strength: float = 0
    epochs: int = SHORT


def grid(rates: tuple[float, ...], strengths: tuple[float, ...] = (0,)) -> list[Setting]:
    return [Setting(*values) for values in product(CRITERIA, rates, strengths)]


# Each peer, its settings, and the protocol of ours whose bytes it gets.
PEERS = {
    "EWC": (grid((1e-4,), (1e4, 1e6, 1e8, 1e9)), "two tasks"),
    "A-GEM": (grid((1e-4, 3e-4, 3e-3, 3e-2)), "two tasks"),
    "OGD": (grid((1e-4, 1e-3, 1e-2)), "two tasks"),
    "replay": (grid((3e-4, 1e-3)), "two tasks"),
    "replay, small": (grid((3e-4, 1e-3)), "two tasks, small"),
}

Lesson = Callable[[Task], object]  # learns the second task


def with_avalanche(
    name: str, model: nn.Module, old: Task, protocol: Protocol, setting: Setting, nbytes: int
) -> tuple[Lesson, int]:
    images = nbytes // IMAGE_BYTES
    plugin, kind, kept = {
        "EWC": (EWCPlugin(setting.strength), Adam, 2 * WEIGHT_BYTES),
        "A-GEM": (AGEMPlugin(images, protocol.batch), SGD, images * IMAGE_BYTES),
        "replay": (ReplayPlugin(images), Adam, images * IMAGE_BYTES),
    }[name.partition(",")[0]]
    strategy = Naive(
        model=model,
        optimizer=kind(model.parameters(), setting.rate, fused=True),
        criterion=protocol.criterion,
        train_mb_size=protocol.batch,
        train_epochs=0,  # the first task has been learned, and the plugin only takes note of it
        plugins=[plugin],
        evaluator=EvaluationPlugin(loggers=[]),
    )

    def train(task: Task) -> None:
        data = TensorDataset(*task.training)
        data.targets = task.training[1].tolist()
        benchmark = benchmark_from_datasets(train=[as_taskaware_classification_dataset(data)])
        strategy.train(benchmark.train_stream[0])

    def lesson(task: Task) -> None:
        decay = LinearLR(strategy.optimizer, 1, 0, steps(protocol, task))
        strategy.plugins.insert(0, LRSchedulerPlugin(decay, step_granularity="iteration"))
        strategy.train_epochs, plugin.after_training_exp = protocol.epochs, lambda *_, **__: None
        train(task)

    train(old)
    return lesson, kept


class Logits(nn.Sequential):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": super().forward(x)}


def with_infty(
    name: str, model: nn.Module, old: Task, protocol: Protocol, setting: Setting, nbytes: int
) -> tuple[Lesson, int]:
    sgd = SGD(model.parameters(), setting.rate)
    with TemporaryDirectory() as scratch:
        options = {"num_sample_per_task": OGD_GRADIENTS, "ckp_dir": scratch}
        ogd = OGD(model.parameters(), sgd, Logits(model), options)
        ogd.post_process(
            DataLoader(TensorDataset(torch.arange(len(old.training[0])), *old.training))
        )
    ogd.task_id = 1

    def losses(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        return (outputs := model(x)), [protocol.criterion(outputs, y)]

    def lesson(task: Task) -> None:
        (x, y), decay = task.training, LinearLR(sgd, 1, 0, steps(protocol, task))
        for _ in range(protocol.epochs):
            for chosen in torch.randperm(len(x)).split(protocol.batch):
                ogd.set_closure(partial(losses, x[chosen], y[chosen]))
                ogd.step()
                decay.step()

    return lesson, ogd.ogd_basis.nbytes


def steps(protocol: Protocol, task: Task) -> int:
    return protocol.epochs * math.ceil(len(task.training[0]) / protocol.batch)


class Bench:
    def __init__(self, data: Path, out: Path) -> None:
        warnings.simplefilter("ignore")
        self.data, self.out, self.journal = data, out, Journal(out, {})
        self.tasks = TWO_TASKS.tasks(data)

    def first_model(self, criterion: str, seed: int) -> nn.Module:
        """Trained as ours is."""
        torch.manual_seed(seed)
        protocol = replace(TWO_TASKS, criterion=CRITERIA[criterion])
        model, path = protocol.network(), self.out / f"first {criterion} {seed}.safetensors"
        if not path.exists():
            protocol.train(model, protocol.first(model), self.tasks[0])
            save_file(model.state_dict(), path)
        model.load_state_dict(load_file(path))
        return model

    def prepared(self, name: str, model: nn.Module, setting: Setting) -> tuple[Lesson, int]:
        ours = mnist.job(self.data, self.out, PEERS[name][1], SEEDS[0])
        protocol = replace(TWO_TASKS, criterion=CRITERIA[setting.criterion], epochs=setting.epochs)
        library = with_infty if name == "OGD" else with_avalanche
        return library(name, model, self.tasks[0], protocol, setting, ours["bytes"])

    def trial(self, name: str, setting: Setting, seed: int = SEEDS[0]) -> dict[str, float]:
        def run() -> dict[str, float]:
            model = self.first_model(setting.criterion, seed)
            mnist.alone(seed)
            lesson, nbytes = self.prepared(name, model, setting)
            lesson(self.tasks[1])
            return mnist.scores(model, self.tasks) | {"bytes": nbytes}

        return self.journal.once(" ".join(map(str, [name, *setting, seed])), run)

    def tuned(self, name: str) -> tuple[Setting, list[dict[str, float]]]:
        def validation(setting: Setting) -> float:
            return self.trial(name, setting)["validation"]

        short = max(PEERS[name][0], key=validation)
        best = max(short, short._replace(epochs=TWO_TASKS.epochs), key=validation)
        return best, [self.trial(name, best, seed) for seed in SEEDS]

    def milliseconds(self, name: str, setting: Setting | None = None) -> float:
        """For a step, in one short epoch."""
        model = copy.deepcopy(self.first_model("squared", SEEDS[0]))
        protocol = replace(mnist.PROTOCOLS.get(name, TWO_TASKS), epochs=1)
        if setting:
            lesson, _ = self.prepared(name, model, setting._replace(epochs=1))
        else:
            optimizer = protocol.later(model)
            if name in mnist.PROTOCOLS:
                orthokeep.protect(optimizer, model, protocol.remember(model, self.tasks[0]))
            lesson = partial(protocol.train, model, optimizer)
        task = self.tasks[1]._replace(training=[p[:TIMED_IMAGES] for p in self.tasks[1].training])
        start = time.perf_counter()
        lesson(task)
        return 1000 * (time.perf_counter() - start) / steps(protocol, task)


def tuned(data: Path, out: Path, name: str) -> tuple[Setting, list[dict[str, float]]]:
    mnist.alone(0)
    return Bench(data, out).tuned(name)


def main(data: Path, out: Path) -> None:
    bench, ours = Bench(data, out), dict.fromkeys(protocol for _, protocol in PEERS.values())
    for criterion, seed in product(CRITERIA, SEEDS):
        bench.first_model(criterion, seed)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        found = {n: (None, [*pool.map(partial(mnist.job, data, out, n), SEEDS)]) for n in ours}
        found |= zip(PEERS, pool.map(partial(tuned, data, out), PEERS), strict=True)

    torch.set_flush_denormal(True)
    plain, rows = bench.milliseconds("plain"), []
    for name, (setting, runs) in found.items():
        took, size = bench.milliseconds(name, setting), f"{runs[0]['bytes'] / 1e6:.1f}"
        accuracy = spread((one["test"] for one in runs), 2)
        rows.append([name, accuracy, size, f"{took:.1f}", f"{took / plain:.1f}×", setting or ""])
    print_table(["", "test, %", "MB", "ms a step", "against plain SGD", "chosen"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/mnist"))
    main(**vars(parser.parse_args()))
