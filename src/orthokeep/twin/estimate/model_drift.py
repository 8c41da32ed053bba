"""Whether a machine's model has drifted, rather than a sensor at one of its exits.

A wrong model moves mass from one exit to another. A wrong sensor adds or takes some at one exit.
"""

from itertools import combinations

import torch
from torch import Tensor

from orthokeep.twin.estimate.cusum import Cusum, CusumState
from orthokeep.twin.gaussians import Gaussian, Likelihood, identity, zeros
from orthokeep.twin.messages import Array, Report

MODEL = "model"  # its name among the sources that a status flags
_MEMORY = 0.85  # of a running score, from step to step
_SUSPECT = 2.8  # deviations
_AS_GOOD = 0.85  # of the score of the likeliest sensor
_DOUBT = 0.5  # of a share


class DriftState(CusumState):
    scores: Array | None = None  # running ones, of the ways in which the exits may be off


class DriftDetector:
    """For the model of a machine with so many `exits`, which perhaps `learns` during the run."""

    def __init__(
        self, state: DriftState, node: str, exits: int, report: Report, *, learns: bool
    ) -> None:
        self._state, self._node, self._report = state, node, report
        self._exits, self._learns = exits, learns

    @property
    def cusum(self) -> Cusum:
        return self._state.watches.get(MODEL, Cusum())

    def doubt(self, flows: Tensor) -> Gaussian | None:
        """A further error of the model. Without it, the sensors at the exits would be blamed."""
        if not self.cusum.above:
            return None
        conserving = identity(self._exits) - 1 / self._exits
        rows = torch.einsum("ef,sm,mn->esmfn", conserving, flows, identity(flows.shape[1]))
        rows = _DOUBT * rows.reshape(self._exits * flows.numel(), -1)
        return Gaussian(zeros(len(rows)), rows @ rows.T)

    def observe(self, error: Likelihood, flows: Tensor) -> None:
        """`error` is of the model's exits in one step, into which `flows` went."""
        state, before, alone = self._state, self.cusum, list(identity(self._exits))
        ways = torch.stack(alone + [one - other for one, other in combinations(alone, 2)])
        ways = (ways[..., None] * flows).flatten(1)
        spreads = ((ways @ error.precision) * ways).sum(1).clamp(min=1e-6).sqrt()
        now = (ways @ error.information / spreads).clamp(-6, 6)
        earlier = zeros(len(now)) if state.scores is None else state.scores
        state.scores = scores = _MEMORY * earlier + (1 - _MEMORY**2) ** 0.5 * now
        best = len(alone) + int(scores[len(alone) :].abs().argmax())
        suspect = scores[best].abs() > max(_SUSPECT, _AS_GOOD * scores[: len(alone)].abs().max())
        # With one exit measured they look alike, and only a learning model takes the blame.
        measured = spreads[: len(alone)] > spreads.max() / 10
        suspect = suspect & bool(self._learns or measured.sum() > 1)
        residual = float(now[best] * scores[best].sign()) if suspect else 0.0
        after = before.after((residual, 1.0)).model_copy(update={"below": 0.0})
        state.watches[MODEL] = after
        if after.flagged != before.flagged:
            self._report(after.event(f"{self._node}.{MODEL}", "disagrees with the plant"))
