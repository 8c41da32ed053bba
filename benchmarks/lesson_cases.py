"""The data sets of `lessons.py`, their base models, and the lessons on them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from trained import trained

from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.vision.data import DataSet, Sample, class_names, hold_out
from orthokeep.vision.learning.memory import spread
from orthokeep.vision.models.model import Model

JOINED = "joined"  # the name of a pair of classes as one

_SOUND_SIZES = (15, 15, 15, 15, 15, 20, 20, 30, 30, 60)
_POOL = 60  # images of each class, from which its lessons are drawn


@dataclass(frozen=True)
class Case:
    """The base model has no `new` class. A second one also knows the `pair` only as one class."""

    folder: str
    new: tuple[str, ...]
    pair: tuple[str, str]
    data: Path
    out: Path

    def parts(self) -> tuple[list[Sample], list[Sample], list[Sample]]:
        """For training, for lessons, and for scoring."""
        if self.folder == "belt":
            return self._filmed()
        dataset = DataSet(self.data / self.folder)
        if self.folder != "trashnet-boxes":
            return dataset.read("train"), dataset.read("val"), dataset.read("test")
        photos = dataset.read("train")  # of one object each, so the base sees none of a new class
        old = [one for one in photos[::2] if set(self.new).isdisjoint(one.names)]
        return old, photos[1::2], dataset.read("test")[::2]

    def _filmed(self) -> tuple[list[Sample], list[Sample], list[Sample]]:
        plant, old, new = read_layout(), self.out / "belt-old", self.out / "belt-new"
        if not old.exists():
            record(plant.without(set(self.new)), old, {"train": 120}, 0)
        if not new.exists():
            record(plant, new, {"train": 100, "test": 100}, 1)
        return DataSet(old).training(), DataSet(new).training(), DataSet(new).testing()

    @cached_property
    def _parts(self) -> tuple[list[Sample], list[Sample], list[Sample]]:
        return self.parts()

    @property
    def test(self) -> list[Sample]:
        return self._parts[2]

    def test_for(self, classes: Sequence[str]) -> list[Sample]:
        """Without the labels of the other classes, and on TrashNet without their photos."""
        known = [one.only(classes) for one in self.test]
        return [one for one in known if one.names or self.folder != "trashnet-boxes"]

    def pool(self, *names: str) -> list[Sample]:
        return [
            *dict.fromkeys(
                one
                for name in names
                for one in spread([one for one in self._parts[1] if name in one.names], _POOL)
            )
        ]

    def base(self, *, joined: bool = False) -> Model:
        old = [name for name in class_names(self._parts[0]) if name not in self.new]
        samples = [one.only(old) for one in self._parts[0]]
        samples = renamed(samples, dict.fromkeys(self.pair, JOINED)) if joined else samples
        path = self.out / "models" / f"{self.folder}{'-joined' * joined}.safetensors"
        return trained(path, *hold_out(samples))

    def drawn(self, names: Sequence[str], count: int, draw: int) -> list[Sample]:
        """With the labels of those classes alone."""
        pool = self.pool(*names)
        return [one.only(names) for one in random.Random(draw).sample(pool, len(pool))[:count]]

    def sound_lessons(self) -> Iterator[tuple[str, list[Sample]]]:
        """The last one has the labels of every class."""
        for draw, size in enumerate(_SOUND_SIZES):
            yield f"{size}-{draw}", self.drawn(self.new[:1], size, draw)
        known = [name for name in class_names(self.test) if name not in self.new[1:]]
        chosen = random.Random(0).sample(self.pool(*known), 30)
        yield "every-label", [one.only(known) for one in chosen]


def renamed(samples: Sequence[Sample], names: dict[str, str]) -> list[Sample]:
    return [replace(one, names=tuple(names.get(n, n) for n in one.names)) for one in samples]


def cases(data: Path, out: Path) -> dict[str, Case]:
    rows = (
        ("belt", ("can",), ("paper_ball", "paper_roll")),
        ("real-belt", ("metal",), ("rigid_plastic", "soft_plastic")),
        ("ppe", ("helmet", "no-helmet"), ("no-vest", "vest")),
        ("trashnet-boxes", ("metal", "glass"), ("cardboard", "paper")),
    )
    return {row[0]: Case(*row, data, out) for row in rows}
