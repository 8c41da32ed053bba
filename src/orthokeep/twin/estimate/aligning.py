"""Materials go by name, and for a few periods after one is added, neighbours' lists differ."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.twin.gaussians import Gaussian, identity, tensor
from orthokeep.twin.messages import Gradient, Message

_DOUBT_A_STEP = 0.3  # of a flow, for each step that its forecast is held beyond its end


def aligned(message: Message, materials: Sequence[str], steps: int) -> Message:
    """With these materials. One that the sender lacks has no flow, evidence or gradient."""
    if message.materials == materials:
        return message
    own = matching(materials, message.materials)
    whole = torch.kron(identity(steps), own)

    def square(matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else whole @ matrix @ whole.T

    def gradient(one: Gradient) -> Gradient:
        parts = {"slope": one.slope @ own.T, "curvature": one.curvature @ own.T}
        return one.model_copy(update=parts)

    return message.model_copy(
        update={
            "materials": list(materials),
            "vector": None if message.vector is None else whole @ message.vector,
            "matrix": square(message.matrix),
            "steady": None if message.steady is None else message.steady @ own.T,
            "gradients": [*map(gradient, message.gradients)],
        }
    )


def matching(ours: Sequence[str], theirs: Sequence[str]) -> Tensor:
    """The matrix that puts values from their order into ours."""
    return tensor([[one == other for other in theirs] for one in ours])


def later_steps(steps: int, by: int) -> Tensor:
    """For each step of a window that has moved on, the nearest step of the old one."""
    return (torch.arange(steps) + by).clamp(max=steps - 1)


def moved_on(forecast: Message, steps: int, by: int) -> Message:
    """A forecast for a window that is `by` steps later."""
    count = len(forecast.materials)
    places = (later_steps(steps, by)[:, None] * count + torch.arange(count)).flatten()
    mean, covariance = Gaussian(*forecast.arrays()).part(places)
    held = (torch.arange(steps) + by >= steps).repeat_interleave(count)
    covariance = covariance + (_DOUBT_A_STEP * mean * held).square().diag()
    return forecast.model_copy(update={"vector": mean, "matrix": covariance})


def widened(values: Tensor, count: int) -> Tensor:
    """With zeros for the materials that were added since."""
    return F.pad(values, (0, count - values.shape[-1]))


def with_one_more(now: Gaussian, prior: Gaussian, count: int) -> Gaussian:
    """For elements in the order (anything, material), of which the last of `count` is new."""
    old = torch.arange(len(prior.mean)).view(-1, count)[:, :-1].flatten()
    mean, covariance = prior.mean.clone(), prior.covariance.clone()
    mean[old], covariance[old[:, None], old] = now
    return Gaussian(mean, covariance)
