"""What a camera learns from: the totals that gradients point to, and the fusion's residuals."""

from typing import TYPE_CHECKING

import torch

from orthokeep.errors import InputError, listing
from orthokeep.io.files import beside
from orthokeep.twin.camera.detector import WeighedFrames
from orthokeep.twin.estimate import observations as sensors
from orthokeep.twin.estimate.quality import HISTORY_SECONDS, Target
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.messages import Event
from orthokeep.twin.state import Span, Watch

if TYPE_CHECKING:
    from orthokeep.twin.camera.sensor import Eye

_LESSONS = (150, 300, 600)  # frames. Each lesson starts afresh, with all of them so far.
_QUIET_SECONDS = 300  # after the last span, until what there is gets learned
_SPAN_STEPS = 3  # of a residual. In single steps, the conveyor's delay blurs it.
_VAGUE = 10  # objects a second, as the deviation of a flow of which nothing is known
_LEAST_FILMED = 0.9  # of a span


class Tutor:
    def __init__(self, eye: "Eye") -> None:
        self.eye, self.node, self.sight = eye, eye.node, eye.sight
        self.base = eye.model if self.sight.base == self.sight.model else eye.load(self.sight.base)

    def take(self, start: float, end: float, target: Target) -> None:
        """A sample with nothing new only tells how much one detection weighs."""
        seconds, rows = end - start, zip(self.node.state.materials, *target, strict=True)
        masses = {
            name: (max(float(flow), 0) * seconds, seconds / float(precision) ** 0.5)
            for name, flow, precision in rows
            if precision > 0
        }
        span, known = Span(start=start, end=end, masses=masses), self.base.classes
        new = [n for n, (mass, doubt) in masses.items() if n not in known and mass > 2 * doubt]
        for name in new:
            self._watched(name, Watch(flagged=True))
        if not self.eye.camera.learn:
            return
        if len(self.eye.frames(start, end)) < _LEAST_FILMED * seconds:
            text = f"{self._name} does not have the frames from {start:.0f} to {end:.0f} s"
            self.node.events.append(Event(kind="refused", text=text))
        elif self.sight.spans or new:
            self._keep(span)
        else:
            self._weigh(span)

    def watch(self, upstream: Gaussian, downstream: Likelihood) -> None:
        """Ask the nodes downstream alone about each declared material that has no class."""
        node, window, known = self.node, self.node.window, self.base.classes
        if not node.warmed_up or (node.state.period or 0) % _SPAN_STEPS:
            return
        start = (node.frame.first + window.lag + 1 - _SPAN_STEPS) * window.seconds
        span = Span(start=start, end=start + _SPAN_STEPS * window.seconds, masses={})
        for name in (name for name in node.catalogue if name not in known):
            mass = self._mass_downstream(name, upstream, downstream)
            before = node.state.watches.get(f"camera.{name}", Watch())
            now = sensors.watched(before, mass and (max(mass[0], 0), mass[1]))
            self._watched(name, now)
            if mass and (now.flagged or name in self.eye.model.classes):
                span.masses[name] = mass
        if span.masses and self.eye.camera.learn and self.eye.frames(span.start, span.end):
            self._keep(span)

    def learn(self) -> None:
        sight = self.sight
        if not sight.spans:
            return
        before, now = (_frames(spans) for spans in (sight.spans[: sight.taught], sight.spans))
        quiet = self._now - sight.heard
        if any(before < n <= now for n in _LESSONS) or (now > before and quiet > _QUIET_SECONDS):
            sight.taught = len(sight.spans)
            try:
                self._lesson()
            except InputError as error:
                text = f"{self._name} learned nothing: {error}"
                self.node.events.append(Event(kind="refused", text=text))
        if now >= _LESSONS[-1] or quiet > HISTORY_SECONDS:
            sight.base, sight.spans, sight.taught, self.base = sight.model, [], 0, self.eye.model

    def _keep(self, span: Span) -> None:
        self.sight.spans.append(span)
        self.sight.heard = self._now

    def _watched(self, name: str, now: Watch) -> None:
        """Keep the watch for a material of which the camera sees nothing."""
        watches, key = self.node.state.watches, f"camera.{name}"
        if name in self.eye.model.classes:
            return
        if now.flagged and not watches.get(key, Watch()).flagged:
            text = f"{self._name} disagrees with the plant: {name} passes, and it sees none"
            self.node.events.append(Event(kind="flagged", text=text))
        watches[key] = now

    def _lesson(self) -> None:
        eye, spans = self.eye, self.sight.spans
        weighed = [WeighedFrames(eye.frames(one.start, one.end), one.masses) for one in spans]
        model, new, objects, frames, pictures = self.base.learn(weighed)
        model.save(path := beside(eye.first))
        eye.model, self.sight.model, self.sight.weighed = model, path.name, {}
        for span in self.sight.spans:
            self._weigh(span)
        for name in new:
            self.node.state.watches.pop(f"camera.{name}", None)
        text = (
            f"{self._name} learned {listing(new)} from {objects} objects in {frames} "
            f"frames, and is saved as {path.name}"
        )
        self.node.events.append(Event(kind="learned", text=text, pictures=pictures))

    def _weigh(self, span: Span) -> None:
        eye = self.eye
        if not (frames := eye.frames(span.start, span.end)):
            return
        seconds = eye.model.count([*map(eye.model.detect, frames)], frames[0])
        filmed = len(frames) / (span.end - span.start)
        for name in span.masses.keys() & seconds[0].keys():
            (mass, deviation), count = span.masses[name], sum(one[name] for one in seconds)
            weight = (count + 1) / (count + 1 + (deviation / eye.mass(name)) ** 2)
            kilograms, objects = self.sight.weighed.get(name, (0, 0))
            self.sight.weighed[name] = kilograms + weight * filmed * mass, objects + weight * count

    def _mass_downstream(
        self, name: str, upstream: Gaussian, downstream: Likelihood
    ) -> tuple[float, float] | None:
        """Over the last steps that are final. None if the nodes downstream cannot tell."""
        node, window = self.node, self.node.window
        own = torch.zeros_like(node.frame.flows)
        own[:, node.state.materials.index(name)] = 1
        others, vague = 1 - own.flatten(), (_VAGUE * node.catalogue[name].mass) ** 2
        covariance = upstream.covariance * others * others[:, None] + (vague * (1 - others)).diag()
        belief = Gaussian(upstream.mean * others, covariance).given(downstream)
        own[: window.lag + 1 - _SPAN_STEPS] = own[window.lag + 1 :] = 0
        mean, variance = (float(part) for part in belief.through(own.view(1, -1)))
        if variance > vague / 10:
            return None
        return mean * window.seconds, variance**0.5 * window.seconds

    @property
    def _now(self) -> int:
        return (self.node.state.period or 0) * self.node.window.seconds

    @property
    def _name(self) -> str:
        return f"{self.node.name}.camera"


def _frames(spans: list[Span]) -> int:
    return round(sum(span.end - span.start for span in spans))
