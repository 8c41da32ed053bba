import gc
import json
import os
import random
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch
from filelock import FileLock
from hypothesis import settings
from scenes import draw_scene, write_beside_a_cross, write_scenes

from orthokeep import vision
from orthokeep.cli import main
from orthokeep.vision.data.boxes import overlaps

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """One thread each. It is set before the workers start, since numpy reads it on import."""
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """The longest files, and those that mostly wait, come first, so the processes end together."""
    first = ("test_contract", "test_live", "test_yolo", "test_compare", "test_learn")
    items.sort(key=lambda item: item.path.stem not in first)


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that the libraries' imports make."""
    gc.freeze()
    gc.set_threshold(20_000)


# Tests that train must hold whatever the seed. Set this variable to try another.
SEED = int(os.environ.get("ORTHOKEEP_TEST_SEED", 0))


@pytest.fixture(autouse=True, scope="session")
def _shifted_seeds():
    manual_seed = torch.manual_seed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "manual_seed", lambda seed: manual_seed(seed + SEED))
        yield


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
def beside_a_cross(tmp_path_factory):
    return write_beside_a_cross(tmp_path_factory.mktemp("crosses") / "data", 40)


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, write)` gives a file that is written by whichever process asks first."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def once(name, write):
        with FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                torch.manual_seed(0)  # whichever test asks first
                write(folder / name)
        return folder / name

    return once


@pytest.fixture(scope="session")
def offline():
    """timm's models keep their random weights."""
    create = timm.create_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timm, "create_model", lambda name, pretrained=0, **more: create(name, **more))
        yield


@pytest.fixture(scope="session")
def base_model(scenes, once, offline):
    """The detector that `train` makes by default, though small. It knows discs and bars."""
    options = {"exclude": ["cross"], "backbone": "small", "describer": "test_vit", "quick": True}
    return once("base_model.safetensors", partial(vision.train, scenes, **options))


@pytest.fixture(scope="session")
def basic(scenes, once):
    """The same as a basic detector, in which every layer learns."""
    return once(
        "basic.safetensors",
        partial(vision.train, scenes, exclude=["cross"], backbone="tiny"),
    )


@pytest.fixture(scope="session")
def taught(base_model, beside_a_cross, once):
    """`base_model`, after a lesson on crosses."""
    return once("taught.safetensors", partial(vision.learn, base_model, beside_a_cross, limit=15))


@pytest.fixture(scope="session")
def edited(taught, once):
    """`taught`, with a merged class, a removed one and a threshold."""
    changes = {"rename": {"cross": "disc"}, "remove": ["bar"], "threshold": {"disc": 0.1}}
    return once("edited.safetensors", partial(vision.classes, taught, **changes))


@pytest.fixture(scope="session")
def export_of(once):
    """Gives a model's plain export, which is slow to make."""
    return lambda model: once(f"{model.stem}-plain.onnx", partial(vision.export, model))


@pytest.fixture(scope="session")
def learnable(base_model, once):
    """`base_model` as ONNX that learns."""
    return once("learnable.onnx", partial(vision.export, base_model, learnable=True))


@pytest.fixture(scope="session")
def first_release():
    """A basic detector, as version 1 made it on a pretrained backbone."""
    return Path(__file__).parent / "stored" / "frozen-detector-v1.safetensors"


@pytest.fixture(scope="session")
def colour_blind(tmp_path_factory, once, offline):
    """Like `base_model`, but it has seen all colours, so it takes anything round for a disc.

    What `base_model` makes of a colour that it never saw depends on its seed.
    """

    def write(path):
        data = tmp_path_factory.mktemp("colours") / "data"
        write_scenes(data, 240, seed=0, new=None, darkest=50)
        vision.train(data, path, backbone="small", describer="test_vit", quick=True)

    return once("colour-blind.safetensors", write)


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command line, and return its exit status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["orthokeep", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def belt_frames(tmp_path_factory):
    """Unlabelled frames of discs, bars and peas. `truth.json` lies beside the folder."""
    (folder := tmp_path_factory.mktemp("belt") / "frames").mkdir()
    rng, truth = random.Random(0), {}
    for index in range(60):
        image, truth[f"{index}.png"] = draw_scene(rng.choices(["disc", "bar", "pea"], k=2), rng)
        image.save(path := folder / f"{index}.png")
        os.utime(path, (0, 0))  # so that nobody waits for it to settle
    (folder.parent / "truth.json").write_text(json.dumps(truth))
    return folder


@pytest.fixture(scope="session")
def name_at(belt_frames):
    """`name_at(image, box)` gives the class that is there, or None."""
    truth = json.loads((belt_frames.parent / "truth.json").read_text())
    return lambda image, box: next(
        (n for n, own in truth[image] if overlaps(own, box) >= 0.5), None
    )


@pytest.fixture
def own_model(learnable, tmp_path):
    """A copy of `learnable` that a test may change."""
    for path in learnable.parent.glob("learnable.*"):
        if path.suffix != ".lock":
            shutil.copy(path, tmp_path)
    return tmp_path / learnable.name
