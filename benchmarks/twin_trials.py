"""Fit the twin's built-in machine models to trial runs, as commissioning a plant would.

    python -m benchmarks.twin_trials

The set-points and the feed change at random, and what enters and leaves each machine is weighed by
material. It prints the coefficients, which are the defaults in `twin/machines.py`.
"""

import random

import torch

from orthokeep.plant.layout import Layout, read_layout
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.machines import machine_of
from orthokeep.twin.materials import catalogue
from orthokeep.twin.run.sources import Simulated

STEPS, SEED = 2400, 1000


def trials(layout: Layout) -> tuple[Simulated, list[dict]]:
    rng, plant = random.Random(SEED), layout.model_dump()
    usual, seconds = plant["nodes"]["feed"]["rates"], layout.twin.step
    plant["nodes"]["feed"]["changes"] = [
        {
            "at": at,
            "rates": {name: rate * load * rng.uniform(0.5, 1.5) for name, rate in usual.items()},
        }
        for at in range(0, STEPS * seconds, 100)
        for load in [2 ** rng.uniform(-1.5, 1.2)]
    ]
    source, settings = Simulated(Layout.model_validate(plant), SEED), []
    for step in range(STEPS):
        for name, node in layout.nodes.items():
            source.adjust(name, {k: rng.uniform(p.min, p.max) for k, p in node.points().items()})
        settings.append(dict(source.plant.set_points))
        source.until((step + 1) * seconds)
    return source, settings


def fitted(layout: Layout, names: list[str], source: Simulated, settings: list[dict]) -> dict:
    """By the cross-entropy of the exits taken. The `names` are machines of one kind."""
    materials = [*catalogue(layout).values()]
    machine = machine_of(layout, names[0], materials).requires_grad_()
    runs = [(name, step) for name in names for step in range(STEPS)]
    exits = tensor(
        [
            [[*source.truth[to, step].values()] for to in layout.nodes[n].targets()]
            for n, step in runs
        ]
    )
    points = {
        key: tensor([settings[step][name, key] for name, step in runs])
        for key in layout.nodes[names[0]].points()
    }
    search = torch.optim.LBFGS(machine.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        search.zero_grad()
        total = (
            -(exits * (machine(exits.sum(1), points, materials) + 1e-9).log()).sum() / exits.sum()
        )
        total.backward()
        return total

    search.step(loss)
    return {name: tuple(round(x, 2) for x in p.tolist()) for name, p in machine.named_parameters()}


if __name__ == "__main__":
    paper = read_layout()
    recorded = trials(paper)
    for kind in (["siever"], ["small_magnet", "middle_magnet", "large_magnet"]):
        print(fitted(paper, kind, *recorded))
