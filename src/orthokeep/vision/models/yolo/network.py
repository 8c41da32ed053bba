"""A frozen YOLO, its student and its vetoes, run together."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import batched_nms

from orthokeep.vision.models.pytorch.geometry import resampled
from orthokeep.vision.models.yolo.cells import DISABLED_LOGIT, Cells, in_a_row
from orthokeep.vision.models.yolo.checkpoint import Network, heads
from orthokeep.vision.models.yolo.layout import Layout, Maps, run
from orthokeep.vision.models.yolo.student import Student, fold
from orthokeep.vision.models.yolo_defaults import (
    IMAGE_SIZE,
    LOWEST_SCORE,
    MOST_DETECTIONS,
    SAME_OBJECT_IOU,
)

_SMALLEST_CELL = 32  # Ultralytics pads to a multiple of this, whatever the network's strides.
WINDOW = 3  # cells, over which the vetoes' features are averaged


class Vetoes(nn.Module):
    """Linear units over frozen features. Where one fires, it lowers some classes' old scores."""

    weight: Tensor  # (units, features)
    bias: Tensor
    classes: Tensor  # (units, the original's classes): 1 for those that it lowers

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        for name, shape in {"weight": [features], "bias": [], "classes": [classes]}.items():
            self.register_buffer(name, torch.zeros(0, *shape))

    def __len__(self) -> int:
        return len(self.bias)

    def extend(self, weight: Tensor, bias: Tensor, classes: Tensor) -> None:
        for held, more in (self.weight, weight), (self.bias, bias), (self.classes, classes):
            held.data = torch.cat([held, more.to(held)])


class Extended(nn.Module):
    room: Tensor  # the width and height into which an image is scaled

    def __init__(self, original: Network) -> None:
        super().__init__()
        self.layout = Layout.of(original)
        self.student = Student(original, self.layout)
        fold(self.student)
        self.original: Network = original.to(memory_format=torch.channels_last)
        self.strides = [int(stride) for stride in original.stride]
        self.cell = max(*self.strides, _SMALLEST_CELL)
        self.register_buffer("room", torch.tensor(self.room_for(original.args.get("imgsz"))))
        blank = next(original.parameters()).new_zeros(1, self.cell, self.cell, 3)
        maps = self.frozen(blank)
        self.channels = {row: own.shape[1] for row, own in maps.items()}
        self.vetoes = Vetoes(sum(self.channels[row] for row in self.layout.taps), original.nc)

    def room_for(self, size: int | list[int] | None) -> list[int]:
        """From Ultralytics' `imgsz`, which may be a height and a width."""
        height, width = (size * 2)[:2] if isinstance(size, list) else [size or IMAGE_SIZE] * 2
        return [math.ceil(side / self.cell) * self.cell for side in (width, height)]

    @property
    def mirrors(self) -> bool:
        """Whether it was trained on mirrored images too."""
        return bool(self.original.args.get("fliplr") != 0)

    @property
    def outputs(self) -> int:
        return int(self.student.class_layers()[0].out_channels)

    @torch.no_grad()
    def frozen(self, pixels: Tensor) -> Maps:
        """All that is read of the original, for RGB bytes: (images, height, width, 3)."""
        maps = run(self.original.model[:-1], {-1: pixels.permute(0, 3, 1, 2) / 255})
        _, levels, backbone, _, taps = self.layout
        return {row: maps[row] for row in (*levels, *backbone, *taps, *self.student.reads)}

    def veto_features(self, maps: Maps) -> Tensor:
        joined = torch.cat([maps[row] for row in self.layout.taps], 1)
        return F.avg_pool2d(joined, WINDOW, 1, WINDOW // 2, count_include_pad=False).float()

    @torch.no_grad()
    def original_cells(self, maps: Maps) -> Cells:
        """After the vetoes, in the head whose boxes go through NMS."""
        head, levels = heads(self.original)[0], [maps[row] for row in self.layout.levels]
        cells = Cells.of(head, levels, self.strides)
        logits = cells.logits
        if len(self.vetoes):
            logits = logits - self._fired(maps) @ self.vetoes.classes
        if added := self.outputs - self.original.nc:
            logits = F.pad(logits, (0, added), value=DISABLED_LOGIT)
        return cells._replace(logits=logits)

    def _fired(self, maps: Maps) -> Tensor:
        """As in the saved network, where they pass through each activation of the class branch."""
        weight, bias = self.vetoes.weight[..., None, None], self.vetoes.bias
        units = F.conv2d(self.veto_features(maps), weight, bias)
        own = self.layout.strides[self.layout.taps[0]]
        fired = in_a_row([resampled(units, own, stride, "nearest") for stride in self.strides])
        for stage in stages_of(heads(self.original)[0].classes[0]):
            fired = stage.act(fired)
        return fired.float()

    @torch.no_grad()
    def cells(self, maps: Maps) -> list[Cells]:
        """The original's, and then the student's if it is in use."""
        return [self.original_cells(maps), *(self.student(maps)[:1] if self.student.active else [])]

    def detect(self, maps: Maps) -> tuple[Tensor, Tensor, Tensor]:
        """In one image, in the input's pixels. Each cell gives its best class only."""
        found = []
        for cells in self.cells(maps):
            best, classes = cells.logits[0].max(1)
            (likely,) = (best.sigmoid() >= LOWEST_SCORE).nonzero().T
            found.append((cells.boxes(0, likely), classes[likely], best[likely].sigmoid()))
        boxes, classes, scores = map(torch.cat, zip(*found, strict=True))
        kept = batched_nms(boxes, scores, classes, SAME_OBJECT_IOU)[:MOST_DETECTIONS]
        return boxes[kept], classes[kept], scores[kept]

    def original_class_layers(self) -> list[nn.Conv2d]:
        return [layers[-1] for head in heads(self.original) for layers in head.classes]


def stages_of(layers: nn.Module) -> list[Network]:
    """The layers of a class branch that have an activation."""
    return [layer for layer in layers.modules() if hasattr(layer, "bn")]
