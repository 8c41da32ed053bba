"""The package orthokeep-edge, installed where there is no torch."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from orthokeep import vision

ROOT = Path(__file__).parents[1]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    """Runs a program of a clean environment, and returns as `run` does."""
    uv("venv", "--python", sys.executable, folder := tmp_path_factory.mktemp("edge") / "venv")
    uv("pip", "install", "--python", folder, "--reinstall-package", "orthokeep-edge", ROOT / "edge")

    def run(program, *arguments, **variables):
        command = [folder / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=variables)
        return done.returncode, done.stdout, done.stderr

    return run


def test_it_learns_without_torch(device, own_model, beside_a_cross, scenes, tmp_path):
    assert "No module named 'torch'" in device("python", "-c", "import torch")[2]
    model, page = own_model, tmp_path / "lesson.html"

    def printed(*arguments):
        status, out, err = device("orthokeep", *arguments)
        assert status == 0, err
        return json.loads(out) if "--json" in arguments else out

    options = "--limit", 10, "--check", scenes, "--report", page
    printed("learn", model, beside_a_cross, *options, "--out", model)
    assert "cross" in page.read_text()
    scores = printed("evaluate", model, scenes, "--json")
    assert scores["classes"]["cross"]["f1"] > 0.5
    assert scores["f1"] == pytest.approx(vision.evaluate(model, scenes)["f1"], abs=0.02)
    printed("classes", model, "--rename", "cross=x", "--out", model)
    assert "x" in {one["class"] for one in printed("predict", model, scenes / "test", "--json")}
    printed("undo", model, "--out", model)
    assert len(printed("history", model, "--json")) == 1
    assert printed("inspect", model, "--json")["classes"] == ["bar", "disc", "cross"]


def test_the_runtime_keeps_no_device_id_for_telemetry(device, learnable, scenes, tmp_path):
    (home := tmp_path / "home").mkdir()
    assert device("orthokeep", "predict", learnable, scenes / "test", HOME=home)[0] == 0
    assert not [*home.iterdir()]


def test_every_other_command_on_a_model_imports(device):
    code = "from orthokeep.vision import discover, load_model, merge, remember, watch, weigh"
    code += "; from orthokeep.page import serve"
    assert device("python", "-c", code) == (0, "", "")


@pytest.mark.parametrize(
    ("command", "needs"),
    [
        ("train photos --out m", "needs the full orthokeep, with PyTorch"),
        ("demo", "needs the full orthokeep, with PyTorch"),
        ("inspect base.safetensors", "base.safetensors: only ONNX models open without PyTorch"),
        ("predict MODEL 0", "pip install './edge[video]'"),
    ],
)
def test_what_needs_more_says_so_in_one_line(device, learnable, command, needs):
    arguments = (learnable if word == "MODEL" else word for word in command.split())
    status, _, err = device("orthokeep", *arguments)
    assert (status, err.count("\n"), needs in err) == (2, 1, True), err


def test_both_packages_ask_for_the_same_versions():
    full, edge = ((folder / "pyproject.toml").read_text() for folder in (ROOT, ROOT / "edge"))
    pattern = r'"[\w-]+>=[\d.]+|version = .*|requires-python = .*'
    assert set(re.findall(pattern, edge)) - set(re.findall(pattern, full)) == {
        '"opencv-python-headless>=4.7'  # which Ultralytics brings to the other
    }
