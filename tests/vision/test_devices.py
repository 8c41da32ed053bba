import torch
from torch import nn

from orthokeep.vision.devices import DepthwiseInFloat32


def test_a_depthwise_convolution_learns_in_float32_under_autocast():
    layer, inputs = nn.Conv2d(4, 4, 3, groups=4), torch.randn(2, 4, 5, 5).bfloat16()
    (exact,) = torch.autograd.grad(layer(inputs.float()).sum(), layer.weight)
    with torch.autocast("cpu", torch.bfloat16), DepthwiseInFloat32():
        outputs = layer(inputs)
    assert outputs.dtype == torch.bfloat16
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), layer.weight)[0], exact)
