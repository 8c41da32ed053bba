"""Online updates of a machine's model: collecting its residuals, and refitting it to them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

from torch import Tensor, nn

from orthokeep.io import tensorfile
from orthokeep.io.files import beside
from orthokeep.plant.description import SetPoint
from orthokeep.twin.estimate.estimator import LinearModel
from orthokeep.twin.estimate.fusion import in_one_step
from orthokeep.twin.gaussians import Gaussian, Likelihood, zeros
from orthokeep.twin.learning.refitting import Residual, refitted
from orthokeep.twin.machines import load_weights
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Event, Record, Report

_LESSONS = (60, 120, 240, 480)  # residuals. Each lesson starts afresh, with all of them so far.


class ModelUpdateState(Record):
    weights: str  # the file in use
    base: str  # the one from which the open lesson starts
    residuals: list[Residual] = []  # of that lesson
    taught: int = 0  # how many of them the weights in use have learned


class ModelUpdater:
    """It changes the weights of `machine`, and saves each new set beside the file `first`."""

    def __init__(
        self,
        state: ModelUpdateState,
        node: str,
        machine: nn.Module,
        first: Path,
        bounds: Mapping[str, SetPoint],
        report: Report,
    ) -> None:
        self._state, self._node, self._report = state, node, report
        self._machine, self._first, self._bounds = machine, first, bounds
        load_weights(machine, first.with_name(state.weights))

    def collect(
        self,
        error: Likelihood,
        flows: Tensor,
        model: LinearModel,
        set_points: Mapping[str, Tensor],
        *,
        drifting: bool,
    ) -> None:
        """Keep the residual of the final step, from when the model is found `drifting`.

        `error` is of the model's exits over the window, and `set_points` are those of its past
        steps. `flows` went in at the final step.
        """
        state, step, shape = self._state, model.horizon.window.lag, model.horizon.flows.shape
        assert model.routing
        if any(len(one.flows) != len(flows) for one in state.residuals[:1]):
            state.residuals, state.taught = [], 0  # a material was added
        if not (drifting or state.taught):
            state.residuals.clear()
        elif error.precision.any():
            shares = model.routing.shares[step]
            # The other steps are off as well, and would add their errors to this one's.
            others = zeros(len(shares), *shape) + flows.sum() ** 2
            others[:, step] = 0
            error = error.against(Gaussian(0 * error.information, others.flatten().diag()))
            error = in_one_step(error, step, shape)
            state.residuals.append(
                Residual(
                    flows=flows,
                    set_points={key: float(past[step]) for key, past in set_points.items()},
                    information=error.information + error.precision @ (shares * flows).flatten(),
                    precision=error.precision,
                )
            )

    def learn_if_due(self, materials: Sequence[Properties]) -> None:
        state, count = self._state, len(self._state.residuals)
        if not any(state.taught < size <= count for size in _LESSONS):
            return
        base = deepcopy(self._machine)
        load_weights(base, self._first.with_name(state.base))
        learned = refitted(base, state.residuals, self._bounds, materials)
        path = beside(self._first)
        tensorfile.write_plain(path, learned.state_dict())
        self._machine.load_state_dict(learned.state_dict())
        state.weights, state.taught = path.name, count
        text = f"{self._node}.model learned from {count} residuals{_ranges(state.residuals)}"
        if count >= _LESSONS[-1]:
            state.base, state.residuals, state.taught = path.name, [], 0
        self._report(Event(kind="learned", text=f"{text}, and is saved as {path.name}"))


def _ranges(residuals: Sequence[Residual]) -> str:
    values = {key: [one.set_points[key] for one in residuals] for key in residuals[0].set_points}
    return "".join(f", {key} {min(own):.2f} to {max(own):.2f}" for key, own in values.items())
