"""The data sets of `edge.py` and `noticing.py`, each with a base model that lacks one class."""

from dataclasses import dataclass
from pathlib import Path

from subsets import write_dataset

from orthokeep import vision
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.learning.targets.new_images import choose_stream

NEW = {"real-belt": "metal", "trashnet-boxes": "metal", "ppe": "helmet"}
LESSON = 30  # images


@dataclass(frozen=True)
class Case:
    name: str
    data: Path
    out: Path
    other: str | None = None  # a class to lack in place of the usual one

    @property
    def new(self) -> str:
        return self.other or NEW[self.name]

    @property
    def folder(self) -> Path:
        return self.out / (f"{self.name}-{self.other}" if self.other else self.name)

    @property
    def dataset(self) -> DataSet:
        return DataSet(self.data / self.name)

    def parts(self) -> tuple[list[Sample], list[Sample], list[Sample]]:
        """For training, for lessons, and for scoring."""
        dataset, new = self.dataset, self.new
        if "val" in dataset.splits:
            return dataset.read("train"), dataset.read("val"), dataset.read("test")
        photos = dataset.read("train")  # of one object each, so the base sees none of the new class
        old = [one for one in photos if new not in one.names]
        return (
            old[::3],
            [one for one in photos if new in one.names],
            dataset.read("test")[::2],
        )

    def base(self) -> Path:
        """Trained with `--quick`."""
        if not (path := self.folder / "base.safetensors").exists():
            vision.train(self.old_data(), path, quick=True)
        return path

    def old_data(self) -> Path:
        old = self.parts()[0]
        names = [name for name in class_names(old) if name != self.new]
        return write_dataset(self.folder / "old", names, train=old).parent

    def model(self, kind: str) -> Path:
        """`kind` is torch, onnx or int8."""
        if kind == "torch":
            return self.base()
        if not (path := self.folder / f"{kind}.onnx").exists():
            images = self.old_data() / "train" / "images" if kind == "int8" else None
            vision.export(self.base(), path, learnable=True, int8=images)
        return path

    def lesson(self, draw: int) -> Path:
        """With the labels of the new class alone."""
        chosen = choose_stream(self.parts()[1], self.new, LESSON, draw)
        return write_dataset(self.folder / f"lesson-{draw}", [self.new], train=chosen).parent

    def test_data(self) -> Path:
        test = self.parts()[2]
        return write_dataset(
            self.folder / "test", class_names(test), test=test, train=test[:1]
        ).parent
