"""Counting, with a detector that makes no mistakes but those that a test gives it."""

import csv
import json
import os
import tracemalloc
from collections import Counter as Tally
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from belts import HEIGHT, WIDTH, detect, film, saved, strip
from brokers import Broker, needs_mosquitto, until
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from orthokeep import InputError, vision
from orthokeep.io import broker
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.counting.periods import Periods
from orthokeep.vision.data import video
from orthokeep.vision.data.pictures import Still
from orthokeep.vision.models import following
from orthokeep.vision.models.model import Model

NAMES = ["bar", "disc", "disc"] * 4
TOTALS = {"bar": 4, "disc": 8}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    model = vision.load_model(Path(__file__).parents[1] / "stored" / "model-v1.safetensors")
    model.adapter.classes[:2] = "bar", "disc"
    model.save(path := tmp_path_factory.mktemp("model") / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "__call__", lambda model, frame, **_: detect(frame, model.classes))
        yield path


@pytest.fixture(scope="module")
def belt(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("film") / "belt.mp4", film(strip(NAMES), 10))


def counted(model, frames, line=None):
    counter = Counter(vision.load_model(model), line)
    for time, pixels in frames:
        counter.see(time, Still(np.ascontiguousarray(pixels)))
    counter.finish()
    return counter.totals


@given(
    st.integers(0, 99),
    st.sampled_from([2, 5, 30]),
    st.integers(0, 3),
    st.sampled_from([(0.3,), (0.9,), (0.4, 1.0, 0.2), (0.7, 0, 0, 0.5), (0.8, 0.8, 0, -0.7, 0)]),
)
def test_each_object_counts_once_in_any_direction_at_any_speed(stand_in, seed, fps, turns, speeds):
    frames = ((time, np.rot90(one, turns)) for time, one in film(strip(NAMES, seed), fps, speeds))
    assert counted(stand_in, frames) == TOTALS


def test_a_belt_that_stands_still_counts_nothing_and_needs_one_look(stand_in, monkeypatch):
    looks, rng, scene = [], np.random.default_rng(0), strip(NAMES)[:, 200 : 200 + WIDTH]
    monkeypatch.setattr(Model, "__call__", lambda _, frame, **__: looks.append(1) or detect(frame))
    frames = ((n / 30, scene + rng.integers(0, 4, scene.shape, np.uint8)) for n in range(150))
    assert (counted(stand_in, frames), len(looks)) == ({}, 1)


def test_most_frames_are_passed_over_and_most_looks_decide(stand_in, monkeypatch):
    """Each fourth look swaps the classes, and each ninth finds something that is not there."""
    looks = []

    def erring(_, frame, **__):
        looks.append(found := detect(frame))
        if len(looks) % 9 == 0:
            ghost = np.array(frame)
            ghost[:4, 70:90] = 250, 0, 0
            found = found if found.boxes[:, ::2].clip(60, 100).std(1).any() else detect(ghost)
        return replace(found, classes=1 - found.classes) if len(looks) % 4 == 0 else found

    monkeypatch.setattr(Model, "__call__", erring)
    assert counted(stand_in, frames := [*film(strip(NAMES), 30)]) == TOTALS
    assert len(looks) < len(frames) / 5


def test_a_line_counts_what_crosses_it_either_way(stand_in):
    def frames():
        for n in range(40):
            pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
            pixels[10:30, 4 * n : 4 * n + 20, 0] = 250
            pixels[40:60, max(140 - 3 * n, 0) : 160 - 3 * n, 1] = 250
            yield n / 10, pixels

    assert counted(stand_in, frames(), (80, 0, 80, 120)) == {"bar": 1, "disc": 1}
    assert counted(stand_in, frames(), (80, 0, 80, 35)) == {"bar": 1}


