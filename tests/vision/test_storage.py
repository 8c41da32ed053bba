"""Our state beside another library's model, with a made-up library."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import orthokeep
from orthokeep import InputError, vision
from orthokeep.io.files import locked
from orthokeep.vision.families.traits import FOLDER, Traits
from orthokeep.vision.models import storage
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.watch_record import WatchRecord

STORED = Path(__file__).parents[1] / "stored"


class InAFile(vision.Adapter):
    traits = Traits(saved_as=".theirs")
    loss = detect = None

    def __init__(self, weight):
        super().__init__(nn.Linear(1, 1, bias=False), ["a"])
        self.model.weight.data.fill_(weight)

    def class_layers(self):
        return [self.model]

    learning = class_layers

    @staticmethod
    def weights_in(path):
        return path

    @classmethod
    def recognises_file(cls, path):
        return cls.weights_in(path).is_file()

    @classmethod
    def read_file(cls, path):
        return cls(json.loads(cls.weights_in(path).read_text()))

    def write_file(self, path):
        self.weights_in(path).write_text(json.dumps(self.model.weight.item()))


class InAFolder(InAFile):
    traits = Traits(saved_as=FOLDER)

    @staticmethod
    def weights_in(path):
        return path / "model.safetensors"


@pytest.fixture(params=[InAFile, InAFolder])
def family(request, monkeypatch):
    monkeypatch.setattr(storage, "family_of_file", lambda _: request.param)
    return request.param


def version(family, number):
    """Its weight and its state both tell which it is."""
    adapter = family(number)
    memory = orthokeep.remember(adapter.model, [torch.ones(1, 1)], lambda m, x: m(x)[:, 0])
    return Model(adapter, memory, watched=WatchRecord(number))


def numbers(path):
    model = Model.load(path, torch.device("cpu"))
    return model.adapter.model.weight.item(), model.watched.origin


def test_state_for_other_weights_is_refused_but_detecting_goes_on(family, tmp_path):
    version(family, 1).save(path := tmp_path / "best.theirs")
    assert vision.inspect(path)["tasks"] == 1
    family(2).write_file(path)
    with pytest.raises(InputError, match=r"orthokeep.safetensors: was made for other weights"):
        vision.inspect(path)
    with pytest.warns(UserWarning, match="opened without its memory"):
        assert vision.inspect(vision.load_model(path))["method"] is None


@pytest.mark.parametrize("renames", range(5))
def test_a_kill_at_any_point_leaves_the_old_model_or_the_new(family, renames, tmp_path):
    class Killed(BaseException):
        pass

    def until_the_kill(move):
        def moved(*arguments):
            if next(left, None) is None:
                raise Killed
            return move(*arguments)

        return moved

    version(family, 1).save(path := tmp_path / "best.theirs")
    left = iter(range(renames))
    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        for name in ("rename", "replace"):
            patch.setattr(Path, name, until_the_kill(getattr(Path, name)))
        version(family, 2).save(path)
    assert numbers(path) in [(1, 1), (2, 2)][renames > 2 :]
    with locked(path):
        version(family, 3).save(path)
    assert numbers(path) == (3, 3)


def test_a_folder_keeps_the_users_other_files_and_a_wrong_suffix_is_refused(tmp_path):
    version(InAFolder, 1).save(tmp_path / "model")
    (tmp_path / "model" / "README.md").write_text("mine")
    version(InAFolder, 2).save(tmp_path / "model")
    assert (tmp_path / "model" / "README.md").read_text() == "mine"
    with pytest.raises(InputError, match=r"is saved as a \.theirs file"):
        version(InAFile, 2).save(tmp_path / "model.safetensors")


def test_version_1_state_opens(monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "family_of_file", lambda _: InAFile)
    InAFile(1).write_file(tmp_path / "best.theirs")
    shutil.copy(STORED / "owner-v1.safetensors", tmp_path / "best.orthokeep.safetensors")
    assert numbers(tmp_path / "best.theirs") == (1, 1)


def test_version_1_weights_open():
    model = vision.load_model(STORED / "weights-v1.safetensors", like=InAFile(0))
    assert model.classes == ["a", "b"]
    assert model.adapter.model.weight.tolist() == [[3], [3]]
