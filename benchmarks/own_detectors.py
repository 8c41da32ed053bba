"""`add_classes` on torchvision's detectors, against training them again.

    python benchmarks/own_detectors.py [--out DIR] [--family fcos|faster]... [--seeds N]...

Each is trained on the simulated belt without cans, and then learns 300 frames in which only the
cans have labels. They are narrow, on a frozen trunk, so that two cores can train them. It resumes,
and several copies may share one DIR. `--minutes` times one family instead.
"""

import argparse
import json
import random
import time
import warnings
from functools import partial
from hashlib import sha1
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from common import SEEDS, print_table, spread
from safetensors.torch import load_file, save_file
from scenarios import Scenario, Scenarios, write_voc
from torch import nn
from torchvision.io import decode_image, read_file
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.transforms.functional import resize

from orthokeep import vision
from orthokeep.io.files import replacing
from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.devices import choose_device
from orthokeep.vision.models.registry import adapted
from orthokeep.vision.models.inference.detection import scorer_for
from orthokeep.vision.runtime import seeded

OLD = ["background", "bottle", "cup", "paper_ball", "paper_roll"]
FAMILIES = {"fcos": "FCOS", "faster": "Faster R-CNN"}
UNLABELLED = (200, 50)
EPOCHS, BATCH = 10, 8
SIZE, WIDTH = (182, 384), 64
DEVICE = choose_device(None)


class Trunk(nn.Module):
    """A frozen ResNet-18 from ImageNet, which keeps its features in `cache` if there is one."""

    cache: Path | None = None

    def __init__(self) -> None:
        super().__init__()
        options = {"pretrained": True, "features_only": True, "out_indices": (2, 3, 4)}
        self.net = timm.create_model("resnet18.a1_in1k", **options).requires_grad_(False)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        each = [self.of_one(image[None]) for image in images]
        return {level: torch.cat([one[level] for one in each]).to(images) for level in "012"}

    def of_one(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        path = self.cache and self.cache / sha1(image.cpu().numpy().tobytes()).hexdigest()
        if path and path.exists():
            return load_file(path)
        maps = self.net.eval()(image.contiguous(memory_format=torch.channels_last))
        levels = {str(level): one.half().contiguous() for level, one in enumerate(maps)}
        if path:
            with replacing(path) as temporary:
                save_file(levels, temporary)
        return levels


class Pyramid(nn.Module):
    """What torchvision's `BackboneWithFPN` is, with that trunk."""

    out_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.body, self.fpn = Trunk(), FeaturePyramidNetwork([128, 256, 512], WIDTH)

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.fpn(self.body(images))


def untrained(family: str, outputs: int) -> nn.Module:
    sizes = {"min_size": SIZE[0], "max_size": SIZE[1]}
    if family == "fcos":
        anchors = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)
        head = detection.fcos.FCOSHead(WIDTH, 1, outputs, num_convs=2)
        return detection.FCOS(Pyramid(), outputs, anchor_generator=anchors, head=head, **sizes)
    return detection.FasterRCNN(
        Pyramid(),
        rpn_anchor_generator=AnchorGenerator(((32,), (64,), (128,)), ((0.5, 1.0, 2.0),) * 3),
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], 5, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(WIDTH * 25, 256),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(256, outputs),
        box_batch_size_per_image=96,
        **{f"rpn_pre_nms_top_n_{mode}": 200 for mode in ("train", "test")},
        **{f"rpn_post_nms_top_n_{mode}": 150 for mode in ("train", "test")},
        **sizes,
    )


def trained(family: str, classes: list[str], samples: list, seed: int) -> nn.Module:
    """An ordinary loop: AdamW, a warm-up and a linear decay, with mirrored images."""
    scale = SIZE[1] / samples[0].size[0]
    images = {
        s.image: resize(decode_image(read_file(str(s.image))), SIZE, antialias=False).to(DEVICE)
        for s in samples
    }
    rng, steps = random.Random(seed), EPOCHS * len(samples) // BATCH

    def drawn(sample) -> tuple[torch.Tensor, dict]:
        image, boxes = images[sample.image] / 255, torch.tensor(sample.boxes).view(-1, 4)
        for axis in (axis for axis in (0, 1) if rng.random() < 0.5):
            image = image.flip(-1 - axis)
            boxes[:, [axis, axis + 2]] = sample.size[axis] - boxes[:, [axis + 2, axis]]
        labels = torch.tensor([classes.index(name) for name in sample.names], dtype=torch.long)
        return image, {"boxes": scale * boxes.to(DEVICE), "labels": labels.to(DEVICE)}

    with seeded(seed):
        model = untrained(family, len(classes)).to(DEVICE).train()
        learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(learning, weight_decay=0.05, fused=True)
        for step in range(1, steps + 1):
            pixels, targets = zip(*map(drawn, rng.sample(samples, BATCH)), strict=True)
            sum(model(list(pixels), list(targets)).values()).backward()
            nn.utils.clip_grad_norm_(learning, 5.0)
            optimizer.param_groups[0]["lr"] = 2e-3 * min(20 * step / steps, 1 - step / (steps + 1))
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def kept(path: Path, family: str, classes: list[str], samples: list, seed: int) -> nn.Module:
    if not path.exists():
        with replacing(path) as temporary:
            save_file(trained(family, classes, samples, seed).state_dict(), temporary)
    model = untrained(family, len(classes)).to(DEVICE).eval()
    model.load_state_dict(load_file(path))
    return model


