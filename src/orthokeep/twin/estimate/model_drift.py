"""Whether a machine's model is at fault, rather than a sensor at one of its exits.

A wrong model moves mass from one exit to another. A wrong sensor adds or takes some at one exit.
"""

from itertools import combinations
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from orthokeep.twin.estimate import observations as sensors
from orthokeep.twin.gaussians import Gaussian, Likelihood, identity, zeros
from orthokeep.twin.state import Watch

if TYPE_CHECKING:
    from orthokeep.twin.node import Node

_MEMORY = 0.85  # of a running score, from step to step
_SUSPECT = 2.8  # deviations
_AS_GOOD = 0.85  # of the score of the likeliest sensor
_DOUBT = 0.5  # of a share


class Suspicion:
    def __init__(self, node: "Node") -> None:
        self.node = node

    @property
    def watch(self) -> Watch:
        return self.node.state.watches.get("model", Watch())

    def doubt(self) -> Gaussian | None:
        """A further error of the model. Without it, the sensors at the exits would be blamed."""
        if not self.watch.above:
            return None
        flows, exits = self.node.frame.flows, len(self.node.spec.routes())
        conserving = identity(exits) - 1 / exits
        rows = torch.einsum("ef,sm,mn->esmfn", conserving, flows, identity(flows.shape[1]))
        rows = _DOUBT * rows.reshape(exits * flows.numel(), -1)
        return Gaussian(zeros(len(rows)), rows @ rows.T)

    def note(self, error: Likelihood, flows: Tensor) -> None:
        """`error` is of the model's exits in one step, into which `flows` went."""
        node, before = self.node, self.watch
        alone = list(identity(len(node.spec.routes())))
        ways = torch.stack(alone + [one - other for one, other in combinations(alone, 2)])
        ways = (ways[..., None] * flows).flatten(1)
        spreads = ((ways @ error.precision) * ways).sum(1).clamp(min=1e-6).sqrt()
        now = (ways @ error.information / spreads).clamp(-6, 6)
        earlier = zeros(len(now)) if node.state.scores is None else node.state.scores
        node.state.scores = scores = _MEMORY * earlier + (1 - _MEMORY**2) ** 0.5 * now
        best = len(alone) + int(scores[len(alone) :].abs().argmax())
        suspect = scores[best].abs() > max(_SUSPECT, _AS_GOOD * scores[: len(alone)].abs().max())
        # With one exit measured they look alike, and only a learning model takes the blame.
        measured = spreads[: len(alone)] > spreads.max() / 10
        suspect = suspect & bool(node.apprentice or measured.sum() > 1)
        residual = float(now[best] * scores[best].sign()) if suspect else 0.0
        watch = sensors.watched(before, (residual, 1.0))
        watch = node.state.watches["model"] = watch.model_copy(update={"below": 0.0})
        if watch.flagged != before.flagged:
            node.events.append(sensors.event(f"{node.name}.model", watch))


def in_one_step(error: Likelihood, step: int, shape: torch.Size) -> Likelihood:
    """Of an error in that step's exits alone. `shape` is (steps, materials)."""
    places = torch.arange(len(error.information)).view(-1, *shape)[:, step].flatten()
    return Likelihood(error.information[places], error.precision[places][:, places])
