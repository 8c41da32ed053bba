"""The solved classifier, and the estimates of what has moved, against dense float64."""

from functools import reduce
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import orthokeep
from orthokeep.arrays import all_to_torch
from orthokeep.core.memory.confusions import likely_confusions
from orthokeep.core.memory.memory import statistics_in
from orthokeep.core.memory.settings import resolve
from orthokeep.core.memory.spectrum import Spectrum
from orthokeep.core.memory.statistics import Head, RunningStatistics, Statistics
from orthokeep.core.remember import remember_beside

STORED = Path(__file__).parents[1] / "stored"


def objects(counts, size, apart=1.0):
    classes = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    mixing, means = torch.randn(size, size) / size**0.5, apart * torch.randn(len(counts), size)
    return torch.randn(len(classes), size) @ mixing + means[classes] + 3, classes


def running_statistics(features, classes, count=None):
    running = RunningStatistics(count or int(classes.max()) + 1, features.shape[1])
    running.add(features.numpy(), classes.numpy())
    return running


def solved(running):
    layer = nn.Linear(running.sums.shape[1], len(running.counts))
    layer.load_state_dict(all_to_torch(running.solved()._asdict()))
    return layer.requires_grad_(False)


@given(st.lists(st.integers(2, 30), min_size=2, max_size=5), st.sampled_from([2, 5, 12, 300]))
def test_the_classifier_is_the_posterior_of_gaussians_with_one_covariance(counts, size):
    torch.manual_seed(size)
    features, classes = objects(counts, size)
    x = features.double()
    means = torch.stack([x[classes == k].mean(0) for k in range(len(counts))])
    covariance = (x - means[classes]).T @ (x - means[classes]) / len(x)
    alpha = 0.1 * covariance.trace() / size + 1e-4 * means.var(0, correction=0).mean()
    inverse = torch.linalg.inv(covariance + alpha * torch.eye(size))
    distances = torch.einsum("nki,ij,nkj->nk", x[:, None] - means, inverse, x[:, None] - means)
    noise = (inverse @ covariance).trace() / torch.tensor(counts)
    expected = ((noise - distances) / 2 / 4).log_softmax(1)
    found = solved(running_statistics(features, classes))(features).log_softmax(1)
    torch.testing.assert_close(found.double(), expected, atol=1e-3, rtol=1e-4)


@given(st.integers(0, 100))
def test_adding_to_stored_statistics_gives_what_all_the_objects_give(seed):
    torch.manual_seed(seed)
    features, classes = objects([40, 30, 20], 10)
    first = (classes < 2) & (torch.rand(len(classes)) < 0.7)
    later = RunningStatistics.resumed(
        running_statistics(features[first], classes[first]).statistics(), 3
    )
    later.add(features[~first].numpy(), classes[~first].numpy())
    stepwise, at_once = (
        solved(running)(features) for running in (later, running_statistics(features, classes))
    )
    torch.testing.assert_close(stepwise, at_once, atol=0.05, rtol=0.01)  # the basis has 16 bits


def test_a_class_with_few_objects_is_not_put_at_a_disadvantage():
    means = 0.15 * torch.randn(2, 400)
    classes = torch.tensor([0] * 4000 + [1] * 10)
    layer = solved(running_statistics(means[classes] + torch.randn(len(classes), 400), classes))
    recalls = [(layer(means[k] + torch.randn(2000, 400)).argmax(1) == k).sum() for k in (0, 1)]
    assert min(recalls) > 1400


def test_one_object_a_class_is_enough_and_an_empty_class_never_wins():
    features, classes = objects([1, 1], 6)
    layer = solved(running_statistics(features, classes, count=3))
    assert layer(features).argmax(1).tolist() == [0, 1]
    assert layer(features.mean(0)).argmax() != 2


