import sys

import pytest
import torch
from hypothesis import settings
from scenes import write_scenes

from orthokeep import vision
from orthokeep.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Images of discs and bars, in turn with images of crosses."""
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root / "train", 240, seed=0)
    write_scenes(root / "test", 40, seed=1)
    return root


@pytest.fixture(scope="session")
def base_model(scenes, tmp_path_factory):
    """A detector that knows discs and bars."""
    path = tmp_path_factory.mktemp("models") / "base.safetensors"
    vision.train(scenes, path, exclude=["cross"], backbone="tiny", device="cpu")
    return path


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line, and return its exit status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["orthokeep", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run
