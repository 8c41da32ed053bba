"""A node's period: the messages that it waits for and sends, whatever carries them."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from orthokeep.twin.control.set_points import Sensitivity
from orthokeep.twin.estimate.aligning import aligned
from orthokeep.twin.estimate.fusion import Fusion
from orthokeep.twin.gaussians import Gaussian, Likelihood, zeros
from orthokeep.twin.messages import GOAL, Event, Gradient, Message, Status
from orthokeep.twin.node import Node
from orthokeep.twin.topology import Edge

T = TypeVar("T")
Key = tuple[str, str, str, int]  # a message's kind, source, exit and round
Send = Callable[[str, Message], None]  # to the node of that name


class Wait(NamedTuple):
    key: Key
    turn: float  # the share of a period's time after which the message is given up


Waiting = Generator[Wait, Message | None, T]


class _Round(NamedTuple):
    fusion: Fusion
    received: list[Gaussian]  # by inlet; the leaves of this round's graph
    prior: Gaussian
    sent: list[Gaussian]  # by exit


class Period:
    """Information goes upstream and then downstream, in rounds. Gradients then retrace the rounds.

    A message that closes a loop is used one round after it was sent.
    """

    def __init__(self, node: Node, number: int, send: Send) -> None:
        self.node, self.number, self.send = node, number, send
        self.topology, self.window = node.topology, node.topology.window
        self.inlets, self.exits = self.topology.inlets[node.name], self.topology.exits[node.name]
        self.sweep = 0
        self.unheard: set[str] = set()  # neighbours
        self.complete = True
        self.loss: float | None = None
        self.slopes: dict[str, float] = {}  # of the whole plant's loss, in each set-point

    def run(self) -> Waiting[Status]:
        node = self.node
        self.model, self.trajectory = node.begin(self.number)
        rounds = []
        for index in range(self.topology.rounds):
            fusion = yield from self._collect(index)
            rounds.append((yield from self._distribute(index, fusion)))
        for edge in self.topology.returns.intersection(self.inlets):
            yield from self._forecast(edge, len(rounds) - 1)  # for the next period
        last = rounds[-1]
        belief = last.fusion.belief(last.prior)
        with torch.no_grad():
            node.conclude(self.model, self.trajectory, last.fusion, last.prior, belief, last.sent)
        self.slopes = dict.fromkeys(self.trajectory.future, 0.0)
        at_exits = zeros(2, len(self.exits) * len(belief.mean))
        for index in reversed(range(len(rounds))):
            own = belief if rounds[index] is last else None
            at_exits += yield from self._backpropagate(index, rounds[index], own)
        if self.complete and not self.unheard:
            node.steer(self.model, self.trajectory, Sensitivity(self.slopes, *at_exits))
        elif self.trajectory.future:
            cause = ", ".join(sorted(self.unheard)) or "a node further on"
            text = f"{node.name} holds its set-points: nothing came from {cause}"
            node.report(Event(kind="held", text=text))
        return node.finish(self.model.horizon, belief, self.loss)

    def _collect(self, index: int) -> Waiting[Fusion]:
        evidence = []
        for edge in self.exits:
            sent_in = index - (edge in self.topology.returns)
            message = (
                (yield from self._receive("evidence", edge, sent_in)) if sent_in >= 0 else None
            )
            flat = Likelihood.flat(self.model.horizon.flows.numel())
            evidence.append(Likelihood(*message.arrays()) if message else flat)
        fusion = self.node.fusion(self.model, evidence)
        inlets = self.node.estimator.merged(self.node.estimator.forecasts)
        for place, edge in enumerate(self.inlets):
            vector, matrix = inlets.evidence_for(place, fusion.evidence)
            self._send("evidence", edge, index, vector=vector, matrix=matrix)
        self.sweep += 1
        return fusion

    def _distribute(self, index: int, fusion: Fusion) -> Waiting[_Round]:
        estimator, horizon = self.node.estimator, self.model.horizon
        for edge in self.inlets:
            if (sent_in := index - (edge in self.topology.returns)) >= 0:
                yield from self._forecast(edge, sent_in)
        received = [
            Gaussian(*(part.detach().requires_grad_() for part in forecast))
            for forecast in estimator.forecasts
        ]
        prior = estimator.prior(received, horizon)
        sent, supply = fusion.forecasts(prior), estimator.supply(fusion, prior, horizon)
        for edge, (vector, matrix) in zip(self.exits, sent, strict=True):
            self._send("forecast", edge, index, vector=vector, matrix=matrix, supply=supply)
        self.sweep += 1
        return _Round(fusion, received, prior, sent)

    def _backpropagate(self, index: int, own: _Round, belief: Gaussian | None) -> Waiting[Tensor]:
        """Returns the goal's slope and curvature at the exits."""
        node, horizon, size = self.node, self.model.horizon, len(own.prior.mean)
        total, at_exits, samples = zeros(), zeros(2, len(self.exits), size), []
        for place, (edge, sent) in enumerate(zip(self.exits, own.sent, strict=True)):
            if belief and edge in self.topology.returns:
                continue  # the last round's forecast is used only in the next period
            message = yield from self._receive("gradients", edge, index)
            self.complete &= bool(message and message.complete)
            for one in message.gradients if message else ():
                if one.spread is None:
                    samples += node.pass_on_sample(one, place, horizon)
                    continue
                total = total + one.slope.flatten() @ sent.mean
                total = total + (one.spread * sent.covariance).sum()
                at_exits[:, place] += torch.stack([one.slope, one.curvature]).flatten(1)
        curvature = zeros(size)
        if routing := own.fusion.routing:
            curvature = at_exits[1].flatten() @ routing.matrix.detach().square()
        if belief:
            samples += node.own_samples(horizon)
            if found := node.loss(belief, horizon):
                total, curvature[-len(horizon.materials) :] = found
                self.loss = total.item()
        self._pass_upstream(index, own, total, curvature, samples)
        self.sweep += 1
        return at_exits.flatten(1)

    def _pass_upstream(
        self, index: int, own: _Round, total: Tensor, curvature: Tensor, samples: list[Gradient]
    ) -> None:
        future = self.trajectory.future
        leaves = [*future.values(), *(part for one in own.received for part in one)]
        found: list[Tensor] = []
        if total.requires_grad:
            found += torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
            for key in future:
                self.slopes[key] += float(found.pop(0))
        shape, seconds = self.model.horizon.flows.shape, self.window.seconds
        start = self.model.horizon.first * seconds
        for place, edge in enumerate(self.inlets):
            heard = edge.source not in self.unheard
            gradients = self.node.samples.for_inlet(samples, own.received, place, heard=heard)
            if found:
                goal = Gradient(
                    source=GOAL,
                    start=start,
                    end=start + self.window.steps * seconds,
                    slope=found[2 * place].view(shape),
                    curvature=curvature.view(shape),
                    spread=found[2 * place + 1],
                )
                gradients.append(goal)
            if (sent_in := index - (edge in self.topology.returns)) >= 0:
                self._send("gradients", edge, sent_in, gradients=gradients, complete=self.complete)

    def _forecast(self, edge: Edge, sent_in: int) -> Waiting[None]:
        if message := (yield from self._receive("forecast", edge, sent_in)):
            self.node.estimator.keep_forecast(self.inlets.index(edge), message)

    def _receive(self, kind: str, edge: Edge, sent_in: int) -> Waiting[Message | None]:
        """Nodes give up in the order of the sweep, so one silent node costs only its own word."""
        depth, deepest = self.topology.depths[self.node.name], self.topology.depth
        place = self.sweep * (deepest + 1) + (depth if kind == "forecast" else deepest - depth)
        turn = (place + 1) / (3 * self.topology.rounds * (deepest + 1) + 1)
        message = yield Wait((kind, edge.source, edge.exit, sent_in), turn)
        if message is None:
            self.unheard.add(edge.source if kind == "forecast" else edge.target)
            return None
        self.node.materials.hear_of(message.materials)
        return aligned(message, self.node.materials.names, self.window.steps)

    def _send(self, kind: str, edge: Edge, index: int, **content: object) -> None:
        address = {"kind": kind, "source": edge.source, "exit": edge.exit, "round": index}
        materials = {"materials": self.node.materials.names}
        message = Message.model_validate(address | materials | content)
        self.send(edge.target if kind == "forecast" else edge.source, message)
