import csv
import json
import re
import shlex

import pytest
from scenes import write_scenes

from orthokeep import study, vision
from orthokeep.study.comparison import catalogue, runs, tuning
from orthokeep.study.comparison.experiment import Experiment
from orthokeep.study.demonstration import demo as demonstration

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated", "ignore:.*will say little")

NEW = "=<b>$x_$"  # a formula, a tag and broken mathematics
OPTIONS = {"new": NEW, "limit": 20, "backbone": "tiny", "budget": "2MB", "device": "cpu"}
FLAGS = [text for key, value in OPTIONS.items() for text in (f"--{key}", value)] + ["--quick"]
OPTIONS |= {"quick": True}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """The data and the folder of a short comparison of all methods, interrupted once."""
    data, out = (tmp_path_factory.mktemp(name) for name in ("data", "a report"))
    for split, count in (("train", 50), ("val", 10), ("test", 10)):
        write_scenes(data / split, count, seed=len(split))
    for label in data.glob("*/*.xml"):
        label.write_text(label.read_text().replace(">cross<", ">=&lt;b&gt;$x_$<"))
    learn_all, trials = runs.learn_all, []

    def interrupted_once(learner, task, label):
        trials.append(label)
        if len(trials) == 4:
            raise KeyboardInterrupt
        return learn_all(learner, task, label)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "MOST_TRIALS", 2)
        patch.setattr(runs, "learn_all", interrupted_once)
        with pytest.raises(KeyboardInterrupt):
            study.compare(data, out, methods=["all"], **OPTIONS)
        study.compare(data, out, methods=["all"], **OPTIONS)
    assert len(trials) == 2 * (len(catalogue.ALL) - 3) + 1  # only the broken trial ran twice
    return data, out


def test_the_tables_cover_every_method(compared):
    _, out = compared
    methods = json.loads((out / "results.json").read_text())["methods"]
    assert tuple(methods) == catalogue.ALL
    assert [point["images"] for point in methods["full"]["curve"]] == [0, 15, 20]
    assert methods["retrain"]["new_f1"] > 0.8
    assert all(methods[name]["cost"]["bytes"] <= 2e6 for name in ("auto", "kronecker", "replay"))
    summary, curves = (
        list(csv.DictReader((out / name).read_text("utf-8-sig").splitlines()))
        for name in ("summary.csv", "curves.csv")
    )
    assert [float(row["f1"]) for row in summary] == [one["f1"] for one in methods.values()]
    assert {row["class"] for row in curves} == {"bar", "disc", f"'{NEW}"}


def test_the_report_is_self_contained_and_keeps_names_as_text(compared):
    page = (compared[1] / "report.html").read_text("utf-8")
    sources = re.findall(r'(?:src|href)="(.{5})', page)
    assert len(sources) > 3 * len(catalogue.ALL)
    assert set(sources) == {"data:"}
    assert NEW not in page
    assert "=&lt;b&gt;$x_$" in page


@pytest.mark.parametrize("name", ["auto", "input"])
def test_the_recommended_command_repeats_the_comparison(run, compared, tmp_path, monkeypatch, name):
    data, out = compared
    monkeypatch.setattr("orthokeep.study.comparison.advice.choose", lambda *_: name)
    monkeypatch.setattr(Experiment, "result", lambda *_: pytest.fail("computed again"))
    status, printed, _ = run("compare", data, "--out", out, "--methods", "sgd", *FLAGS)
    assert status == 0
    assert "kronecker" in printed  # the methods of the earlier run stay
    (command,) = (line for line in printed.splitlines() if "orthokeep learn" in line)
    monkeypatch.chdir(tmp_path)
    arguments = [data if word == "NEW_DATA" else word for word in shlex.split(command)[1:]]
    assert run(*arguments, "--limit", 20)[0] == 0
    reported = json.loads((out / "results.json").read_text())["methods"][name]["f1"]
    repeated = vision.evaluate("learned.safetensors", data)["f1"]
    assert repeated == pytest.approx(reported, abs=0.12)  # Among ten images, one object is 0.06.


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "holds work with another seed"),
        (["--methods", "full,best"], "no method is named 'best'"),
        (["--new", "tin"], "has no class 'tin'"),
        (["--stream", "all"], "mixed or new"),
    ],
)
def test_bad_input(run, compared, flags, message):
    data, out = compared
    status, _, err = run("compare", data, "--out", out, *FLAGS, *flags)
    assert (status, len(err.splitlines())) == (2, 1)
    assert message in err


def test_the_demo_teaches_cans_to_the_model_that_it_ships(run, tmp_path, monkeypatch):
    size = demonstration._Size(stream=16, validation=8, test=24, evaluations=2)
    monkeypatch.setattr(demonstration, "SIZE", size)
    status, out, _ = run("demo", "--out", tmp_path)
    assert status == 0
    rows = [line.split()[0] for line in out.splitlines() if line.strip()]
    assert rows.count("protected") == rows.count("unprotected") == 1
    assert all(word in out for word in ("measured kg", "report.html"))
    about = vision.inspect(tmp_path / "model.safetensors")
    assert (about["classes"][-1], "class statistics" in about["layers"]) == ("can", True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["methods"]["auto"]["f1"] > results["before"]["f1"] + 0.05
    assert demonstration.BASE.stat().st_size < 3e6
    assert (tmp_path / "report.html").exists()
