"""Stand-ins for the old scenes, made with no old image.

A network's BatchNorm layers hold the mean and the variance of each channel over its training data.
If they normalise a batch by that batch's own statistics, any pictures come out with those of the
old data. Shuffling an early layer's channels as well keeps the objects' shapes, but makes them
other things.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthokeep.vision.data.scaling import opencv
from orthokeep.vision.models.yolo.mosaics import Pixels
from orthokeep.vision.models.yolo.network import Extended


class _BatchStatistics(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.batch_norm:
            args, kwargs = (args[0], None, None), {**(kwargs or {}), "training": True}
        return func(*args, **kwargs or {})


@contextmanager
def like_the_old_data(model: Extended, shuffled_stride: int | None = None) -> Iterator[None]:
    """Within it, `model.frozen` gives such features. No stored statistic changes."""
    strides = model.layout.strides[: model.layout.copied[0]]
    with ExitStack() as stack:
        if rows := [row for row, stride in enumerate(strides) if stride == shuffled_stride]:
            stack.enter_context(model.original.model[rows[-1]].register_forward_hook(_shuffled))
        stack.enter_context(_BatchStatistics())
        yield


def _shuffled(layer: object, inputs: object, maps: Tensor) -> Tensor:
    """Each channel gets another's pattern, and keeps its own mean and variance."""
    deviation, mean = torch.std_mean(maps.float(), (0, 2, 3), keepdim=True)
    patterns = ((maps - mean) / (deviation + 1e-3))[:, torch.randperm(maps.shape[1])]
    return (patterns * deviation + mean).to(maps.dtype, memory_format=torch.channels_last)


def clutter(width: int, height: int, rng: np.random.Generator) -> Pixels:
    """Shaded shapes of all sizes that hide each other, as things do in photos."""
    cv2, side = opencv(), max(width, height)
    palette = rng.uniform(0, 180, (8, 3)) * rng.random((8, 1)) ** 0.5
    pixels = np.full((height, width, 3), rng.integers(256, size=3), np.uint8)
    for radius in np.sort(side / 2 * rng.random(rng.integers(20, 150)) ** 3 + 2)[::-1]:
        colour = (rng.choice(palette) + rng.uniform(0, 76) + rng.normal(0, 12, 3)).clip(0, 255)
        corners = rng.choice([3, 4, 4, 5, 24, 24])
        angles = np.linspace(0, 2 * np.pi, corners, endpoint=False) + np.pi / 4
        outline = radius * (np.cos(angles) + 1j * rng.uniform(0.1, 1) * np.sin(angles))
        outline *= np.exp(1j * rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)]))
        points = np.column_stack([outline.real, outline.imag]) + rng.random(2) * (width, height)
        cv2.fillPoly(pixels, [points.astype(np.int32)], colour.tolist(), cv2.LINE_AA)
    shading = np.ones((height, width), np.float32)
    for cells in (4, 16, 64, side // 2):
        noise = rng.standard_normal((cells, cells), np.float32) * rng.uniform(0, 0.15)
        shading *= 1 + cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
    return (pixels * shading[..., None]).clip(0, 255).astype(np.uint8)
