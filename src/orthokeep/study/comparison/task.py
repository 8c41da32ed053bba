"""Dividing a data set into an old task and a stream that brings a new class."""

import warnings
from dataclasses import dataclass
from statistics import fmean

from orthokeep.errors import InputError
from orthokeep.vision.data import DataSet, Sample, class_names, hold_out
from orthokeep.vision.learning.targets.new_images import choose_stream

STREAM_LENGTHS = {"mixed": 300, "new": 150}
_MOST_REPEATS = 4
_FEW_IMAGES = 40


@dataclass(frozen=True)
class Task:
    new: str
    old: list[Sample]  # for the first training: none shows the new class, none is in the stream
    stream: list[Sample]
    validation: list[Sample]
    test: list[Sample]
    has_boxes: bool = True  # or else it is for a classifier

    def without_new(self, samples: list[Sample]) -> list[Sample]:
        return [sample for sample in samples if self.new not in sample.names]

    def sizes(self) -> dict[str, int]:
        return {part: len(getattr(self, part)) for part in ("old", "stream", "validation", "test")}

    def everything(self) -> list[Sample]:
        return for_retraining(self.old, self.stream)


def for_retraining(old: list[Sample], stream: list[Sample]) -> list[Sample]:
    """Both, with each new class repeated until it is about as common as the old ones."""
    samples, known = old + stream, class_names(old)
    counts = {n: sum(s.names.count(n) for s in samples) for n in class_names(samples)}
    usual = fmean(counts[name] for name in known)
    for name in (name for name in counts if name not in known):
        repeats = min(round(usual / counts[name]), _MOST_REPEATS)
        samples = samples + [s for s in stream if name in s.names] * (repeats - 1)
    return samples


def make_task(data: DataSet, new: str, kind: str, limit: int | None, seed: int) -> Task:
    if kind not in STREAM_LENGTHS:
        raise InputError(f"the stream must be mixed or new, not {kind!r}")
    training = data.training()
    data.require([new], training)
    # With fewer than three splits, testing gets the one set aside, and the rest is split off.
    names = [name for name in ("test", "val") if name in data.splits and len(data.splits) > 1]
    if "train" not in data.splits and "val" in names:  # then `val` is a part of `trainval`
        names.remove("val")
    spare = [data.read(name) for name in names]
    while len(spare) < 2:
        rest, held_out = hold_out(training)
        if rest is held_out:
            raise InputError(f"{data.root}: has too few images for a comparison")
        training = rest
        spare.append(held_out)
    test, validation = spare

    if limit is None:
        limit = STREAM_LENGTHS[kind]
        limit = min(limit, len(training) // 2) if kind == "mixed" else limit
    stream = choose_stream(training, new if kind == "new" else None, limit, seed)
    streamed = {sample.image for sample in stream}
    old = [
        sample for sample in training if new not in sample.names and sample.image not in streamed
    ]
    task = Task(new, old, stream, validation, test, data.has_boxes)
    for part, samples in (("streamed", stream), ("validation", validation), ("test", test)):
        if new not in class_names(samples):
            raise InputError(f"{data.root}: no {part} image shows {new!r}")
    for part, samples in (("training", old), ("validation", validation), ("test", test)):
        if not class_names(task.without_new(samples)):
            raise InputError(f"{data.root}: no {part} image shows old classes without {new!r}")
    if others := set(class_names(stream)) - {new, *class_names(old)}:
        raise InputError(f"{data.root}: no training image shows {min(others)!r} without {new!r}")
    if len(old) < _FEW_IMAGES:
        warnings.warn(
            f"{data.root}: only {len(old)} images without {new!r} are left for the old task, "
            "so the comparison will say little; a smaller limit leaves more",
            stacklevel=3,
        )
    return task
