"""Fitting each machine's splits, and saying what the data cannot tell."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath, check_apart, check_writable
from orthokeep.plant.description import Description, Outlet
from orthokeep.plant.layout import describe, read_layout
from orthokeep.twin.calibration.fitting import AnchoredBasis, Fit, fitted
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.fit.logs import LEAST_SHARE, Logs, logs_of
from orthokeep.twin.fit.writing import Splits, write_plant
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.machines import machine_of
from orthokeep.twin.materials import catalogue
from orthokeep.twin.messages import Sample
from orthokeep.twin.run.recordings import Recorded, read_samples
from orthokeep.twin.topology import Topology

_ROWS = 11  # of a table
_VARIED = 0.1  # of a set-point's range
_LEAST_BLOCKS = 10
_UNSURE = 0.1  # twice the deviation of a share, from which it is not known
_DRAWS = 200


class Fitted(TypedDict):
    minutes: int  # of steady running that were used
    hand_sorts: int
    machines: dict[str, dict[str, list[float]]]  # those fitted, with their set-point's logged range
    unknown: list[str]  # what the data cannot tell, in sentences


@torch.no_grad()
def fit_twin(
    plant: StrPath, out: StrPath, *, readings: StrPath, quality: StrPath | None = None
) -> Fitted:
    """Write a copy of a plant file in which each machine is a table of splits that fits the logs.

    Its own tables and models are the first guess, and stay where the data say nothing.
    """
    known, out = describe(read_layout(plant)), Path(out)
    check_writable(out)
    check_apart([out], [plant, readings, quality])
    recorded = Recorded(Path(readings), known)
    samples = [] if quality is None else read_samples(Path(quality), known, recorded.clock)
    if others := sorted({name for one in samples for name in one.masses} - known.materials.keys()):
        raise InputError(f"{quality}: has {listing(others)}, which {known.path} does not list")
    topology, materials = Topology(known), [*catalogue(known).values()]
    result = Fitted(minutes=0, hand_sorts=0, machines={}, unknown=[])
    tables, expected, used = dict[str, Splits](), dict[str, Tensor](), list[Sample]()
    for lead in dict.fromkeys(topology.leads.values()):
        machines = Unknowns(known, topology, lead).machines.items()
        unknowns = Unknowns(known, topology, lead, {n: AnchoredBasis(one) for n, one in machines})
        logs, own = (
            logs_of(unknowns, recorded),
            [one for one in samples if one.node in unknowns.nodes],
        )
        fit = fitted(unknowns, materials, logs.blocks, own)
        if not fit or fit.blocks < _LEAST_BLOCKS:
            raise InputError(f"{readings}: has under {_LEAST_BLOCKS} minutes of steady running")
        result["minutes"] = max(result["minutes"], fit.blocks * topology.block // 60)
        used += [own[place] for place in fit.sorts]
        expected |= dict(zip(unknowns.feeds, fit.feeds, strict=True))
        for name, machine in unknowns.machines.items():
            if machine.learn or len(machine.points()) > 1:
                why = "learns by itself" if machine.learn else "has several set-points"
                result["unknown"].append(f"{name} {why}, so it keeps its model.")
                continue
            tables[name], doubts = _table(unknowns, name, logs, fit)
            result["machines"][name] = {k: [v[0], v[-1]] for k, v in tables[name].over.items()}
            result["unknown"] += _of_machine(known, name, tables[name], doubts)
        for name, gain in fit.gains.items():
            result["unknown"].append(
                f"{name}.scale may have read {gain - 1:+.0%} at times; check it."
            )
    if len(used) < len(samples):
        skipped = len(samples) - len(used)
        warn(f"{quality}: skipped hand sorts from stops, gaps or changes of a set-point: {skipped}")
    result["hand_sorts"] = len(used)
    result["unknown"] += _of_outlets(known, used)
    write_plant(known, out, tables, expected)
    return result


def _table(unknowns: Unknowns, name: str, logs: Logs, fit: Fit) -> tuple[Splits, Tensor]:
    """At the mean load. For each material, also twice the deviation of its least sure share."""
    node, materials = unknowns.machines[name], [*catalogue(unknowns.plant).values()]
    over, points = {}, {}
    for key, point in node.points().items():
        low, high = (float(one) for one in logs.set_points[name][key].aminmax())
        points[key] = tensor([(low + high) / 2])
        if high - low > _VARIED * (point.max - point.min):
            over[key] = [float(f"{one:.4g}") for one in torch.linspace(low, high, _ROWS).tolist()]
            points[key] = tensor(over[key])
    machine, basis = machine_of(unknowns.plant, name, materials), unknowns.bases[name]
    assert machine
    loads = logs.loads[name].expand(_ROWS if over else 1, -1)
    first = machine(loads, points, materials).clamp(min=LEAST_SHARE).log()

    def shares(coefficients: Tensor) -> Tensor:
        return (
            first + basis.offsets(coefficients.view(-1, len(materials)), basis(points))
        ).softmax(1)

    mean, covariance = unknowns.part(fit.posterior, name)
    chances = torch.randn(
        _DRAWS, len(mean), dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    draws = torch.stack([*map(shares, mean + chances @ torch.linalg.cholesky(covariance).T)])
    return Splits(over, shares(mean)), 2 * draws.std(0).mean(0).amax(0)


def _of_machine(plant: Description, name: str, table: Splits, doubts: Tensor) -> Iterator[str]:
    for key, point in plant.nodes[name].points().items():
        if key not in table.over:
            yield f"{name}.{key} hardly changed, so its effect is not known, and it gets no advice."
        elif (own := table.over[key])[-1] - own[0] < (1 - _VARIED) * (point.max - point.min):
            yield f"{name}.{key} was only between {own[0]:g} and {own[-1]:g}; so is its advice."
    unsure = zip(plant.materials, doubts.tolist(), strict=True)
    if listed := [f"{one} (±{100 * doubt:.0f} points)" for one, doubt in unsure if doubt > _UNSURE]:
        yield f"At {name}, the data say little about {listing(listed)}."


def _of_outlets(plant: Description, samples: Sequence[Sample]) -> Iterator[str]:
    sorted_at = {one.node for one in samples}
    for name, node in plant.nodes.items():
        if isinstance(node, Outlet) and node.wants and name not in sorted_at:
            yield f"{name} has no hand sort, so its purity rests on the first guesses."