def test_statistics_shrink_to_a_budget_and_keep_their_trace():
    whole = running_statistics(*objects([300, 300], 200)).statistics()
    cut = whole.within(0.8 * whole.nbytes)
    assert 0.79 * whole.nbytes < cut.nbytes <= 0.8 * whole.nbytes
    torch.testing.assert_close(*(s.covariance().trace() for s in (cut, whole)), atol=0, rtol=1e-3)
    assert whole.within(0.3 * whole.nbytes) is None


def test_a_thousand_wide_classes_fit_the_usual_budget_and_more_are_said_not_to():
    def memory(classes):
        counts, basis = np.ones(classes, "f"), np.eye(2048, dtype=np.float16)
        means = torch.rand(classes, 2048).numpy()
        statistics = Statistics(counts, counts, means, np.ones(2048, "f"), basis, np.zeros((), "f"))
        layer, batches = nn.Linear(4, 2), [torch.randn(8, 4)]
        return remember_beside(statistics, resolve("auto"), layer, batches, lambda m, x: m(x)[:, 0])

    kept = statistics_in(memory(1000))
    assert len(kept.values) >= 256
    assert kept.nbytes < 6.4e6
    with pytest.warns(UserWarning, match="statistics of 3,000 classes do not fit .* keeps them"):
        assert statistics_in(memory(3000)) is None


@given(seed=st.integers(0, 1000), library=st.sampled_from([np, torch]))
def test_a_sum_of_spectra_less_its_repeats_is_the_dense_one(seed, library):
    generator = torch.Generator().manual_seed(seed)
    base, *gains = (torch.randn(1, n, 9, generator=generator).double() for n in (3, 2, 1, 2))
    spectra = [
        Spectrum.spanned(library.asarray(torch.cat([base, one], 1)), library.float64)
        for one in gains
    ]
    repeated = Spectrum.spanned(library.asarray(base), library.float64)
    values, basis, _ = map(torch.asarray, reduce(Spectrum.plus, spectra).minus(repeated, 2))
    once = torch.cat([base, *gains], 1)
    torch.testing.assert_close(basis.mT @ (values[..., None] * basis), once.mT @ once)


def test_the_likely_loss_follows_the_loss_on_gaussian_classes():
    features, classes = objects([3000, 3000, 3000], 8, apart=0.2)
    running = running_statistics(features, classes)
    before, after = solved(running), solved(running)
    after.bias[0] += 1
    real = [(layer(features).argmax(1) == classes).float().mean() for layer in (before, after)]
    assert real[0] - real[1] > 0.1
    was, now = likely_confusions(
        running.statistics(),
        *(Head(one.weight.numpy(), one.bias.numpy()) for one in (before, after)),
    )
    assert float((was - now).diagonal().mean()) == pytest.approx(float(real[0] - real[1]), abs=0.03)


@given(st.integers(0, 99))
def test_adding_and_forgetting_a_class_leave_the_shared_covariance(seed):
    torch.manual_seed(seed)
    features, classes = objects([30, 20, 10], 5)
    running, x = running_statistics(features, classes), features.double().numpy()
    means = np.stack([x[classes == k].mean(0) for k in range(3)])
    offsets = x - means[classes]
    running.add_class(mean := np.arange(5.0), 7, 0)
    running.forget(1)
    found, covariance = running._moments()
    np.testing.assert_allclose(found, [means[0], np.zeros(5), means[2], mean], atol=1e-9)
    np.testing.assert_allclose(covariance, offsets.T @ offsets / 60, atol=1e-9)
    assert running.counts.tolist() == [30, 0, 10, 7]


def test_version_1_statistics_open():
    stored = statistics_in(orthokeep.load(STORED / "statistics-v1.safetensors"))
    assert stored.counts.tolist() == stored.noise.tolist() == [2, 3]
    assert stored.means.tolist() == [[1, 0, 1], [5, 2, 0]]
    np.testing.assert_allclose(stored.covariance(), np.diag([0.4, 0.4, 0]), atol=1e-5)
