"""Lessons drawn from real scenes, and our detector of a belt on which one class is new."""

import random
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from benchmarks.bench import Bench
from orthokeep import vision
from orthokeep.vision.data import DataSet, Sample, class_names

BELT, NEW = "real-belt", "metal"


def read(folder: Path, split: str) -> list[Sample]:
    return sorted(DataSet(folder).read(split), key=lambda sample: sample.image)


def drawn(samples: Sequence[Sample], name: str, count: int, draw: int) -> list[Sample]:
    """Photos that show a class, with only its labels."""
    return random.Random(draw).sample(
        [one.only([name]) for one in samples if name in one.names], count
    )


def written(folder: Path, samples: Sequence[Sample], names: Sequence[str] = ()) -> Path:
    """As a data set in Ultralytics' layout, with a training split alone."""
    names = list(names) or class_names(samples)
    for kind in ("images", "labels"):
        (folder / "train" / kind).mkdir(parents=True)
    for sample in samples:
        shutil.copyfile(sample.image, folder / "train/images" / sample.image.name)
        low, high = np.hsplit(np.reshape(sample.boxes, (-1, 4)) / (sample.size * 2), 2)
        rows = zip(sample.names, np.hstack([(low + high) / 2, high - low]), strict=True)
        lines = (f"{names.index(name)} {' '.join(f'{x:.6f}' for x in row)}\n" for name, row in rows)
        (folder / "train/labels" / f"{sample.image.stem}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "train/images", "names": names}))
    return folder


def trained(bench: Bench, folder: Path, with_the_class: bool) -> float:
    """Without it, from `train`, where it has no labels. With it, from `val` too. Gives the time."""
    samples = read(bench.data(BELT), "train")
    if with_the_class:
        samples += read(bench.data(BELT), "val")
    else:
        samples = [one.only({*one.names} - {NEW}) for one in samples]
    data, start = written(folder / "data", samples), time.process_time()
    vision.train(data, folder / "model.safetensors", quick=True)
    return time.process_time() - start


def base_model(bench: Bench) -> Path:
    return bench.folder(trained, False) / "model.safetensors"
