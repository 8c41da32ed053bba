"""Writing chosen images, with some of their labels, as a data set of their own."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml

from orthokeep.vision.data import Sample


def write_dataset(folder: Path, names: Sequence[str], **parts: Sequence[Sample]) -> Path:
    """In Ultralytics' layout, with the labels of the classes in `names` only."""
    description = folder / "data.yaml"
    if description.exists():
        return description
    for split, samples in parts.items():
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        for sample in samples:
            shutil.copyfile(sample.image, folder / split / "images" / sample.image.name)
            boxes = torch.tensor(sample.boxes).reshape(-1, 4) / torch.tensor(sample.size * 2)
            rows = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
            (folder / split / "labels" / f"{sample.image.stem}.txt").write_text(
                "".join(
                    f"{names.index(name)} {' '.join(f'{x:.6f}' for x in row)}\n"
                    for name, row in zip(sample.names, rows.tolist(), strict=True)
                    if name in names
                )
            )
    folders = {split: f"{split}/images" for split in parts}
    description.write_text(yaml.safe_dump({**folders, "names": dict(enumerate(names))}))
    return description
