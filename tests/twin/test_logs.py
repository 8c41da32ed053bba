"""Historians' exports, the shift report, and fitting."""

import csv
import json
import re
from datetime import datetime, timedelta, timezone

import openpyxl
import pytest
from plants import written
from small_line import PLANT, as_rows, flows, logged, purity, saved, sorts_as_rows, stamp

from orthokeep import InputError
from orthokeep.plant.layout import read_layout
from orthokeep.study import run_twin
from orthokeep.twin import Twin
from orthokeep.twin.run.recordings import Recorded, read_samples

HEADER, *ROWS = as_rows(INPUTS := logged([*flows(300)], sorted_at=["product"]))
BERLIN = "step = 30", 'step = 30\ntimezone = "Europe/Berlin"'
WINTER = timezone(timedelta(hours=1))


def in_unit(factor):
    return [[row[0], *(one * factor for one in row[1:-1]), row[-1]] for row in ROWS]


def at(written_as):
    return [HEADER, *([written_as(row[0].replace(tzinfo=WINTER)), *row[1:]] for row in ROWS)]


def long(*more):
    cells = (zip(HEADER[1:], row[1:], strict=True) for row in ROWS)
    return [[row[0], *cell, *more] for row, own in zip(ROWS, cells, strict=True) for cell in own]


def wincc(when):
    return f"{(when - datetime(1899, 12, 30)) / timedelta(1) * 1e6:.4f}"


EXPORTS = {
    "another name for the time": [["Timestamp", *HEADER[1:]], *ROWS],
    "units in the header": [
        ["time", *(f"{n} [t/h]" for n in HEADER[1:-1]), "sorter.air (bar)"],
        *in_unit(3.6),
    ],
    "a row of units": [HEADER, ["", *["kg/h"] * 5, "bar"], *in_unit(3600)],
    "tags": [["time", "WT[101].PV", *HEADER[2:]], *ROWS],
    "long": [["DateTime", "TagName", "Value", "Quality"], *long("Good")],
    "Ignition": [["t_stamp", *HEADER[1:]], *ROWS],
    "WinCC": [
        ["VarName", "TimeString", "VarValue", "Validity", "Time_ms"],
        *([tag, f"{t:%m/%d/%Y %I:%M:%S %p}", value, 1, wincc(t)] for t, tag, value in long()),
        ["$RT_OFF$", "3/2/2026 6:05:00 AM", 0, 2, wincc(stamp(300))],
        ["$RT_COUNT$", 181, "", "", ""],
    ],
    "units in the cells": [
        HEADER,
        *(
            [r[0], *(f"{one} t/h".replace("-", "\u2212") for one in r[1:-1]), f"{r[-1]}bar"]
            for r in in_unit(3.6)
        ),
    ],
    "date and time apart": [["date", *HEADER], *([r[0].date(), r[0].time(), *r[1:]] for r in ROWS)],
    "an abbreviation": at(lambda when: f"{when:%F %T} CET"),
    "UTC": at(lambda when: f"{when.astimezone(timezone.utc):%FT%TZ}"),
    "epoch milliseconds": at(lambda when: round(1000 * when.timestamp())),
    "epoch seconds": at(lambda when: round(when.timestamp())),
}


def read(path, plant):
    recorded = Recorded(path, plant)
    return {
        (name, recorded.origin + time): pytest.approx(value)
        for name, own in recorded.series.items()
        for time, value in own.items()
    }


@pytest.fixture
def plant(tmp_path):
    tags = "[materials]", '[tags]\nfeed.scale = "WT[101].PV"\n[materials]'
    return read_layout(written(tmp_path, PLANT, BERLIN, tags))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [*EXPORTS, "a workbook"])
