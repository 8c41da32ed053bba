"""The camera that learns inside the twin, against learning from boxes on the same frames.

    python benchmarks/twin_learning.py [samples] [residuals] [quiet] [--out DIR] [--seeds N]...
        [--no-baselines]

It runs the plants in examples/twin. All seeds share one detector, which was trained without cans
and with `--quick`. It resumes, and several copies may share one DIR.
"""

import argparse
import shutil
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from common import SEEDS, print_table, spread
from disk_cache import DiskCache
from scenarios import Scenarios

from orthokeep import vision
from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.memory import retuned
from orthokeep.core.memory.settings import resolve
from orthokeep.plant.layout import Fault, Layout, Sampling, read_layout
from orthokeep.plant.simulator.camera import Renderer
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.methods import paper_memory
from orthokeep.twin.run.logbook import Logbook
from orthokeep.twin.run.report import write_report
from orthokeep.twin.run.run import operate
from orthokeep.twin.run.sources import Simulated
from orthokeep.twin import Twin
from orthokeep.twin.camera import detector as belt_detector
from orthokeep.vision.models.inference.detection import score
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.new_classes import with_classes_of
from orthokeep.vision.learning.stepped.online import FixedRateStepper
from orthokeep.vision.learning.memory import image_loss
from orthokeep.vision.models.model import Model, Rates
from orthokeep.vision.runtime import seeded

EXAMPLES = Path(__file__).parents[1] / "examples" / "twin"
CPU = torch.device("cpu")
CANS_APPEAR, WEIGHED_SECONDS = 300, 600
GRID = {
    "naming": (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1),
    "damping": (0.1, 1.0, 10.0),
    "locating": (0.0, 1e-3, 0.01),
}


