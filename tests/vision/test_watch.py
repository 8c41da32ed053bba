import os
import shutil
import warnings
from functools import partial
from pathlib import Path
from threading import Event
from unittest.mock import patch

import pytest
import torch
from scenes import voc_xml, write_scenes

from orthokeep import InputError, load, vision
from orthokeep.core.memory.memory import statistics_in
from orthokeep.errors import WriteError
from orthokeep.io import tensorfile
from orthokeep.io.files import locked
from orthokeep.vision.commands import watch as watching
from orthokeep.vision.data import arrivals
from orthokeep.vision.learning import memory, ongoing
from orthokeep.vision.models.saving.watch_record import WatchRecord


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


def record_of(model):
    return vision.load_model(model).watched


def crosses(model):
    return float(statistics_in(load(model)).counts[-1])


def test_a_full_disk_loses_no_image_and_learns_none_twice(base_model, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(ongoing, "TASK", 5)
    out, save = tmp_path / "out.safetensors", tensorfile.save_file
    watch = partial(vision.watch, base_model, inbox, out, limit=8)

    def once(*arguments):
        if out.exists():
            raise OSError(28, "No space left on device")
        save(*arguments)

    with monkeypatch.context() as full:
        full.setattr(tensorfile, "save_file", once)
        with pytest.raises(WriteError, match="No space left"):
            watch()
    assert len(record_of(out).images) == 3
    shutil.copy(inbox / "scene1.png", inbox / "a copy.png")
    shutil.copy(inbox / "scene1.xml", inbox / "a copy.xml")
    watch()
    vision.learn(base_model, inbox, whole := tmp_path / "whole.safetensors", limit=1)
    assert (len(record_of(out).images), record_of(out).remembered) == (8, 6)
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


def test_a_list_of_classes_may_come_last_and_lost_polygons_are_waited_for(
    base_model, inbox, tmp_path
):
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
            vision.watch(base_model, inbox, tmp_path / "out", limit=1)
    assert not (tmp_path / "out").exists()


def test_it_learns_in_place_and_refuses_a_second_writer(run, base_model, inbox, tmp_path):
    model, stop = shutil.copy(base_model, tmp_path), Event()

    def intrude(saved):
        assert saved == {"classes": ["bar", "disc", "cross"], "images": 3, "total": 3}
        assert "another orthokeep is writing it" in run("learn", model, inbox, "--out", model)[2]
        stop.set()

    vision.watch(model, inbox, model, report=intrude, stop=stop)
    printed = run("learn", model, inbox, "--out", model, "--watch", "--limit", 5)[1]
    assert printed.startswith("Learned 2 more, 5 in all.")


@pytest.mark.parametrize(("labels", "expected"), [("auto", ["bar"]), ("new", ["bar", "disc"])])
def test_the_labels_mean_what_they_mean_to_learn(base_model, inbox, tmp_path, labels, expected):
    label = inbox / "scene1.xml"
    label.write_text(label.read_text().replace(">cross<", ">disc<", 1))
    with patch.object(ongoing, "Lesson", wraps=ongoing.Lesson) as lesson:
        vision.watch(base_model, inbox, tmp_path / "watched", labels=labels, limit=6)
    assert [call.args[2] for call in lesson.call_args_list] == [expected]
    assert [*vision.learn(base_model, inbox, tmp_path / "new", labels=labels)["filled"]] == expected


def test_a_deleted_image_keeps_no_other_out_of_the_memory(base_model, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(ongoing, "TASK", 6)
    (inbox / "day").mkdir()
    for path in inbox.glob("scene1.*"):
        path.rename(inbox / "day" / path.name)

    def remove(_):
        shutil.rmtree(inbox / "day", ignore_errors=True)

    with (
        patch.object(memory, "make_memory", wraps=memory.make_memory) as remembering,
        pytest.warns(UserWarning, match="images that are gone .*: 1"),
    ):
        vision.watch(base_model, inbox, tmp_path / "out", limit=6, report=remove)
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


def until_idle(model, inbox, out, report=lambda _: None, **options):
    """How many images each save has learned."""
    saves, stop, look = [], Event(), arrivals.Arrivals.look

    def settled(self):
        look(self)  # which only notes when each file came
        return look(self)

    def note(saved):
        saves.append(saved["images"])
        report(saved)

    with patch.multiple(arrivals.Arrivals, look=settled, may_have_changed=lambda _: stop.set()):
        vision.watch(model, inbox, out, report=note, stop=stop, **options)
    return saves


def test_it_goes_on_from_whatever_the_base_has_become(base_model, taught, inbox, tmp_path):
    write_scenes(peas := tmp_path / "peas", 4, 0, "pea")
    vision.learn(base_model, peas, tmp_path / "other", containing="pea", force=True)
    vision.merge(base_model, [taught, tmp_path / "other"], live := tmp_path / "live", force=True)
    assert until_idle(base_model, inbox, live) == [3, 3, 2]
    assert vision.inspect(live)["classes"] == ["bar", "disc", "cross", "pea"]
    assert [one["command"] for one in vision.history(live)] == ["merge", "learn"]
    with pytest.raises(InputError, match="did not start as"):
        vision.watch(taught, inbox, tmp_path / "other")


def test_a_merge_keeps_the_record(base_model, taught, inbox, tmp_path):
    until_idle(base_model, inbox, live := tmp_path / "live")
    vision.merge(base_model, [live, taught], live)
    assert until_idle(base_model, inbox, live) == []


def test_undone_images_are_not_learned_again_and_a_renamed_class_stays(base_model, inbox, tmp_path):
    vision.watch(base_model, inbox, live := tmp_path / "live", limit=3)
    vision.watch(base_model, inbox, live, limit=5)
    vision.undo(live, live)
    vision.classes(live, live, rename={"cross": "x"})
    assert until_idle(base_model, inbox, live) == [3]
    assert vision.inspect(live)["classes"] == ["bar", "disc", "x"]
    assert crosses(live) == pytest.approx(12, abs=0.6)


@pytest.mark.parametrize("wrong", [[], [("corss", (2, 2, 30, 30))]], ids=["empty", "misspelt"])
def test_a_corrected_label_takes_the_place_of_the_wrong_one(wrong, base_model, inbox, tmp_path):
    label, live = inbox / "scene1.xml", tmp_path / "live"
    right = label.read_text()
    label.write_text(voc_xml(wrong, (96, 64)))

    def correct(saved):
        if saved["total"] == 6 and label.read_text() != right:
            label.write_text(right)

    assert sum(until_idle(base_model, inbox, live, correct, force=True)) >= 8
    assert vision.inspect(live)["classes"] == ["bar", "disc", "cross"]
    assert crosses(live) == pytest.approx(16, abs=0.6)


def test_a_label_that_was_corrected_meanwhile_is_learned(base_model, inbox, tmp_path):
    until_idle(base_model, inbox, live := tmp_path / "live")
    (inbox / "scene3.xml").write_text((inbox / "scene3.xml").read_text() + "\n")
    (inbox / "scene1.xml").write_text(voc_xml([("cross", (2, 2, 30, 30))], (96, 64)))
    assert until_idle(base_model, inbox, live) == [1]


@pytest.mark.parametrize(("version", "labels", "renamed"), [(1, 0, {}), (2, 7, {"can": "tin"})])
def test_the_stored_record_opens(version, labels, renamed):
    stored = Path(__file__).parents[1] / "stored" / f"watched-v{version}.safetensors"
    record = WatchRecord.from_section(tensorfile.read(stored, "watched", 2), stored)
    assert record == WatchRecord(-5, dict.fromkeys((1, -(2**63), 3), labels), 2, renamed)
    assert (record.has(3, 7), record.has(3, 8), record.has(4, 7)) == (True, version == 1, False)
