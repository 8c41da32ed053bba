"""Blending the changes that several tasks made to one layer, each by what its memory has seen.

With Cᵢ the covariance of the layer's inputs in task i, the change whose outputs are nearest to each
task's own, on that task's inputs, is Δ = (Σ ΔᵢCᵢ)(Σ Cᵢ)⁻¹ (Jin et al., RegMean, 2023).
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.core.memory.inputs import InputCovariance
from orthokeep.core.memory.memory import Memory, header_of, states_of

_RIDGE = 1e-3  # of a task's mean eigenvalue. In directions that no task saw, it takes the mean.


def blended(
    changes: Sequence[Mapping[str, Tensor]], memories: Sequence[Memory]
) -> dict[str, Tensor]:
    """The memories have the method `input`. What one of them does not know is averaged."""
    result = {name: torch.stack([one[name] for one in changes]).mean(0) for name in changes[0]}
    for name, layer in header_of(memories[0]).layers.items():
        states = [states_of(memory).get(name) for memory in memories]
        if layer.parameters.keys() <= result.keys() and all(states):
            own = [layer.join(change) for change in changes]
            covariances = [_dense(state).to(own[0].device) for state in states]
            wanted = sum(x.double() @ c for x, c in zip(own, covariances, strict=True))
            solved = torch.linalg.solve(sum(covariances), wanted, left=False)
            result |= layer.split(solved.to(own[0]))
    return result


def _dense(state: object) -> Tensor:
    assert isinstance(state, InputCovariance)
    values, basis, rest = (part.double() for part in state.spectrum)
    identity = torch.eye(basis.shape[2]).to(basis)
    return basis.mT @ ((values - rest)[..., None] * basis) + (rest[..., None] + _RIDGE) * identity
