"""A model, its frames, the operator's answers and a lesson: all that the page can do."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from threading import Lock

from PIL import Image

from orthokeep.errors import InputError, about
from orthokeep.io.files import locked
from orthokeep.page.answered import Answered, written
from orthokeep.page.dealing import Card, Dealer
from orthokeep.page.errors import ConflictError, GoneError
from orthokeep.page.frames import KeptFrame, newest
from orthokeep.page.index import Index
from orthokeep.page.lessons import Lessons
from orthokeep.page.store import SET_ASIDE
from orthokeep.page.teaching import Request
from orthokeep.page.views import rounded
from orthokeep.vision.data import Sample, class_names, spread
from orthokeep.vision.data.sample import Box, class_name, spelling
from orthokeep.vision.discovery import answers as answering
from orthokeep.vision.discovery.answers import NOTHING, Answer
from orthokeep.vision.discovery.groups import LEAST_FRAMES, Group
from orthokeep.vision.discovery.search import Match, matches
from orthokeep.vision.models.following import version_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import is_spare
from orthokeep.vision.models.saving import storage

WINDOW = 150  # the last so many frames are searched for what is new
_REGROUPING = 15  # frames
_SHOWN = 3  # frames, before and after a lesson
_REVIEWED = 40  # of the recent frames, besides those that a lesson learns


class Station(Answered):
    """Any thread may call it. `folder` is for the store, and for a lesson's files."""

    def __init__(self, path: Path, folder: Path, most_bytes: float, device: str | None) -> None:
        self.path, self._device = path, device
        self._stamp = version_of(self.path)
        super().__init__(path, folder, most_bytes, device)
        self.lessons = Lessons(folder, self.store)
        self.dealer, self._replacing = Dealer(), Lock()

    def close(self) -> None:
        self.lessons.stop()
        super().close()

    # Frames.

    def see(self, name: str, image: Image.Image) -> KeptFrame:
        frame = KeptFrame.of(name, image)
        recent = newest([*self.recent.values(), frame], self.store.most_bytes)
        self.index.in_frame(frame)
        self.recent = recent
        return frame

    def tidy(self, *, idle: bool) -> bool:
        """Do a little of what is due in the background, and say whether more is."""
        with self._replacing:
            self._follow_the_file()
        index, answered = self.index, [one.frame for one in self.answers().values()]
        wanted, window = (
            dict.fromkeys([*answered, *reversed(self.recent)]),
            [*self.recent][-WINDOW:],
        )
        if len(index.proposals) > len(wanted) + _REGROUPING:
            index.keep_only(wanted)
        fresh = sum(id in index.proposals and id not in index.grouped for id in window)
        missing = [id for id in wanted if id not in index.proposals]
        enough = sum(id in index.proposals for id in window) >= LEAST_FRAMES
        if (fresh >= _REGROUPING and enough) or (fresh and idle and not missing):
            index.regroup(window)
            index.metric()  # so that no answer waits for it
        for id in missing[:1]:
            with suppress(GoneError):
                index.in_frame(id)
        return bool(missing)

    # Answers.

    def answer(
        self,
        frame: str,
        box: Box,
        name: str,
        right: bool,
        replaces: int | None,
        by: str | None = None,
    ) -> int:
        kept, name = self.frame(frame), self.known_name(name)
        sides = zip(box, kept.size * 2, strict=True)
        x0, y0, x1, y1 = (min(max(value, 0), side) for value, side in sides)
        if x1 - x0 < 1 or y1 - y0 < 1:
            raise InputError("The box has no area inside the frame.")
        if not self.index.model.adapter.traits.has_boxes:
            if name == NOTHING:
                raise InputError("This model names whole frames, so each needs a name.")
            x0, y0, x1, y1 = 0, 0, *kept.size
        answer = Answer(frame, (x0, y0, x1, y1), name, right)
        return self.store.add(answer, kept, replaces, self.history(), by)

    def withdraw(self, ids: list[int], by: str | None) -> None:
        """A browser deletes only its own answers, and sets the others aside."""
        stored = self.store.stored()
        others = {id for id in ids if by and id in stored and stored[id].author != by}
        self.store.mark(others, SET_ASIDE)
        self.store.withdraw({*ids} - others)

    def set_aside(self) -> dict[int, Answer]:
        counted = self.answers()
        return {id: one.answer for id, one in self.store.stored().items() if id not in counted}

    def restore(self, name: str) -> None:
        """Let the answers of that name which are set aside wait for a lesson again."""
        self.store.mark((id for id, one in self.set_aside().items() if one.name == name), None)

    def delete_set_aside(self, name: str) -> None:
        self.store.withdraw([id for id, one in self.set_aside().items() if one.name == name])

    def known_name(self, given: str) -> str:
        """As the model or an earlier answer spells it, so that "Can" adds no class beside "can"."""
        if is_spare(name := class_name(given)) or (given and not name):
            raise InputError(f"{given!r} cannot be a name.")
        known = [*(one.name for one in self.answers().values()), *self.index.model.classes]
        return {spelling(one): one for one in known}.get(spelling(name), name)

    def lookalikes(self, name: str) -> Iterator[Match[str]]:
        """The best to ask about come first."""
        index, answers = self.index, self.answers().values()
        if likeness := index.likeness(answers, name):
            yield from answering.to_ask(index.proposals, likeness, answers, name)

    def cards(self, by: str, name: str, held: list[Card], skipped: list[Card]) -> list[Card]:
        """For one browser: those that it holds and that are still open, and new ones."""
        answers = self.answers().values()
        kept = {*self.recent, *(one.frame for one in answers)}
        still = [
            one
            for one in held
            if one.frame in kept and not answering.settles(answers, one.frame, one.box, name)
        ]
        if not any(one.name == name and one.right for one in answers):
            still = []
        best = (Card(m.frame, m.size, tuple(rounded(m.box))) for m in self.lookalikes(name))
        offered = (one for one in best if one.frame in kept and one not in skipped)
        return self.dealer.deal(by, still, offered)

    def waiting(self) -> dict[int, Answer]:
        """The answers that the model has not learned, and could."""
        stored, answers, proposals = self.store.stored(), self.answers(), self.index.proposals
        named = {one.name for one in answers.values() if one.right}

        def teaches(one: Answer) -> bool:
            detected = (
                one.frame not in proposals or proposals[one.frame].taken_for(one.box) is not None
            )
            return one.right and detected if one.name == NOTHING else one.name in named

        return {id: a for id, (a, lesson, _) in stored.items() if lesson is None and teaches(a)}

    def groups(self) -> list[Group[str]] | None:
        """One is not notable if the operator has said that such objects are nothing to detect."""
        index, answers = self.index, self.answers().values()
        if not (found := index.discovery):
            return None
        ignored = [one for one in answers if one.name == NOTHING and one.right]
        if not (likeness := index.likeness(ignored, NOTHING)):
            return found.groups
        return [
            one._replace(
                notable=one.notable and not answering.is_like(one, index.proposals, likeness)
            )
            for one in found.groups
        ]

    def unnamed(self, groups: list[Group[str]]) -> list[Group[str]]:
        """The notable ones, but for those that the waiting answers are about."""
        if not (notable := [one for one in groups if one.notable]):
            return []
        index, answers = self.index, self.answers().values()
        names = {one.name for one in self.waiting().values()} - {NOTHING}
        likenesses = [*filter(None, (index.likeness(answers, name) for name in names))]
        return [
            group
            for group in notable
            if not any(answering.is_like(group, index.proposals, one) for one in likenesses)
        ]

    # Lessons.

    def learn(self, names: list[str] | None = None) -> str:
        """Start a lesson on the waiting answers of these names, or of all, and return its id."""
        chosen = {id: a for id, a in self.waiting().items() if names is None or a.name in names}
        if not chosen:
            raise ConflictError("There is nothing to learn yet. Name an object first.")
        held = [*dict.fromkeys(one.name for one in chosen.values())]
        return self.lessons.start([*chosen], held, lambda folder: self._request(chosen, folder))

    def _request(self, chosen: dict[int, Answer], folder: Path) -> tuple[Request, list[KeptFrame]]:
        index, waiting, left_out = self.index, [*chosen.values()], self.waiting().keys() - chosen
        everything = [one for id, one in self.answers().items() if id not in left_out]
        adapter = index.model.adapter
        taught = answering.taught_classes(waiting, index.in_frame)
        answers = [*waiting, *(one for one in everything if one.name in taught)]
        if not (samples := self.samples(answers, everything, folder / "frames")):
            raise InputError(
                "The model detects nothing in those places, so there is nothing to learn."
            )
        shown = [*map(self.frame, self._to_show(answers))]
        named, answered = class_names([*samples.values()]), {one.frame for one in answers}
        recent = [one for id, one in self.recent.items() if id not in answered]
        request = Request(
            model=self.path,
            out=folder / storage.file_name(adapter, "model"),
            device=self._device,
            samples=samples,
            answers=chosen,
            unlabelled=[name for name in index.model.classes if name not in named]
            * adapter.traits.has_boxes,
            shown={one.id: _as_sample(one, folder / "frames") for one in shown},
            recent=[_as_sample(one, folder / "frames") for one in spread(recent, _REVIEWED)],
        )
        return request, shown

    def _to_show(self, answers: list[Answer]) -> list[str]:
        """Frames that the lesson does not learn from, where there are any with a look-alike."""
        answered = dict.fromkeys(one.frame for one in answers if one.right)
        index, names = self.index, sorted({one.name for one in answers})
        likenesses = filter(None, (index.likeness(answers, name) for name in names))
        each = [islice(matches(index.proposals, one), 200) for one in likenesses]
        found = (match.frame for own in zip(*each, strict=False) for match in own)
        learned = {one.frame for one in answers}
        return [*dict.fromkeys([*(id for id in found if id not in learned), *answered])][:_SHOWN]

    def accept(self, id: str, by: str | None = None) -> None:
        with self.lessons.lock, self._rewriting() as old:
            if not (result := (lesson := self.lessons.named(id)).result):
                raise ConflictError("That lesson is not ready.")
            if not result.changed:
                raise ConflictError("That lesson has changed nothing, so there is none to accept.")
            if (present := old.history.id_of(old.editable)) not in (result.parent, result.id):
                raise ConflictError("The model has changed since. Discard this, and learn again.")
            if present != result.id:  # which it is after a kill just below
                made = self.lessons.folder_of(lesson) / storage.file_name(old.adapter, "model")
                learned = Model.load(made, self._device)
                self.store.mark(lesson.answers, result.id)
                try:
                    self._replace(learned)
                except BaseException:
                    self.store.mark(lesson.answers, None)
                    raise
            self.store.decide("accepted", f"Accepted the lesson on {lesson.title}.", by)
            self.lessons.end(id)

    def discard(self, id: str, keep: bool = False, by: str | None = None) -> None:
        """A finished lesson's answers are set aside, unless they are to be kept for the next."""
        with self.lessons.lock:
            lesson = self.lessons.named(id)
            if aside := lesson.status == "ready" and not keep:
                self.store.mark(lesson.answers, SET_ASIDE)
            verb = "Stopped" if lesson.status == "learning" else "Discarded"
            fate = "are set aside" if aside else "wait for the next"
            text = f"{verb} the lesson on {lesson.title}. Its answers {fate}."
            self.store.decide("discarded", text, by)
            self.lessons.end(id)

    def undo(self, id: str, by: str | None = None) -> None:
        """Take back the last entry of the history, if it has this id."""
        with self.lessons.lock, self._rewriting() as model:
            if self.lessons.current:
                raise ConflictError("Accept or discard the open lesson first.")
            if [one["id"] for one in model.history.entries[-1:]] != [id]:
                raise ConflictError("That is no longer the model's last change.")
            with about(self.path.name):
                earlier = model.undone()
            self._replace(earlier)
            had_answers = any(one.lesson == id for one in self.store.stored().values())
            text = f"Undid “{model.history.entries[-1]['text']}”"
            self.store.decide("undone", text + " Its answers are set aside." * had_answers, by)

    # The model's file, which other programs may write too.

    @contextmanager
    def _rewriting(self) -> Iterator[Model]:
        with self._replacing, locked(self.path):
            self._follow_the_file()
            yield self.index.model

    def _replace(self, model: Model) -> None:
        model.save(self.path)
        self._stamp, self.index = version_of(self.path), Index(model, self.frame)

    def _follow_the_file(self) -> None:
        if (stamp := version_of(self.path)) != self._stamp:
            self._stamp, self.index = stamp, Index(Model.load(self.path, self._device), self.frame)


def _as_sample(frame: KeptFrame, folder: Path) -> Sample:
    return Sample(written(frame, folder / frame.id), frame.size, (), ())
