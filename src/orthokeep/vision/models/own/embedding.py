"""The embedding backbone: a vision transformer that no training changes.

A tuned backbone knows the classes that it was trained on, and loses some of what would tell a later
one apart. These features stay general. It sees a smaller copy of the image, since classifying an
object needs less detail than outlining it.
"""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn

from orthokeep.errors import InputError
from orthokeep.vision.models.cells import STRIDES

EMBEDDING_STRIDE = STRIDES[1]  # of the maps that it gives
# Pixels of the detector's input to a patch, which sets most of a frame's time.
FINE, COARSE = 24, 29
_LEAST_PATCHES = 1.5  # across an object, or coarse ones no longer tell a cup from a can
_DEPTHS = (0.5, 0.75, 1.0)  # after which share of its blocks features are taken


def patch_stride_for(object_pixels: float) -> int:
    return COARSE if object_pixels >= _LEAST_PATCHES * COARSE else FINE


class EmbeddingBackbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, longest_side: int, patch_stride: int, *, download: bool) -> None:
        super().__init__()
        self.name, self.patch_stride = name, patch_stride
        self.patches = longest_side // patch_stride  # along that side
        self.net = _transformer(name, self.patches, download=download).requires_grad_(False)
        self.taps = [max(round(depth * len(self.net.blocks)), 1) for depth in _DEPTHS]
        self.channels = [self.net.embed_dim] * len(self.taps)
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.net.pretrained_cfg[key]).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        net, sides = self.net, images.shape[2:]
        rows, columns = (side // self.patch_stride for side in sides)
        patch = net.patch_embed.patch_size[0]
        small = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        # An image that is not square takes the top left part of the square's positions.
        positions = net.pos_embed[:, 1:].unflatten(1, (self.patches, self.patches))
        x = net.patch_embed.proj((small - self.mean) / self.std).movedim(1, 3)
        x = (x + positions[:, :rows, :columns]).flatten(1, 2)
        first = (net.cls_token + net.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        states = [net.norm_pre(torch.cat([first, x], 1))]
        for block in net.blocks:
            states.append(block(states[-1]))
        maps = (net.norm(states[tap][:, 1:]).unflatten(1, (rows, columns)) for tap in self.taps)
        size = [side // EMBEDDING_STRIDE for side in sides]
        return [F.interpolate(one.movedim(3, 1), size, mode="bilinear") for one in maps]


def _transformer(name: str, patches: int, *, download: bool) -> Any:
    unfit = InputError(
        f"embedding backbone {name!r} is not none, nor a timm vision transformer with one class "
        "token and learned positions, as DINOv2 without registers is"
    )
    if not timm.is_model(name):
        raise unfit
    try:
        with torch.random.fork_rng([]):
            shape = timm.create_model(name, pretrained=False, depth=1)
    except (TypeError, ValueError, AssertionError, LookupError) as error:
        raise unfit from error
    if type(shape) is not VisionTransformer or shape.pos_embed is None or shape.no_embed_class:
        raise unfit
    if shape.cls_token is None or shape.num_prefix_tokens != 1:
        raise unfit
    side = patches * shape.patch_embed.patch_size[0]
    try:
        return timm.create_model(name, pretrained=download, num_classes=0, img_size=side)
    except Exception as error:  # timm and the hub's client share no base class
        raise InputError(f"embedding backbone {name!r} cannot be loaded: {error}") from error
