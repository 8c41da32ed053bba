import subprocess
import sys

import pytest

from orthokeep import threads

PASSIVE = {"OMP_WAIT_POLICY": "passive"}


@pytest.mark.parametrize(
    ("given", "allowed", "added"),
    [
        ({}, 16, PASSIVE),
        ({}, 2, PASSIVE | {"OMP_NUM_THREADS": "2"}),
        ({"OMP_NUM_THREADS": "5"}, 2, PASSIVE),
        ({"MKL_NUM_THREADS": "5"}, 2, PASSIVE),
        ({"OMP_WAIT_POLICY": "active"}, 16, {}),
        ({"GOMP_SPINCOUNT": "0"}, 16, {}),
    ],
)
def test_the_users_settings_and_a_containers_limit_hold(
    given, allowed, added, monkeypatch, tmp_path
):
    (tmp_path / "cpu.max").write_text(
        f"{allowed}00000 100000\n" if allowed < 16 else "max 100000\n"
    )
    monkeypatch.setattr(threads, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 8)
    threads.share_the_processor(environment := dict(given))
    assert environment == given | added


def test_nothing_that_reads_those_settings_is_imported_before_them():
    code = "import sys, orthokeep.cli; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
