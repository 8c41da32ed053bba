"""Running the backbone, or reading what a frozen one gave before."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from orthokeep.io.files import replacing
from orthokeep.vision.data import Sample
from orthokeep.vision.devices import fast_arithmetic
from orthokeep.vision.families.adapter import Adapter, Solvable
from orthokeep.vision.inference.views import View

_shelf: ContextVar[Path | None] = ContextVar("shelf", default=None)


@contextmanager
def shelved(folder: Path) -> Iterator[None]:
    """Keep frozen backbones' features in `folder`, in 16 bits, for runs that share images."""
    token = _shelf.set(folder)
    try:
        yield
    finally:
        _shelf.reset(token)


def features_of(detector: Adapter, pixels: Sequence[Tensor]) -> Any:
    return detector.prepare(torch.stack(list(pixels)).to(detector.device) / 255)


def pixels_of(views: Sequence[View]) -> list[Tensor]:
    if len(views) == 1:
        return [views[0].pixels()]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(View.pixels, views))


def view_features(detector: Adapter, views: Sequence[View]) -> Any:
    """What the model's `prepare` makes of them. The views must share their canvas."""
    folder = _shelf.get()
    if folder is None or not detector._frozen_name:
        return features_of(detector, pixels_of(views))
    with torch.autocast("cpu", enabled=False):  # the shelf is the same whoever asks first
        kept = [_from_shelf(detector, view, folder) for view in views]
        return [
            torch.cat(maps).to(detector.device).float().movedim(-1, 1)
            for maps in zip(*kept, strict=True)
        ]


def rough_features(detector: Solvable, views: Sequence[View]) -> list[Tensor]:
    """Computed in bfloat16 where that is faster, which is off by about a hundredth."""
    with fast_arithmetic(detector.device):
        return [maps.float() for maps in view_features(detector, views)]


def _from_shelf(detector: Adapter, view: View, folder: Path) -> list[Tensor]:
    image = view.sample.image.resolve()
    unlabelled = replace(view, sample=Sample(image, view.sample.size, (), ()))
    key = repr((detector._frozen_name, unlabelled, image.stat().st_size))
    path = folder / f"{sha256(key.encode()).hexdigest()[:32]}.safetensors"
    if not path.exists():
        levels = enumerate(features_of(detector, [view.pixels()]))
        tensors = {str(i): maps.movedim(1, -1).half().cpu().contiguous() for i, maps in levels}
        with replacing(path) as temporary:
            save_file(tensors, temporary)
    return [maps for _, maps in sorted(load_file(path).items())]
