"""DETR's backbone, with its outputs kept on disk by a hash of its inputs.

This lies underneath both orthokeep and transformers' own inference, and changes neither.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from hashlib import sha1
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.models.detr.modeling_detr import DetrConvEncoder

from orthokeep.io.tensorfile import write_plain


@contextmanager
def memoised_trunk(folder: Path) -> Iterator[None]:
    """For single images without padding, and models that pass `check_same_trunk`."""
    backbone = DetrConvEncoder.forward

    def kept(inputs: Tensor, name: str, compute: Callable[[], Tensor]) -> Tensor:
        path = folder / f"{sha1(inputs.contiguous().numpy()).hexdigest()}.safetensors"
        if not path.exists():
            write_plain(path, {name: compute().contiguous()})
        return load_file(path)[name]

    def features(self: nn.Module, pixels: Tensor, mask: Tensor) -> list[tuple[Tensor, Tensor]]:
        assert mask.all()
        maps = kept(pixels, "features", lambda: backbone(self, pixels, mask)[-1][0])
        return [(maps, torch.ones_like(maps[:, 0], dtype=torch.bool))]

    with patch.object(DetrConvEncoder, "forward", features):
        yield


def check_same_trunk(model: nn.Module, original: nn.Module) -> None:
    ours, theirs = (one.model.backbone.state_dict() for one in (model, original))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