class Benchmark:
    def __init__(self, out: Path, baselines: bool) -> None:
        self.baselines = ("fisher", "SGD") * baselines
        self.out, self.film = out, Scenarios(out, out / "films").film
        self.journal, old = Journal(out / "learning", {}), self.film("old", "train")
        if not (out / "belt.safetensors").exists():
            vision.train(out / "films" / "old", out / "belt.safetensors", quick=True)
        self.base = Model.load(out / "belt.safetensors", CPU)
        if baselines:
            with DiskCache(out / "cache"):
                self.fisher = paper_memory(self.base.adapter, old, resolve("fisher", samples=256))

    def plant(self, example: str, name: str) -> Layout:
        shutil.rmtree(folder := self.out / name, ignore_errors=True)
        folder.mkdir()
        shutil.copy(self.out / "belt.safetensors", folder)
        return read_layout(shutil.copy(EXAMPLES / f"cans-from-{example}.toml", folder))

    def logged(self, layout: Layout, twin: Twin, seconds: int, seed: int) -> Logbook:
        source = Simulated(layout, seed)
        book = Logbook(layout, source.truth, source.clock)
        for statuses in operate(layout, twin, source, seconds):
            book.add(statuses)
        write_report(book, layout.path.with_name("report.html"), advisory=False)
        return book

    def f1(self, detector, split: str = "test") -> float:
        return score(detector, self.film("mixed", split))["f1"]

    def run(self, example: str, seed: int) -> dict:
        layout, boxes, lessons = self.plant(example, f"{example}-{seed}"), {}, []
        film, lesson = Renderer.frame, belt_detector.teach

        def filmed(*arguments):
            frame = film(*arguments)
            boxes[frame.time] = frame.objects
            return frame

        def cached(model, samples, known):
            lessons.append(samples)
            with DiskCache(self.out / "cache"):
                return lesson(model, samples, known)

        # The flows are scored after the last lesson, and F1 at that lesson.
        twin, seconds = Twin(layout), 1700 if example == "samples" else CANS_APPEAR + 1200
        with (
            patch.object(Renderer, "frame", filmed),
            patch.object(belt_detector, "teach", cached),
        ):
            book = self.logged(layout, twin, seconds, 10 + seed)
        times = {kind: [] for kind in ("flagged", "learned")}
        for time, _, event in book.events():
            if event.kind in times and event.text.startswith("belt.camera"):
                times[event.kind].append(time - CANS_APPEAR)
        labelled = [
            replace(s, names=tuple(n for n, _ in own), boxes=tuple(b for _, b in own))
            for s in lessons[-1]
            for own in [boxes[int(s.image.stem)]]
        ]
        learned = Model.load(layout.path.with_name(f"belt-{len(lessons)}.safetensors"), CPU)
        with DiskCache(self.out / "cache"), seeded(seed):
            f1 = {"before": self.f1(self.base.adapter), "default": self.f1(learned.adapter)}
            f1["boxes"] = self.f1(teach(self.base, labelled, []).adapter())
            for method in self.baselines:
                tuned = partial(self.tuned, method, lessons[-1])
                knobs = self.journal.once(f"{example}-{method}", tuned)
                f1[method] = self.f1(self.stepped(method, lessons[-1], knobs))
        twin.close()
        last = [s for s in book.estimates("belt") if s.time >= times["learned"][-1] + CANS_APPEAR]
        last = last[-WEIGHED_SECONDS // book.step :]
        flows = {
            name: sum(s.flows[name][0] for s in last) / sum(book.true_flows(s)[name] for s in last)
            for name in layout.materials
        }
        return {"f1": f1, "flows": flows, "frames": len(labelled), **times}

    def stepped(self, method: str, samples: list, knobs: dict):
        """As the paper learns, on the labels that the default method assigned."""
        detector = with_classes_of(self.base.adapter, samples)
        memory = fitted(retuned(self.fisher, damping=knobs["damping"]), detector.model)
        project = memory.project if method == "fisher" else lambda gradients: gradients
        stepper = FixedRateStepper(detector, project, Rates.model_validate(knobs))
        for sample in samples:
            stepper.step(partial(image_loss, sample=sample))
        return detector

    def tuned(self, method: str, samples: list) -> dict:
        best = {"naming": 0.01, "damping": 1.0, "locating": 0.0}
        for key in (key for key in GRID if key != "damping" or method == "fisher"):
            trials = [best | {key: value} for value in GRID[key]]
            best = max(trials, key=lambda one: self.f1(self.stepped(method, samples, one), "val"))
        return best

    def quiet(self) -> dict:
        """An hour with no cans and a sample every three minutes; then two faults."""
        found = {}
        for name, example, seconds in (
            ("hour", "samples", 3600),
            ("mistyped", "samples", 200),
            ("stuck", "residuals", 500),
        ):
            layout = self.plant(example, name)
            layout.nodes["feed"].changes.clear()
            slip = 10 if name == "mistyped" else 1
            plan = Sampling(node="magnet", start=120, every=180, count=19, slip=slip)
            layout.samples[:] = [plan] * (name != "stuck")
            if name == "stuck":  # at a reading that would pass for cans
                scale = layout.nodes["metal"].scale.model_copy(
                    update={"fault": Fault(at=120, stuck=True, reads=0.05)}
                )
                layout.nodes["metal"] = layout.nodes["metal"].model_copy(update={"scale": scale})
            events = self.logged(layout, Twin(layout), seconds, 20).events()
            found[name] = [f"{time} s: {e.text}" for time, _, e in events if e.kind != "sample"]
            found[f"{name}: models written"] = len([*layout.path.parent.glob("belt-*")])
        return found


def main(parts: list[str], out: Path, seeds: list[int] | None, baselines: bool) -> None:
    warnings.simplefilter("ignore")
    benchmark = Benchmark(out, baselines)
    for part in parts or ["samples", "residuals", "quiet"]:
        if part == "quiet":
            print(benchmark.journal.once(part, benchmark.quiet))
            continue
        runs = [
            benchmark.journal.once(f"{part}-{seed}", partial(benchmark.run, part, seed))
            for seed in seeds or SEEDS
        ]
        f1 = {name: [run["f1"][name] for run in runs] for name in runs[0]["f1"]}
        shares = {n: [100 * a / b for a, b in zip(f1[n], f1["boxes"], strict=True)] for n in f1}
        rows = ([name, spread(own), f"{spread(shares[name], 1)}%"] for name, own in f1.items())
        print_table([part, "F1", "of that from boxes"], rows)
        errors = [spread((100 * r["flows"][n] - 100 for r in runs), 1) for n in runs[0]["flows"]]
        print_table(["", *runs[0]["flows"]], [["error in mass flow, %", *errors]])
        print("\nThe largest:", max(abs(v - 1) for run in runs for v in run["flows"].values()))
        for key in ("flagged", "learned", "frames"):
            print(f"{key}:", [run[key] for run in runs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/twin-learning"))
    parser.add_argument("--seeds", type=int, action="append")
    parser.add_argument("--no-baselines", dest="baselines", action="store_false")
    main(**vars(parser.parse_args()))
