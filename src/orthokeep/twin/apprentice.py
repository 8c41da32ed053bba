"""A machine's model that learns from its residuals, and keeps the ranges that are not visited."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import nn

from orthokeep import tensorfile
from orthokeep.files import beside
from orthokeep.layout import Separator
from orthokeep.twin import sensors
from orthokeep.twin.gaussians import Gaussian, Likelihood, identity, zeros
from orthokeep.twin.machines import load_weights
from orthokeep.twin.messages import Event
from orthokeep.twin.refitting import refitted
from orthokeep.twin.state import Practice, Residual, Watch

if TYPE_CHECKING:
    from orthokeep.twin.node import Node

_LESSONS = (60, 120, 240, 480)  # residuals. Each lesson starts afresh, with all of them so far.
_SUSPECT = sensors.ALARM / 4
_DOUBT = 0.5  # of a share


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

    def doubt(self) -> Gaussian | None:
        """Without it, the sensors at the exits would be blamed for what the model gets wrong."""
        if max(self._watch.above, self._watch.below) < _SUSPECT and not self._watch.flagged:
            return None
        flows, exits = self.node.frame.flows, len(self.node.spec.routes())
        conserving = identity(exits) - 1 / exits
        rows = torch.einsum("ef,sm,mn->esmfn", conserving, flows, identity(flows.shape[1]))
        rows = _DOUBT * rows.reshape(exits * flows.numel(), -1)
        return Gaussian(zeros(len(rows)), rows @ rows.T)

    def watch(self, error: Likelihood, inlet: Gaussian) -> None:
        """Test whether the exits got other shares than the model gave them, and keep the step."""
        node, step, before = self.node, self.node.window.lag, self._watch
        if node.state.age <= 2 * node.window.past:
            return
        assert node.routing
        flows = inlet.mean.view(node.frame.flows.shape)[step].clamp(min=0)
        exits = node.routing.shares[step] * flows
        places = torch.arange(len(error.information)).view(len(exits), -1, len(flows))[:, step]
        places = places.flatten()
        information, precision = error.information[places], error.precision[places][:, places]
        # The exit that gets the least is the one whose sensor tells the most.
        least = int(node.routing.shares.mul(node.frame.flows[:, None]).sum((0, 2)).argmin())
        shift = ((identity(len(exits))[least] - 1 / len(exits))[:, None] * exits[least]).flatten()
        score, spread = float(information @ shift), float(shift @ precision @ shift)
        found = (score, spread**0.5) if spread > 1e-6 else None
        now = node.state.watches["model"] = sensors.watched(before, found)
        if now.flagged != before.flagged:
            node.events.append(sensors.event(f"{node.name}.model", now))
        if found and (now.flagged or self.practice.taught):
            self.practice.residuals.append(
                Residual(
                    flows=flows,
                    set_points={key: float(past[step]) for key, past in node.past.items()},
                    information=information + precision @ exits.flatten(),
                    precision=precision,
                )
            )
        elif not now.flagged and not self.practice.taught:
            self.practice.residuals.clear()

    def learn(self) -> None:
        practice, node = self.practice, self.node
        count = len(practice.residuals)
        if not any(practice.taught < size <= count for size in _LESSONS):
            return
        usable = [one for one in practice.residuals if len(one.flows) == len(node.materials)]
        base = deepcopy(self.machine)
        load_weights(base, self.first.with_name(practice.base))
        learned = refitted(base, usable, node.spec.points(), node.materials)
        path = beside(self.first)
        tensorfile.write_plain(path, learned.state_dict())
        self.machine.load_state_dict(learned.state_dict())
        practice.weights, practice.taught = path.name, count
        if count >= _LESSONS[-1]:
            practice.base, practice.residuals, practice.taught = path.name, [], 0
        text = f"{node.name}.model learned from {len(usable)} residuals{_ranges(usable)}"
        node.events.append(Event(kind="learned", text=f"{text}, and is saved as {path.name}"))

    @property
    def _watch(self) -> Watch:
        return self.node.state.watches.get("model", Watch())


def _ranges(residuals: Sequence[Residual]) -> str:
    values = {key: [one.set_points[key] for one in residuals] for key in residuals[0].set_points}
    return "".join(f", {key} {min(own):.2f} to {max(own):.2f}" for key, own in values.items())
