"""What a run's totals say, for logs as historians keep them, and for each shift."""

import csv
import re
from datetime import timedelta, timezone

import numpy as np
import pytest
from plants import written
from small_line import PLANT, SCALES, as_rows, flows, followed, logged, saved, stamp

from orthokeep import InputError
from orthokeep.plant.layout import read_layout
from orthokeep.twin import fit_twin, run_twin
from orthokeep.twin.run import shifts
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.recordings import Recorded, read_samples

TRUTH = [*flows(1500, running=lambda time: not 420 <= time < 1020)]
HEADER, *ROWS = as_rows(logged(TRUTH))
FED = sum(own["feed"].sum() for *_, own in TRUTH) / 100
OUTLETS = "product", "reject", "fines"


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr("orthokeep.io.figures.Drawing.url", lambda _: "")


def rows_of(path):
    with path.open(encoding="utf-8-sig") as file:
        return [*csv.DictReader(file)]


def summed(folder, rows, *changes, plant=PLANT):
    """The result, and the summary's rows by kind, node and material."""
    result = run_twin(
        written(folder, plant, *changes), folder, readings=saved(folder / "log.csv", rows)
    )
    summary = rows_of(folder / "summary.csv")
    return result, {(one["kind"], one["node"], one["material"]): one for one in summary}


def tonnes(summary, node, material=""):
    return float(summary["mass", node, material]["value"])


def on_change(rows, deadband=0.08):
    stored, last = [["time", "tag", "value"]], {}
    for time, *values in rows:
        for tag, value in zip(HEADER[1:], values, strict=True):
            if abs(value - last.get(tag, 99)) > deadband:
                stored.append([time, tag, value])
                last[tag] = value
    return stored


def as_counters(rows, reset):
    totals = np.cumsum([[0] * 5, *(row[1:-1] for row in rows)], 0) / 100 + 812
    totals[reset:] -= totals[reset] - 0.001
    header = ["time", *(f"{name} [t]" for name in HEADER[1:-1])]
    return [header, *([stamp(10 * n), *own.round(4)] for n, own in enumerate(totals))]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["dense", "on change", "coarse changes", "counters"])
def test_any_way_of_logging_gives_the_tonnes_and_the_stop(tmp_path, kind):
    rows = {
        "dense": [HEADER, *ROWS],
        "on change": on_change(ROWS),
        "coarse changes": on_change(ROWS, 0.3),
        "counters": as_counters(ROWS, 20),
    }
    result, summary = summed(tmp_path, rows[kind])
    if kind != "coarse changes":  # which ends with its last change
        assert tonnes(summary, "feed") == pytest.approx(FED, rel=0.025)
    assert float(summary["downtime", "", ""]["value"]) == pytest.approx(10, abs=1)
    assert [one["kind"] for one in rows_of(tmp_path / "events.csv")].count("stop") == 1
    assert (("gap", "", "") in summary, result["flagged"]) == (False, [])


def test_the_balance_closes_to_the_last_minute_but_for_the_belt(tmp_path):
    _, summary = summed(tmp_path, [HEADER, *ROWS])
    for index, material in enumerate(["glass", "stone"]):
        left = tonnes(summary, "feed", material)
        left -= sum(tonnes(summary, name, material) for name in OUTLETS)
        on_the_belt = sum(own["belt"][index] for *_, own in TRUTH[-3:]) / 100
        assert left == pytest.approx(on_the_belt, abs=0.012)
    steps = [one for one in rows_of(tmp_path / "totals.csv") if one["node"] == "feed"]
    assert [float(one["time"]) for one in steps] == [*range(0, 1500, 30)]
    assert sum(float(one["flow"]) for one in steps) * 0.03 == pytest.approx(
        tonnes(summary, "feed"), abs=1e-5
    )
    purity = summary["purity", "product", ""]
    product = sum(own["product"] for *_, own in TRUTH)
    assert float(purity["low"]) < 100 * product[0] / product.sum() < float(purity["high"])


def test_a_gap_is_shown_and_not_filled(tmp_path):
    running = as_rows(logged([*flows(1500)]))[1:]
    _, summary = summed(tmp_path, [HEADER, *running[:42], *running[102:]])
    assert (summary["gap", "", ""]["value"], summary["mass", "feed", ""]["had_data"]) == (
        "10.0",
        "0.6",
    )
    assert tonnes(summary, "feed") == pytest.approx(1.8, rel=0.03)
    assert not any(420 <= float(one["time"]) < 1020 for one in rows_of(tmp_path / "totals.csv"))
    assert "from 06:07:00 to 06:17:00" in (tmp_path / "report.html").read_text()