def test_its_memory_does_not_grow(stand_in):
    counter, sizes = Counter(vision.load_model(stand_in)), []
    tracemalloc.start()
    for time, pixels in film(strip(NAMES * 25), 3, (0.9,)):
        counter.see(time, Still(np.ascontiguousarray(pixels)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert counter.totals.total() > 290
    assert sizes[-1] - sizes[len(sizes) // 2] < 30_000


def test_the_command_gives_periods_a_table_and_a_video(run, stand_in, belt, tmp_path):
    options = "--every", 2, "--mass", "disc=0.5", "--csv", tmp_path / "c.csv", "--out", tmp_path
    status, out, _ = run("count", stand_in, belt, *options, "--json")
    periods = [json.loads(line) for line in out.splitlines()]
    assert (status, [*periods[0]]) == (0, ["start", "end", "counts", "kg", "totals"])
    assert [one["start"] for one in periods] == [*range(0, 2 * len(periods), 2)]
    assert +Tally(periods[-1]["totals"]) == TOTALS
    assert sum((Tally(one["counts"]) for one in periods), Tally()) == TOTALS
    assert sum(one["kg"]["disc"] for one in periods) == 4
    with (tmp_path / "c.csv").open(encoding="utf-8-sig") as file:
        assert sum(int(row["count"]) for row in csv.DictReader(file)) == 12
    times = [[time for time, _ in video.frames_in(one)] for one in (belt, tmp_path / "belt.mp4")]
    assert times[1] == pytest.approx(times[0])
    assert run("count", stand_in, belt)[1].endswith("In all: bar 4, disc 8\n")
    flows = json.loads(run("predict", stand_in, belt, "--mass", "disc=0.5", "--json")[1])
    assert flows == {"disc": pytest.approx(4 / periods[-1]["end"])}


def test_a_folder_of_frames_that_do_not_overlap_is_weighed(stand_in, tmp_path):
    """An object that the frame's edge cuts counts once."""
    frames = [*film(strip(NAMES), 1, (1,))]
    for time, pixels in frames:
        Image.fromarray(pixels).save(tmp_path / f"{time:02.0f}.png")
    flows = vision.weigh(stand_in, tmp_path, {"bar": 1, "disc": 1}, crossing=2)
    assert sum(flows.values()) * 2 * len(frames) == pytest.approx(12, abs=2)


def test_a_lost_camera_is_a_gap_and_no_zero():
    periods, given = Periods(10, {"bar": 2}, lambda: ["bar"]), []
    for time in range(40):
        given += periods.until(time, lost=12 <= time < 33)
        periods.add(["bar"] * (time in (3, 35)))
    assert [(p["start"], p["end"], p["kg"]) for p in [*given, *periods.last()]] == [
        (0, 10, {"bar": 2}),
        (10, 12, {"bar": 0}),
        (12, 20, None),
        (20, 30, None),
        (30, 33, None),
        (33, 40, {"bar": 2}),
    ]


def test_a_model_that_is_replaced_is_taken_up(stand_in, belt, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_PAUSE", 0)
    vision.load_model(stand_in).save(path := tmp_path / "own.safetensors")
    totals = []

    def report(period):
        totals.append(period["totals"])
        if len(totals) == 1:
            (tmp_path / "half").write_bytes(path.read_bytes()[:99])
            os.replace(tmp_path / "half", path)  # noqa: PTH105
        elif len(totals) == 2:
            path.unlink()
            vision.classes(stand_in, path, rename={"disc": "lid"})

    with pytest.warns(UserWarning, match="earlier model|taken up") as said:
        vision.count(path, belt, every=1, report=report)
    assert (len(said), sum(totals[-1].values())) == (2, 12)
    assert totals[-1]["lid"] >= 5


@needs_mosquitto
def test_periods_go_to_a_broker(stand_in, belt, tmp_path):
    got = []
    with (
        closing(Broker(tmp_path)) as server,
        closing(broker.Broker(server.url, None, ["line/1"], got.append)),
    ):
        periods = vision.count(stand_in, belt, every=3, publish=f"{server.url}/line/1")
        until(lambda: len(got) == len(periods))
    assert [json.loads(one.payload) for one in got] == periods


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masses": {"Bar": 1}}, "model.safetensors: has no class 'Bar'"),
        ({"every": 0}, "above zero"),
        ({"line": (0.5, 0, 0.5, 1)}, "not inside the frame, which has 160×120 pixels"),
        ({"line": (5, 5, 5, 5)}, "two different ends"),
        ({"publish": "mqtt://127.0.0.1/a/+"}, "one MQTT topic"),
    ],
)
def test_bad_settings_are_named(stand_in, belt, options, message):
    with pytest.raises(InputError, match=message):
        vision.count(stand_in, belt, **options)


def test_a_table_of_something_else_is_not_replaced(stand_in, belt, tmp_path):
    (table := tmp_path / "prices.csv").write_text("material,price\ncan,900\n")
    with pytest.raises(InputError, match=r"prices\.csv: exists, and has other columns"):
        vision.count(stand_in, belt, csv=table)
    assert table.read_text() == "material,price\ncan,900\n"
