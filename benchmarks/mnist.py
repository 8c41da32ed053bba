"""Permuted and disjoint MNIST under their published protocols, through `remember` and `protect`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LinearLR

import orthokeep
from benchmarks.bench import SEEDS, Bench
from benchmarks.tables import spread, table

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
        settings = {"method": "input", "damping": self.damping}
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
    "digit by digit": DIGITS,
}


@torch.no_grad()
def accuracy(model: nn.Module, parts: list[tuple[Tensor, Tensor]]) -> float:
    """In %."""
    right = [model(x).argmax(1) == y for x, y in parts]
    return 100 * float(torch.cat(right).float().mean())


def scores(model: nn.Module, tasks: list[Task]) -> dict[str, float]:
    parts = "validation", "test"
    return {part: accuracy(model, [getattr(task, part) for task in tasks]) for part in parts}


def run(bench: Bench, _: Path, name: str, seed: int) -> dict[str, float]:
    torch.set_flush_denormal(True)  # Adam's moments decay into them, which is slow.
    torch.manual_seed(seed)
    protocol = PROTOCOLS[name]
    model, tasks, memory = protocol.network(), protocol.tasks(bench.data("mnist.npz")), None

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


def tables(bench: Bench) -> dict[str, str]:
    rows = []
    for name in PROTOCOLS:
        runs = [bench.result(run, name, seed) for seed in SEEDS]
        figures = (spread((one[key] for one in runs), 2) for key in ("test", "lost"))
        rows.append([name, *figures, f"{fmean(one['bytes'] for one in runs) / 1e6:.1f}"])
    return {"mnist": table(["protocol", "accuracy, %", "forgetting, points", "MB"], rows)}
