"""Whether a data set's objects have a top and a bottom, or may be mirrored upside down."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from orthokeep.vision.data import Sample, class_names, spread
from orthokeep.vision.data.images import open_image
from orthokeep.vision.models.cells import STRIDES
from orthokeep.vision.models.own.backbones import Backbone
from orthokeep.vision.models.pytorch.pooling import pooled

_IMAGES = 64
_SIDE = 288
_UPRIGHT = 0.08  # Belts and microscopes have 0 to 0.06, mixed photos 0.09, and people 0.3.


def looks_overhead(backbone: Backbone, samples: Sequence[Sample]) -> bool:
    """A backbone with random weights cannot tell, and then the answer is no."""
    return backbone.pretrained and uprightness(backbone, samples) < _UPRIGHT


@torch.no_grad()
def uprightness(backbone: Backbone, samples: Sequence[Sample]) -> float:
    """How alike the features of two objects of a class change when each is turned upside down.

    It is the mean cosine between those changes, and near 0 if objects lie every way round.
    """
    chosen = spread([sample for sample in samples if sample.names], _IMAGES)
    changes = [_changes(backbone, sample) for sample in chosen]
    agreement = pairs = 0.0
    for name in class_names(chosen):
        own = [
            F.normalize(rows[[one == name for one in sample.names]].mean(0), dim=0)
            for rows, sample in zip(changes, chosen, strict=True)
            if name in sample.names
        ]
        agreement += float(torch.stack(own).sum(0).square().sum()) - len(own)
        pairs += len(own) * (len(own) - 1)
    return agreement / pairs if pairs else 1.0


def _changes(backbone: Backbone, sample: Sample) -> Tensor:
    device = backbone.mean.device
    pixels = pil_to_tensor(open_image(sample.image).resize((_SIDE, _SIDE))).to(device) / 255
    boxes = (torch.tensor(sample.boxes) * _SIDE / torch.tensor(sample.size * 2)).to(device)
    as_it_is, turned = backbone(torch.stack([pixels, pixels.flip(1)]))[-1].split(1)
    first, second = (pooled([one], STRIDES[-1:], [boxes]) for one in (as_it_is, turned.flip(2)))
    return first - second
