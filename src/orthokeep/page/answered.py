"""The answered frames of a model, as labelled images."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from orthokeep.io.files import replacing
from orthokeep.page.errors import GoneError
from orthokeep.page.frames import KeptFrame
from orthokeep.page.index import Index
from orthokeep.page.store import Store
from orthokeep.vision.data import Sample
from orthokeep.vision.data.directories import in_natural_order
from orthokeep.vision.data.writing import write_coco_archive
from orthokeep.vision.discovery import answers as answering
from orthokeep.vision.discovery.answers import NOTHING, Answer
from orthokeep.vision.models.model import Model

_LONGEST_NAME = 60  # letters of a file
_UNSAFE = re.compile(r'^\.|[<>:"/\\|?*]')  # in its name, on any system


class Answered:
    def __init__(self, path: Path, folder: Path, most_bytes: float, device: str | None) -> None:
        self.index = Index(Model.load(path, device), self.frame)
        self.store = Store(folder / "answers.sqlite", most_bytes)
        self.recent: dict[str, KeptFrame] = {}  # It is replaced and never changed.

    def close(self) -> None:
        self.store.close()

    def frame(self, id: str) -> KeptFrame:
        if frame := self.recent.get(id) or self.store.frame(id):
            return frame
        raise GoneError("That frame is no longer kept.")

    def history(self) -> set[str]:
        return {one["id"] for one in self.index.model.history.entries}

    def answers(self) -> dict[int, Answer]:
        """Without those that are set aside."""
        return self.store.answers(self.history())

    def samples(
        self, answers: list[Answer], everything: list[Answer], folder: Path
    ) -> dict[str, Sample]:
        """Their frames by id, written to `folder`, with `everything` that has been said of them.

        Those that teach nothing are left out. The order is a data set's.
        """
        index, frames = self.index, dict.fromkeys(one.frame for one in answers)
        for id in frames:  # The likenesses are measured among the frames that have proposals.
            index.in_frame(id)
        names = {one.name for one in everything if one.frame in frames} - {NOTHING}
        likenesses = {n: own for n in sorted(names) if (own := index.likeness(everything, n))}
        samples, taken = {}, set[str]()
        for frame in sorted(map(self.frame, frames), key=lambda one: (one.name, one.id)):
            stem = _UNSAFE.sub("_", re.sub(r"\.\w+$", "", frame.name))[:_LONGEST_NAME]
            stem += f"-{frame.id}" * (stem.casefold() in taken)
            taken.add(stem.casefold())
            said = [one for one in everything if one.frame == frame.id]
            path = written(frame, folder / f"{stem}.jpg")
            samples[frame.id] = answering.sample_of(path, index.in_frame(frame), said, likenesses)
        ids = {one.image: id for id, one in samples.items() if one.names or one.refuted}
        return {ids[path]: samples[ids[path]] for path in in_natural_order(ids)}

    def write_answers(self, path: Path) -> list[Sample]:
        """As a data set, from which `learn` gives the lesson that the page would."""
        with TemporaryDirectory() as folder:
            answers = [*self.answers().values()]
            if not (samples := [*self.samples(answers, answers, Path(folder)).values()]):
                raise GoneError("There are no answers yet that teach anything.")
            with replacing(path) as temporary:
                write_coco_archive(temporary, samples, "Answers on the page")
        return samples


def written(frame: KeptFrame, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(frame.jpeg)
    return path
