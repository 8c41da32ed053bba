"""A node's part in quality control: its own samples, and the gradients of those downstream."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from orthokeep.plant.layout import Feed
from orthokeep.twin.estimate import priors, quality
from orthokeep.twin.estimate.aligning import widened
from orthokeep.twin.estimate.fusion import moved
from orthokeep.twin.estimate.quality import Target
from orthokeep.twin.gaussians import Gaussian, identity
from orthokeep.twin.messages import Event, Gradient, Sample
from orthokeep.twin.state import Step

if TYPE_CHECKING:
    from orthokeep.twin.node import Node

_MOST_SAMPLES = 1000  # that wait, and that are remembered as used


class Inspector:
    def __init__(self, node: "Node") -> None:
        self.node = node

    def take(self, sample: Sample) -> None:
        """One that is sent again replaces the first, unless that was used."""
        state = self.node.state
        spellings = {name.casefold(): name for name in state.materials + state.heard_of}
        if slips := [n for n in sample.masses if spellings.get(n.casefold(), n) != n]:
            known = spellings[slips[0].casefold()]
            return self._refuse(sample, f"it names {slips[0]!r}, and the twin knows {known!r}")
        if sample.name not in state.used:
            others = [one for one in state.samples if one.name != sample.name]
            state.samples = [*others, sample][-_MOST_SAMPLES:]

    def due(self) -> list[Gradient]:
        """The gradients of the samples whose spans have their final estimates."""
        node, state, gradients = self.node, self.node.state, []
        final = (max(state.history) + 1) * node.window.seconds
        for sample in [one for one in state.samples if one.end <= final]:
            estimate = self._over(sample.start, sample.end)
            cause = "the node has no estimates for that time"
            if not estimate or (cause := quality.objection(sample, estimate, state.materials)):  # type: ignore[assignment]
                self._refuse(sample, cause)
            elif self._waits_for_materials(sample):
                continue
            else:
                target = quality.weighed(sample, state.materials, node.layout.twin.weighing_noise)
                node.events.append(Event(kind="sample", text=_compared(sample, estimate, node)))
                state.used = [*state.used, sample.name][-_MOST_SAMPLES:]
                gradients.append(self._at_inlet(sample.name, sample.start, sample.end, target))
            state.samples.remove(sample)
        return gradients

    def passed_on(self, gradient: Gradient, exit: int) -> list[Gradient]:
        """Apply a gradient in an exit's flows, once, and give the one in the inlet's."""
        node, state, delay = self.node, self.node.state, self.node.spec.lag()
        start, end = gradient.start - delay, gradient.end - delay
        leaving, entering = self._over(gradient.start, gradient.end), self._over(start, end)
        if gradient.source in state.used:
            return []
        state.used = [*state.used, gradient.source][-_MOST_SAMPLES:]
        if not leaving or not entering:
            text = f"{gradient.source} ends at {node.name}, which has no estimates for that time"
            node.events.append(Event(kind="refused", text=text))
            return []
        target = Target.of(gradient, leaving.exits[exit])
        if node.machine:
            target, evidence = quality.upstream(
                target, entering, exit, node.slow, node.frame.materials, end - start
            )
            node.slow = moved(node.slow, evidence)
        return [self._at_inlet(gradient.source, start, end, target)]

    def for_inlet(
        self, gradients: Sequence[Gradient], inlets: Sequence[Gaussian], place: int, *, heard: bool
    ) -> list[Gradient]:
        """The other inlets may be to blame as well, which makes it flatter.

        To a node that was not `heard` in this period, they are sent again in the next.
        """
        shape, lag = self.node.frame.flows.shape, self.node.window.lag
        doubts = [one.covariance.detach().diag().view(shape)[lag] for one in inlets]
        others, result = sum(doubts) - doubts[place], []
        for one in gradients:
            kept = 1 / (1 + one.curvature * others.clamp(min=0))
            parts = {"slope": kept * one.slope, "curvature": kept * one.curvature}
            result.append(one.model_copy(update=parts))
        outbox = self.node.state.outbox
        for one in outbox.pop(place, []):
            parts = {key: widened(getattr(one, key), shape[1]) for key in ("slope", "curvature")}
            result.append(one.model_copy(update=parts))
        if not heard:
            outbox[place] = result[:_MOST_SAMPLES]
        return result

    def _at_inlet(self, source: str, start: float, end: float, target: Target) -> Gradient:
        node, estimate = self.node, self._over(start, end)
        assert estimate
        if eye := node.instruments.eye:
            eye.tutor.take(start, end, target)
        if isinstance(node.spec, Feed):
            doubt = priors.span_variance(target.flows, node.frame.materials, end - start)
            evidence = target.blurred(doubt).likelihood(identity(len(doubt)), node.slow.mean)
            node.slow = moved(node.slow, evidence)
        return target.gradient(source, start, end, estimate.inlet)

    def _waits_for_materials(self, sample: Sample) -> bool:
        """A gradient in a new material must not overtake the news of it."""
        node, state = self.node, self.node.state
        new = [n for n, mass in sample.masses.items() if mass and n not in state.materials]
        for name in (name for name in new if name not in state.heard_of):
            node.hear_of([name])
            text = f"{sample.name} brings the material {name}"
            if name in state.heard_of:
                node.events.append(Event(kind="material", text=text))
        return bool(state.heard_of) or state.age < state.settled

    def _over(self, start: float, end: float) -> Step | None:
        state = self.node.state
        seconds = self.node.window.seconds
        return quality.over(state.history, start, end, seconds, len(state.materials))

    def _refuse(self, sample: Sample, cause: str) -> None:
        self.node.events.append(Event(kind="refused", text=f"{sample.name} is not used: {cause}"))


def _compared(sample: Sample, estimate: Step, node: "Node") -> str:
    masses = estimate.inlet.clamp(min=0) * (sample.end - sample.start)
    pairs = (
        f"{name} {sample.masses[name]:.2f} ({mass:.2f})"
        for name, mass in zip(node.state.materials, masses.tolist(), strict=True)
        if name in sample.masses
    )
    return f"{sample.name}, in kg weighed (and estimated): {', '.join(pairs)}"
