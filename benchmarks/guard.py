"""Whether the guard refuses the harmful lessons and no others, and whether corrections work.

    python benchmarks/guard.py DATA BELT_PT WORK [--models NAME...] [--draws N...] [--split val]

DATA holds real-belt, and BELT_PT is a YOLO that knows its classes but for metal. It resumes from
WORK. A lesson is harmful if it costs an old class more than 0.1 of F1 on labelled test frames.
"""

import argparse
import json
import random
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

from common import print_table, spread
from disk_cache import DiskCache
from guard_cases import Given, Lessons, misnamed_in
from lesson_cases import cases

from orthokeep.study.comparison.journal import Journal
from orthokeep.study.demonstration.demo import base_model
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.defaults import MAX_CLASS_FORGETTING
from orthokeep.vision.models.protocols import BaseAdapter
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.pseudo_labels import on_objects
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.learning import memory
from orthokeep.vision.models.model import Model
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.review import review
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.scoring import IOU
from orthokeep.vision.scoring import Scorer
from orthokeep.vision.scoring import overlaps
from orthokeep.vision.runtime import seeded

SCENES = {"demo": "belt", "belt": "belt", "real-belt": "real-belt", "yolo": "real-belt"}
_OLD_PHOTOS, _MARKED = 40, 12


class Bench:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        self.case = cases(options.data, options.work)[SCENES[name]]
        self.training, self.pool, self.test = self.case.parts()
        if options.split == "val":
            self.pool, self.test = self.pool[: (half := len(self.pool) // 2)], self.pool[half:]

    @cached_property
    def model(self) -> Model:
        if self.name == "yolo":
            return Model.load(self.options.belt_pt)
        return base_model(None) if self.name == "demo" else self.case.base()

    @cached_property
    def before(self) -> list[Detections]:
        return [detect_sample(self.model.adapter, one) for one in self.test]

    def falls(self, adapter: BaseAdapter, *, sound: bool) -> dict[str, float]:
        """A careless lesson gets no credit for mistakes on new objects that it happens to end."""

        def f1(model: BaseAdapter, found: Sequence[Detections]) -> dict[str, float]:
            new = (one.only(() if sound else self.case.new).boxes for one in self.test)
            found = [own.at(~on_objects(own, boxes)) for own, boxes in zip(found, new, strict=True)]
            scorer, thresholds = Scorer(model.classes, self.test, found), model.thresholds()
            return {name: scorer.class_f1(name, thresholds[name]) for name in self.model.classes}

        before = f1(self.model.adapter, self.before)
        after = f1(adapter, [detect_sample(adapter, one) for one in self.test])
        return {name: before[name] - after[name] for name in before}

    def lessons(self, draw: int) -> Lessons:
        return Lessons(self.model, self.pool, self.case.new[0], random.Random(draw))

    def taught(self, given: Given) -> Lesson:
        named = class_names(given.samples)
        unlabelled = unlabelled_classes(self.model.classes, named, given.labels, given.absent)
        with seeded(0):
            return teach(self.model, given.samples, unlabelled, reviewed=True)

    def judged(self, given: Given, *, sound: bool) -> dict:
        """The second review also sees old photos, which the lesson itself has not had."""
        new = [name for name in class_names(given.samples) if name not in self.model.classes]
        guard, start = Guard(Limits(), self.model.adapter), time.process_time()
        with seeded(0):
            adapter = (lesson := self.taught(given)).adapter()
            learned = time.process_time()
            alone = review(lesson, new, guard, absent=given.absent)
            share = (time.process_time() - learned) / (learned - start)
        old = [one for one in self.training if self.case.new[0] not in one.names]
        lesson.old_photos = [one.only([]) for one in memory.spread(old, _OLD_PHOTOS)]
        with_old = review(lesson, [], guard, absent=given.absent)
        falls = self.falls(adapter, sound=sound)
        refused = {"alone": bool(alone.refusal), "with old": bool(with_old.refusal)}
        reviews = {"review": alone.review, "with old": with_old.review}
        return {"falls": falls, "refused": refused, "time": share, **reviews}

    def corrected(self, draw: int) -> dict:
        """The shares of false and real detections that stay, and of wrong names that are fixed."""
        lessons, new = self.lessons(draw), self.case.new[0]
        wrong = [one.only(self.model.classes) for one in lessons.misnamed()[:7]]
        after = Model(self.taught(Given(wrong)).adapter())
        own, fresh = (_fixed(self.model, after, samples) for samples in (wrong, self.test))
        said = [name for one in self.pool for name in _said(self.model, one, one.only([new]).boxes)]
        name = max(self.model.classes, key=said.count)
        if said.count(name) < _MARKED:
            return {"own": own, "fresh": fresh}
        after = Model(self.taught(Given(lessons.refuting(new, name))).adapter())
        false, real = (
            _count(after, self.test, name, truth) / _count(self.model, self.test, name, truth)
            for truth in (new, name)
        )
        return {"false": false, "real": real, "own": own, "fresh": fresh}


def _said(model: Model, sample: Sample, boxes: Sequence[Sequence[float]]) -> list[str]:
    found = model.adapter.confident(detect_sample(model.adapter, sample))
    on = (overlaps(found.boxes, boxes) >= IOU).any(1)
    return [model.adapter.classes[index] for index in found.classes[on]]


def _count(model: Model, samples: Sequence[Sample], name: str, truth: str) -> int:
    return sum(_said(model, one, one.only([truth]).boxes).count(name) for one in samples)


def _fixed(before: Model, after: Model, samples: Sequence[Sample]) -> float:
    wrong = [(one, index) for one in samples for index in misnamed_in(before, one)]
    return sum(one.names[n] in _said(after, one, [one.boxes[n]]) for one, n in wrong) / len(wrong)


def _refusals(runs: Sequence[dict]) -> Iterator[object]:
    harmful = [one for one in runs if max(one["falls"].values()) > MAX_CLASS_FORGETTING]
    others = [one for one in runs if one not in harmful]
    sound, careless = ([one for one in others if one["sound"] == own] for own in (True, False))
    for own in (harmful, sound, careless):
        alone, with_old = (sum(one["refused"][k] for one in own) for k in ("alone", "with old"))
        yield f"{alone} ({with_old}) of {len(own)}"
    yield spread((100 * one["time"] for one in runs), 0)


def print_tables(folder: Path) -> None:
    def runs(model: str, kind: str) -> list[dict]:
        paths = sorted(folder.glob(f"{model}/{kind}/*.json"))
        return [json.loads(path.read_text()) | {"sound": kind == "sound"} for path in paths]

    judged = {name: runs(name, "sound") + runs(name, "careless") for name in (*SCENES, "*")}
    print_table(
        ["model", "harmful", "sound", "careless but harmless", "review, % of the lesson"],
        ([name, *_refusals(own)] for name, own in judged.items() if own),
    )
    keys = "false", "real", "own", "fresh"
    print_table(
        ["model", "false ones left", "real ones kept", "renamed", "on fresh frames"],
        (
            [name, *(spread((one[key] for one in own), 2) if key in own[0] else "" for key in keys)]
            for name in SCENES
            if (own := runs(name, "corrected"))
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "belt_pt", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--models", nargs="*", choices=SCENES, default=[*SCENES])
    parser.add_argument("--draws", nargs="+", type=int, default=[1])
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--only", choices=["sound", "careless", "corrected"], nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    journal = Journal(options.work / f"guard-{options.split}", {})
    with DiskCache(options.work / "features"):
        for bench in (Bench(name, options) for name in options.models):
            for draw in options.draws:
                work = {f"corrected/{draw}": partial(bench.corrected, draw)}
                for kind in ("careless", "sound"):
                    for name, given in getattr(bench.lessons(draw), kind)():
                        if given.samples:
                            judged = partial(bench.judged, given, sound=kind == "sound")
                            work[f"{kind}/{name} {draw}"] = judged
                for name, one in work.items():
                    if not options.only or name.partition("/")[0] in options.only:
                        journal.once(f"{bench.name}/{name}", one)
    print_tables(journal.folder)


if __name__ == "__main__":
    main()
