from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from plants import BELT, LOOP, written

from orthokeep.plant.layout import read_layout
from orthokeep.study.twin_run.sources import Simulated
from orthokeep.twin import Twin
from orthokeep.twin.estimate.fusion import Fusion, Inlets
from orthokeep.twin.estimate.routing import Routing
from orthokeep.twin.gaussians import Gaussian, Likelihood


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
    belief = fusion.belief(Inlets(inlets, looped=False, past=slice(None)).total())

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
    bound = Inlets(parts, looped=True, past=slice(None)).total().covariance
    for true in (roots[0] + roots[1], roots[0] - roots[1]):
        assert torch.linalg.eigvalsh(bound - true @ true.T).min() > -1e-9


@pytest.mark.parametrize("text", [None, BELT, LOOP], ids=["paper", "belt", "loop"])
def test_gradients_passed_between_nodes_equal_finite_differences(text, tmp_path):
    layout = read_layout(text and written(tmp_path, text))
    twin, source = Twin(layout), Simulated(layout, 0)
    for period in range(1, 9):
        twin.step(period, source.until(5 * period))
    inputs, states = source.until(45), {name: node.checkpoint for name, node in twin._nodes.items()}

    def loss(name=None, key=None, change=0):
        for own, node in twin._nodes.items():
            node.resume(deepcopy(states[own]))
        if name:
            twin._nodes[name].controller.values[key] += change
        twin._last = 8
        return sum(status.loss for status in twin.step(9, inputs).values() if status.loss)

    loss()
    slopes = {(n, key): one for n, own in twin._periods.items() for key, one in own.slopes.items()}
    assert slopes
    for point, slope in slopes.items():
        assert abs(slope) > 1e-5
        expected = (loss(*point, 1e-5) - loss(*point, -1e-5)) / 2e-5
        assert slope == pytest.approx(expected, rel=1e-4)
