"""A lesson in a process of its own, which leaves the page its model and gives its RAM back.

It reads a `Request` from its first line of input, and prints each `Message` on a line.
"""

import os
import sys
import warnings
from pathlib import Path
from threading import Thread
from typing import BinaryIO

from pydantic import BaseModel

from orthokeep import progress
from orthokeep.errors import InputError
from orthokeep.page.verdicts import Compared, Result, result_of
from orthokeep.page.views import objects_in
from orthokeep.vision.commands.learn import reviewed_lesson
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.learning.targets.new_images import NewImages, choose_stream
from orthokeep.vision.models.model import Model
from orthokeep.vision.review.guard import Limits
from orthokeep.vision.review.review import change_of
from orthokeep.vision.runtime import seeded


class Request(BaseModel):
    model: Path
    out: Path
    device: str | None
    samples: list[Sample]
    unlabelled: list[str]
    shown: dict[str, Sample]  # by the frame's id: those to show before and after
    recent: list[Sample]  # other frames, on which the lesson is reviewed


class Message(BaseModel):
    step: str = ""
    progress: float = 0
    result: Result | None = None
    error: str | None = None


def taught(request: Request) -> Result:
    old, samples = Model.load(request.model, request.device), request.samples
    old.adapter.spare_ram()
    new = [name for name in class_names(samples) if name not in old.classes]
    root = samples[0].image.parent
    images = NewImages(choose_stream(samples, None, None, 0), new, request.unlabelled, root)
    with seeded(0), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default", UserWarning)
        lesson, reviewed = reviewed_lesson(old, images, None, Limits(), request.recent)
        change = change_of(lesson.labelled, new, reviewed.review, "answers on the page", root)
        learned = lesson.model().after(old, change)
        learned.save(request.out)
    frames = [
        Compared(
            frame=id,
            size=one.size,
            before=objects_in(old(one.image)),
            after=objects_in(learned(one.image)),
        )
        for id, one in request.shown.items()
    ]
    own = [str(one.message) for one in said if one.category is UserWarning]
    return result_of(learned.history.entries[-1], reviewed, own, frames)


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
