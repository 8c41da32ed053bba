"""The real data sets of `real_scenes.py`, and the models that are trained on them."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from subsets import write_dataset

from orthokeep import vision
from orthokeep.vision.data import DataSet, Sample, class_names


class Case(NamedTuple):
    folder: str
    new: str | None = None  # the class that has no labels in training, and is learned afterwards


CASES = {
    "real-belt": Case("real-belt"),
    "ppe": Case("ppe"),
    "trashnet": Case("trashnet-boxes"),
    "bccd": Case("bccd"),
    "metal": Case("real-belt", "metal"),
    "helmet": Case("ppe", "helmet"),
    "vest": Case("ppe", "vest"),
}


class Cases:
    """A model of all classes trains on `train` and `val`. One that lacks a class has `train`."""

    def __init__(self, data: Path, out: Path) -> None:
        self.data, self.out = data, out

    def split(self, name: str, split: str) -> list[Sample]:
        dataset = DataSet(self.data / CASES[name].folder)
        return dataset.read(split) if split in dataset.splits else []

    def training_set(self, name: str) -> Path:
        """It has no validation split, so `train` holds an eighth of it out."""
        new, read = CASES[name].new, partial(self.split, name)
        samples = read("train") + ([] if new else read("val"))
        classes = [one for one in class_names(samples) if one != new]
        return write_dataset(self.out / "data" / name, classes, train=samples).parent

    def model(self, name: str, seed: int = 0, *, quick: bool = False) -> Path:
        path = self.out / "models" / f"{name}-{'quick-' * quick}{seed}.safetensors"
        if not path.exists():
            vision.train(self.training_set(name), path, seed=seed, quick=quick)
        return path