def test_an_export_gives_what_the_clean_file_gives(tmp_path, plant, kind):
    if kind in EXPORTS:
        path = saved(tmp_path / "export.csv", EXPORTS[kind])
    else:
        (book := openpyxl.Workbook()).active.append(["Exported on Monday"])
        for row in [["Line 2"], HEADER, *ROWS]:
            (book["Data"] if "Data" in book else book.create_sheet("Data")).append(row)
        book.save(path := tmp_path / "export.xlsx")
    clean = read(saved(tmp_path / "clean.csv", [HEADER, *ROWS]), plant)
    assert min(time for _, time in clean) == stamp(0).replace(tzinfo=WINTER).timestamp()
    assert read(path, plant) == clean


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([HEADER, *ROWS, [stamp(300), "Bad", "NaN", -9999]], "no readings: 3, such as Bad, NaN"),
        ([[*HEADER, "shift"], *([*row, "A"] for row in ROWS)], "skipped columns .*: shift"),
        (
            [["time", "tag", "value", "status"], *long(192), [stamp(300), "feed.scale", 9, 0]],
            "not good: 1",
        ),
        ([HEADER, *in_unit(3.6)], r"feed.scale reads about 7.\d+ kg/s, and 2 is expected"),
        ([HEADER, *ROWS[::6]], "60 s apart, so a step of 30 s only costs time"),
        ([row[:-1] for row in (HEADER, *ROWS)], "has no readings of sorter.air"),
    ],
)
def test_what_is_skipped_or_suspicious_is_said(tmp_path, plant, recwarn, rows, warning):
    assert max(Recorded(saved(tmp_path / "log.csv", rows), plant).series["feed.scale"]) < 300
    assert any(re.search(rf"log\.csv: .*{warning}", str(one.message)) for one in recwarn)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["time", "feed.scale (lb/h)"], [0, 1]], "feed.scale is in lb/h"),
        ([["time (min)", "feed.scale"], [0, 1]], "its times are in min"),
        ([["time", "feed.scale"], ["2026-03-02 06:00 CST", 1]], "CST may be several time zones"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, plant, rows, message):
    with pytest.raises(InputError, match=message):
        Recorded(saved(tmp_path / "log.csv", rows), plant)


@pytest.mark.filterwarnings("ignore")
def test_the_hour_that_comes_twice_and_local_hand_sorts_land_right(tmp_path, plant):
    night = [[f"2026-10-25 {time}", 2] for time in ("01:30", "02:30", "02:00", "02:30", "03:00")]
    recorded = Recorded(saved(tmp_path / "log.csv", [HEADER[:2], *night]), plant)
    assert [one.time for one in recorded.readings[::-1] if not one.held] == [
        0,
        3600,
        5400,
        7200,
        9000,
    ]
    zoneless = read_layout(written(tmp_path, PLANT))
    clock = Recorded(saved(tmp_path / "log.csv", at(str)), zoneless).clock
    (sample,) = read_samples(saved(tmp_path / "sorts.csv", sorts_as_rows(INPUTS)), zoneless, clock)
    assert (sample.start, sample.end) == (150, 210)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_log_in_another_encoding_is_read_or_names_the_option(run, tmp_path, encoding):
    path = written(
        tmp_path, PLANT, ("[materials]", '[tags]\nfeed.scale = "Förderband"\n[materials]')
    )
    log = saved(tmp_path / "log.csv", [["Zeit", "Förderband", *HEADER[2:]], *ROWS[:6]])
    log.write_text(log.read_text("utf-8"), encoding)
    command = "twin", "run", path, "--readings", log, "--out", tmp_path / "out"
    if encoding == "cp1252":
        assert "log.csv: not UTF-8 text; name its encoding, as with --encoding" in run(*command)[2]
    assert "no text encoding is named 'zip'" in run(*command, "--encoding", "zip")[2]
    assert run(*command, "--encoding", "cp1252")[::2] == (0, "")