def test_a_gap_in_a_stop_that_was_logged_densely_is_a_gap_too(tmp_path):
    _, summary = summed(tmp_path, [HEADER, *ROWS[:60], *ROWS[90:]])
    assert summary["gap", "", ""]["value"] == "5.0"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fault", ["overflow", "counter jumps", "counters read zero"])
def test_a_signals_passing_fault_changes_no_tonnes(tmp_path, fault):
    rows = as_rows(logged(truth := [*flows(900)]))
    rows = [[*row] for row in (rows if fault == "overflow" else as_counters(rows[1:], 0))]
    if fault == "counters read zero":
        rows[30:60] = ([row[0], *[0] * 5] for row in rows[30:60])
    else:
        rows[40][1] += 900
    _, summary = summed(tmp_path, rows)
    fed = sum(own["feed"].sum() for *_, own in truth) / 100
    assert tonnes(summary, "feed") == pytest.approx(fed, rel=0.02)
    assert not float(summary["downtime", "", ""]["value"])
    assert ("cannot be" in (tmp_path / "events.csv").read_text()) == (fault != "counters read zero")


@pytest.mark.filterwarnings("ignore")
def test_frozen_scales_and_a_hole_in_a_slow_log_are_gaps(tmp_path):
    rows = as_rows(logged([*flows(1500)]))[1:]
    frozen = [*rows[:50], *([row[0], *rows[50][1:]] for row in rows[50:])]
    assert float(summed(tmp_path, [HEADER, *frozen])[1]["gap", "", ""]["value"]) > 12
    _, summary = summed(tmp_path, [HEADER, *rows[:42:6], *rows[102::6]])
    assert float(summary["gap", "", ""]["value"]) == pytest.approx(10, abs=1)


def test_a_stop_shows_a_zero_offset_which_is_no_wrong_gain(tmp_path):
    offset = ([row[0], *(one + 0.06 for one in row[1:-1]), row[-1]] for row in ROWS)
    result, summary = summed(tmp_path, [HEADER, *offset])
    zeros = re.findall(r"reads ([\d.]+) kg/s on an empty belt", " ".join(result["to_do"]))
    assert [*map(float, zeros)] == pytest.approx([0.06] * 5, abs=0.015)
    assert (result["flagged"], tonnes(summary, "feed")) == ([], pytest.approx(FED, rel=0.01))


def test_a_trickle_is_no_zero_offset(tmp_path):
    truth = [*flows(1200, running=lambda time: 0.04 if 300 <= time < 900 else 1)]
    inputs = logged(truth)
    for one in inputs:
        if one.scale is not None and 330 <= one.time < 900:
            one.scale = 0.04 * truth[10][2][one.node].sum() + 1e-4 * (one.time % 7)
    last = followed(written(tmp_path, PLANT), inputs)[-1]
    assert [last[name].zero for name in SCALES] == [None] * 5


def test_a_snapshot_is_reconciled_as_weighted_least_squares_does(tmp_path):
    read, noise = np.array([2.1, 1.41, 0.6, 0.79, 0.55]), np.array([0.05, 0.02, 0.02, 0.02, 0.02])
    change = 'noise = 0.02, every = 10 }\nto = "screen', 'noise = 0.05, every = 10 }\nto = "screen'
    _, summary = summed(tmp_path, [HEADER, [0, *read, 2]], change, ("every = 10", "every = 30"))
    balances, covariance = np.array([[1, -1, 0, 0, -1], [0, 1, -1, -1, 0]]), np.diag(noise**2)
    pull = np.linalg.solve(balances @ covariance @ balances.T, balances @ read)
    found = [tonnes(summary, name) / 0.03 for name in SCALES]
    assert found == pytest.approx(read - covariance @ balances.T @ pull, abs=2e-4)


def test_a_set_point_outside_its_range_is_said_and_gets_no_advice(tmp_path):
    result, _ = summed(tmp_path, [HEADER, *([*row[:-1], 0] for row in ROWS[:30])])
    assert result["set_points"] == {"sorter.air": 0}
    assert "Check sorter.air: it is 0, outside its range of 1 to 5." in result["to_do"]


