"""Train on all classes of BCCD, whose images hold many objects of very different sizes.

python benchmarks/bccd.py DATA [--out DIR]
"""

import argparse
from functools import partial
from pathlib import Path

from common import SEEDS, print_table, spread

from orthokeep import vision
from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.runtime.scoring import Scores


def scores(data: Path, out: Path, seed: int) -> Scores:
    model = out / f"model{seed}.safetensors"
    vision.train(data, model, seed=seed)
    return vision.evaluate(model, data)


def main(data: Path, out: Path) -> None:
    journal = Journal(out, {})
    found = [journal.once(f"scores{seed}", partial(scores, data, out, seed)) for seed in SEEDS]
    classes = list(found[0]["classes"])
    row = [spread(one[key] for one in found) for key in ("map50", "f1")]
    row += [spread(one["classes"][name]["f1"] for one in found) for name in classes]
    print_table(["mAP50", "F1", *classes], [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/bccd"))
    main(**vars(parser.parse_args()))
