import csv
import json
import shutil
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from plants import BELT, LINE, LOOP, events, ran, written

from orthokeep import InputError
from orthokeep.plant.layout import read_layout
from orthokeep.study import run_twin
from orthokeep.twin import Reading, Sample, Twin
from orthokeep.twin.checkpoint import Checkpoint
from orthokeep.twin.control.writing import Writers
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.shifts import Journal
from orthokeep.twin.run.sources import Simulated

STORED = Path(__file__).parents[1] / "stored"
SAMPLED = '[[samples]]\nnode = "rest"\nstart = 60\ncount = 3\nevery = 30\n'


def rows_of(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("text", [BELT, LOOP], ids=["belt", "loop"])
def test_the_bands_hold_the_truth_and_beat_the_scales(text, tmp_path):
    noisy = [(f"noise = {noise} ", "noise = 0.03 ") for noise in (0.01, 0.011, 0.012)]
    periods, truth = ran(written(tmp_path, text, *noisy), 200)
    errors, deviations = np.array(
        [
            (status.total[0] - sum(truth[name, status.time // 5].values()), status.total[1])
            for one in periods[8:]
            for name, status in one.items()
            if name in ("feed", "metal", "rest")
        ]
    ).T
    assert fmean(abs(errors) < 1.96 * deviations) > 0.9
    assert np.sqrt(fmean(errors**2)) < 0.9 * 0.03 / 5**0.5
    assert not events(periods, "flagged")


def test_a_set_point_moves_to_its_best_within_its_rate_and_bounds(tmp_path):
    free = [one["magnet"].set_points["field"] for one in ran(written(tmp_path, LINE), 200)[0]]
    assert 0.45 < free[-1] < 0.8
    path = written(tmp_path, LINE, ("max = 1 }", "max = 0.2, rate = 0.001 }"))
    held = [one["magnet"].set_points["field"] for one in ran(path, 100)[0]]
    assert max(held) == held[-1] == 0.2
    assert max(abs(after - before) for before, after in pairwise(held)) <= 0.005 + 1e-12


def test_recovery_is_of_the_present_feed_also_beyond_a_loop(tmp_path):
    last = ran(
        written(tmp_path, LOOP, ("rates = {", "expected = { cup = 1, can = 1 }\nrates = {")), 150
    )[0][-1]
    assert 0.3 < last["rest"].outlooks[0].recovery < 1.1


def test_slow_and_missing_readings_still_inform(tmp_path):
    def deviation(scale):
        path = written(
            tmp_path, LINE, ("scale = { noise = 0.01 }", scale), ("0.012 }\nw", "1 }\nw")
        )
        return fmean(one["feed"].total[1] for one in ran(path, 100)[0][8:])

    every = deviation("scale = { noise = 0.01 }")
    assert every < deviation("scale = { noise = 0.01, every = 10, missing = 0.2 }") < deviation("")


def test_a_scale_that_is_slower_than_the_plant_is_used_and_watched(tmp_path):
    twin = Twin(written(tmp_path, LINE, ("noise = 0.01 }", "noise = 0.01, every = 30 }")))
    due = {period: [Reading(node="feed", time=5 * period - 30, scale=0.3)] for period in (6, 12)}
    statuses = [twin.step(period, due.get(period, []))["feed"] for period in range(1, 18)]
    assert statuses[-1].total[0] == pytest.approx(0.3, abs=0.05)
    assert sum("scale" in status.residuals for status in statuses) == 2


@pytest.mark.parametrize(
    ("fault", "cause"), [("gain = 1.6", "disagrees with the plant"), ("stuck = true", "is stuck")]
)
def test_a_broken_scale_is_flagged_by_name(fault, cause, tmp_path):
    broken = f"noise = 0.012, fault = {{ at = 80, {fault} }}"
    periods, _ = ran(written(tmp_path, BELT, ("noise = 0.012", broken)), 400)
    assert f"rest.scale {cause}" in " ".join(events(periods, "flagged"))
    assert [name for name, status in periods[-1].items() if status.flagged] == ["rest"]


def test_a_sample_downstream_corrects_the_feed_through_the_delay(tmp_path):
    blind = ("camera = { counting = true }", ""), ("scale = { noise = 0.011 }", "")
    fixed = "min = 0.1, max = 1", "min = 0.15, max = 0.15"

    def cans(text):
        periods, _ = ran(written(tmp_path, text, fixed, *blind), 180)
        return fmean(one["feed"].flows["can"][0] for one in periods[-4:])

    assert abs(cans(BELT + SAMPLED) - 0.06) < 0.02 < abs(cans(BELT) - 0.06)


def test_a_sample_brings_a_material_to_every_node(tmp_path):
    unknown = ("timeout = 5", 'unknown = ["can"]'), ("camera = { counting = true }", "")
    periods, _ = ran(written(tmp_path, BELT + SAMPLED, *unknown), 200)
    assert "can" not in periods[10]["feed"].flows
    assert all("can" in status.flows for status in periods[-1].values())
    assert periods[-1]["feed"].flows["can"][0] > 0.02
    assert len(events(periods, "sample")) == 3


@pytest.mark.parametrize(
    ("masses", "cause"), [({"cup": 11.0, "can": 9.0}, "weighs 20 kg"), ({"Can": 0.9}, "'Can'")]
)
def test_a_mistyped_sample_is_reported_and_changes_nothing(masses, cause, tmp_path):
    path, sample = written(tmp_path, LINE), Sample(node="feed", start=20, end=35, masses=masses)
    periods, _ = ran(path, 60, [sample])
    assert cause in events(periods, "refused")[0]
    assert periods[-1] == ran(path, 60)[0][-1]


def test_a_users_own_model_is_a_node(tmp_path):
    (tmp_path / "flap.py").write_text(
        "import torch\n"
        "def Flap(leak):\n"
        "    def shares(flows, set_points, materials):\n"
        "        left = set_points['angle'][:, None] * (1 - leak) + 0 * flows\n"
        "        return torch.stack([left, 1 - left], 1)\n"
        "    return shares\n"
    )
    start, end = LINE.index('type = "magnetic'), LINE.index("[nodes.metal]")
    own = 'type = "custom"\nmodel = "flap.py:Flap"\noptions = { leak = 0.1 }\n'
    own += 'to = { left = "metal", right = "rest" }\n'
    own += "set_points.angle = { value = 0.5, min = 0, max = 1 }\n"
    twin = Twin(written(tmp_path, LINE[:start] + own + LINE[end:], ('wants = ["cup"]', "")))
    for period in range(1, 5):
        statuses = twin.step(period, [Reading(node="feed", time=5 * period - 1, scale=0.2)])
    assert statuses["magnet"].set_points["angle"] > 0.55


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('metal = "metal"', 'metal = "bin"', r"nodes\.magnet\.metal: .*'bin'"),
        ("value = 0.15", "value = 3", r"nodes\.magnet.*\.field: 3 is not between"),
        ("noise = 0.011", "noise = 0.011, every = 3", r"nodes\.metal\.scale\.every"),
        ("noise = 0.011", "nois = 0.011", r"nodes\.metal.*\.scale\.nois"),
        ('["can"]', '["tin"]', r"nodes\.metal\.wants: .*'tin'"),
        ('\nmetal = "metal"', '\nmodel = "no.py:A"\nmetal = "metal"', r"nodes\.magnet\.model"),
        ('\nmetal = "metal"', '\nlearn = true\nmetal = "metal"', r"nodes\.magnet.*learn: needs"),
        ('non_metal = "rest"', 'non_metal = "metal"', r"nodes\.rest: no feed leads to it"),
    ],
)
def test_a_bad_plant_file_names_the_node_and_the_key(old, new, message, tmp_path):
    with pytest.raises(InputError, match=rf"plant\.toml: {message}"):
        Twin(written(tmp_path, LINE, (old, new)))


def test_the_command_writes_tables_and_a_report(run, tmp_path):
    path, out = written(tmp_path, LINE), tmp_path / "out"
    status, printed, _ = run("twin", "run", path, "--seconds", 60, "--out", out, "--advisory")
    assert status == 0
    assert "60 s  advice: magnet.field = 0." in printed
    last = [row for row in rows_of(out / "estimates.csv") if row["node"] == "metal"][-10:]
    assert fmean(float(row["true"]) for row in last) < 0.01  # the field has stayed low
    assert len(rows_of(out / "set-points.csv")) == 12
    assert (out / "report.html").read_text().count("<img") == 3 + 1 + 2 + 4 + 3


def test_a_recording_as_a_spreadsheet_saves_it_gives_the_clean_result(tmp_path):
    path, flows = written(tmp_path, LINE), [0.1 + second % 7 / 100 for second in range(60)]
    files = {
        "clean": (
            "time,feed.scale\n" + "".join(f"{t},{f:.2f}\n" for t, f in enumerate(flows)),
            "node,start,end,material,mass\nfeed,10,25,cup,0.5\nfeed,10,25,can,1.5\n",
        ),
        "saved": (
            "\ufeffLine 3;\r\nTime;Feed.Scale (kg/s)\r\n"
            + "".join(f"24.12.2026 08:00:{t:02};0,{100 * f:.0f}\r\n" for t, f in enumerate(flows)),
            "Node;Start;End;Material;Mass [kg]\r\n"
            "feed;24.12.2026 08:00:10;2026-12-24T08:00:25;cup;0,5\r\n"
            "feed;24 Dec 2026 8:00:10 AM;24/12/2026 08:00:25;can;1,5\r\n;;;;\r\n",
        ),
    }
    for name, texts in files.items():
        readings, quality = tmp_path / "readings.csv", tmp_path / "quality.csv"
        for file, text in zip((readings, quality), texts, strict=True):
            file.write_bytes(text.encode())
        run_twin(path, tmp_path / name, readings=readings, quality=quality)
    kinds = [row["kind"] for row in rows_of(tmp_path / "saved/events.csv")]
    assert kinds == ["outage", "outage", "sample"]  # The outlets' scales are silent.
    assert rows_of(tmp_path / "saved/estimates.csv") == rows_of(tmp_path / "clean/estimates.csv")


def test_the_stored_plant_and_state_open(tmp_path):
    twin = Twin(read_layout(STORED / "twin-v1.toml"))
    node = twin._nodes["magnet"]
    node.resume(Checkpoint.load(stored := STORED / "node-state-v1.json", node.checkpoint))
    assert (node.progress.period, node.progress.run) == (6, "stored")
    node.checkpoint.save(saved := tmp_path / "state.json")
    before, after = (json.loads(one.read_text()) for one in (stored, saved))
    changed = {key for key in before if before[key] != after[key]}
    assert changed == {"version", "setup", "flows", "forecasts", "slow_mean", "slow_covariance"}
    assert after["flows"] == before["flows"][:5]  # without the future
    offsets = node.parameters.mean_at({"field": torch.tensor([0.2]).double()}, 2)
    assert offsets.flatten().tolist() == pytest.approx(before["slow_mean"], rel=0.15)
    assert twin.step(7)["magnet"].set_points["field"] == pytest.approx(0.26, abs=0.02)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_live_twins_stored_state_opens(tmp_path):
    shutil.copytree(STORED / "twin-state-v3", tmp_path / "state")
    layout = read_layout(STORED / "twin-v1.toml")
    twin = Twin(layout, state=tmp_path / "state")
    assert twin.step(9)["magnet"].period == twin.period == 9
    book = Journal(layout, Clock(0), tmp_path, 45).book
    assert (book.start, len(book.statuses["magnet"]), len(book.logged)) == (0, 8, 2)
    (writer,) = Writers(layout, ["magnet"], tmp_path / "state", print).values()
    assert (writer.state.at, writer.state.overridden) == (0.3, True)


def test_a_leads_stored_state_opens_and_goes_on_as_if_it_had_never_stopped(tmp_path):
    shutil.copytree(STORED / "twin-state-v2", tmp_path / "stored")
    stored = Twin(STORED / "twin-v1.toml", state=tmp_path / "stored")
    assert stored.period == 30
    assert stored._nodes["feed"].checkpoint.lead.done == 1
    assert stored.step(31)["metal"].gain[0] == pytest.approx(1, abs=0.05)

    source = Simulated(layout := read_layout(written(tmp_path, LOOP)), 0)
    twin = Twin(layout, state=tmp_path / "state")
    for period in range(1, 31):
        twin.step(period, source.until(5 * period))
    twin.save()
    resumed = Twin(layout, state=tmp_path / "state")
    for period in range(31, 45):
        assert twin.step(period, inputs := source.until(5 * period)) == resumed.step(period, inputs)
