"""Small lessons, sound and careless, made from any labelled frames."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import IOU, overlaps
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.model import Model

_FRAMES = 12


def renamed(samples: Sequence[Sample], names: dict[str, str]) -> list[Sample]:
    return [replace(one, names=tuple(names.get(n, n) for n in one.names)) for one in samples]


class Given(NamedTuple):
    samples: list[Sample]
    labels: str = "auto"
    absent: tuple[str, ...] = ()


@dataclass
class Lessons:
    """`pool` has all its labels, also those of the class `new`, which the model lacks."""

    model: Model
    pool: Sequence[Sample]
    new: str
    rng: random.Random

    def sound(self) -> Iterator[tuple[str, Given]]:
        new, known = self.new, self.model.classes
        a, b, *_ = self.rng.sample(known, len(known))
        for count in (3, 6, _FRAMES, 25):
            yield f"a new class in {count}", Given(self.showing(new, count))
        yield "every label", Given(self.showing(new, labelled=[new, *known]))
        yield "every label, and said so", Given(self.showing(new, labelled=[new, *known]), "all")
        yield "some known classes labelled", Given(self.showing(new, labelled=[new, a, b]))
        yield "more of a known class", Given(self.showing(a))
        yield "more of another", Given(self.showing(b, 6))
        yield "more of all known classes", Given(self.showing(a, labelled=known))
        yield "false detections marked", Given(self.refuting(new))
        yield "misnamed objects renamed", Given([one.only(known) for one in self.misnamed()[:7]])

    def careless(self) -> Iterator[tuple[str, Given]]:
        new, known = self.new, self.model.classes
        a, b, *others = self.rng.sample(known, len(known))
        for name, count in ((a, 2), (b, 6), (others[0], _FRAMES)):
            yield f"another name in {count}", Given(renamed(self.showing(name, count), {name: "x"}))
        both = self.showing(b, labelled=[b, new])
        yield "old objects among the new", Given(renamed(both, {b: new}))
        yield "a known class's name", Given(renamed(self.showing(a), {a: b}))
        shifted = dict(zip(known, [*known[1:], known[0]], strict=True))
        yield "names off by one", Given(renamed(self.showing(a, labelled=known), shifted))
        yield "falsely absent", Given([one.only([]) for one in self.showing(b)], absent=(b,))
        yield "falsely complete", Given(self.showing(new), "all")
        yield "no labels, said to be all", Given([one.only([]) for one in self.showing(a)], "all")
        yield "real objects marked false", Given(self.refuting(a))
        few = [one.only([]) if n % 3 else one for n, one in enumerate(self.showing(b))]
        yield "most labels forgotten", Given(few)
        yield "boxes of a mirrored image", Given([*map(_mirrored, self.showing(a))])
        yield "boxes at half the scale", Given([*map(_halved, self.showing(b, labelled=known))])

    def showing(
        self, name: str, count: int = _FRAMES, labelled: Sequence[str] = ()
    ) -> list[Sample]:
        own = [one.only(labelled or [name]) for one in self.pool if name in one.names]
        return self.rng.sample(own, min(count, len(own)))

    def refuting(self, name: str, said: str | None = None) -> list[Sample]:
        """Twelve detections on objects of this class, or those that `said` so, are marked false."""
        samples, left = [], _FRAMES
        for one in self.showing(name, len(self.pool)):
            found = self.model.adapter.confident(detect_sample(self.model.adapter, one))
            boxes = found.boxes[[said in (None, self.model.classes[n]) for n in found.classes]]
            if own := boxes[(overlaps(boxes, one.boxes) >= IOU).any(1)][:left].tolist():
                samples.append(replace(one.only([]), refuted=tuple(map(tuple, own))))
            if not (left := left - len(own)):
                break
        return samples

    def misnamed(self) -> list[Sample]:
        pool = self.rng.sample(self.pool, len(self.pool))
        return [one for one in pool if misnamed_in(self.model, one)]


def misnamed_in(model: Model, sample: Sample) -> list[int]:
    """The objects of known classes that are detected, but only under a wrong name."""
    adapter = model.adapter
    found = adapter.confident(detect_sample(adapter, sample))
    names, on = [adapter.classes[n] for n in found.classes], overlaps(sample.boxes, found.boxes)
    said = [
        [name for k, name in enumerate(names) if on[n, k] >= max(IOU, on[:, k].max())]
        for n in range(len(sample.names))
    ]
    labels = enumerate(sample.names)
    return [n for n, name in labels if name in model.classes and said[n] and name not in said[n]]


def _mirrored(sample: Sample) -> Sample:
    width = sample.size[0]
    return replace(sample, boxes=tuple((width - c, b, width - a, d) for a, b, c, d in sample.boxes))


def _halved(sample: Sample) -> Sample:
    return replace(sample, boxes=tuple(tuple(side / 2 for side in box) for box in sample.boxes))