def test_a_change_that_gains_nothing_is_not_advised(tmp_path):
    path = written(tmp_path, PLANT, ('wants = ["glass"]', ""))
    header, *rows = as_rows(logged([*flows(120)], lambda *_: 1))
    rows[-3:] = [[*row[:-1], 3] for row in rows[-3:]]  # the operator has just turned it up
    result = run_twin(path, tmp_path, readings=saved(tmp_path / "log.csv", [header, *rows]))
    assert result["to_do"] == []


def test_the_report_opens_with_what_to_do_in_the_plants_own_units(tmp_path):
    truth = [*flows(1200)]
    header, *rows = as_rows(
        logged(truth, lambda name, time: 1 + 0.2 * (name == "belt" and time > 500))
    )
    rows = [[row[0], *(3.6 * one for one in row[1:-1]), row[-1]] for row in rows]
    in_tonnes = ("step = 30", 'step = 30\nunit = "t/h"'), ("noise = 0.02", "noise = 0.072")
    path = written(tmp_path, PLANT, *in_tonnes, ("1.2, stone = 0.8", "4.32, stone = 2.88"))
    result = run_twin(path, tmp_path, readings=saved(tmp_path / "log.csv", [header, *rows]))
    change, check = result["to_do"]
    assert re.fullmatch(
        r"Change sorter.air from 2 to (3\.[5-9]|4).*, for \+\d\d\.\d points\.", change
    )
    assert re.match(r"Check belt.scale: it reads (1[89]|2[012])% too much .* at 06:1", check)
    page = (tmp_path / "report.html").read_text()
    titles = re.findall("<h2>(.*)</h2>", page)
    assert titles[:4] == ["What to do", "Outlets", "Mass balance", "Flow sheet"]
    assert "2 March 2026, 06:00 to 06:20" in page
    tonnes, rate, pure = map(
        float, re.search(r"<td>product<.*\s*<td>(\S*) .*<td>(.*)\s*<td>(.*?)%", page).groups()
    )
    true = sum(own["product"].sum() for *_, own in truth) / 100
    assert (tonnes, rate, pure) == pytest.approx(
        (true, true * 3600 / 1200, 100 * purity(2)), rel=0.03
    )
    with (tmp_path / "totals.csv").open(encoding="utf-8-sig") as file:
        row = [one for one in csv.DictReader(file) if one["node"] == "feed"][10]
    assert row["clock"] == "2026-03-02 06:05:00"
    assert 1.7 < float(row["low"]) < float(row["flow"]) < float(row["high"]) < 2.3


def test_fit_learns_a_curve_from_constant_splits_and_says_what_it_cannot(run, tmp_path):
    start, end = PLANT.index("over.air"), PLANT.index("[nodes.product]")
    constant = "splits = { glass = { eject = 0.5 }, stone = { eject = 0.15 } }\n"
    path = written(tmp_path, PLANT[:start] + constant + PLANT[end:])
    truth = [*flows(9000, lambda time: 1 + 3 * (time // 300 * 0.618 % 1))]
    inputs = logged(truth, sorted_at=["product", "reject"])
    files = (
        "--readings",
        saved(tmp_path / "log.csv", as_rows(inputs)),
        "--out",
        tmp_path / "new/fit.toml",
    )
    quality = "--quality", saved(tmp_path / "sorts.csv", sorts_as_rows(inputs))
    status, printed, _ = run("twin", "fit", path, *files, *quality, "--json")
    assert status == 0
    assert "sorter.air was only between 1 and 3.9" in " ".join(json.loads(printed)["unknown"])
    assert "# from the bunker" in files[-1].read_text()
    twin = Twin(files[-1], advisory=True)
    *_, last = (twin.step(period) for period in range(1, 20))
    now, advised = last["product"].outlooks
    assert 3.4 < (air := last["sorter"].set_points["air"]) < 4
    assert (now.purity, advised.purity) == pytest.approx((purity(2), purity(air)), abs=0.02)
    assert "product has no hand sort" in run("twin", "fit", path, *files)[1]
