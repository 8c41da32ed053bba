"""The reference: every method's projector as a dense float64 matrix, one sample at a time."""

import torch
import torch.nn.functional as F
from torch import nn

from orthokeep import remember
from orthokeep.core.memory.memory import header_bytes

METHODS = ["full", "fisher", "lowrank", "neig", "input", "kronecker"]


def squared_error(model, batch):
    x, y = batch
    return (model(x) - y).square().flatten(1).sum(1)


def task_for(model, *shape, seed=0):
    """A batch of random inputs of this shape, with random targets."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=generator, dtype=next(model.parameters()).dtype)
    return x, torch.randn(model(x).shape, generator=generator, dtype=x.dtype)


def budget_for(nbytes, model, task, method="auto"):
    """A budget that leaves so many bytes for the tensors."""
    return nbytes + header_bytes(remember(model, [task], squared_error, method=method))


def random_gradients(model):
    return {name: torch.randn_like(p) for name, p in model.named_parameters() if p.requires_grad}


def sample_gradients(model, task):
    """For each sample, its gradient by parameter name."""
    own = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return [
        dict(zip(own, torch.autograd.grad(loss, [*own.values()], retain_graph=True), strict=True))
        for loss in squared_error(model, task)
    ]


def vector(module, name, tensors):
    """A layer's tensors as one vector: each output's weights, then its bias."""
    parts = [tensors[key] for key, _ in module.named_parameters(name, recurse=False)]
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1).flatten().double()


def columns(model, name, batch, loss=squared_error):
    """A: one column for each sample."""
    module = model.get_submodule(name)
    own = dict(module.named_parameters(name, recurse=False))
    gradients = [
        torch.autograd.grad(one, list(own.values()), retain_graph=True, materialize_grads=True)
        for one in loss(model, batch)
    ]
    return torch.stack([vector(module, name, dict(zip(own, g, strict=True))) for g in gradients], 1)


def positions(model, name, batch):
    """The layer's input and output gradient at every position, one position to a row."""
    module, seen = model.get_submodule(name), []
    with module.register_forward_hook(lambda _, args, out: seen.extend([args[0], out])):
        (deltas,) = torch.autograd.grad(squared_error(model, batch).sum(), seen[1])
    x = seen[0].detach()
    if isinstance(module, nn.Conv2d):
        x = F.unfold(x, module.kernel_size, module.dilation, module.padding, module.stride).mT
        deltas = deltas.flatten(2).mT
    x = x.flatten(0, -2)
    return F.pad(x, (0, int(module.bias is not None)), value=1), deltas.flatten(0, -2)


def curvature(method, model, name, tasks, *, equal_trace):
    """What the method takes AAᵀ to be, summed over the tasks."""

    def scaled(matrix):
        return matrix * len(matrix) / matrix.trace() if equal_trace else matrix

    if method not in ("input", "kronecker"):
        total = sum(scaled(a @ a.T) for a in (columns(model, name, task) for task in tasks))
        return total.diag().diag() if method == "fisher" else total
    pairs = [positions(model, name, task) for task in tasks]
    if method == "input":
        c = sum(scaled(x.T * d.square().sum(1) @ x) for x, d in pairs)
        return torch.kron(torch.eye(pairs[0][1].shape[1]).double(), c.contiguous())
    c, s = (sum(scaled(pair[side].T @ pair[side]) for pair in pairs) for side in (0, 1))
    return torch.kron(s, c) / (len(tasks) if equal_trace else sum(len(x) for x, _ in pairs))


def projector(method, matrix, alpha, rank=32, omega=0.5):
    values, vectors = torch.linalg.eigh(matrix)
    if method == "lowrank":
        matrix = vectors[:, -rank:] * values[-rank:] @ vectors[:, -rank:].T
    result = alpha * torch.linalg.inv(matrix + alpha * torch.eye(len(matrix)).double())
    if method == "neig":
        null = vectors[:, values < 1e-13 * values[-1]]
        result += omega * null @ null.T
    return result


def assert_projects_as(memory, model, name, matrix, tolerance=1e-6):
    module, gradients = model.get_submodule(name), random_gradients(model)
    torch.testing.assert_close(
        vector(module, name, memory.project(gradients)),
        matrix @ vector(module, name, gradients),
        atol=tolerance,
        rtol=0,
    )
