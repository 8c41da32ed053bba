"""A node's part in quality control: its own hand-sorted samples, and those from downstream."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from orthokeep.twin.estimate import targets
from orthokeep.twin.estimate.aligning import widened
from orthokeep.twin.estimate.history import History, Step
from orthokeep.twin.estimate.targets import Target
from orthokeep.twin.gaussians import Gaussian
from orthokeep.twin.materials import Materials
from orthokeep.twin.messages import Event, Gradient, Record, Report, Sample
from orthokeep.twin.topology import Window

_MOST_SAMPLES = 1000  # that wait, and that are remembered as used


class HandSamplesState(Record):
    samples: list[Sample] = []  # waiting for their span's estimates
    used: list[str] = []  # the sources of gradients that were applied
    outbox: dict[int, list[Gradient]] = {}  # by inlet: of samples, until that node is heard again


class Finding(NamedTuple):
    """What a sample says of the flows that entered this node over a span of time."""

    source: str  # the sample's name
    start: float
    end: float
    target: Target
    estimate: Tensor  # the flows as the node had estimated them
    sample: Sample | None = None  # if it was taken at this node

    def gradient(self) -> Gradient:
        return self.target.gradient(self.source, self.start, self.end, self.estimate)


class HandSamples:
    """It reads the node's `history`, and tells its `materials` of any new one in a sample."""

    def __init__(
        self,
        state: HandSamplesState,
        node: str,
        window: Window,
        history: History,
        materials: Materials,
        report: Report,
    ) -> None:
        self._state, self._node, self._window, self._report = state, node, window, report
        self._history, self._materials = history, materials

    def take(self, sample: Sample) -> None:
        """One that is sent again replaces the first, unless that was used."""
        state, materials = self._state, self._materials
        spellings = {name.casefold(): name for name in materials.names + materials.pending}
        if slips := [n for n in sample.masses if spellings.get(n.casefold(), n) != n]:
            known = spellings[slips[0].casefold()]
            return self._refuse(sample, f"it names {slips[0]!r}, and the twin knows {known!r}")
        if sample.name not in state.used:
            others = [one for one in state.samples if one.name != sample.name]
            state.samples = [*others, sample][-_MOST_SAMPLES:]

    def due(self, age: int, weighing_noise: float) -> Iterator[Finding]:
        """Use up the samples whose spans have their final estimates."""
        waiting, names = self._state.samples, self._materials.names
        for sample in [one for one in waiting if one.end <= self._history.end]:
            estimate = self._over(sample.start, sample.end)
            if not estimate:
                self._refuse(sample, "the node has no estimates for that time")
            elif cause := targets.objection(sample, estimate, names):
                self._refuse(sample, cause)
            elif self._waits_for_materials(sample, age):
                continue
            else:
                self._report(Event(kind="sample", text=_compared(sample, estimate, names)))
                self._mark_used(sample.name)
                target = targets.weighed(sample, names, weighing_noise)
                yield Finding(sample.name, sample.start, sample.end, target, estimate.inlet, sample)
            waiting.remove(sample)

    def trace_back(
        self, gradient: Gradient, exit: int, delay: float, offsets: Gaussian | None
    ) -> Finding | None:
        """Follow a gradient in an exit's flows to the inlet, unless that was done before.

        `offsets` are those of the machine's model, and None for a node that does not separate.
        """
        if gradient.source in self._state.used:
            return None
        self._mark_used(gradient.source)
        start, end = gradient.start - delay, gradient.end - delay
        leaving, entering = self._over(gradient.start, gradient.end), self._over(start, end)
        if not leaving or not entering:
            text = f"{gradient.source} ends at {self._node}, which has no estimates for that time"
            self._report(Event(kind="refused", text=text))
            return None
        target = Target.of(gradient, leaving.exits[exit])
        if offsets:
            target = targets.upstream(
                target, entering, exit, offsets, self._materials.properties, end - start
            )
        return Finding(gradient.source, start, end, target, entering.inlet)

    def for_inlet(
        self, gradients: Sequence[Gradient], inlets: Sequence[Gaussian], place: int, *, heard: bool
    ) -> list[Gradient]:
        """The gradients to send to one inlet, made flatter as the others may be to blame as well.

        To a node that was not `heard` in this period, they are sent again in the next.
        """
        count, final = len(self._materials.names), self._window.lag
        doubts = [one.covariance.detach().diag().view(-1, count)[final] for one in inlets]
        others, result = sum(doubts) - doubts[place], []
        for one in gradients:
            kept = 1 / (1 + one.curvature * others.clamp(min=0))
            parts = {"slope": kept * one.slope, "curvature": kept * one.curvature}
            result.append(one.model_copy(update=parts))
        for one in self._state.outbox.pop(place, []):
            parts = {key: widened(getattr(one, key), count) for key in ("slope", "curvature")}
            result.append(one.model_copy(update=parts))
        if not heard:
            self._state.outbox[place] = result[:_MOST_SAMPLES]
        return result

    def _waits_for_materials(self, sample: Sample, age: int) -> bool:
        """A gradient in a new material must not overtake the news of it."""
        materials = self._materials
        for name, mass in sample.masses.items():
            if mass and name not in materials.names + materials.pending:
                materials.hear_of([name])
                if name in materials.pending:
                    text = f"{sample.name} brings the material {name}"
                    self._report(Event(kind="material", text=text))
        return not materials.are_settled(age)

    def _over(self, start: float, end: float) -> Step | None:
        return self._history.over(start, end, len(self._materials.names))

    def _mark_used(self, source: str) -> None:
        self._state.used = [*self._state.used, source][-_MOST_SAMPLES:]

    def _refuse(self, sample: Sample, cause: str) -> None:
        self._report(Event(kind="refused", text=f"{sample.name} is not used: {cause}"))


def _compared(sample: Sample, estimate: Step, materials: Sequence[str]) -> str:
    masses = estimate.inlet.clamp(min=0) * (sample.end - sample.start)
    pairs = (
        f"{name} {sample.masses[name]:.2f} ({mass:.2f})"
        for name, mass in zip(materials, masses.tolist(), strict=True)
        if name in sample.masses
    )
    return f"{sample.name}, in kg weighed (and estimated): {', '.join(pairs)}"
