import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from dense import METHODS, squared_error, task_for
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from orthokeep import InputError, load, remember
from orthokeep.io import tensorfile

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("method", METHODS)
def test_a_version_1_file_projects_as_when_it_was_written(method):
    expected = load_file(STORED / "memory-v1-projections.safetensors")
    expected = {
        k.removeprefix(f"{method}/"): v for k, v in expected.items() if k.startswith(method)
    }
    gradients = {k: torch.arange(v.numel()).sin().view_as(v) for k, v in expected.items()}
    memory = load(STORED / f"memory-v1-{method}.safetensors")
    assert len(expected) == 9
    torch.testing.assert_close(memory.project(gradients), expected)


@pytest.fixture
def path(tmp_path):
    model = nn.Linear(4, 2)
    remember(model, [task_for(model, 3, 4)], squared_error).save(tmp_path / "memory.safetensors")
    return tmp_path / "memory.safetensors"


def rewrite(path, header=None, tensors=None):
    with safe_open(path, "pt") as file:
        content = json.loads(file.metadata()["orthokeep.memory"]) | (header or {})
    del content["crc32"]
    kept = {key: tensor.clone() for key, tensor in load_file(path).items()} | (tensors or {})
    save_file(kept, path, {"orthokeep.memory": json.dumps(content)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.unlink(), "no such file"),
        (lambda p: p.write_bytes(b""), "cut off"),
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "cut off"),
        (lambda p: torch.save({}, p), "not safetensors"),
        (lambda p: save_file({"x": torch.zeros(1)}, p), "holds no orthokeep memory"),
        (lambda p: rewrite(p, {"version": 99}), "format version 99"),
        (lambda p: rewrite(p, {"settings": {"method": "os.system"}}), "is not one of"),
        (lambda p: rewrite(p, tensors={"memory//basis": torch.ones(1, 3, 9)}), "damaged"),
        (lambda p: rewrite(p, tensors={"memory//rest": torch.ones(1, 1) / 0}), "not finite"),
    ],
)
def test_a_bad_file_is_named(path, damage, message):
    damage(path)
    with pytest.raises(InputError, match=f"memory.safetensors: .*{message}"):
        load(path)


def test_no_changed_byte_goes_unnoticed(path):
    whole, expected = path.read_bytes(), tensorfile.read(path, "memory", 1)
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        with suppress(InputError):
            found = tensorfile.read(path, "memory", 1)  # the checksum's own name may have changed
            assert found.header.items() >= expected.header.items()
            torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(tensors, target, metadata):
        target.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(tensorfile, "save_file", fill_the_disk)
    with pytest.raises(InputError, match=r"memory\.safetensors: cannot write: No space"):
        load(path).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_the_file_has_ordinary_permissions(path):
    path.with_name("other").touch()
    assert path.stat().st_mode == path.with_name("other").stat().st_mode
