"""Our state beside another library's model, with a made-up library."""

import json
import os
import shutil
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn

import orthokeep
from orthokeep import InputError, vision
from orthokeep.io.files import locked
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import NativeFormat
from orthokeep.vision.models.pytorch.adapter import FromFile
from orthokeep.vision.models.saving import in_torch
from orthokeep.vision.models.saving.watch_record import WatchRecord

STORED = Path(__file__).parents[1] / "stored"


class InAFile(FromFile, NativeFormat):
    suffix = ".theirs"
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
        weight, _, stamp = cls.weights_in(path).read_text().partition("\n")
        adapter = cls(json.loads(weight))
        adapter.stamp = stamp or None
        return adapter

    def write_file(self, path, stamp=None):
        lines = json.dumps(self.model.weight.item()), stamp
        self.weights_in(path).write_text("\n".join(filter(None, lines)))


class InAFolder(InAFile):
    suffix = ""

    @staticmethod
    def weights_in(path):
        return path / "model.safetensors"


@pytest.fixture(params=[InAFile, InAFolder])
def family(request, monkeypatch):
    monkeypatch.setattr(in_torch, "family_of_file", lambda _: request.param)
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


def save_until_killed(model, path, renames):
    class Killed(BaseException):
        pass

    def until_the_kill(move):
        def moved(*arguments):
            if next(left, None) is None:
                raise Killed
            return move(*arguments)

        return moved

    left = iter(range(renames))
    with locked(path), pytest.MonkeyPatch.context() as patch, suppress(Killed):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        for name in ("rename", "replace"):
            patch.setattr(Path, name, until_the_kill(getattr(Path, name)))
        model.save(path)


@pytest.mark.parametrize(("first", "second"), [*product(range(5), repeat=2)])
def test_kills_at_any_points_leave_the_old_model_or_the_new(family, first, second, tmp_path):
    version(family, 1).save(path := tmp_path / "here" / "best.theirs")
    present = 1
    for number, renames in ((2, first), (3, second)):
        save_until_killed(version(family, number), path, renames)
        assert numbers(path) in [(present, present), (number, number)][renames > 2 :]
        present, copy = numbers(path)[1], tmp_path / f"copy{number}"
        shutil.copytree(path.parent, copy, ignore=shutil.ignore_patterns(".*"))
        assert numbers(copy / path.name) == (present, present)
    with locked(path):
        version(family, 4).save(path)
    assert numbers(path) == (4, 4)


def test_a_state_that_release_0_1_left_waiting_is_found(monkeypatch, tmp_path):
    monkeypatch.setattr(in_torch, "family_of_file", lambda _: InAFile)
    version(InAFile, 2).save(path := tmp_path / "best.theirs")
    InAFile(1).write_file(path)
    shutil.copy(STORED / "owner-v1.safetensors", tmp_path / ".best.orthokeep.safetensors.next")
    save_until_killed(version(InAFile, 3), path, 1)
    assert numbers(path) == (1, 1)


def test_a_model_knows_of_its_lessons_without_its_state(family, tmp_path):
    version(family, 1).save(path := tmp_path / "best.theirs")
    vision.classes(path, path, threshold={"a": 0.9})
    next(tmp_path.rglob("*orthokeep.safetensors")).unlink()
    with pytest.warns(UserWarning, match="has had a lesson"):
        assert vision.load_model(path).adapter.thresholds() == {"a": 0.9}
    for command in (vision.history, lambda model: vision.learn(model, tmp_path, model)):
        with pytest.raises(InputError, match=r"has had a lesson, but .* is missing"):
            command(path)


@pytest.mark.skipif(os.name != "posix", reason="needs modes and links")
def test_saving_in_place_keeps_modes_and_links(family, tmp_path):
    version(family, 1).save(target := tmp_path / "models" / "v1.theirs")
    files = [one for one in target.parent.rglob("*") if one.is_file()]
    for one in files:
        one.chmod(0o600)
    (link := tmp_path / "live.theirs").symlink_to(target)
    version(family, 2).save(link)
    assert (link.is_symlink(), numbers(link), numbers(target)) == (True, (2, 2), (2, 2))
    assert [one.stat().st_mode & 0o777 for one in files] == [0o600] * 2


def test_a_folder_keeps_the_users_other_files_and_a_wrong_suffix_is_refused(tmp_path):
    version(InAFolder, 1).save(tmp_path / "model")
    (notes := tmp_path / "model" / "README.md").write_text("mine")
    inode = notes.stat().st_ino
    version(InAFolder, 2).save(tmp_path / "model")
    assert (notes.read_text(), notes.stat().st_ino) == ("mine", inode)
    with pytest.raises(InputError, match=r"is saved as a \.theirs file"):
        version(InAFile, 2).save(tmp_path / "model.safetensors")


def test_an_export_does_not_take_the_state_of_its_namesake(learnable, monkeypatch, tmp_path):
    monkeypatch.setattr(InAFile, "suffix", ".pt")
    version(InAFile, 1).save(tmp_path / "best.pt")
    with pytest.raises(InputError, match=r"would take the memory of .*best\.pt"):
        vision.load_model(learnable).save(tmp_path / "best.onnx")


def test_version_1_state_opens(monkeypatch, tmp_path):
    monkeypatch.setattr(in_torch, "family_of_file", lambda _: InAFile)
    InAFile(1).write_file(tmp_path / "best.theirs")
    shutil.copy(STORED / "owner-v1.safetensors", tmp_path / "best.orthokeep.safetensors")
    assert numbers(tmp_path / "best.theirs") == (1, 1)


def test_version_1_weights_open():
    model = vision.load_model(STORED / "weights-v1.safetensors", like=InAFile(0))
    assert model.classes == ["a", "b"]
    assert model.adapter.model.weight.tolist() == [[3], [3]]
