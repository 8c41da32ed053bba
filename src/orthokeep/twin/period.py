"""A node's period: the messages that it waits for and sends, whatever carries them."""

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from orthokeep.twin.control.set_points import Sensitivity
from orthokeep.twin.estimate.aligning import aligned
from orthokeep.twin.estimate.fusion import Fusion
from orthokeep.twin.gaussians import Gaussian, Likelihood, zeros
from orthokeep.twin.messages import GOAL, Gradient, Message, Status
from orthokeep.twin.node import Node
from orthokeep.twin.topology import Edge

T = TypeVar("T")
Key = tuple[str, str, str, int]  # a message's kind, source, exit and round
Send = Callable[[str, Message], None]  # to the node of that name


class Wait(NamedTuple):
    key: Key
    turn: float  # the share of a period's time after which the message is given up


Waiting = Generator[Wait, Message | None, T]


class Period:
    """Information goes upstream and then downstream, in rounds. Gradients then go upstream.

    A message that closes a loop is used one round after it was sent, or in the next period.
    """

    def __init__(self, node: Node, number: int, send: Send) -> None:
        self.node, self.number, self.send = node, number, send
        self.topology, self.window = node.topology, node.topology.window
        self.inlets, self.exits = self.topology.inlets[node.name], self.topology.exits[node.name]
        self.sweep, self.last = 0, self.topology.rounds - 1
        self.unheard: set[str] = set()  # neighbours
        self.complete = True
        self.live: set[str] = set()  # the nodes whose sensors are known to be
        self.slopes: dict[str, float] = {}  # of the whole plant's loss, in each advised set-point

    def run(self) -> Waiting[Status]:
        node, returns = self.node, self.topology.returns
        self.model = node.begin(self.number)
        self.live |= {node.name} if node.sensors.is_live(self.model.horizon) else set()
        self.path = node.controller.path(self.number)
        for index in range(self.topology.rounds):
            fusion = yield from self._collect(index)
            prior, sent = yield from self._distribute(index, fusion)
        for edge in self.inlets:
            if edge in returns:
                yield from self._forecast(edge, self.last)
        belief = fusion.belief(prior)
        node.conclude(self.model, fusion, prior, belief, sent)
        sensitivity = yield from self._backpropagate()
        for place, edge in enumerate(self.exits):
            if edge in returns and (message := (yield from self._receive("gradients", edge, 0))):
                node.controller.state.returned[place] = message
        node.relay.end_period(self.unheard)
        silent = ", ".join(sorted(self.unheard)) or ("" if self.complete else "a node further on")
        node.steer(self.model, self.path, self.steady.detach()[-1:], sensitivity, silent)
        return node.finish(self.model.horizon, belief, self.steady.detach(), self.live)

    def _collect(self, index: int) -> Waiting[Fusion]:
        evidence = []
        for edge in self.exits:
            sent_in = index - (edge in self.topology.returns)
            message = (
                (yield from self._receive("evidence", edge, sent_in)) if sent_in >= 0 else None
            )
            flat = Likelihood.flat(self.model.horizon.flows.numel())
            evidence.append(Likelihood(*message.arrays()) if message else flat)
        fusion, inlets = self.node.fusion(self.model, evidence), self.node.estimator.merged()
        for place, edge in enumerate(self.inlets):
            if index < self.last or edge not in self.topology.returns:
                vector, matrix = inlets.evidence_for(place, fusion.evidence)
                self._send("evidence", edge, index, vector=vector, matrix=matrix)
        self.sweep += 1
        return fusion

    def _distribute(self, index: int, fusion: Fusion) -> Waiting[tuple[Gaussian, list[Gaussian]]]:
        """Returns the prior of the inlet, and the forecast for each exit."""
        estimator, at = self.node.estimator, self.model.horizon
        for edge in self.inlets:
            if (sent_in := index - (edge in self.topology.returns)) >= 0:
                yield from self._forecast(edge, sent_in)
        prior = estimator.prior(fusion.evidence, at)
        sent, about = (
            fusion.forecasts(prior),
            {"supply": estimator.supply(at), "idle": estimator.idle},
        )
        if index == 0:  # The steady flows go once round a loop in each period.
            self.steady = estimator.steady(at).requires_grad_()
            with torch.enable_grad():
                self.leaving = self.model.router.steady(self.steady, self.path)
        for edge, (vector, matrix), steady in zip(self.exits, sent, self.leaving, strict=False):
            self._send(
                "forecast", edge, index, vector=vector, matrix=matrix, steady=steady, **about
            )
        self.sweep += 1
        return prior, sent

    def _backpropagate(self) -> Waiting[Sensitivity]:
        node, at, samples = self.node, self.model.horizon, []
        slopes, curvatures = zeros(2, *self.leaving.shape)
        for place, edge in enumerate(self.exits):
            if edge in self.topology.returns:
                kept = node.controller.state.returned.pop(place, None)
                message = kept and aligned(kept, at.names, self.window.steps)
            else:
                message = yield from self._receive("gradients", edge, 0)
                self.complete &= bool(message and message.complete)
            for one in message.gradients if message else ():
                if one.source == GOAL:
                    slopes[place], curvatures[place] = one.slope, one.curvature
                else:
                    samples += node.pass_on_sample(one, place, self.model)
        samples += node.own_samples(at)
        with torch.enable_grad():
            total = (slopes * self.leaving).sum()
            curvature = (curvatures * (self.leaving / (self.steady + 1e-12)).square()).sum(0)
            if (objective := node.objective(at)) and objective.counts:
                total, curvature = (
                    objective.loss(self.steady).sum(),
                    objective.curvature(self.steady),
                )
            leaves = [self.steady, *self.path.values()]
            slope, *own = torch.autograd.grad(total, leaves, materialize_grads=True)
        self._pass_upstream(slope, curvature, samples)
        self.sweep += 1
        by_key = dict(zip(self.path, own, strict=True))
        self.slopes = {key: float(one[-1]) for key, one in by_key.items()}
        scale = node.scale_of_the_loss(self.steady.detach())
        return Sensitivity(by_key, slopes[:, -1].flatten(), curvatures[:, -1].flatten(), scale)

    def _pass_upstream(self, slope: Tensor, curvature: Tensor, samples: list[Gradient]) -> None:
        now, forecasts = self.model.horizon.now, self.node.estimator.forecasts
        end = now + self.window.seconds
        goal = Gradient(source=GOAL, start=now, end=end, slope=slope, curvature=curvature)
        for place, edge in enumerate(self.inlets):
            heard = edge.source not in self.unheard
            gradients = self.node.samples.for_inlet(samples, forecasts, place, heard=heard)
            self._send("gradients", edge, 0, gradients=[*gradients, goal], complete=self.complete)

    def _forecast(self, edge: Edge, sent_in: int) -> Waiting[None]:
        if message := (yield from self._receive("forecast", edge, sent_in)):
            self.node.estimator.keep_forecast(self.inlets.index(edge), message)

    def _receive(self, kind: str, edge: Edge, sent_in: int) -> Waiting[Message | None]:
        """Nodes give up in the order of the sweep, so one silent node costs only its own word."""
        depth, deepest = self.topology.depths[self.node.name], self.topology.depth
        place = self.sweep * (deepest + 1) + (depth if kind == "forecast" else deepest - depth)
        sweeps = 2 * self.topology.rounds + 1 + bool(self.topology.returns)
        turn = (place + 1) / (sweeps * (deepest + 1) + 1)
        message = yield Wait((kind, edge.source, edge.exit, sent_in), turn)
        if message is None:
            self.unheard.add(edge.source if kind == "forecast" else edge.target)
            return None
        self.node.materials.hear_of(message.materials)
        self.live.update(message.live)
        return aligned(self.node.relay.take(message), self.node.materials.names, self.window.steps)

    def _send(self, kind: str, edge: Edge, index: int, **content: object) -> None:
        address = {"kind": kind, "source": edge.source, "exit": edge.exit, "round": index}
        content |= {"materials": self.node.materials.names, "live": sorted(self.live)}
        content |= self.node.relay.cargo(edge)
        message = Message.model_validate(address | content)
        self.send(edge.target if kind == "forecast" else edge.source, message)