def test_local_hand_sorts_follow_the_readings_over_a_change_of_daylight_saving(tmp_path):
    plant = read_layout(written(tmp_path, PLANT))
    times = "2026-03-29 01:59:50+01:00", "2026-03-29 03:00:00+02:00", "2026-03-29 03:00:10+02:00"
    log = [HEADER, *([time, *row[1:]] for time, row in zip(times, ROWS, strict=False))]
    sort = "product", "2026-03-29 03:01", "2026-03-29 03:02", "glass", "800 g"
    sorts = saved(tmp_path / "sorts.csv", [["node", "start", "end", "material", "mass"], sort])
    clock = Recorded(saved(tmp_path / "log.csv", log), plant).clock
    (sample,) = read_samples(sorts, plant, clock)
    assert (sample.start, sample.masses) == (70, {"glass": 0.8})
    assert [clock.stamp(time) for time in (0, 10)] == [*times[:2]]
    in_utc = [HEADER, *([f"{row[0]:%FT%TZ}", *row[1:]] for row in ROWS)]
    with pytest.raises(InputError, match=r"the readings are in UTC; set twin\.timezone"):
        read_samples(sorts, plant, Recorded(saved(tmp_path / "log.csv", in_utc), plant).clock)


def test_a_split_that_does_not_select_is_fitted_alike_for_all_materials(tmp_path):
    old = "splits = { glass = { through = 0.2 }, stone = { through = 0.4 } }"
    path = written(tmp_path, PLANT, (old, "selective = false\nsplits.glass.through = 0.5"))
    log = saved(tmp_path / "log.csv", as_rows(logged([*flows(1500)])))
    fit_twin(path, out := tmp_path / "fitted.toml", readings=log)
    glass, stone = read_layout(out).nodes["screen"].splits.values()
    assert glass == stone == {"through": pytest.approx(0.28, abs=0.02)}
    with pytest.raises(InputError, match="differ by material, though selective is false"):
        read_layout(written(tmp_path, PLANT, (old, f"selective = false\n{old}")))


def test_a_materials_name_may_have_a_slash_and_a_nodes_is_refused_in_words(tmp_path):
    path = written(tmp_path, PLANT.replace("stone", '"Fe/Al"'))
    assert "Fe/Al" in followed(path, logged([*flows(60)]))[-1]["feed"].flows
    with pytest.raises(InputError, match="'a/b' must be letters and digits"):
        read_layout(written(tmp_path, PLANT, ("[nodes.fines]", '[nodes."a/b"]')))


def test_each_shift_has_its_report_which_outlasts_restarts(tmp_path):
    """It restarts within each of two shifts, once with a torn line."""
    named = "[twin]", '[shifts]\nnight = "22:00"\nearly = 06:10:00\n[twin]'
    plant = read_layout(path := written(tmp_path, PLANT, named))
    clock = Clock(stamp(0).replace(tzinfo=timezone.utc).timestamp(), timezone(timedelta()))
    for number, statuses in enumerate(followed(path, logged(truth := [*flows(1200)]))):
        if number in (0, 10, 30):
            journal = shifts.Journal(plant, clock, tmp_path, 30 * number)
        journal.add(statuses)
        if number == 9:
            with (tmp_path / "state/journal.jsonl").open("a") as file:
                file.write('{"version": 1, "sta')
        if number in (25, 39):
            journal.report(advisory=True, refresh=60)
    for name, own in ("2026-03-01 night", truth[:60]), ("2026-03-02 early", truth[60:-6]):
        rows = rows_of(tmp_path / "shifts" / f"{name}.csv")
        (fed,) = (r for r in rows if (r["kind"], r["node"], r["material"]) == ("mass", "feed", ""))
        true = sum(one["feed"].sum() for *_, one in own) / 100
        assert float(fed["value"]) == pytest.approx(true, rel=0.01)
        assert name in (tmp_path / "shifts" / f"{name}.html").read_text()
    kept = (tmp_path / "shifts/2026-03-02 early.csv").read_bytes()
    plant = read_layout(written(tmp_path, PLANT.replace("stone", "rock"), named))
    with pytest.warns(UserWarning, match="has changed"):
        shifts.Journal(plant, clock, tmp_path, 600.5)
    journal = shifts.Journal(plant, clock, tmp_path, 630)
    for statuses in followed(plant.path, logged(truth))[21:]:
        journal.add(statuses)
    journal.report(advisory=True, refresh=60)
    assert (tmp_path / "shifts/2026-03-02 early from 06.10.00.csv").exists()
    assert (tmp_path / "shifts/2026-03-02 early.csv").read_bytes() == kept
