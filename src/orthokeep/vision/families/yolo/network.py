"""A frozen YOLO and its branch, run together.

Their `inputs` are the frozen features of each level, and then each image's `Letterbox`.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.ops import batched_nms

from orthokeep.vision.families.yolo import boxes as box_branch
from orthokeep.vision.families.yolo.branch import Branch, Outlet, Output, trunk
from orthokeep.vision.families.yolo.checkpoint import Network, heads
from orthokeep.vision.families.yolo.letterbox import Letterbox

# The defaults of Ultralytics' `predict`, and the lowest score that its `val` counts.
_SIDE, _OVERLAP, _MOST_DETECTIONS, _LOWEST_SCORE = 640, 0.7, 300, 0.001
_SMALLEST_CELL = 32  # It pads to a multiple of this, whatever the network's strides.


class Extended(nn.Module):
    def __init__(self, original: Network, branch: Branch) -> None:
        super().__init__()
        self.original: Network = original.to(memory_format=torch.channels_last)
        self.branch = branch
        self.strides = [int(stride) for stride in original.stride]
        self.cell = max(*self.strides, _SMALLEST_CELL)
        size = original.args.get("imgsz") or _SIDE
        sides = (size * 2)[:2] if isinstance(size, list) else [size, size]
        height, width = (math.ceil(side / self.cell) * self.cell for side in sides)
        self.room = width, height

    def outlets(self) -> list[Outlet]:
        return [outlet for level in self.branch.each_level() for outlet in level.each_outlet()]

    @property
    def added_classes(self) -> int:
        return len(self.outlets()[0].scores.weight) - int(self.original.nc)

    def inputs(self, images: Sequence[NDArray[np.uint8]]) -> list[Tensor]:
        """For RGB images of one size: (height, width, 3)."""
        height, width, _ = images[0].shape
        letterbox = Letterbox.of(width, height, self.room, self.cell)
        device = self.outlets()[0].scores.weight.device
        outputs = trunk(self.original, letterbox.pixels(images, device))
        maps = [torch.cat([outputs[t.neck], outputs[t.backbone]], 1) for t in self.branch.taps]
        return [*maps, torch.tensor([letterbox] * len(images), device=device)]

    def neck(self, inputs: list[Tensor], level: int) -> Tensor:
        """What the original head reads."""
        return inputs[level][:, : self.branch.taps[level].channels[0]]

    def logits(self, inputs: list[Tensor], level: int, output: Output) -> Tensor:
        """Of all classes, in the head whose boxes go through NMS."""
        original = heads(self.original)[0].classes[level](self.neck(inputs, level))
        return torch.cat([original, output.logits[0]], 1)

    def detect(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """In one image. Each cell gives its best class only."""
        boxes, logits = [], []
        for level, output in enumerate(self.branch(inputs[:-1])):
            layers = heads(self.original)[0].boxes[level]
            raw = box_branch.whole_map(layers, self.neck(inputs, level), output.steering[0])
            placed = box_branch.decoded(raw, box_branch.grid(raw), self.strides[level])
            boxes.append(placed.flatten(0, 2))
            logits.append(self.logits(inputs, level, output)[0].flatten(1))
        best, classes = torch.cat(logits, 1).max(0)
        likely = best.sigmoid() >= _LOWEST_SCORE
        corners, classes, scores = torch.cat(boxes)[likely], classes[likely], best[likely].sigmoid()
        kept = batched_nms(corners, scores, classes, _OVERLAP)[:_MOST_DETECTIONS]
        return letterbox_in(inputs).to_image(corners[kept]), classes[kept], scores[kept]


def letterbox_in(inputs: list[Tensor]) -> Letterbox:
    return Letterbox(*inputs[-1][0].tolist())
