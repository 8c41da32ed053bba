import os
import shutil
import warnings
from functools import partial
from pathlib import Path
from threading import Event
from unittest.mock import patch

import pytest
import torch

from orthokeep import InputError, load, vision
from orthokeep.core.memory.memory import statistics_in
from orthokeep.io import tensorfile
from orthokeep.io.files import locked
from orthokeep.vision.commands import watch as watching
from orthokeep.vision.data import arrivals
from orthokeep.vision.lesson import old_images, ongoing
from orthokeep.vision.models.watch_record import WatchRecord


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(arrivals, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(watching, "POLLING_SECONDS", 0)
    monkeypatch.setattr(watching, "BATCH", 3)


@pytest.fixture
def inbox(scenes, tmp_path):
    """Eight images of two crosses each."""
    (tmp_path / "inbox").mkdir()
    for path in (one for n in range(1, 16, 2) for one in (scenes / "train").glob(f"scene{n}.*")):
        shutil.copy(path, tmp_path / "inbox")
    return tmp_path / "inbox"


def crosses(model):
    return float(statistics_in(load(model)).counts[-1])


def test_a_full_disk_loses_no_image_and_learns_none_twice(frozen, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(ongoing, "TASK", 5)
    out, save = tmp_path / "out.safetensors", tensorfile.save_file
    watch = partial(vision.watch, frozen, inbox, out, limit=8)

    def once(*arguments):
        if out.exists():
            raise OSError(28, "No space left on device")
        save(*arguments)

    with monkeypatch.context() as full:
        full.setattr(tensorfile, "save_file", once)
        with pytest.raises(InputError, match="No space left"):
            watch()
    assert len(WatchRecord.read(out).images) == 3
    shutil.copy(inbox / "scene1.png", inbox / "a copy.png")
    shutil.copy(inbox / "scene1.xml", inbox / "a copy.xml")
    watch()
    vision.learn(frozen, inbox, whole := tmp_path / "whole.safetensors", limit=1)
    assert (len(set(WatchRecord.read(out).images)), WatchRecord.read(out).remembered) == (8, 6)
    assert crosses(out) == pytest.approx(16, abs=0.6)  # a view may cut one off
    assert vision.inspect(out)["tasks"] == vision.inspect(whole)["tasks"] == 2
    with pytest.raises(InputError, match="did not start as"):
        vision.watch(whole, inbox, out)


def test_files_are_taken_only_once_they_are_whole(inbox):
    image, label = (inbox / "scene1.png").read_bytes(), (inbox / "scene3.xml").read_bytes()
    (inbox / "scene1.png").write_bytes(image[:200])
    (inbox / "scene3.xml").write_bytes(label[:-20])
    (inbox / "scene5.xml").rename(inbox / "scene5.xml.part")
    folder = arrivals.Arrivals(inbox, boxes=True)
    assert not folder.look()
    with pytest.warns(UserWarning, match="skipped until it changes") as caught:
        assert sum(map(folder.is_whole, folder.look())) == len(folder.look()) == 5
    assert len(caught) == 2
    (inbox / "scene1.png").write_bytes(image)
    (inbox / "scene3.xml").write_bytes(label)
    (inbox / "scene5.xml.part").rename(inbox / "scene5.xml")
    assert [len(folder.look()) for _ in range(2)] == [5, 8]


def test_a_list_of_classes_may_come_last_and_lost_polygons_are_waited_for(frozen, inbox, tmp_path):
    for label in inbox.glob("*.xml"):
        label.rename(label.with_suffix(".txt")).write_text("")
    folder = arrivals.Arrivals(inbox, boxes=True)
    with pytest.warns(UserWarning, match="names the classes"):
        assert folder.look() == folder.look() == {}
    (inbox / "obj.names").write_text("cross")
    assert len(folder.look()) == 8
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="names cross, of which there is no box"):
            vision.watch(frozen, inbox, tmp_path / "out", limit=1)
    assert not (tmp_path / "out").exists()


def test_it_learns_in_place_and_refuses_a_second_writer(run, frozen, inbox, tmp_path):
    model, stop = shutil.copy(frozen, tmp_path), Event()

    def intrude(saved):
        assert saved == {"classes": ["bar", "disc", "cross"], "images": 3, "total": 3}
        assert "another orthokeep is writing it" in run("learn", model, inbox, "--out", model)[2]
        stop.set()

    vision.watch(model, inbox, model, report=intrude, stop=stop)
    printed = run("learn", model, inbox, "--out", model, "--watch", "--limit", 5)[1]
    assert printed.startswith("Learned 2 more, 5 in all.")


@pytest.mark.parametrize(("labels", "expected"), [("auto", ["bar"]), ("new", ["bar", "disc"])])
def test_the_labels_mean_what_they_mean_to_learn(frozen, inbox, tmp_path, labels, expected):
    label = inbox / "scene1.xml"
    label.write_text(label.read_text().replace(">cross<", ">disc<", 1))
    with patch.object(ongoing, "Lesson", wraps=ongoing.Lesson) as lesson:
        vision.watch(frozen, inbox, tmp_path / "watched", labels=labels, limit=6)
    assert [call.args[2] for call in lesson.call_args_list] == [expected]
    assert [*vision.learn(frozen, inbox, tmp_path / "new", labels=labels)["filled"]] == expected


def test_a_deleted_image_keeps_no_other_out_of_the_memory(frozen, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(ongoing, "TASK", 6)
    (inbox / "day").mkdir()
    for path in inbox.glob("scene1.*"):
        path.rename(inbox / "day" / path.name)

    def remove(_):
        shutil.rmtree(inbox / "day", ignore_errors=True)

    with (
        patch.object(old_images, "make_memory", wraps=old_images.make_memory) as remembering,
        pytest.warns(UserWarning, match="images that are gone .*: 1"),
    ):
        vision.watch(frozen, inbox, tmp_path / "out", limit=6, report=remove)
    assert len(remembering.call_args.args[1]) == 5
    assert vision.inspect(tmp_path / "out")["tasks"] == 2


def test_a_folder_is_listed_once_and_then_left_alone_until_it_changes(inbox, monkeypatch):
    monkeypatch.setattr(arrivals, "_RESTING", 10**9)
    for label in inbox.glob("*.xml"):
        label.rename(label.with_suffix(".txt")).write_text("0 .5 .5 .2 .2")
    (inbox / "classes.txt").write_text("cross")
    os.utime(inbox, (0, 0))
    folder = arrivals.Arrivals(inbox, boxes=True)
    with patch.object(os, "scandir", wraps=os.scandir) as listings:
        folder.look()
        assert folder.may_have_changed()
        assert len(folder.look()) == 8
    assert listings.call_count < 5
    assert not folder.may_have_changed()
    (inbox / "scene1.png").unlink()
    assert folder.may_have_changed()


def test_what_a_killed_writer_left_is_cleared(tmp_path, monkeypatch):
    with monkeypatch.context() as killed:
        killed.setattr(shutil, "rmtree", lambda *_, **__: None)
        tensorfile.write_plain(tmp_path / "model", {"x": torch.ones(1)})
    assert len([*tmp_path.glob(".partial*")]) == 1
    with locked(tmp_path / "model"):
        assert not [*tmp_path.glob(".partial*")]


def test_the_stored_record_opens():
    stored = Path(__file__).parents[1] / "stored" / "watched-v1.safetensors"
    assert WatchRecord.read(stored) == WatchRecord(-5, (1, -(2**63), 3), 2)
