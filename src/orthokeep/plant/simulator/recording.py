"""`simulate`: write the camera's frames as a labelled data set, with the true mass flows."""

import csv
from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from orthokeep.errors import InputError
from orthokeep.io.coco import CocoImage, coco_json
from orthokeep.io.files import StrPath, check_writable
from orthokeep.plant.layout import Layout, read_layout
from orthokeep.plant.simulator.camera import HEIGHT, WIDTH, Box, frames
from orthokeep.progress import track

Labels = dict[str, list[tuple[str, Box]]]  # by image name

_HELD_OUT = 0.15  # of the run, for validation, and again for testing


def simulate(
    out: StrPath,
    *,
    seconds: int = 600,
    exclude: Collection[str] = (),
    plant: StrPath | None = None,
    format: str = "yolo",
    seed: int = 0,
) -> dict[str, int]:
    """Film a plant, one frame a second, and return the number of frames in each split.

    The splits follow one another in time. `flows.csv` gives each frame's true mass flows in kg/s.

    Args:
        out: A new or empty folder.
        exclude: Materials to take out of the feed.
        plant: A plant file. By default, the paper's plant.
        format: "yolo" or "coco".
    """
    if seconds < 1:
        raise InputError(f"the seconds must be at least 1, not {seconds}")
    if format not in ("yolo", "coco"):
        raise InputError(f"the format must be yolo or coco, not {format!r}")
    held_out = int(_HELD_OUT * seconds)
    sizes = {"train": seconds - 2 * held_out, "val": held_out, "test": held_out}
    sizes = {split: size for split, size in sizes.items() if size}
    exclude = {exclude} if isinstance(exclude, str) else set(exclude)
    record(read_layout(plant).without(exclude), Path(out), sizes, seed, format)
    return sizes


def record(
    layout: Layout, out: Path, sizes: dict[str, int], seed: int, format: str = "yolo"
) -> None:
    """Write a data set with these splits. The folder appears only once it is complete."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists and is not an empty folder")
    check_writable(out / "flows.csv")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        root = Path(scratch) / "data"
        names = list(layout.materials)
        labels = _film(layout, root, sizes, seed)
        (_write_yolo if format == "yolo" else _write_coco)(root, labels, names)
        root.replace(out)


def _film(layout: Layout, root: Path, sizes: dict[str, int], seed: int) -> dict[str, Labels]:
    labels: dict[str, Labels] = {split: {} for split in sizes}
    for split in sizes:
        (root / "images" / split).mkdir(parents=True)
    splits = [split for split, size in sizes.items() for _ in range(size)]
    with (root / "flows.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "second", *layout.materials])
        for split, frame in zip(track(splits, "Simulating"), frames(layout, seed), strict=False):
            image = f"frame{frame.time:06.0f}.jpg"
            frame.image.save(root / "images" / split / image, quality=90)
            labels[split][image] = frame.objects
            masses = (f"{frame.masses.get(name, 0):.6f}" for name in layout.materials)
            table.writerow([f"images/{split}/{image}", round(frame.time), *masses])
    return labels


def _write_yolo(root: Path, labels: dict[str, Labels], names: Sequence[str]) -> None:
    config = {split: f"images/{split}" for split in labels} | {"names": list(names)}
    (root / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    for split, images in labels.items():
        folder = root / "labels" / split
        folder.mkdir(parents=True)
        for image, objects in images.items():
            lines = (
                f"{names.index(name)} {(x0 + x1) / 2 / WIDTH:.6f} {(y0 + y1) / 2 / HEIGHT:.6f} "
                f"{(x1 - x0) / WIDTH:.6f} {(y1 - y0) / HEIGHT:.6f}\n"
                for name, (x0, y0, x1, y1) in objects
            )
            (folder / image).with_suffix(".txt").write_text("".join(lines), encoding="utf-8")


def _write_coco(root: Path, labels: dict[str, Labels], names: Sequence[str]) -> None:
    (root / "annotations").mkdir()
    for split, images in labels.items():
        listed = [CocoImage(name, (WIDTH, HEIGHT), objects) for name, objects in images.items()]
        path = root / "annotations" / f"instances_{split}.json"
        path.write_text(coco_json(listed, names, "Simulated by orthokeep"), encoding="utf-8")