def threshold_of(model: nn.Module, classes: list[str], validation: list) -> float:
    return scorer_for(adapted(model, classes, None), validation).best_threshold()


def scored(model: nn.Module, classes: list[str], threshold: float, scenario: Scenario) -> dict:
    adapter = adapted(model, classes, None)
    whole, old = (
        scorer_for(adapter, part).scores(threshold)
        for part in (scenario.test.everything, scenario.test.old_task)
    )
    return {"f1": whole["f1"], "can": whole["classes"]["can"]["f1"], "old_task": old["f1"]}


def print_minutes(family: str, scenario: Scenario, folder: Path) -> None:
    """Retraining keeps the trunk's features between its epochs, as it may."""
    base = kept(folder / "base.safetensors", family, OLD, scenario.old, 0)
    memory = vision.remember(base, write_voc(folder / "old", scenario.old[:50]), classes=OLD)
    new, Trunk.cache = write_voc(folder / "new", scenario.streams[0]), None
    times = [time.perf_counter()]
    vision.add_classes(base, memory, new)
    times.append(time.perf_counter())
    with TemporaryDirectory() as cache:
        Trunk.cache = Path(cache)
        trained(family, [*OLD, "can"], scenario.retraining, 0)
        times.append(time.perf_counter())
    minutes = [f"{(end - start) / 60:.1f}" for start, end in pairwise(times)]
    print_table(["model", "minutes of `add_classes`", "of retraining"], [[family, *minutes]])


def learned(family: str, scenario: Scenario, seed: int, folder: Path) -> dict:
    """The learned models keep the first one's threshold, as a device with no old images must."""
    base = kept(folder / "base.safetensors", family, OLD, scenario.old, 0)
    threshold = threshold_of(base, OLD, scenario.validation.old_task)
    results, folder = {}, folder / f"seed-{seed}"
    new, drawn = write_voc(folder / "new", scenario.streams[0]), random.Random(seed).sample
    scenes = {"labelled": write_voc(folder / "old", scenario.old)} | {
        f"{n} unlabelled": write_voc(folder / str(n), drawn(scenario.old, n), labels=False)
        for n in UNLABELLED * (family == "fcos")
    }
    for name, scene in scenes.items():
        memory = vision.remember(base, scene, classes=OLD, seed=seed)
        larger = vision.add_classes(base, memory, new, seed=seed)
        results[name] = scored(larger, [*OLD, "can"], threshold, scenario)
    return results


def bounds(family: str, scenario: Scenario, folder: Path) -> dict:
    """All seeds share these two models, which saves an hour."""
    classes, validation = [*OLD, "can"], scenario.validation
    base = kept(folder / "base.safetensors", family, OLD, scenario.old, 0)
    model = kept(folder / "retrained.safetensors", family, classes, scenario.retraining, 0)
    thresholds = (
        threshold_of(base, OLD, validation.old_task),
        threshold_of(model, classes, validation.everything),
    )
    return {
        "before": scored(base, OLD, thresholds[0], scenario),
        "retrained": scored(model, classes, thresholds[1], scenario),
    }


def print_results(folder: Path) -> None:
    rows = []
    for family, title in FAMILIES.items():
        runs = [
            json.loads((folder / f"{family}-bounds.json").read_text()) | json.loads(own.read_text())
            for own in sorted(folder.glob(f"{family}-[0-9]*.json"))
        ]
        for name in runs[0] if runs else ():
            f1 = [{key: one["f1"] for key, one in run.items()} for run in runs]
            gaps = (100 * (f[name] - f["before"]) / (f["retrained"] - f["before"]) for f in f1)
            scores = (spread(run[name][key] for run in runs) for key in ("f1", "can", "old_task"))
            rows.append([title, name, len(runs), *scores, f"{spread(gaps, 0)}%"])
    header = ["model", "", "seeds", "F1", "cans", "old task", "gap closed"]
    print_table(header, rows)


def main(out: Path, family: list[str] | None, seeds: list[int] | None, minutes: bool) -> None:
    warnings.simplefilter("ignore")
    journal, scenarios = Journal(out / "results", {}), Scenarios(out, out / "films")
    Trunk.cache = out / "features"
    if minutes:
        (name,) = family or ["fcos"]
        return print_minutes(name, scenarios.only_cans_labelled(0), out / name)
    for seed in seeds or SEEDS:
        for name in family or FAMILIES:
            first, own = (scenarios.only_cans_labelled(one) for one in (0, seed))
            journal.once(f"{name}-bounds", partial(bounds, name, first, out / name))
            journal.once(f"{name}-{seed}", partial(learned, name, own, seed, out / name))
    print_results(journal.folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/own-detectors"))
    parser.add_argument("--family", action="append", choices=FAMILIES)
    parser.add_argument("--seeds", type=int, action="append")
    parser.add_argument("--minutes", action="store_true")
    main(**vars(parser.parse_args()))
