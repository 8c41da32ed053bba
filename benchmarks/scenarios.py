"""The situations in which `learn` is set against retraining."""

import random
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from filelock import FileLock

from orthokeep.plant.layout import Camera, read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.study.comparison.task import for_retraining
from orthokeep.vision.data import DataSet, Sample, hold_out
from orthokeep.vision.learning.targets.new_images import choose_stream

Samples = list[Sample]

TRASH = ("metal", "glass", "plastic", "cardboard", "paper")
_OF_EACH_CLASS = 180  # photos, which leave retraining more of each than a lesson or its base has
_OTHER_SCENE = Camera(
    belt_colour=(0.80, 0.76, 0.62), light=(0.75, 0.62, 0.42)
)  # pale, in dim warm light


@dataclass(frozen=True)
class Split:
    """Images to score on."""

    everything: Samples
    old_task: Samples  # as things were before the change


@dataclass(frozen=True)
class Scenario:
    base: str  # scenarios that give these two the same name share the model
    retrained: str
    old: Samples
    streams: list[Samples]  # one `learn` each, labelled as the user labels them
    retraining: Samples  # with all their labels
    validation: Split
    test: Split


def without(samples: Sequence[Sample], names: Collection[str]) -> Samples:
    return [sample for sample in samples if set(names).isdisjoint(sample.names)]


def relabelled(samples: Sequence[Sample], keep: Callable[[str], bool]) -> Samples:
    def one(sample: Sample) -> Sample:
        kept = [pair for pair in zip(sample.names, sample.boxes, strict=True) if keep(pair[0])]
        return replace(sample, names=tuple(n for n, _ in kept), boxes=tuple(b for _, b in kept))

    return [one(sample) for sample in samples]


def write_voc(folder: Path, samples: Sequence[Sample], *, labels: bool = True) -> Path:
    """The samples as a user would have them on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    for sample in samples:
        copy = Path(shutil.copy(sample.image, folder))
        objects = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for name, (x0, y0, x1, y1) in zip(sample.names, sample.boxes, strict=True)
        )
        if labels:
            copy.with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")
    return folder


class Scenarios:
    """`data` holds trashnet-boxes and bccd. The belt is filmed into `films`."""

    def __init__(self, data: Path, films: Path) -> None:
        self.data, self.films = data.resolve(), films.resolve()
        self.read = cache(lambda root, split: DataSet(root).read(split))
        self.by_name: dict[str, Callable[[int], Scenario]] = {
            **{f"1 {name}": partial(self.photos, [name]) for name in TRASH},
            "2 mixed photos": partial(self.photos, ["metal"], mixed=300),
            "3 mixed frames": self.mixed_frames,
            "3 cans alone": self.cans_alone,
            "4 only cans labelled": self.only_cans_labelled,
            "5 platelets": self.platelets,
            "6 three classes": partial(self.photos, ["glass", "metal", "plastic"]),
            "7 changed scene": self.changed_scene,
            "7 false detections": self.false_detections,
        }

    def photos(self, new: list[str], seed: int, *, mixed: int = 0) -> Scenario:
        """The base has a third of the other photos. One retrained model serves all of these.

        With `mixed`, the stream is that many photos of any class.
        """
        photos, test = (self.read(self.data / "trashnet-boxes", s) for s in ("train", "test"))
        known = without(photos, new)[::3]
        old, old_validation = hold_out(known)
        streams = [
            choose_stream(without(photos, set(new) - {name}), name, 150, seed) for name in new
        ]
        if mixed:
            streams = [
                choose_stream([one for one in photos if one not in known], None, mixed, seed)
            ]
        drawn = {one for name in TRASH for one in choose_stream(photos, name, _OF_EACH_CLASS, 0)}
        every_class, validation = hold_out([one for one in photos if one in drawn])
        return Scenario(
            "no-" + "-".join(new),
            "photos",
            old,
            streams,
            every_class,
            Split(validation, old_validation),
            Split(test, without(test, new)),
        )

    def platelets(self, seed: int) -> Scenario:
        training, *held = (self.read(self.data / "bccd", s) for s in ("train", "val", "test"))
        stream = choose_stream(training, "Platelets", None, seed)
        old = without(training, ["Platelets"])
        return Scenario(
            "no-platelets",
            "platelets",
            old,
            [relabelled(stream, "Platelets".__eq__)],
            for_retraining(old, stream),
            *(Split(samples, without(samples, ["Platelets"])) for samples in held),
        )

    def mixed_frames(self, seed: int) -> Scenario:
        return self._belt(
            "mixed-frames", self._drawn("mixed", 300, seed), partial(self.film, "mixed")
        )

    def long_stream(self, seed: int) -> Scenario:
        frames = choose_stream(self.film("mixed", "train"), None, None, seed)
        return replace(self.mixed_frames(seed), streams=[frames])

    def cans_alone(self, seed: int) -> Scenario:
        return self._belt("cans-alone", self._drawn("cans", 150, seed), partial(self.film, "mixed"))

    def only_cans_labelled(self, seed: int) -> Scenario:
        full = self.mixed_frames(seed)
        return replace(full, streams=[relabelled(full.streams[0], "can".__eq__)])

    def changed_scene(self, seed: int) -> Scenario:
        def both(split: str) -> Samples:
            return self.film("old", split) + self.film("scene", split)

        return self._belt("scene", self._drawn("scene", 150, seed), both)

    def false_detections(self, seed: int) -> Scenario:
        """Cans are of no interest, and the model takes them for something else."""
        stream = relabelled(self._drawn("mixed", 150, seed), "can".__ne__)
        return self._belt(
            "false", stream, lambda split: relabelled(self.film("mixed", split), "can".__ne__)
        )

    def film(self, name: str, split: str) -> Samples:
        self.films.mkdir(parents=True, exist_ok=True)
        with FileLock(self.films / f"{name}.filming"):
            self._record(name)
        return self.read(self.films / name, split)

    def _record(self, name: str) -> None:
        if not (self.films / name).exists():
            plant = read_layout()
            old = plant.without({"can"})
            belt = old.nodes["middle_belt"].model_copy(update={"camera": _OTHER_SCENE})
            other = old.model_copy(update={"nodes": old.nodes | {"middle_belt": belt}})
            held = {"val": 100, "test": 200}
            films = {
                "old": (old, {"train": 600, **held}),
                "mixed": (plant, {"train": 3000, **held}),
                "cans": (plant.without(set(old.materials) - {"can"}), {"train": 225}),
                "scene": (other, {"train": 225, **held}),
            }
            layout, sizes = films[name]
            record(layout, self.films / name, sizes, list(films).index(name))

    def _drawn(self, film: str, count: int, seed: int) -> Samples:
        return random.Random(seed).sample(self.film(film, "train")[: count * 3 // 2], count)

    def _belt(self, name: str, stream: Samples, held: Callable[[str], Samples]) -> Scenario:
        splits = (Split(held(split), self.film("old", split)) for split in ("val", "test"))
        old = self.film("old", "train")
        return Scenario("no-cans", name, old, [stream], for_retraining(old, stream), *splits)
