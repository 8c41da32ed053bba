"""COCO's DETR learns new classes, beside what people do today. See docs/results.md.

    python benchmarks/detr.py DATA WORK            # DATA holds ppe, real-belt and coco-sample
    python benchmarks/detr.py DATA WORK --speed    # on an idle machine

It resumes from what WORK holds, and `--draws` with no number only prints that.
"""

import argparse
import resource
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
import transformers
from coco_scores import read
from common import SEEDS, print_table, spread, timed_command
from detr_baselines import BASELINES, fine_tune
from detr_cases import NEW, Case
from detr_trunk import check_same_trunk, memoised_trunk
from PIL import Image
from subsets import write_dataset
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from orthokeep import vision
from orthokeep.study.comparison.journal import Journal

HUB = "facebook/detr-resnet-50"
SIZE = {"shortest_edge": 640, "longest_edge": 640}
METHODS = {"learn": "`learn`", "old": "`learn --old`", **BASELINES}
COLUMNS = {
    "old": "COCO mAP",
    "new": "new AP50",
    "own": "AP50 on its own photos",
    "boxes": "boxes for each object there",
    "helmet": "helmet AP50",
    "vest": "vest AP50",
    "person map": "person mAP",
    "false": "false in 20 COCO photos",
    "all": "mAP, all classes",
}


def base_model(work: Path) -> Path:
    """The hub's model, with an image processor that scales to 640 pixels."""
    if not (folder := work / "base").exists():
        AutoModelForObjectDetection.from_pretrained(HUB).save_pretrained(folder)
        AutoImageProcessor.from_pretrained(HUB, size=SIZE).save_pretrained(folder)
    return folder


def run(case: Case, method: str, draw: int, options: argparse.Namespace) -> dict[str, float]:
    base, samples = base_model(options.work), case.draw(draw, options.images)
    start = time.process_time()
    with TemporaryDirectory() as scratch:
        out = Path(scratch, "learned")
        if method in BASELINES:
            old = read(case.data / "coco-sample", "train")
            fine_tune(method, base, samples, old, out, draw, options.rate)
        else:
            data = write_dataset(Path(scratch, "data"), NEW[case.name], train=samples).parent
            old = case.old_photos() if method == "old" else None
            vision.learn(base, data, out, old=old, force=True)
        seconds = time.process_time() - start
        check_same_trunk(*map(AutoModelForObjectDetection.from_pretrained, (out, base)))
        return case.scores(out) | case.fit(out, samples) | {"cpu seconds": seconds}


def report(case: Case, journal: Journal) -> None:
    runs = {"before": [journal.once(f"{case.name}-before", dict)]}
    for method, label in METHODS.items():
        names = [f"{case.name}-{method}-{draw}" for draw in SEEDS]
        runs[label] = [journal.once(name, dict) for name in names if journal.has(name)]
    keys = [key for key in COLUMNS if any(key in one for own in runs.values() for one in own)]
    print_table(
        [case.name, "draws", *map(COLUMNS.get, keys)],
        [
            [label, len(own), *(spread((one.get(key, 0) for one in own), 2) for key in keys)]
            for label, own in runs.items()
            if own
        ],
    )


def speed(case: Case, work: Path) -> None:
    """The command itself, with nothing cached. The larger input comes last, for the peak RAM."""
    samples, rows = case.draw(0, 100), []
    for label, model in (("640", base_model(work)), ("800 × 1333", HUB)):
        with TemporaryDirectory() as scratch:
            data = write_dataset(Path(scratch, "data"), NEW[case.name], train=samples).parent
            seconds = timed_command("learn", model, data, "--out", out := Path(scratch, "learned"))
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
            peak *= 1 if sys.platform == "darwin" else 1024
            ratio = inference_ratio(model, out, [sample.image for sample in samples[:7]])
        rows.append([label, f"{seconds / 60:.1f}", f"{peak / 1e9:.2f}", f"{ratio:.2f}"])
        print(rows[-1], file=sys.stderr)
    print_table(["input", "minutes to learn", "peak GB", "inference, times the original"], rows)


def inference_ratio(original: Path | str, learned: Path, images: Sequence[Path]) -> float:
    pipelines = [transformers.pipeline("object-detection", str(one)) for one in (original, learned)]
    ratios = []
    for image in map(Image.open, images):
        pipelines[0](image)  # the first call at each size is slower
        seconds = []
        for pipeline in pipelines:
            start = time.perf_counter()
            pipeline(image)
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[1] / seconds[0])
    return median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", nargs="+", choices=NEW, default=list(NEW))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--draws", nargs="*", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--rate", type=float, default=3e-4, help="of the baselines")
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cases = [Case(options.data, name, options.split) for name in options.cases]
    if options.speed:
        return speed(cases[0], options.work)

    folder = options.work / f"{options.split}-{options.images}-{options.rate:g}"
    journal = Journal(folder, {"torch": torch.__version__, "size": SIZE})
    with memoised_trunk(options.work):
        for case in cases:
            journal.once(f"{case.name}-before", partial(case.scores, base_model(options.work)))
        for draw in options.draws:
            for method in options.methods:
                for case in cases:
                    name = f"{case.name}-{method}-{draw}"
                    scores = journal.once(name, partial(run, case, method, draw, options))
                    print(name, scores, file=sys.stderr)
    for case in cases:
        report(case, journal)


if __name__ == "__main__":
    main()
