"""A ResNet-18 that knows three of TrashNet's classes learns two more, one at a time.

    python benchmarks/own_classifier.py DATA [--out DIR] [--split val] [--minutes]

DATA is trashnet-boxes. Every method gets the same frozen features. `--minutes` times the commands
instead, with no features kept.
"""

import argparse
import random
import re
import shutil
import warnings
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from common import SEEDS, print_table, spread, timed_command
from disk_cache import DiskCache
from torch import Tensor, nn

from orthokeep import vision
from orthokeep.vision import load_model
from orthokeep.vision.data import DataSet, hold_out
from orthokeep.vision.defaults import CLASSIFIER_BACKBONE as BACKBONE
from orthokeep.vision.models.classifier.classifier import Classifier
from orthokeep.vision.models.classifier.preprocessing import preprocessing_of
from orthokeep.vision.models.inference.features import view_features
from orthokeep.vision.models.inference.views import view_of

OLD, NEW = ["cardboard", "glass", "paper"], ["metal", "plastic"]
CLASSES = OLD + NEW
EACH, UNLABELLED = 100, (200, 50)

Head = tuple[Tensor, Tensor]


def class_folders(folder: Path, images: list[Path], *, flat: bool = False) -> Path:
    """The class is the start of the file's name."""
    shutil.rmtree(folder, ignore_errors=True)
    for image in images:
        own = folder if flat else folder / name_of(image)
        own.mkdir(parents=True, exist_ok=True)
        (own / image.name).symlink_to(image.resolve())
    return folder


def name_of(image: Path) -> str:
    return re.match("[a-z]+", image.name)[0]


def nearest_mean(x: Tensor, y: Tensor, cosine: bool) -> Head:
    means = torch.stack([x[y == k].mean(0) for k in y.unique()])
    if cosine:
        return F.normalize(means), torch.zeros(len(means))
    return means, -means.square().sum(1) / 2


def streaming_lda(x: Tensor, y: Tensor, shrinkage: float) -> Head:
    """Hayes and Kanan's, with the covariance that its running update converges to."""
    means = torch.stack([x[y == k].mean(0) for k in y.unique()])
    covariance = (x - means[y]).T.cov()
    rows = means @ ((1 - shrinkage) * covariance + shrinkage * torch.eye(x.shape[1])).inverse()
    return rows, -(rows * means).sum(1) / 2


