"""What our detector costs on the real belt: the time of a frame and of a lesson, and its bytes.

    python benchmarks/real_costs.py DATA [--out DIR] [--train]

Leave the machine idle. It takes the model without metal from `real_scenes.py`'s DIR, or trains it.
`--train` also times `train` on the 537 frames of `train` and `val`.
"""

import argparse
import time
import warnings
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from common import print_table, timed_command
from real_cases import Cases
from subsets import write_dataset

from orthokeep import vision
from orthokeep.vision.data.images import open_image
from orthokeep.vision.defaults import CLASSIFIER_BACKBONE
from orthokeep.vision.models.own.backbones import make_backbone
from orthokeep.vision.models.own.basic import BasicDetector

FRAMES = 80


def milliseconds(models: dict[str, object], frames: list) -> dict[str, float]:
    """The models take turns, so that a change in the machine's load meets them all."""
    times = {name: [] for name in models}
    for frame in frames:
        for name, model in models.items():
            start = time.perf_counter()
            model(frame)
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: median(own) for name, own in times.items()}


def main(data: Path, out: Path, train: bool) -> None:
    warnings.simplefilter("ignore")
    cases = Cases(data, out)
    base = cases.model("metal")
    with TemporaryDirectory() as scratch:
        new, learned = Path(scratch, "new"), Path(scratch, "learned.safetensors")
        write_dataset(new, ["metal"], train=cases.split("metal", "val")[:100])
        seconds = timed_command("learn", base, new, "--out", learned)
        print(f"`learn` takes {seconds:.0f} s, and writes {learned.stat().st_size:,} bytes.")
        models = {"`train`": vision.load_model(base), "after a lesson": vision.load_model(learned)}
        if train:
            seconds = timed_command("train", cases.training_set("real-belt"), "--out", learned)
            print(f"`train` takes {seconds / 60:.1f} minutes.")
    # With random weights it proposes next to nothing, which can only flatter it.
    _, size = models["`train`"].adapter.network_summary()
    basic = BasicDetector(make_backbone(CLASSIFIER_BACKBONE, download=False), ["any"], size)
    models = {"a frozen ResNet-18, as in version 1": vision.load_model(basic), **models}
    frames = [open_image(sample.image) for sample in cases.split("metal", "test")[:FRAMES]]
    times = milliseconds(models, frames)
    first = next(iter(times.values()))
    rows = ([name, f"{own:.1f}", f"{own / first:.2f}"] for name, own in times.items())
    print_table(["model", "ms for a frame", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/real-scenes"))
    parser.add_argument("--train", action="store_true")
    main(**vars(parser.parse_args()))
