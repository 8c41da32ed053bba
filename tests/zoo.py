"""Small models that between them use a parameter in every way that `remember` must follow."""

import torch
import torch.nn.functional as F
from dense import task_for
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Net(nn.Module):
    """`forward(self, x)` as a function, over parts given by name. A shape makes a parameter."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.ones(part)) if isinstance(part, tuple) else part)

    def forward(self, x):
        return self.function(self, x)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * F.linear(x.tanh(), self.weight.to(x.dtype), self.bias)


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale, (gradient * x).sum((0, 1))


def linear():
    return nn.Linear(WIDTH, WIDTH)


def tokens(x):
    return x.argmax(2)


def tied(forward, first, second):
    second.weight = first.weight
    return Net(forward, first=first, second=second)


def attending(forward, **options):
    return Net(forward, attend=nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options))


def added_in_place(net, x):
    x = net.layer(x).clone()
    x.add_(net.offset)
    x[:, 0] = net.token
    return x.relu_() + x.sum(1, keepdim=True)


# Each takes (samples, 3, WIDTH).
_MAKERS = {
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(inplace=True), linear()),
    "group norm": lambda: nn.GroupNorm(1, 3),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "wide layer norm": lambda: nn.LayerNorm([3, WIDTH]),
    "rms norm": lambda: nn.RMSNorm(WIDTH),
    "prelu": lambda: nn.Sequential(linear(), nn.PReLU()),
    "transposed": lambda: nn.ConvTranspose1d(3, 2, 3, 2),
    "embedding": lambda: Net(lambda n, x: n.table(tokens(x)), table=nn.Embedding(WIDTH, 4, 0)),
    "embedding bag": lambda: Net(lambda n, x: n.table(tokens(x)), table=nn.EmbeddingBag(WIDTH, 4)),
    "attention": lambda: attending(lambda n, x: n.attend(x, x, x)[0]),
    "cross attention": lambda: attending(lambda n, x: n.attend(x[:, :2], x, x.cos())[0]),
    "narrow keys": lambda: attending(
        lambda n, x: n.attend(x, x[..., :5], x[..., 3:])[0], kdim=5, vdim=5, add_bias_kv=True
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 6, batch_first=True),
    "lstm": lambda: Net(lambda n, x: n.cell(x)[0], cell=nn.LSTM(WIDTH, 3, batch_first=True)),
    "bare vector": lambda: Net(lambda n, x: x @ n.vector, vector=(WIDTH,)),
    "bare scalar": lambda: Net(lambda n, x: x * n.heat.exp(), heat=()),
    "tokens": lambda: Net(
        lambda n, x: (torch.cat([n.first.expand(len(x), 1, -1), x], 1) + n.places).cumsum(1),
        first=(1, 1, WIDTH),
        places=(1, 4, WIDTH),
    ),
    "product": lambda: Net(lambda n, x: x @ n.a + x @ n.b.T, a=(WIDTH, 5), b=(5, WIDTH)),
    "added product": lambda: Net(
        lambda n, x: torch.addmm(n.bias, x[:, 0], n.weight), weight=(WIDTH, 5), bias=(5,)
    ),
    "learned query": lambda: Net(
        lambda n, x: x * n.layer(n.query), layer=linear(), query=(3, WIDTH)
    ),
    "squared": lambda: Net(lambda n, x: x @ (n.root @ n.root), root=(WIDTH, WIDTH)),
    "tied layers": lambda: tied(lambda n, x: n.second(n.first(x).tanh()), linear(), linear()),
    "tied embedding": lambda: tied(
        lambda n, x: n.second(n.first(tokens(x)).tanh()), nn.Embedding(WIDTH, WIDTH), linear()
    ),
    "used outside": lambda: Net(lambda n, x: n.layer(x) @ n.layer.weight, layer=linear()),
    "checkpointed": lambda: Net(
        lambda n, x: checkpoint(n.block, x, use_reentrant=False),
        block=nn.Sequential(linear(), nn.LayerNorm(WIDTH), nn.Tanh(), linear()),
    ),
    "subclass": lambda: Doubling(WIDTH, 4),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
    "own function": lambda: Net(lambda n, x: Scaling.apply(x, n.scale), scale=(WIDTH,)),
    "in place": lambda: Net(added_in_place, layer=linear(), offset=(WIDTH,), token=(WIDTH,)),
}
NAMES = list(_MAKERS)


def make(name, samples):
    """A model in float64, and a task for it."""
    model = _MAKERS[name]().double().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model, task_for(model, samples, 3, WIDTH)
