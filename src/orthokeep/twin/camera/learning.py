"""A camera that learns new materials from the masses that samples and scales point to."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from orthokeep.errors import ForgettingError, InputError, listing, warn
from orthokeep.io.files import beside
from orthokeep.plant.description import Camera, Description
from orthokeep.twin.camera.detector import BeltDetector, WeighedFrames
from orthokeep.twin.camera.frames import FrameBuffer, second_of
from orthokeep.twin.camera.sensor import CameraSensor
from orthokeep.twin.camera.state import CameraLearningState, CameraSensorState, CameraState, Span
from orthokeep.twin.camera.unseen import SPAN_STEPS, UnseenMaterials, mass_downstream
from orthokeep.twin.estimate.cusum import CusumState
from orthokeep.twin.estimate.hand_samples import Finding
from orthokeep.twin.estimate.history import HISTORY_SECONDS
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.materials import catalogue
from orthokeep.twin.messages import Band, Event, Report
from orthokeep.vision.models.following import version_of

_BLIND_SECONDS = 15
_LESSONS = (150, 300, 600)  # frames. Each lesson starts afresh, with all of them so far.
_QUIET_SECONDS = 300  # after the last span, until what there is gets learned
_LEAST_FILMED = 0.9  # of a span


class LearningCamera:
    """The camera of the conveyor `node`. Without `learn`, it only flags what it cannot see.

    With no `saved` state, it starts from the detector that the plant file names. `known` gives
    the node's materials.
    """

    def __init__(
        self,
        saved: CameraState | None,
        unseen: CusumState,
        plant: Description,
        node: str,
        camera: Camera,
        folder: Path,
        known: Callable[[], list[str]],
        report: Report,
    ) -> None:
        assert camera.model
        self._name, self._learns, self._report = f"{node}.camera", camera.learn, report
        self._first, self._declared = plant.path.parent / camera.model, catalogue(plant)
        self._key = f"{plant.path}: nodes.{node}.camera.model"
        self.frames = FrameBuffer(folder, camera.buffer if camera.learn else 0)
        if not saved:
            self.frames.clear()  # they are another run's
            file = self._first.name
            saved = CameraState(CameraSensorState(model=file), CameraLearningState(base=file))
        self.state, self._open = saved, saved.learning
        self._unseen = UnseenMaterials(unseen, node, report)
        self._version, detector = version_of(self._first), self._load(saved.sensor.model)
        self.sensor = CameraSensor(saved.sensor, detector, self._declared, camera.classes, known)
        same = self._open.base == self.sensor.file
        self._base = detector if same else self._load(self._open.base)
        self._check_classes(camera.classes, known())
        self._kept, self._is_blind = -1, False  # the last second that the buffer has
        self._filmed: float | None = None
        if self._first.stat().st_mtime > self._first.with_name(self.sensor.file).stat().st_mtime:
            self._version = None  # It was replaced while the node did not run.

    def _check_classes(self, classes: Mapping[str, str], known: Sequence[str]) -> None:
        detector, key = self.sensor.detector, self._key.removesuffix("model")
        if not classes:
            detector.check_spelling(known, self._key)
        if not self.sensor.materials():
            raise InputError(
                f"{key}classes: none of the model's classes, {listing(detector.classes)}, is a "
                f"material; say which are {listing(known)}"
            )
        if unknown := classes.keys() - {*detector.classes}:
            warn(f"{key}classes: the model has no {listing(sorted(unknown))} so far")

    def read(self, time: float, image: bytes) -> Mapping[float, dict[str, float]]:
        """Take in a frame, and give the flows that are now known, by time."""
        try:
            flows = self.sensor.read(time, image)
        except InputError as error:
            self._refuse(f"{self._name}: the frame at {time:.0f} s: {error}")
            return {}
        self._filmed = time
        if (second := second_of(time)) != self._kept:
            self._kept = second
            self.frames.add(second, image)
            self.frames.trim(second, self._open.spans)
        return flows

    def watch(self, now: float) -> None:
        """Say when the frames stop or come again, and take up a model that has been replaced."""
        self._filmed = now if self._filmed is None else self._filmed
        if self._is_blind != (now - self._filmed > _BLIND_SECONDS):
            self._is_blind = not self._is_blind
            text = f"{self._name} gets {'no frames' if self._is_blind else 'frames again'}"
            self._report(Event(kind="outage", text=text))
        if (version := version_of(self._first)) in (None, self._version):
            return
        self._version, before = version, self.sensor.materials()
        try:
            detector = self._load(self._first.name)
        except InputError as error:
            return self._refuse(f"{self._name} goes on with its earlier model: {error}")
        self.sensor.use(detector, self._first.name)
        self._close_the_lesson()
        added = sorted({*self.sensor.materials().values()} - {*before.values()})
        for name in added:
            self._unseen.forget(name)
        text = f"{self._name} has taken up the new {self._first.name}"
        self._report(
            Event(
                kind="learned",
                text=text + f", with {listing(added)}" * bool(added),
                materials=added,
            )
        )

    def _seen_by(self, detector: BeltDetector) -> set[str]:
        return {*self.sensor.materials(detector).values()}

    def take_sample(self, finding: Finding, at: Horizon) -> None:
        """A sample with nothing new only tells how much one detection weighs."""
        start, end, seconds = finding.start, finding.end, finding.end - finding.start
        masses = {
            name: (max(float(flow), 0) * seconds, seconds / float(precision) ** 0.5)
            for name, flow, precision in zip(at.names, *finding.target, strict=True)
            if precision > 0
        }
        span, known = Span(start=start, end=end, masses=masses), self._seen_by(self._base)
        new = [n for n, (mass, doubt) in masses.items() if n not in known and mass > 2 * doubt]
        for name in new:
            if name not in self._seen_by(self.sensor.detector):
                self._unseen.flag(name)
        if not self._learns:
            return
        if len(frames := self.frames.between(start, end)) < _LEAST_FILMED * seconds:
            self._refuse(f"{self._name} does not have the frames from {start:.0f} to {end:.0f} s")
        elif self._open.spans or new:
            self._keep(span, at)
        else:
            self.sensor.calibrate(span, frames)

    def compare(self, upstream: Gaussian, downstream: Likelihood, at: Horizon) -> None:
        """Ask the nodes downstream alone about each declared material that had no class."""
        if not at.warmed_up or at.period % SPAN_STEPS:
            return
        end = (at.final + 1) * at.window.seconds
        span = Span(start=end - SPAN_STEPS * at.window.seconds, end=end, masses={})
        for name, material in self._declared.items():
            if name in self._seen_by(self._base):
                continue
            mass = mass_downstream(material, upstream, downstream, at)
            wanted = name in self._seen_by(self.sensor.detector) or self._unseen.observe(name, mass)
            if mass and wanted:
                span.masses[name] = mass
        if span.masses and self._learns and self.frames.between(span.start, span.end):
            self._keep(span, at)

    def learn_if_due(self, at: Horizon) -> None:
        state = self._open
        if not state.spans:
            return
        before, now = _frames(state.spans[: state.taught]), _frames(state.spans)
        quiet = at.now - state.heard
        if any(before < n <= now for n in _LESSONS) or (now > before and quiet > _QUIET_SECONDS):
            state.taught = len(state.spans)
            try:
                self._learn()
            except (InputError, ForgettingError) as error:
                self._refuse(f"{self._name} learned nothing: {error}")
        if now >= _LESSONS[-1] or quiet > HISTORY_SECONDS:
            self._close_the_lesson()

    def _close_the_lesson(self) -> None:
        self._open.base, self._open.spans, self._open.taught = self.sensor.file, [], 0
        self._base = self.sensor.detector

    def _learn(self) -> None:
        filmed = [(span, self.frames.between(span.start, span.end)) for span in self._open.spans]
        learned = self._base.learn(
            [WeighedFrames(own, self._by_class(span)) for span, own in filmed]
        )
        learned.detector.save(path := beside(self._first))
        self.sensor.use(learned.detector, path.name)
        for span, frames in filmed:
            self.sensor.calibrate(span, frames)
        for name in learned.classes:
            self._unseen.forget(name)
        text = (
            f"{self._name} learned {listing(learned.classes)} from {learned.objects} objects in "
            f"{learned.frames} frames, and is saved as {path.name}"
        )
        self._report(
            Event(kind="learned", text=text, pictures=learned.pictures, materials=learned.classes)
        )

    def _by_class(self, span: Span) -> dict[str, Band]:
        """Without the materials that several classes share. A new one names its class."""
        materials, masses = self.sensor.materials(self._base), {}
        for material, mass in span.masses.items():
            if len(own := [name for name, one in materials.items() if one == material]) < 2:
                masses[own[0] if own else material] = mass
        return masses

    def _keep(self, span: Span, at: Horizon) -> None:
        self._open.spans.append(span)
        self._open.heard = at.now

    def _load(self, file: str) -> BeltDetector:
        try:
            return BeltDetector.load(self._first.with_name(file), learns=self._learns)
        except InputError as error:
            raise InputError(f"{self._key}: {error}") from error

    def _refuse(self, text: str) -> None:
        self._report(Event(kind="refused", text=text))


def _frames(spans: Sequence[Span]) -> int:
    return round(sum(span.end - span.start for span in spans))
