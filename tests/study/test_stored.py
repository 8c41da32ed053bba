import json
import shutil
from pathlib import Path

import pytest
from scenes import write_scenes

from orthokeep import study
from orthokeep.study.comparison.experiment import Experiment

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.filterwarnings("ignore:.*will say little")
def test_a_version_1_comparison_resumes_and_gives_its_results(tmp_path, monkeypatch):
    for split in ("train", "val", "test"):
        write_scenes(tmp_path / "data" / split, 8, seed=len(split))
    shutil.copytree(STORED / "progress-v1", tmp_path / "progress")
    shutil.copy(STORED / "model-v1.safetensors", tmp_path / "progress" / "base.safetensors")
    # The images' sizes in bytes, which identify a data set, vary with the PNG library.
    monkeypatch.setattr("orthokeep.study.comparison.compare._fingerprint", lambda _: "scenes")
    monkeypatch.setattr(Experiment, "result", lambda *_: pytest.fail("computed again"))
    study.compare(tmp_path / "data", tmp_path, new="cross", methods=["auto"], backbone="tiny")

    found, expected = (
        json.loads(path.read_text())
        for path in (tmp_path / "results.json", STORED / "results-v1.json")
    )
    assert found.pop("recommendation").keys() >= expected.pop("recommendation").keys()
    assert {key: found[key] for key in expected} == expected
