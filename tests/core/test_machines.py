"""Memories from several machines, and one `remember` shared by two processes."""

import subprocess
import sys
from pathlib import Path

import pytest
import shared_remember
import torch
from dense import METHODS, budget_for, random_gradients, squared_error, task_for
from torch import nn

from orthokeep import InputError, load, merge, remember


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2)).double()


def assert_same(first, second, model):
    gradients = random_gradients(model)
    torch.testing.assert_close(first.project(gradients), second.project(gradients))


@pytest.mark.parametrize("method", METHODS)
def test_merging_is_remembering_one_task_after_another(model, method):
    tasks, chained = [task_for(model, 4, 6, seed=seed) for seed in range(3)], None
    apart = [remember(model, [task], squared_error, method=method) for task in tasks]
    for task in tasks:
        chained = remember(model, [task], squared_error, method=method, previous=chained)
    assert_same(merge(*apart), chained, model)
    assert_same(apart[0], remember(model, tasks[:1], squared_error, method=method), model)


def test_a_merged_memory_keeps_the_first_ones_budget(model):
    tasks = [task_for(model, 2, 6, seed=seed) for seed in range(3)]
    budget = budget_for(400, model, tasks[0])
    apart = [remember(model, [task], squared_error, budget=budget) for task in tasks]
    with pytest.warns(UserWarning, match="truncated"):
        assert merge(*apart).nbytes <= 400


def test_what_cannot_be_merged(model):
    def memory(model, **options):
        return remember(model, [task_for(model, 4, 6)], squared_error, **options)

    for other, message in [
        (memory(model[:1]), r"different models: only one has 2\.bias, 2\.weight"),
        (memory(model, method="fisher"), "cannot merge a 'fisher'"),
        (memory(model, alpha=1), "summed for alpha"),
    ]:
        with pytest.raises(InputError, match=message):
            merge(memory(model), other)


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    out = tmp_path_factory.mktemp("processes")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *local, shared_remember.__file__, out], check=True, timeout=200)
    return Path(out)


@pytest.mark.parametrize("case", shared_remember.CASES)
def test_two_processes_each_take_a_share_and_get_the_single_process_result(two_processes, case):
    model = shared_remember.network()
    alone, seen = shared_remember.remembered(model, case)
    shares = [int((two_processes / f"{case}-{rank}.count").read_text()) for rank in (0, 1)]
    for rank in (0, 1):
        assert_same(load(two_processes / f"{case}-{rank}.safetensors"), alone, model)
    assert sum(shares) == seen
    assert case == "one batch" or min(shares) > 0
