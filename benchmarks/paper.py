"""The paper's experiment, through `compare`: a VGG11 from random weights meets cans on a belt."""

from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.tables import table
from orthokeep import study
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record

STREAM = 300
PUBLISHED = {
    "before": 72.82,
    "full": 82.64,
    "neig": 81.45,
    "fisher": 81.45,
    "lowrank": 73.84,
    "sgd": 73.84,
}


def compared(_: Bench, folder: Path) -> dict:
    """The first model gets the 1,000 frames without cans, of which the stream takes some."""
    data = folder / "data"
    record(
        read_layout().without({"can"}), data / "before", {"train": 1000, "val": 50, "test": 60}, 200
    )
    record(read_layout(), data / "after", {"train": 1000, "val": 100, "test": 120}, 201)
    options = {"backbone": "vgg11-quarter", "image_size": 270, "limit": STREAM}
    return study.compare(data, folder / "report", new="can", **options)


def tables(bench: Bench) -> dict[str, str]:
    results = bench.result(compared)
    rows = [["before", PUBLISHED["before"], f"{100 * results['before']['f1']:.1f}", "", ""]]
    for name, own in results["methods"].items():
        scores = f"{100 * own['f1']:.1f}", f"{100 * own['new_f1']:.1f}", f"{own['stability']:.3f}"
        rows.append([f"`{name}`", PUBLISHED.get(name, ""), *scores])
    return {"paper": table(["method", "the paper's F1", "F1", "F1 of cans", "stability"], rows)}
