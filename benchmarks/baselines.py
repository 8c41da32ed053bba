"""Plain SGD, the new output alone, and replay, each tuned once for a data set.

All three get the labels that `learn` fills in, without which they erase the unlabelled classes.
"""

import random
from collections.abc import Callable
from functools import partial
from io import BytesIO

from scenarios import Samples, Scenario, Scenarios

from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.learners import Knobs, only_new_rows
from orthokeep.vision.data import class_names
from orthokeep.vision.data.images import open_image
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.inference.detection import detect_sample, score
from orthokeep.vision.inference.views import scaled
from orthokeep.vision.lesson.lesson import with_classes_of
from orthokeep.vision.lesson.memory import image_loss
from orthokeep.vision.lesson.pseudo_labels import filled, unlabelled_classes
from orthokeep.vision.lesson.steps import Pupil, Rates
from orthokeep.vision.model import Model

BASELINES = ("sgd", "output", "replay")
TUNED_ON = {"trashnet": "1 metal", "belt": "3 mixed frames", "bccd": "5 platelets"}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
FINER_RATES = (0.018,)  # platelets are learned only just short of diverging
MOVES = [("locating", factor) for factor in (0.3, 3)] + [("naming", f) for f in (3, 0.6, 1.7)]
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
        return self._run(kind, base.detector, scenario, knobs)

    def _tuned(self, kind: str, data: str) -> Knobs:
        scenario = self.scenarios.by_name[TUNED_ON[data]](0)
        base, validation = self.base(scenario, 0).detector, scenario.validation.everything

        def trial(knobs: Knobs) -> float:
            with seeded(0):
                return score(self._run(kind, base, scenario, knobs), validation)["f1"]

        def kept(knobs: Knobs) -> float:
            name = f"trials/{data}-{kind}-{knobs['locating']:g}-{knobs['naming']:g}"
            return self.journal.once(name, partial(trial, knobs))

        # Both rates together, and then each alone, for as long as that gains.
        steps = kind != "output"
        rates = (*RATES, *(FINER_RATES if data == "bccd" else ()))
        best = max(({"locating": rate * steps, "naming": rate} for rate in rates), key=kept)
        for knob, factor in MOVES:
            while kept(moved := best | {knob: float(f"{best[knob] * factor:.2g}")}) > kept(best):
                best = moved
        return best

    def _run(self, kind: str, base: Detector, scenario: Scenario, knobs: Knobs) -> Detector:
        rng, detector = random.Random(0), base
        room = self._room(scenario, base.image_size) if kind == "replay" else 0
        stored = rng.sample(scenario.old, min(room, len(scenario.old)))
        for stream in scenario.streams:
            known, labelled = len(detector.classes), _filled_in(detector, stream)
            detector = with_classes_of(detector, stream)
            if kind == "output" and len(detector.classes) == known:
                continue
            project = (
                partial(only_new_rows, detector=detector, known=known) if kind == "output" else dict
            )
            pupil = Pupil(detector, project, Rates(**knobs))
            for sample in labelled:
                for one in [sample, *rng.sample(stored, bool(stored))]:
                    pupil.step(partial(image_loss, sample=one))
            stored = rng.sample(stored + labelled, min(len(stored + labelled), room))
        return detector

    def _room(self, scenario: Scenario, size: int) -> int:
        """As many images as the budget holds as JPEG, though they are replayed without loss."""

        def jpeg_bytes() -> float:
            buffer, some = BytesIO(), random.Random(0).sample(scenario.old, 50)
            for sample in some:
                image = open_image(sample.image).resize(scaled(sample.size, size))
                image.save(buffer, "JPEG", quality=85, optimize=True)
            return buffer.tell() / len(some)

        return int(BUDGET / self.journal.once(f"tuned/{scenario.data}-jpeg", jpeg_bytes))


def _filled_in(detector: Detector, stream: Samples) -> Samples:
    unlabelled = unlabelled_classes(detector.classes, class_names(stream), "auto")
    if not unlabelled:
        return stream
    found = (detect_sample(detector, sample).above(detector.threshold) for sample in stream)
    return [filled(s, f, detector.classes, unlabelled) for s, f in zip(stream, found, strict=True)]
