"""The paper's experiment: VGG11 from scratch on four classes, then cans in three mixed streams.

    python benchmarks/paper.py [--out DIR]

It resumes, and works in two processes of one thread each. Nothing here is timed.
"""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, geometric_mean

import torch
from common import print_table, spread
from matplotlib.figure import Figure
from safetensors.torch import load_file

from orthokeep.core.memory.memory import Memory, header_of, retuned, states_of
from orthokeep.core.memory.settings import resolve
from orthokeep.io.tensorfile import write_plain
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.study.comparison import catalogue, runs
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.methods import Knobs, Method, Projected, make_method, paper_memory
from orthokeep.study.comparison.task import Task
from orthokeep.study.comparison.tuning import tuned
from orthokeep.study.demonstration.weighing import weigh_minutes
from orthokeep.vision.data import DataSet
from orthokeep.vision.models.inference.detection import score
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.learning.memory import make_memory
from orthokeep.vision.learning.memory import memory_settings
from orthokeep.vision.learning.memory import spread as evenly
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime import seeded
from orthokeep.vision.learning.training.basic import steps_for
from orthokeep.vision.learning.training.pipeline import Recipe

BACKBONE, IMAGE_SIZE, CPU = "vgg11-quarter", 270, torch.device("cpu")
RECIPE = Recipe(BACKBONE, IMAGE_SIZE, 0, CPU)
STREAMS, LENGTH, TEST, MINUTES = 3, 300, 120, 5
SAMPLES, CHECKPOINTS, LOW_RANK = 256, 16, 2
TUNED = ("full", "neig", "lowrank", "fisher", "sgd")


