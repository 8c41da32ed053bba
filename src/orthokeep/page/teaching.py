"""A lesson in a process of its own, which leaves the page its model and gives its RAM back.

It reads a `Request` from its first line of input, and prints each `Message` on a line.
"""

import os
import sys
from pathlib import Path
from threading import Thread
from typing import BinaryIO

from pydantic import BaseModel

from orthokeep import progress
from orthokeep.errors import InputError
from orthokeep.page.verdicts import Result, Seen, result_of
from orthokeep.vision.commands.learn import reviewed_lesson
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.discovery.answers import Answer
from orthokeep.vision.learning.targets.new_images import NewImages, choose_stream
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import named
from orthokeep.vision.review.changes import Frame, frames_of
from orthokeep.vision.review.guard import Limits
from orthokeep.vision.review.review import change_of
from orthokeep.vision.runtime import seeded


class Request(BaseModel):
    model: Path
    out: Path
    device: str | None
    samples: dict[str, Sample]  # by the frame's id, as are those that are shown
    answers: dict[int, Answer]  # that it learns for the first time
    unlabelled: list[str]
    shown: dict[str, Sample]  # before and after
    recent: list[Sample]  # other frames, on which the lesson is reviewed

    @property
    def root(self) -> Path:
        return next(iter(self.samples.values())).image.parent


class Message(BaseModel):
    step: str = ""
    progress: float = 0
    result: Result | None = None
    error: str | None = None


def taught(request: Request) -> Result:
    old, samples = Model.load(request.model, request.device), [*request.samples.values()]
    old.adapter.spare_ram()
    new, root = [name for name in class_names(samples) if name not in old.classes], request.root
    images = NewImages(choose_stream(samples, None, None, 0), new, request.unlabelled, root)
    with seeded(0):
        lesson, reviewed = reviewed_lesson(old, images, None, Limits(), request.recent)
        change = change_of(lesson.labelled, new, reviewed.review, "answers on the page", root)
        learned = lesson.model().after(old, change)
        learned.save(request.out)
    unseen = [*request.shown.values(), *request.recent]
    frames = [
        Frame(
            one.sample,
            named(one.before, old.adapter.classes),
            named(one.after, learned.adapter.classes),
        )
        for one in frames_of(old.adapter, learned.adapter, [*samples, *unseen])
    ]
    answered = dict(zip(request.samples, frames, strict=False))
    shown = dict(zip(request.shown, frames[len(samples) :], strict=False))
    seen = Seen(answered, shown, frames[len(frames) - len(request.recent) :])
    return result_of(learned.history.entries[-1], reviewed, request.answers, seen)


def main(out: BinaryIO) -> None:
    request = Request.model_validate_json(sys.stdin.buffer.readline())
    Thread(target=_end_with_the_server, daemon=True).start()

    def say(message: Message) -> None:
        out.write(message.model_dump_json().encode() + b"\n")
        out.flush()

    progress.hide_bars()
    progress.listeners.append(lambda step, share: say(Message(step=step, progress=share)))
    try:
        say(Message(result=taught(request)))
    except (InputError, OSError) as error:
        say(Message(error=str(error)))


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