def trained_head(x: Tensor, y: Tensor, decay: float) -> Head:
    """Logistic regression, with the classes weighted alike."""
    layer, centre = nn.Linear(x.shape[1], len(y.unique())), x.mean(0)
    nn.init.zeros_(layer.weight)
    search = torch.optim.LBFGS(layer.parameters(), max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        search.zero_grad()
        total = F.cross_entropy(layer(x - centre), y, 1 / y.bincount())
        total = total + decay * layer.weight.square().sum()
        total.backward()
        return total

    search.step(loss)
    return layer.weight.data, layer.bias.data - layer.weight.data @ centre


DECAYS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
BASELINES = {
    "nearest class mean": (nearest_mean, (False, True)),
    "streaming LDA": (streaming_lda, (1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)),
    "retrained: logistic regression": (trained_head, DECAYS),
}


class Benchmark:
    def __init__(self, data: Path, out: Path, split: str) -> None:
        self.out = out
        parts = {s: sorted((data / s).glob("*.jpg")) for s in ("train", "test")}
        folders = {s: DataSet(class_folders(out / s, own)).training() for s, own in parts.items()}
        self.training, self.validation = hold_out(folders["train"])
        self.scored = folders["test"] if split == "test" else self.validation
        self.old = [sample for sample in self.training if sample.names[0] in OLD]
        self.model = timm.create_model(BACKBONE, pretrained=True, num_classes=len(OLD)).eval()
        adapter = Classifier(self.model, OLD, preprocessing_of(self.model), BACKBONE)
        self.features = cache(
            lambda sample: view_features(adapter, [view_of(adapter, sample)])[0][0]
        )

    def table(self, samples: list, classes: list[str] = CLASSES) -> tuple[Tensor, Tensor]:
        labels = torch.tensor([classes.index(sample.names[0]) for sample in samples])
        return torch.stack([*map(self.features, samples)]), labels

    def f1(self, head: Head, samples: list, classes: list[str] = CLASSES) -> float:
        x, y = self.table(samples, classes)
        said = F.linear(x, *head).argmax(1)
        scores = [
            2 * (said[y == k] == k).sum() / ((said == k).sum() + (y == k).sum()) for k in y.unique()
        ]
        return float(sum(scores) / len(scores))

    def tuned(self, make, settings, samples: list) -> Head:
        known = {sample.names for sample in samples}
        validation = [sample for sample in self.validation if sample.names in known]
        heads = (make(*self.table(samples), setting) for setting in settings)
        return max(heads, key=lambda head: self.f1(head, validation))

    def folder(self, name: str, samples: list, *, flat: bool = False) -> Path:
        return class_folders(self.out / name, [sample.image for sample in samples], flat=flat)

    def streams(self, seed: int) -> dict[str, list]:
        pools = {name: [s for s in self.training if s.names == (name,)] for name in NEW}
        return {name: random.Random(seed).sample(pool, EACH) for name, pool in pools.items()}

    def of_file(self, path: Path) -> float:
        model = load_model(path, device="cpu").adapter
        classes = list(dict.fromkeys(model.classes + CLASSES))
        return self.f1(tuple(model.class_head.parameters()), self.scored, classes)

    def run(self, seed: int) -> dict[str, float]:
        streams, found = self.streams(seed), {}
        everything = self.old + [sample for stream in streams.values() for sample in stream]
        new = [self.folder(name, stream) for name, stream in streams.items()]
        old, path = self.folder("old", self.old), self.out / "model.safetensors"
        # `train` holds out validation images only where a data set has none of its own.
        for name, samples in (("retrained: `train`", everything), ("before", self.old)):
            self.folder("set/train", samples)
            self.folder("set/val", [s for s in self.validation if s.names[0] in OLD])
            vision.train(self.out / "set", path, seed=seed, device="cpu")
            found[name] = self.of_file(path)
        for folder in new:
            vision.learn(path, folder, path, seed=seed, device="cpu")
        found["`learn`"] = self.of_file(path)
        for name, (make, settings) in BASELINES.items():
            found[name] = self.f1(self.tuned(make, settings, everything), self.scored)

        self.model.fc.weight.data, self.model.fc.bias.data = self.tuned(
            trained_head, DECAYS, self.old
        )
        scenes = {"labelled": old} | {
            f"{n} unlabelled": self.folder(
                str(n), random.Random(seed).sample(self.old, n), flat=True
            )
            for n in UNLABELLED
        }
        for name, scene in scenes.items():
            model = self.adapter(self.model, OLD)
            memory = vision.remember(model, scene, seed=seed)
            for folder in new:
                model = vision.add_classes(model, memory, folder, seed=seed)
                memory = vision.remember(model, folder, previous=memory, seed=seed)
            found[f"`add_classes`, {name}"] = self.f1(
                tuple(model.model.fc.parameters()), self.scored
            )
        return found

    @staticmethod
    def adapter(model: nn.Module, classes: list[str]) -> Classifier:
        """What `add_classes` makes of the model, with a name under which its features are kept."""
        return Classifier(model, classes, preprocessing_of(model), BACKBONE)

    def minutes(self, seed: int) -> list[float]:
        streams, path = self.streams(seed), self.out / "timed.safetensors"
        timed_command("train", self.folder("old", self.old), "--out", path)
        learning = sum(
            timed_command("learn", path, self.folder(name, stream), "--out", path)
            for name, stream in streams.items()
        )
        everything = self.folder("all", sum(streams.values(), self.old))
        return [learning / 60, timed_command("train", everything, "--out", path) / 60]


def main(data: Path, out: Path, split: str, minutes: bool) -> None:
    warnings.simplefilter("ignore")
    benchmark = Benchmark(data, out, split)
    if minutes:
        times = [f"{one:.1f}" for one in benchmark.minutes(0)]
        return print_table(["minutes of both `learn`", "of `train` on all"], [times])
    with DiskCache(out / "features"):
        runs = [benchmark.run(seed) for seed in SEEDS]
    gaps = defaultdict(list)
    for run, name in product(runs, runs[0]):
        bound = max(f1 for key, f1 in run.items() if key.startswith("retrained"))
        gaps[name].append(100 * (run[name] - run["before"]) / (bound - run["before"]))
    rows = ([name, spread(run[name] for run in runs), f"{spread(gaps[name], 0)}%"] for name in gaps)
    print_table(["", "F1", "gap closed"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/own-classifier"))
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--minutes", action="store_true")
    main(**vars(parser.parse_args()))
