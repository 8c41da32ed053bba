"""Differentiable models of the machines that separate.

A model maps the flows that enter, (rows, materials) in kg/s, and its set-points, each (rows,), to
the share of each material that takes each exit, (rows, exits, materials).

The built-in ones are response surfaces in the log-odds, as one would fit to a machine's trial runs.
Their coefficients were fitted to trial runs of the simulator, by `benchmarks/twin_trials.py`.
"""

import math
import pkgutil
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from orthokeep.arrays import all_to_torch
from orthokeep.errors import InputError
from orthokeep.io import tensorfile
from orthokeep.plant import description
from orthokeep.plant.description import Description, Separator
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.materials import Properties
from orthokeep.twin.tables import SplitTable

Machine = Callable[[Tensor, Mapping[str, Tensor], Sequence[Properties]], Tensor]


def _log_load(flows: Tensor, capacity: float) -> Tensor:
    return (flows.sum(1, keepdim=True) / capacity + 0.1).log()


def _surface(coefficients: Tensor, *terms: Tensor) -> Tensor:
    columns = torch.stack(torch.broadcast_tensors(*terms), -1)
    return (coefficients[0] + columns @ coefficients[1:]).sigmoid()


class Siever(nn.Module):
    def __init__(
        self,
        cuts: Sequence[float],
        capacity: float,
        efficiency: Sequence[float] = (1.46, 0.8, -1.15, -0.4, -0.69, 0.56),
        mesh: Sequence[float] = (-0.01, 0.2),
    ) -> None:
        super().__init__()
        self.cuts, self.capacity = cuts, capacity
        self.efficiency, self.mesh = nn.Parameter(tensor(efficiency)), nn.Parameter(tensor(mesh))

    def forward(
        self, flows: Tensor, set_points: Mapping[str, Tensor], materials: Sequence[Properties]
    ) -> Tensor:
        u, load = (set_points["speed"][:, None] / 15).log(), _log_load(flows, self.capacity)
        efficiency = _surface(self.efficiency, u, u**2, u**3, load, u * load)
        sizes = tensor([one.size or math.sqrt(math.prod(self.cuts)) for one in materials])
        blurs = self.mesh[1].hypot(tensor([one.spread if one.size else 0.5 for one in materials]))
        fine, coarse = (
            efficiency * torch.special.ndtr(((cut / sizes).log() + self.mesh[0]) / blurs)
            for cut in self.cuts
        )
        return torch.stack([fine, (1 - fine) * coarse, (1 - fine) * (1 - coarse)], 1)


class MagneticSorter(nn.Module):
    def __init__(
        self,
        capacity: float,
        lifting: Sequence[float] = (4.04, 3.95, -2.22, -0.35),
        dragging: Sequence[float] = (-0.92, 3.2, 0.16, 0.68, -0.45),
    ) -> None:
        super().__init__()
        self.capacity = capacity
        self.lifting, self.dragging = nn.Parameter(tensor(lifting)), nn.Parameter(tensor(dragging))

    def forward(
        self, flows: Tensor, set_points: Mapping[str, Tensor], materials: Sequence[Properties]
    ) -> Tensor:
        field, load = set_points["field"][:, None].log(), _log_load(flows, self.capacity)
        pull = field + tensor([one.magnetic or 1e-6 for one in materials]).log()
        lifted = _surface(self.lifting, pull, load, load**2)
        lifted = lifted.where(torch.tensor([one.declared for one in materials]), 0.5)
        masses = tensor([one.mass / 0.01 for one in materials]).log()
        metal = lifted + (1 - lifted) * _surface(self.dragging, field, field**2, load, masses)
        return torch.stack([metal, 1 - metal], 1)


def machine_of(plant: Description, name: str, materials: Sequence[Properties]) -> Machine | None:
    """None for a node that does not separate."""
    node = plant.nodes[name]
    if not isinstance(node, Separator):
        return None
    key = f"{plant.path}: nodes.{name}.{'model' if node.model else 'options'}"
    try:
        machine = _made(node, plant)
        if isinstance(machine, nn.Module):
            machine.double().eval().requires_grad_(False)
        if node.weights:
            key = f"{plant.path}: nodes.{name}.weights"
            load_weights(machine, plant.path.parent / node.weights)
        flows = tensor([[0.01] * len(materials)] * 2)
        points = {key: tensor([one.value] * 2) for key, one in node.points().items()}
        shares = machine(flows, points, materials)
        fits = shares.shape == (2, len(node.routes()), len(materials))
    except Exception as error:  # the user's code may raise anything
        raise InputError(f"{key}: {type(error).__name__}: {error}") from error
    if not fits or shares.min() < 0 or not (shares.sum(1) - 1).abs().max() < 1e-4:
        raise InputError(
            f"{key}: must give shares of the shape (rows, exits, materials), which sum to 1 over "
            f"the {len(node.routes())} exits"
        )
    return machine


def load_weights(machine: Machine, path: Path) -> None:
    if not isinstance(machine, nn.Module):
        raise InputError("only an nn.Module has weights")
    machine.load_state_dict(all_to_torch(tensorfile.read_plain(path)))


def _made(node: Separator, plant: Description) -> Machine:
    if node.splits:
        return SplitTable(node)
    if node.model:
        home, _, name = node.model.rpartition(":")
        in_a_file = home.endswith(".py")
        path = str(plant.path.parent / home)
        own: Callable[..., Machine] = (
            runpy.run_path(path)[name] if in_a_file else pkgutil.resolve_name(node.model)
        )
        return own(**node.options)
    assert isinstance(node, description.Siever | description.MagneticSorter)
    make: Callable[..., Machine] = (
        Siever if isinstance(node, description.Siever) else MagneticSorter
    )
    return make(**node.model_dump(include={"cuts", "capacity"}), **node.options)
