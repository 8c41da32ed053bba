"""The one lesson at a time that the page has, from its start until it is accepted or discarded."""

import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import RLock, Thread
from typing import Literal

from pydantic import BaseModel

from orthokeep.errors import InputError, listing, validating
from orthokeep.page.errors import ConflictError
from orthokeep.page.frames import KeptFrame
from orthokeep.page.store import Store
from orthokeep.page.teaching import Message, Request
from orthokeep.page.verdicts import Result

Preparing = Callable[[Path], tuple[Request, Sequence[KeptFrame]]]  # and the frames to be shown

# The current folder leaves the path, or a file there could be imported in place of a library.
# What a library prints, even as it is imported, goes to standard error and not among the messages.
_MAIN = """import os, sys
sys.path = [*filter(None, sys.path)]
messages = open(os.dup(1), "wb")
os.dup2(2, 1)
from orthokeep.page.teaching import main
main(messages)"""
_COMMAND = sys.executable, "-c", _MAIN
_CUT_OFF = "The lesson was cut off, because the device or its program stopped. Press Learn again."
_STEPS = {
    "Learning": "Learning from the frames",
    "Reading": "Reading the frames",
    "Trying": "Trying it on some of the frames",
    "Reviewing": "Checking the result",
}


class PageLesson(BaseModel):
    id: str
    answers: list[int]  # that no lesson had learned when it began
    names: list[str] = []  # of those
    status: Literal["learning", "ready", "failed"] = "learning"
    step: str = "Getting ready"
    progress: float = 0  # of that step
    error: str | None = None
    result: Result | None = None

    @property
    def title(self) -> str:
        return listing(name or "false detections" for name in self.names) or "earlier answers"


class Lessons:
    """One that is ready outlasts a restart. One that was still learning has then failed."""

    def __init__(self, folder: Path, store: Store) -> None:
        self._folder, self._store, self.lock = folder, store, RLock()
        self._process: subprocess.Popen[bytes] | None = None
        with validating(store.path):
            stored = store.lesson()
            self.current = PageLesson.model_validate_json(stored) if stored else None
        if self.current and self.current.status == "learning":
            self.current.status, self.current.error = "failed", _CUT_OFF
        for left in folder.glob("lesson-*"):
            if not (self.current and self.current.result and left == self.folder_of(self.current)):
                shutil.rmtree(left, ignore_errors=True)

    def folder_of(self, lesson: PageLesson) -> Path:
        return self._folder / f"lesson-{lesson.id}"

    def named(self, id: str) -> PageLesson:
        if not self.current or self.current.id != id:
            raise ConflictError("That lesson has already been accepted or discarded.")
        return self.current

    def start(self, answers: list[int], names: list[str], prepare: Preparing) -> str:
        with self.lock:
            if self.current:
                raise ConflictError("There is a lesson already. Accept or discard it first.")
            lesson = PageLesson(id=uuid.uuid4().hex[:12], answers=answers, names=names)
            self._store.set_lesson(lesson.model_dump_json())
            self.current = lesson
        Thread(target=self._run, args=(lesson, prepare), daemon=True).start()
        return lesson.id

    def end(self, id: str) -> None:
        with self.lock:
            lesson = self.named(id)
            self._store.set_lesson(None)
            self.stop()
            shutil.rmtree(self.folder_of(lesson), ignore_errors=True)

    def stop(self) -> None:
        with self.lock:
            self.current = None
            if self._process:
                self._process.kill()
                self._process.wait()

    def _run(self, lesson: PageLesson, prepare: Preparing) -> None:
        try:
            request, frames = prepare(self.folder_of(lesson))
            result = self._taught(lesson, request)
            shutil.rmtree(request.root, ignore_errors=True)
            with self.lock:
                ready = self.named(lesson.id).model_copy(update={"status": "ready"})
                ready.result = result
                self._store.set_lesson(ready.model_dump_json(), frames)
                self.current = ready
        except Exception as error:  # Whatever it is, the operator must not wait for ever.
            lesson.error, lesson.status = str(error), "failed"
            with self.lock, suppress(InputError):
                self._store.set_lesson(self.named(lesson.id).model_dump_json())
            shutil.rmtree(self.folder_of(lesson), ignore_errors=True)
            if not isinstance(error, InputError | OSError):
                raise

    def _taught(self, lesson: PageLesson, request: Request) -> Result:
        with self.lock:
            self.named(lesson.id)
            self._process = subprocess.Popen(
                _COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        with self._process as process:
            assert process.stdin
            assert process.stdout
            process.stdin.write(request.model_dump_json().encode() + b"\n")
            process.stdin.flush()
            for message in map(Message.model_validate_json, process.stdout):
                if message.result:
                    return message.result
                if message.error:
                    raise InputError(message.error)
                lesson.step = _STEPS.get(message.step, "Protecting what it knew")
                lesson.progress = message.progress
        raise InputError("The lesson ended early. The device may have run out of RAM.")
