"""Permuted and disjoint MNIST under their published protocols, through `remember` and `protect`.

    python benchmarks/mnist.py MNIST.npz [--out DIR]

The file holds x_train, y_train, x_test and y_test. It resumes, and nothing here is timed.
"""

import argparse
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from common import SEEDS, print_table, spread
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LinearLR

import orthokeep
from orthokeep.study.comparison.journal import Journal

HELD_OUT = 6000  # the first training images, on which every setting below was chosen


class Task(NamedTuple):
    training: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]


def squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return (outputs - F.one_hot(labels, 10)).square().sum(1).mean()


@dataclass(frozen=True)
class Protocol:
    widths: tuple[int, ...]
    epochs: int
    batch: int
    digits: int  # in each task; with all ten, there are ten tasks that permute the pixels
    criterion: Callable[[Tensor, Tensor], Tensor]
    standardise: bool
    first: Callable[[nn.Sequential], Optimizer]  # for the first task
    later: Callable[[nn.Sequential], Optimizer]
    damping: float
    budget: str | None = None
    remember_first: bool = False  # adds a task to the memory before learning it, as OWM does
    hidden_learns: bool = True

    def network(self) -> nn.Sequential:
        sizes = zip(self.widths, self.widths[1:], strict=False)
        layers = [(nn.Linear(*pair, bias=self.digits < 10), nn.ReLU()) for pair in sizes]
        layers[0][0].requires_grad_(self.hidden_learns)
        return nn.Sequential(*(module for pair in layers for module in pair))[:-1]

    def tasks(self, data: Path) -> list[Task]:
        with np.load(data) as file:
            x, y, x_test, y_test = (
                torch.from_numpy(file[key]) for key in ("x_train", "y_train", "x_test", "y_test")
            )
        mean, deviation = (0.1307, 0.3081) if self.standardise else (0, 1)
        x, x_test = ((images.flatten(1) / 255 - mean) / deviation for images in (x, x_test))
        parts = (x[HELD_OUT:], y[HELD_OUT:]), (x[:HELD_OUT], y[:HELD_OUT]), (x_test, y_test)
        if self.digits == 10:
            orders = [torch.randperm(784) for _ in range(10)]
            return [Task(*((x[:, order], y.long()) for x, y in parts)) for order in orders]
        return [
            Task(*((x[own := y // self.digits == n], y[own].long()) for x, y in parts))
            for n in range(10 // self.digits)
        ]

    def train(self, model: nn.Module, optimizer: Optimizer, task: Task) -> None:
        x, y = task.training
        decay = LinearLR(optimizer, 1, 0, self.epochs * math.ceil(len(x) / self.batch))
        for _ in range(self.epochs):
            for chosen in torch.randperm(len(x)).split(self.batch):
                optimizer.zero_grad()
                self.criterion(model(x[chosen]), y[chosen]).backward()
                optimizer.step()
                decay.step()

    def remember(
        self, model: nn.Module, task: Task, previous: orthokeep.Memory | None = None
    ) -> orthokeep.Memory:
        settings = {"method": "input", "damping": self.damping, "budget": self.budget}
        batches = task.training[0].split(1000)
        return orthokeep.remember(model, batches, previous=previous, **settings)


def sgd(rate: float) -> Callable[[nn.Sequential], Optimizer]:
    return lambda model: SGD(model.parameters(), rate)


TWO_TASKS = Protocol(
    (784, 800, 10),
    epochs=20,
    batch=40,
    digits=5,
    criterion=squared_error,
    standardise=False,
    first=lambda model: Adam(model.parameters(), 3e-4, fused=True),
    later=sgd(0.1),
    damping=0.01,
)
DIGITS = replace(
    TWO_TASKS,
    digits=1,
    standardise=True,
    first=sgd(0.005),
    later=sgd(0.3),
    remember_first=True,
    hidden_learns=False,
)
PROTOCOLS = {
    "permuted": Protocol(
        (784, 100, 100, 10),
        epochs=5,
        batch=10,
        digits=10,
        criterion=F.cross_entropy,
        standardise=True,
        first=sgd(0.03),
        later=sgd(0.03),
        damping=0.12,
    ),
    "two tasks": TWO_TASKS,
    "two tasks, small": replace(TWO_TASKS, budget="500kB"),
    "digit by digit": DIGITS,
    "digit by digit, 16 bits": replace(DIGITS, budget="1.3MB"),
}


@torch.no_grad()
def accuracy(model: nn.Module, parts: list[tuple[Tensor, Tensor]]) -> float:
    """In %."""
    right = [model(x).argmax(1) == y for x, y in parts]
    return 100 * float(torch.cat(right).float().mean())


def scores(model: nn.Module, tasks: list[Task]) -> dict[str, float]:
    parts = "validation", "test"
    return {part: accuracy(model, [getattr(task, part) for task in tasks]) for part in parts}


def alone(seed: int) -> None:
    """Set up one of two processes."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    warnings.filterwarnings("ignore", ".*truncated")


def run(protocol: Protocol, data: Path, seed: int) -> dict[str, float]:
    alone(seed)
    model, tasks, memory = protocol.network(), protocol.tasks(data), None

    def learn(task: Task) -> None:
        nonlocal memory
        if memory is None:
            optimizer = protocol.first(model)
        else:
            guard = protocol.remember(model, task, memory) if protocol.remember_first else memory
            optimizer = orthokeep.protect(protocol.later(model), model, guard)
        protocol.train(model, optimizer, task)
        memory = protocol.remember(model, task, memory)

    matrix = orthokeep.accuracy_matrix(tasks, learn, lambda task: accuracy(model, [task.test]))
    return scores(model, tasks) | {"lost": orthokeep.forgetting(matrix), "bytes": memory.nbytes}


def job(data: Path, out: Path, name: str, seed: int) -> dict[str, float]:
    return Journal(out, {}).once(f"{name} {seed}", partial(run, PROTOCOLS[name], data, seed))


def main(data: Path, out: Path) -> None:
    Journal(out, {})
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        jobs = {name: pool.map(partial(job, data, out, name), SEEDS) for name in PROTOCOLS}
        found = {name: list(results) for name, results in jobs.items()}
    rows = (
        [name]
        + [spread((one[key] for one in runs), 2) for key in ("test", "validation", "lost")]
        + [f"{fmean(one['bytes'] for one in runs) / 1e6:.1f}"]
        for name, runs in found.items()
    )
    print_table(["", "test, %", "validation, %", "forgetting, points", "MB"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/mnist"))
    main(**vars(parser.parse_args()))
