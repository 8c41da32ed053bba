from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plants import BELT, LOOP, PRICED, written

from orthokeep.plant.description import Custom
from orthokeep.plant.layout import describe, read_layout
from orthokeep.twin import Sample, Twin
from orthokeep.twin.calibration.balance import Balance
from orthokeep.twin.calibration.readings import readings_of
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.estimate.fusion import Fusion, Inlets
from orthokeep.twin.estimate.routing import Routing
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.materials import Properties, catalogue
from orthokeep.twin.messages import Block
from orthokeep.twin.tables import SplitTable
from orthokeep.twin.topology import Topology


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def gaussian(size):
    root = normal(size, size + 2)
    return Gaussian(normal(size), root @ root.T)


def reading(one):
    precision = one.covariance.inverse()
    return Likelihood(precision @ one.mean, precision)


@given(st.integers(0, 999), st.integers(1, 5))
def test_fusion_equals_the_closed_form(seed, size):
    torch.manual_seed(seed)
    inlets, sensor, noise = [gaussian(size), gaussian(size)], gaussian(size), gaussian(2 * size)
    exits, matrix = [gaussian(size), gaussian(size)], normal(2 * size, size)
    routing = Routing(matrix, torch.zeros(2 * size, 1).double(), noise, None)
    fusion = Fusion(reading(sensor), [*map(reading, exits)], routing, gaussian(1))
    belief = fusion.belief(Inlets(inlets, looped=False).total())

    # Generalised least squares over the three sources.
    rows = torch.cat([torch.eye(size), torch.eye(size), matrix])
    values = [inlets[0].mean + inlets[1].mean, sensor.mean]
    values.append(torch.cat([one.mean for one in exits]) - noise.mean)
    weights = torch.block_diag(
        inlets[0].covariance + inlets[1].covariance,
        sensor.covariance,
        torch.block_diag(*(one.covariance for one in exits)) + noise.covariance,
    ).inverse()
    covariance = (rows.T @ weights @ rows).inverse()
    torch.testing.assert_close(belief.covariance, covariance)
    torch.testing.assert_close(belief.mean, covariance @ rows.T @ weights @ torch.cat(values))


@given(st.integers(0, 999))
def test_intersection_bounds_the_sum_of_fully_correlated_estimates(seed):
    torch.manual_seed(seed)
    roots = normal(3, 3), normal(3, 3)
    parts = [Gaussian(normal(3), root @ root.T) for root in roots]
    bound = Inlets(parts, looped=True).total().covariance
    for true in (roots[0] + roots[1], roots[0] - roots[1]):
        assert torch.linalg.eigvalsh(bound - true @ true.T).min() > -1e-9


def steady_loss(twin, set_points):
    """Of the whole plant at once, with each loop run until it settles."""
    nodes, topology, total = twin._nodes, next(iter(twin._nodes.values())).topology, 0
    models = {name: period.model for name, period in twin._periods.items()}
    leaving = {}
    for name in sorted(nodes, key=topology.depths.get) * 60:
        flows = twin._periods["feed"].steady[-1:].detach() * (name == "feed")
        flows = sum((leaving.get(edge, 0) for edge in topology.inlets[name]), flows)
        exits = models[name].router.steady(flows, set_points.get(name, {}))
        leaving.update(zip(topology.exits[name], exits, strict=False))
        leaving[name] = flows
    for name, node in nodes.items():
        if (objective := node.objective(models[name].horizon)) and objective.counts:
            total = total + objective.loss(leaving[name]).sum()
    return total


@pytest.mark.parametrize("text", [None, BELT, LOOP, PRICED], ids=["paper", "belt", "loop", "money"])
def test_gradients_passed_between_nodes_equal_those_of_the_whole_plant(text, tmp_path, monkeypatch):
    monkeypatch.setattr("orthokeep.twin.control.set_points.Controller._move", lambda *_: 0)
    twin = Twin(read_layout(text and written(tmp_path, text)), advisory=True)
    for period in range(1, 12 if text != LOOP else 50):  # They go once round a loop in each.
        twin.step(period)
    points = {
        name: {key: own[-1:].detach().requires_grad_() for key, own in period.path.items()}
        for name, period in twin._periods.items()
    }
    steady_loss(twin, points).backward()
    slopes = {(n, key): one for n, own in twin._periods.items() for key, one in own.slopes.items()}
    assert slopes
    for (name, key), slope in slopes.items():
        assert abs(slope) > 1e-5
        assert slope == pytest.approx(points[name][key].grad.item(), rel=1e-3)


@given(st.integers(0, 999))
def test_the_balance_has_the_slopes_of_its_flows(tmp_path_factory, seed):
    torch.manual_seed(seed)
    plant = describe(written(tmp_path_factory.mktemp("plant"), LOOP))
    unknowns, materials = Unknowns(plant, Topology(plant), "feed"), [*catalogue(plant).values()]

    def block(name, number):
        own = Block(node=name, number=number, materials=["cup", "can"], scale=(1, 0.01))
        if machine := unknowns.machines.get(name):
            own.shares = normal(len(machine.routes()), 2).softmax(0)
            own.basis = normal(unknowns.bases[name].size)
        return own

    blocks = {n: {name: block(name, n) for name in plant.nodes} for n in range(3)}
    sorts = [Sample(node="rest", start=70, end=100, masses={"can": 1.0})]
    balance = Balance(unknowns, materials, blocks, readings_of(unknowns, materials, blocks, sorts))
    point = 0.3 * normal(2 * unknowns.count), 0.3 * normal(3, 1, 2)
    linear = balance.linearised(*point, 0 * point[1])
    dense = torch.autograd.functional.jacobian(
        lambda *at: balance._expected(balance.flows(*at)[0]), point
    )
    torch.testing.assert_close(linear.slopes, dense[0])
    torch.testing.assert_close(linear.feed_slopes, dense[1].sum(1))
    assert torch.linalg.eigvalsh(linear.noise).min() > 0


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_a_table_passes_through_its_rows_and_never_overshoots(shares):
    point, exits = {"value": 1, "min": 0, "max": 9}, {"a": "x", "b": "y"}
    table = {"over": {"u": [1, 2, 4, 8]}, "splits": {"can": {"a": shares}}}
    machine = SplitTable(Custom(type="custom", to=exits, set_points={"u": point}, **table))
    at = torch.arange(0, 9.1, 0.25).double()
    found = machine(at[:, None], {"u": at}, [Properties("can", 1)])[:, 0, 0]
    assert found[[0, 4, 8, 16, 32, 36]].tolist() == pytest.approx([shares[0], *shares, shares[3]])
    for start, end in pairwise([4, 8, 16, 32]):
        steps = found[start : end + 1].diff()
        assert min(steps.max(), -steps.min()) < 1e-12
