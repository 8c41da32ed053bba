"""A node's period: the messages that it waits for and sends, whatever carries them."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from orthokeep.plant.layout import Outlet
from orthokeep.twin.control.set_points import outlet_loss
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
        self.wiring, self.window = node.wiring, node.wiring.window
        self.inlets, self.exits = self.wiring.inlets[node.name], self.wiring.exits[node.name]
        self.sweep = 0
        self.unheard: set[str] = set()  # neighbours
        self.complete = True
        self.loss: float | None = None
        self.slopes: dict[str, float] = {}  # of the whole plant's loss, in each set-point

    def run(self) -> Waiting[Status]:
        node = self.node
        node.begin(self.number)
        rounds = []
        for index in range(self.wiring.rounds):
            fusion = yield from self._collect(index)
            rounds.append((yield from self._distribute(index, fusion)))
        for edge in self.wiring.returns.intersection(self.inlets):
            yield from self._forecast(edge, len(rounds) - 1)  # for the next period
        last = rounds[-1]
        belief = last.fusion.belief(last.prior)
        with torch.no_grad():
            node.conclude(last.fusion, last.prior, belief, last.sent)
        self.slopes = dict.fromkeys(node.future, 0.0)
        at_exits = zeros(2, len(self.exits) * len(belief.mean))
        for index in reversed(range(len(rounds))):
            own = belief if rounds[index] is last else None
            at_exits += yield from self._backpropagate(index, rounds[index], own)
        if self.complete and not self.unheard:
            node.steer(self.slopes, *at_exits)
        elif node.future:
            cause = ", ".join(sorted(self.unheard)) or "a node further on"
            text = f"{node.name} holds its set-points: nothing came from {cause}"
            node.events.append(Event(kind="held", text=text))
        return node.finish(self.loss)

    def _collect(self, index: int) -> Waiting[Fusion]:
        evidence = []
        for edge in self.exits:
            sent_in = index - (edge in self.wiring.returns)
            message = (
                (yield from self._receive("evidence", edge, sent_in)) if sent_in >= 0 else None
            )
            flat = Likelihood.flat(self.node.frame.flows.numel())
            evidence.append(Likelihood(*_arrays(message)) if message else flat)
        fusion = self.node.fusion(evidence)
        inlets = self.node.merged([*map(self._last_forecast, self.inlets)])
        for place, edge in enumerate(self.inlets):
            vector, matrix = inlets.evidence_for(place, fusion.evidence)
            self._send("evidence", edge, index, vector=vector, matrix=matrix)
        self.sweep += 1
        return fusion

    def _distribute(self, index: int, fusion: Fusion) -> Waiting[_Round]:
        for edge in self.inlets:
            if (sent_in := index - (edge in self.wiring.returns)) >= 0:
                yield from self._forecast(edge, sent_in)
        received = [
            Gaussian(*(part.detach().requires_grad_() for part in self._last_forecast(edge)))
            for edge in self.inlets
        ]
        prior = self.node.prior(received)
        sent, supply = fusion.forecasts(prior), self.node.supply(fusion, prior)
        for edge, (vector, matrix) in zip(self.exits, sent, strict=True):
            self._send("forecast", edge, index, vector=vector, matrix=matrix, supply=supply)
        self.sweep += 1
        return _Round(fusion, received, prior, sent)

    def _backpropagate(self, index: int, own: _Round, belief: Gaussian | None) -> Waiting[Tensor]:
        """Returns the goal's slope and curvature at the exits."""
        node, size = self.node, len(own.prior.mean)
        total, at_exits, samples = zeros(), zeros(2, len(self.exits), size), []
        for place, (edge, sent) in enumerate(zip(self.exits, own.sent, strict=True)):
            if belief and edge in self.wiring.returns:
                continue  # the last round's forecast is used only in the next period
            message = yield from self._receive("gradients", edge, index)
            self.complete &= bool(message and message.complete)
            for one in message.gradients if message else ():
                if one.spread is None:
                    samples += node.inspector.passed_on(one, place)
                    continue
                total = total + one.slope.flatten() @ sent.mean
                total = total + (one.spread * sent.covariance).sum()
                at_exits[:, place] += torch.stack([one.slope, one.curvature]).flatten(1)
        curvature = zeros(size)
        if routing := own.fusion.routing:
            curvature = at_exits[1].flatten() @ routing.matrix.detach().square()
        if belief:
            samples += node.inspector.due()
        if belief and isinstance(node.spec, Outlet) and node.spec.wants:
            count = len(node.state.materials)
            loss, curvature[-count:] = outlet_loss(
                node.spec, belief.mean[-count:], node.state.materials, node.fed()
            )
            total, self.loss = loss, loss.item()
        self._pass_upstream(index, own, total, curvature, samples)
        self.sweep += 1
        return at_exits.flatten(1)

    def _pass_upstream(
        self, index: int, own: _Round, total: Tensor, curvature: Tensor, samples: list[Gradient]
    ) -> None:
        future = self.node.future
        leaves = [*future.values(), *(part for one in own.received for part in one)]
        found: list[Tensor] = []
        if total.requires_grad:
            found += torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
            for key in future:
                self.slopes[key] += float(found.pop(0))
        shape, seconds = self.node.frame.flows.shape, self.window.seconds
        start = self.node.frame.first * seconds
        for place, edge in enumerate(self.inlets):
            heard = edge.source not in self.unheard
            gradients = self.node.inspector.for_inlet(samples, own.received, place, heard=heard)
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
            if (sent_in := index - (edge in self.wiring.returns)) >= 0:
                self._send("gradients", edge, sent_in, gradients=gradients, complete=self.complete)

    def _forecast(self, edge: Edge, sent_in: int) -> Waiting[None]:
        if message := (yield from self._receive("forecast", edge, sent_in)):
            self.node.state.forecasts[self.inlets.index(edge)] = message

    def _last_forecast(self, edge: Edge) -> Gaussian:
        return Gaussian(*_arrays(self.node.state.forecasts[self.inlets.index(edge)]))

    def _receive(self, kind: str, edge: Edge, sent_in: int) -> Waiting[Message | None]:
        """Nodes give up in the order of the sweep, so one silent node costs only its own word."""
        depth, deepest = self.wiring.depths[self.node.name], self.wiring.depth
        place = self.sweep * (deepest + 1) + (depth if kind == "forecast" else deepest - depth)
        turn = (place + 1) / (3 * self.wiring.rounds * (deepest + 1) + 1)
        message = yield Wait((kind, edge.source, edge.exit, sent_in), turn)
        if message is None:
            self.unheard.add(edge.source if kind == "forecast" else edge.target)
            return None
        self.node.hear_of(message.materials)
        return aligned(message, self.node.state.materials, self.window.steps)

    def _send(self, kind: str, edge: Edge, index: int, **content: object) -> None:
        address = {"kind": kind, "source": edge.source, "exit": edge.exit, "round": index}
        materials = {"materials": self.node.state.materials}
        message = Message.model_validate(address | materials | content)
        self.send(edge.target if kind == "forecast" else edge.source, message)


def _arrays(message: Message) -> tuple[Tensor, Tensor]:
    assert message.vector is not None
    assert message.matrix is not None
    return message.vector, message.matrix
