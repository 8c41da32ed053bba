"""The scenes of `noticing.py`, each with a model that lacks one class."""

import random
from pathlib import Path

from edge_cases import Case

from orthokeep import vision
from orthokeep.plant import simulate
from orthokeep.study.demonstration.demo import base_model
from orthokeep.vision.data import DataSet, Sample

_TRASH = ("cardboard", "glass", "paper", "plastic")  # besides metal


class Scene:
    """A real data set with a validation split, from which the operator teaches."""

    def __init__(self, case: Case) -> None:
        self.case, self.new, self.folder = case, case.new, case.folder

    def model(self) -> Path:
        return self.case.model("int8")

    def labelled(self) -> list[Sample]:
        """Of which 100 with the new class are the reference."""
        return self.case.parts()[1]

    def stream(self) -> list[Sample]:
        """That the operator sees."""
        return self.labelled()

    def watched(self) -> list[Sample]:
        """For `discover`. The test split, filled up from the validation split if it is small."""
        test = self.case.parts()[2]
        return test + self.labelled()[::-1][: max(180 - len(test), 0)]

    def without(self) -> list[Sample]:
        """Frames without the new class, if there are enough."""
        return []

    def test(self) -> Path:
        return self.case.test_data()


class Photos(Scene):
    """Of one object each, and with no validation split."""

    def stream(self) -> list[Sample]:
        used = set(self.case.parts()[0])
        others = [one for one in self.case.dataset.read("train") if one not in used]
        return random.Random(0).sample(others, 200)

    def watched(self) -> list[Sample]:
        return self.case.parts()[2]

    def without(self) -> list[Sample]:
        return [one for one in self.watched() if self.new not in one.names]


class Simulated(Scene):
    """The paper's plant, with the demo's model."""

    new = "can"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def model(self) -> Path:
        if not (path := self.folder / "int8.onnx").exists():
            self._film("old", 10, ["can"])
            vision.export(
                base_model("cpu"), path, learnable=True, int8=self.folder / "old/images/val"
            )
        return path

    def labelled(self) -> list[Sample]:
        return self._film("taught", 11).read("train")

    def watched(self) -> list[Sample]:
        return self._film("watched", 12).read("train")

    def without(self) -> list[Sample]:
        return self._film("old", 10, ["can"]).read("train")

    def test(self) -> Path:
        self.watched()
        return self.folder / "watched"

    def _film(self, name: str, seed: int, exclude: list[str] | None = None) -> DataSet:
        if not (self.folder / name).exists():
            simulate(self.folder / name, seconds=320, seed=seed, exclude=exclude or ())
        return DataSet(self.folder / name)


def scenes(data: Path, out: Path) -> dict[str, Scene]:
    found = {name: Scene(Case(name, data, out)) for name in ("real-belt", "ppe")}
    for other in (None, *_TRASH):
        case = Case("trashnet-boxes", data, out, other)
        found[f"trashnet-{case.new}"] = Photos(case)
    return found | {"simulated": Simulated(out / "simulated")}
