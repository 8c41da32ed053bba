"""A machine's model that learns from its residuals, and keeps the ranges that are not visited."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING

from torch import Tensor, nn

from orthokeep.io import tensorfile
from orthokeep.io.files import beside
from orthokeep.plant.layout import Separator
from orthokeep.twin.estimate.model_drift import in_one_step
from orthokeep.twin.gaussians import Gaussian, Likelihood, zeros
from orthokeep.twin.learning.refitting import refitted
from orthokeep.twin.machines import load_weights
from orthokeep.twin.messages import Event
from orthokeep.twin.state import Practice, Residual

if TYPE_CHECKING:
    from orthokeep.twin.node import Node

_LESSONS = (60, 120, 240, 480)  # residuals. Each lesson starts afresh, with all of them so far.


class Apprentice:
    def __init__(self, node: "Node") -> None:
        assert isinstance(node.spec, Separator)
        assert isinstance(node.machine, nn.Module)
        assert node.spec.weights
        self.node, self.machine = node, node.machine
        self.first = node.layout.path.parent / node.spec.weights
        self.practice = node.state.practice or Practice(
            weights=self.first.name, base=self.first.name
        )
        node.state.practice = self.practice
        load_weights(self.machine, self.first.with_name(self.practice.weights))

    def keep(self, error: Likelihood, flows: Tensor) -> None:
        """`error` is of the model's exits over the window. `flows` went in at the final step."""
        node, step = self.node, self.node.window.lag
        assert node.routing
        if any(len(one.flows) != len(flows) for one in self.practice.residuals[:1]):
            self.practice.residuals, self.practice.taught = [], 0  # a material was added
        if not (node.suspicion.watch.flagged or self.practice.taught):
            self.practice.residuals.clear()
        elif error.precision.any():
            # The other steps are off as well, and would add their errors to this one's.
            shape = node.frame.flows.shape
            others = zeros(len(node.spec.routes()), *shape) + flows.sum() ** 2
            others[:, step] = 0
            error = error.against(Gaussian(0 * error.information, others.flatten().diag()))
            error = in_one_step(error, step, shape)
            exits = (node.routing.shares[step] * flows).flatten()
            self.practice.residuals.append(
                Residual(
                    flows=flows,
                    set_points={key: float(past[step]) for key, past in node.past.items()},
                    information=error.information + error.precision @ exits,
                    precision=error.precision,
                )
            )

    def learn(self) -> None:
        practice, node = self.practice, self.node
        count = len(practice.residuals)
        if not any(practice.taught < size <= count for size in _LESSONS):
            return
        base = deepcopy(self.machine)
        load_weights(base, self.first.with_name(practice.base))
        learned = refitted(base, practice.residuals, node.spec.points(), node.materials)
        path = beside(self.first)
        tensorfile.write_plain(path, learned.state_dict())
        self.machine.load_state_dict(learned.state_dict())
        practice.weights, practice.taught = path.name, count
        text = f"{node.name}.model learned from {count} residuals{_ranges(practice.residuals)}"
        if count >= _LESSONS[-1]:
            practice.base, practice.residuals, practice.taught = path.name, [], 0
        node.events.append(Event(kind="learned", text=f"{text}, and is saved as {path.name}"))


def _ranges(residuals: Sequence[Residual]) -> str:
    values = {key: [one.set_points[key] for one in residuals] for key in residuals[0].set_points}
    return "".join(f", {key} {min(own):.2f} to {max(own):.2f}" for key, own in values.items())