class Lab:
    def __init__(self, out: Path) -> None:
        torch.set_num_threads(1)
        warnings.filterwarnings("ignore", ".*truncated")
        self.out, self.journal = out, Journal(out, {})
        self.old, self.new = DataSet(out / "without-cans"), DataSet(out / "with-cans")
        old, frames = self.old.training(), self.new.training()
        validation, test = self.new.read("val"), self.new.testing()[:TEST]
        self.tasks = [
            Task("can", old, frames[start : start + LENGTH], validation, test)
            for start in range(0, STREAMS * LENGTH, LENGTH)
        ]

    @property
    def base(self) -> Model:
        return Model.load(self.out / "base.safetensors", CPU)

    def train(self) -> float:
        """The old task's F1. Weights are kept on the way, for gathering A during training."""
        old = self.tasks[0].old
        steps = steps_for(len(old))

        def keep(detector, step: int) -> None:
            number, remainder = divmod(step, steps // CHECKPOINTS)
            if not remainder:
                write_plain(self.out / f"checkpoint{number - 1}.safetensors", detector.state_dict())

        with seeded(0):
            detector = RECIPE.train(old, self.old.read("val"), on_step=keep).adapter
            memory = make_memory(detector, evenly(old, SAMPLES), memory_settings("auto", None))
        Model(detector, memory).save(self.out / "base.safetensors")
        return score(detector, self.old.testing())["f1"]

    def retrain(self) -> runs.Point:
        task = self.tasks[0]
        with seeded(0):
            detector = RECIPE.train(task.everything(), task.validation).adapter
        return runs.tested(detector, task, LENGTH)["curve"][0]

    def gathered(self) -> Memory:
        """Each column of A taken at a point of the training, and summed raw, as the paper does."""
        detector, memory = self.base.adapter, None
        samples = evenly(self.tasks[0].old, SAMPLES)
        for number in range(CHECKPOINTS):
            detector.load_state_dict(load_file(self.out / f"checkpoint{number}.safetensors"))
            own, settings = samples[number::CHECKPOINTS], resolve("full", alpha=1)
            with seeded(number):
                memory = make_memory(detector, own, settings, memory, of_loss=True)
        header, states = header_of(memory), states_of(memory)
        for name, layer in header.layers.items():  # so that `damping` applies
            states[name] = states[name].normalised(layer.shape).completed(header.settings)
        return retuned(memory, alpha=None)

    def method(self, name: str) -> Method:
        base, task = self.base, self.tasks[0]
        if name == "gathered":
            memory = self.gathered()
        elif name == "low":
            settings = resolve("lowrank", rank=LOW_RANK, samples=SAMPLES)
            memory = paper_memory(base.adapter, task.old, settings)
        else:
            return make_method(name, base, task, 0, self.out)
        return Projected(replace(base, memory=memory), task.stream, tuned=True)

    def tune(self, name: str) -> Knobs:
        return tuned(name, self.method(name), self.tasks[0], self.journal)

    def streams(self, name: str, settings: dict[str, Knobs]) -> dict[str, list[list[runs.Point]]]:
        """For each labelled setting, a curve for each stream."""
        method = self.method(name)
        before = runs.tested(self.base.adapter, self.tasks[0], 0)["curve"][0]

        def curve(knobs: Knobs, task: Task) -> list[runs.Point]:
            return runs.stream(method.learner(knobs), task, before, name)["curve"]

        return {
            label: [
                self.journal.once(f"curves/{name}-{label}-{index}", partial(curve, knobs, task))
                for index, task in enumerate(self.tasks)
            ]
            for label, knobs in settings.items()
        }

    def weigh(self) -> list[dict[str, float]]:
        """The default method's relative error in mass, for each minute after each stream."""
        frames, errors = self.new.testing(), []
        for task in self.tasks:
            learner = self.method("auto").learner({})
            runs.learn_all(learner, task, "auto")
            minutes = weigh_minutes(learner.adapter, task, self.new.root, frames)
            errors += [{n: w["measured"] / w["true"] - 1 for n, w in m.items()} for m in minutes]
        return errors


def job(out: Path, work: str, key: str = "", *arguments: object) -> object:
    lab = Lab(out)
    name = "-".join(filter(None, [work, key]))
    with FeatureCache(varied=False):
        return lab.journal.once(name, lambda: getattr(lab, work)(*filter(None, [key]), *arguments))


def film(out: Path, name: str) -> None:
    layout = read_layout()
    if (out / name).exists():
        return
    if name == "without-cans":
        record(layout.without({"can"}), out / name, {"train": 1000, "val": 100, "test": 150}, 200)
    else:
        record(
            layout, out / name, {"train": STREAMS * LENGTH, "val": 100, "test": 60 * MINUTES}, 201
        )


def plan(best: dict[str, Knobs]) -> dict[str, dict[str, Knobs]]:
    """The shared learning rate favours no method: it is the geometric mean of their best ones."""
    rates = [knobs[term] for knobs in best.values() for term in ("locating", "naming")]
    shared = dict.fromkeys(("locating", "naming"), float(f"{geometric_mean(rates):.1g}"))
    settings = {name: {"tuned": knobs, "shared": knobs | shared} for name, knobs in best.items()}
    # As α goes to 0, Eq. 10 is (1 + ω)P, so `neig` also runs with `full`'s step over 1 + ω.
    gain = 1 + resolve("neig").omega
    settings["neig"]["matched"] = best["full"] | {
        term: best["full"][term] / gain for term in shared
    }
    return settings | {
        "gathered": {"as full": best["full"]},
        "low": {"as lowrank": best["lowrank"]},
        "auto": {"untuned": {}},
        "unprotected": {"untuned": {}},
    }


def print_curves(settings: dict[str, dict[str, Knobs]], curves: dict[str, dict]) -> None:
    rows = []
    for name in ("auto", "unprotected", *catalogue.PAPER, "sgd", "gathered", "low"):
        for label, streams in curves[name].items():
            found = [runs.outcome(curve, "can") for curve in streams]
            percent = (
                [one["f1"] for one in found],
                [one["best_f1"] for one in found],
                [one["best_f1"] - one["f1"] for one in found],
                [one["new_f1"] for one in found],
            )
            rows.append(
                [
                    name,
                    label,
                    " / ".join(f"{value:.2g}" for value in settings[name][label].values()),
                ]
                + [spread((100 * value for value in values), 1) for values in percent]
                + [spread(one[key] for one in found) for key in ("stability", "plasticity")]
                + [spread((one["learned_after"] or LENGTH for one in found), 0)]
            )
    header = "method, run, settings, final F1, best F1, lost from best, can, stability, plasticity"
    print_table([*header.split(", "), "learned after"], rows)


def draw_curves(curves: dict[str, dict], retrained: float, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, label in zip(panels, ("tuned", "shared"), strict=True):
        for name in ("auto", *catalogue.PAPER, "sgd"):
            streams = curves[name].get(label) or curves[name]["untuned"]
            means = [100 * fmean(p["f1"] for p in points) for points in zip(*streams, strict=True)]
            axes.plot([point["images"] for point in streams[0]], means, label=name)
        axes.axhline(100 * retrained, color="black", ls="--", lw=1, label="retrained")
        axes.set(title=f"{label} learning rates", xlabel="images learned")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("F1 in %, mean of three streams")
    panels[1].legend(loc="lower right", ncols=2)
    figure.savefig(path, dpi=110)


def main(out: Path) -> None:
    Journal(out, {})
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        start = partial(pool.submit, job, out)
        list(pool.map(partial(film, out), ("without-cans", "with-cans")))
        trained, retrained = start("train"), start("retrain")
        print(f"The old task's F1 is {100 * trained.result():.1f}%.", flush=True)
        tuning, weighed = {name: start("tune", name) for name in TUNED}, start("weigh")
        settings = plan({name: future.result() for name, future in tuning.items()})
        testing = {name: start("streams", name, own) for name, own in settings.items()}
        curves = {name: future.result() for name, future in testing.items()}

    before, bound = curves["auto"]["untuned"][0][0], retrained.result()
    *labels, _ = before["confusion"]["labels"]
    cans = before["confusion"]["counts"][labels.index("can")]
    print(f"Once cans appear it is {100 * before['f1']:.1f}%.")
    print(f"{cans[labels.index('cup')] / sum(cans):.0%} of the cans are taken for cups.")
    print(f"Retraining reaches {bound['f1']:.1%}, and {bound['classes']['can']['f1']:.1%} on cans.")
    print_curves(settings, curves)
    draw_curves(curves, bound["f1"], out / "curves.png")
    errors = {name: [minute[name] for minute in weighed.result()] for name in labels}
    print_table(
        ["material", "error in a minute, %", "largest, %", "minutes within 10%"],
        (
            [
                name,
                spread((100 * e for e in own), 1),
                f"{100 * max(map(abs, own)):.1f}",
                f"{fmean(abs(e) <= 0.1 for e in own):.0%}",
            ]
            for name, own in errors.items()
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    main(**vars(parser.parse_args()))
