"""`compare`'s plain SGD, new output and replay over the scenarios, tuned once for a data set.

All three get the labels that `learn` fills in, without which they erase the unlabelled classes.
"""

import random
from collections.abc import Callable
from functools import partial
from statistics import fmean

from scenarios import Scenario, Scenarios

from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.methods import Knobs, Method, NewOutput, Replay
from orthokeep.study.comparison.replay_buffer import as_jpeg
from orthokeep.study.comparison.tuning import climb
from orthokeep.vision.data import class_names
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.inference.detection import score
from orthokeep.vision.lesson.pseudo_labels import pseudo_labelled, unlabelled_classes
from orthokeep.vision.models.model import Model

BASELINES = ("sgd", "output", "replay")
TUNED_ON = {"trashnet": "1 metal", "belt": "3 mixed frames", "bccd": "5 platelets"}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
FINER_RATES = (0.018,)  # platelets are learned only just short of diverging
MOVES = [{"locating": factor} for factor in (0.3, 3)] + [{"naming": f} for f in (3, 0.6, 1.7)]
BUDGET = 8_000_000


class Baselines:
    def __init__(
        self, journal: Journal, scenarios: Scenarios, base: Callable[[Scenario, int], Model]
    ) -> None:
        self.journal, self.scenarios, self.base = journal, scenarios, base

    def learned(self, kind: str, base: Model, scenario: Scenario) -> Detector:
        knobs = self.journal.once(
            f"tuned/{scenario.data}-{kind}", partial(self._tuned, kind, scenario.data)
        )
        return self._run(kind, base.adapter, scenario, knobs)

    def _tuned(self, kind: str, data: str) -> Knobs:
        scenario = self.scenarios.by_name[TUNED_ON[data]](0)
        base, validation = self.base(scenario, 0).adapter, scenario.validation.everything

        def trial(knobs: Knobs) -> float:
            with seeded(0):
                return score(self._run(kind, base, scenario, knobs), validation)["f1"]

        def kept(knobs: Knobs) -> float:
            name = f"trials/{data}-{kind}-{knobs['locating']:g}-{knobs['naming']:g}"
            return self.journal.once(name, partial(trial, knobs))

        # Both rates together, and then each alone, for as long as that gains.
        steps = kind != "output"
        rates = (*RATES, *(FINER_RATES if data == "bccd" else ()))
        starts = [{"locating": rate * steps, "naming": rate} for rate in rates]
        tried = [(start, kept(start)) for start in starts]
        return climb(max(starts, key=kept), MOVES, kept, tried, lambda rate: float(f"{rate:.2g}"))

    def _run(self, kind: str, base: Detector, scenario: Scenario, knobs: Knobs) -> Detector:
        rng, detector = random.Random(0), base
        room = self._room(scenario, base.image_size) if kind == "replay" else 0
        stored = rng.sample(scenario.old, min(room, len(scenario.old)))
        for stream in scenario.streams:
            if kind == "output" and set(detector.classes).issuperset(class_names(stream)):
                continue
            unlabelled = unlabelled_classes(detector.classes, class_names(stream), "auto")
            labelled = pseudo_labelled(detector, stream, unlabelled)
            methods = {
                "sgd": Method,
                "output": NewOutput,
                "replay": partial(Replay, kept=stored, rng=rng),
            }
            learner = methods[kind](Model(detector), stream).learner(knobs)
            for sample in labelled:
                learner.step(sample)
            detector = learner.adapter
            stored = rng.sample(stored + labelled, min(len(stored + labelled), room))
        return detector

    def _room(self, scenario: Scenario, size: int) -> int:
        """As many images as the budget holds as JPEG, though they are replayed without loss."""

        def jpeg_bytes() -> float:
            return fmean(
                len(as_jpeg(one, size)) for one in random.Random(0).sample(scenario.old, 50)
            )

        return int(BUDGET / self.journal.once(f"tuned/{scenario.data}-jpeg", jpeg_bytes))
