"""Correcting a class head that is solved.

A few objects hardly move the mean of a class that has hundreds. So each kind of mistake gets a
spare output with a mean of its own. Its detections are reported under the right name, or dropped.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.vision.data.boxes import IOU, Detections, overlaps
from orthokeep.vision.data.sample import Box
from orthokeep.vision.models.inference.views import ENOUGH, View
from orthokeep.vision.models.outputs import MERGED, REMOVED, is_spare, library_names
from orthokeep.vision.models.protocols import Solvable

_MOST_OUTPUTS = 8  # that one lesson adds
# Squared distances between two means: of different kinds of object, and of ones that never meet.
_APART, _FAR_APART = 4.0, 36.0
_NOISE = 0.4  # the variance of an object's mean over its views, as a share of one view's
_IMAGINED = 64
_MAIN_SHARE = 0.25  # of a class's labels, from which a mistake is what the lesson is about
_SAME_KIND = 0.35  # of the squared distance to the next mean


class Mistake(NamedTuple):
    said: int  # the old model's output
    label: str | None  # None where there is nothing to detect


class Corrections:
    """Gathers the features of the objects that `old` gets wrong."""

    def __init__(self, old: Solvable, earlier: Statistics, absent: Collection[str]) -> None:
        self.old, self.earlier, self.absent = old, earlier, absent
        self._rows = defaultdict[Mistake, list[tuple[Floats, int]]](list)  # each with its views
        self._objects, self._labels = Counter[Mistake](), Counter[str]()
        self._refuted = set[Mistake]()
        outputs = [*enumerate(old.classes)][old.traits.background :]
        self._spare = {output for output, name in outputs if is_spare(name)}

    def find(
        self, view: View, inputs: Any, before: Detections, false: Detections | None
    ) -> list[tuple[Mistake, Box]]:
        """In an image as it is, given the old model's detections, and the false ones among them."""
        sample, found = view.sample, [*self._misnamed(view, inputs, before)]
        for box, said in zip(false.boxes, false.classes, strict=True) if false else ():
            found.append((mistake := Mistake(int(said), None), tuple(box.tolist())))
            if (overlaps(box, sample.refuted) >= IOU).any():
                self._refuted.add(mistake)
        self._labels.update(sample.names)
        self._objects.update(mistake for mistake, _ in found)
        return [one for one in found if self._objects[one[0]] <= ENOUGH]

    def count(
        self, view: View, inputs: Any, mistakes: Sequence[tuple[Mistake, Box]], views: int
    ) -> None:
        names = tuple(map(str, range(len(mistakes))))
        sample = replace(view.sample, names=names, boxes=tuple(box for _, box in mistakes))
        shown = replace(view, sample=sample).labels(names)
        for index, row in zip(
            shown.classes, self.old.embeddings(inputs, [shown.boxes]), strict=True
        ):
            self._rows[mistakes[index][0]].append((row[: self.earlier.size], views))

    def outdated(self) -> set[int]:
        """Spare outputs whose objects the labels now give another name."""
        return {
            one.said for one in self._rows if one.said in self._spare and self._is_of_its_kind(one)
        }

    def add_to(self, adapter: Solvable, running: RunningStatistics) -> None:
        """Give both an output for each kind of mistake that can be corrected."""
        outdated = self.outdated()
        for output in outdated:
            adapter.disable_output(output)
            running.forget(output)
        mistakes = [
            one
            for one, _ in self._objects.most_common()
            if one in self._rows and one.said not in outdated and self._needs_an_output(one)
        ]
        for mistake in mistakes[:_MOST_OUTPUTS]:
            said, label = mistake
            false = f"{REMOVED}false {self.old.classes[said]}"
            absent = not label and self.old.classes[said] in self.absent
            adapter.add_correction(MERGED + label if label else false, said, absent=absent)
            # With less of the small-sample bias than a class gets, a few objects claim little.
            mean, count = self._mean(mistake)
            running.add_class(mean, count, _NOISE / 2 * count * self._is_meant(mistake))

    def _misnamed(
        self, view: View, inputs: Any, before: Detections
    ) -> Iterator[tuple[Mistake, Box]]:
        """A spare output has no detections under its own name, so the head is asked for those."""
        sample, names = view.sample, np.array(library_names(self.old.classes))
        on = overlaps(sample.boxes, before.boxes) >= IOU
        right = on & (np.array(sample.names, object)[:, None] == names[before.classes])
        claims = self._claims(view, inputs) if self._spare else {}
        for index, (label, box) in enumerate(zip(sample.names, sample.boxes, strict=True)):
            wrong = before.at(on[index] & ~right.any(0))
            if index in claims and names[claims[index]] != label:
                yield Mistake(claims[index], label), box
            elif wrong and not right[index].any():
                yield Mistake(int(wrong.classes[0]), label), tuple(wrong.boxes[0].tolist())

    def _claims(self, view: View, inputs: Any) -> dict[int, int]:
        boxes = view.labels(view.sample.names).boxes
        outputs = self.old.head()(self.old.embeddings(inputs, [boxes])).argmax(1).tolist()
        return {n: one for n, one in enumerate(outputs) if one in self._spare}

    def _is_meant(self, mistake: Mistake) -> bool:
        """Whether the lesson is about this mistake, and does not just happen to show it."""
        said, label = mistake
        if label:
            return self._objects[mistake] >= _MAIN_SHARE * self._labels[label]
        return self.old.classes[said] in self.absent or mistake in self._refuted

    def _needs_an_output(self, mistake: Mistake) -> bool:
        """A new class has one anyway. Stray wrong labels must not cost a class its real objects."""
        new, meant = self._labels.keys() - self.old.classes, self._is_meant(mistake)
        if mistake.label in new or (mistake.label and new and not meant):
            return False
        if meant:
            return True
        chance = self._spread * _NOISE / self._mean(mistake)[1]  # of the squared distance
        return self._distances(mistake)[0] >= min(_APART + chance, _FAR_APART)

    @cached_property
    def _spread(self) -> float:
        """The mean squared distance of an object from its class's mean."""
        offsets = self.earlier.whitened(
            self.earlier.sample_offsets(_IMAGINED), self.old.head_damping
        )
        return float(np.square(offsets).sum(1).mean())

    def _is_of_its_kind(self, mistake: Mistake) -> bool:
        own, to_the_next = self._distances(mistake)
        return own < _SAME_KIND * to_the_next

    def _distances(self, mistake: Mistake) -> tuple[float, float]:
        """Squared, from the mean of the output that erred: to these objects', and to the next."""
        means, said = self.earlier.means.astype(np.float32), mistake.said
        others = means[(self.earlier.counts > 0) & (np.arange(len(means)) != said)]
        offsets = np.vstack([self._mean(mistake)[0], others]) - means[said]
        own, *rest = np.square(self.earlier.whitened(offsets, self.old.head_damping)).sum(1)
        return float(own), float(min(rest, default=np.inf))

    def _mean(self, mistake: Mistake) -> tuple[Floats, float]:
        """And from how many objects it comes."""
        rows, views = map(np.array, zip(*self._rows[mistake], strict=True))
        return np.average(rows, 0, 1 / views), float((1 / views).sum())
