"""What outlasts a kill: the answers, their frames, and a lesson that awaits its decision."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import RLock

from orthokeep.errors import InputError, warn
from orthokeep.page.errors import ConflictError
from orthokeep.page.frames import KeptFrame
from orthokeep.vision.discovery.answers import Answer

VERSION = 1

_TABLES = f"""
    BEGIN;
    CREATE TABLE frames (id TEXT PRIMARY KEY, name TEXT, width INT, height INT, jpeg BLOB);
    CREATE TABLE answers (
        id INTEGER PRIMARY KEY AUTOINCREMENT, frame TEXT, box TEXT, name TEXT, is_right INT,
        lesson TEXT  -- the id of the entry in the model's history that has learned it
    );
    CREATE TABLE lesson (content TEXT, frames TEXT);
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


class Store:
    """One SQLite file, whose frames take at most `most_bytes`."""

    def __init__(self, path: Path, most_bytes: float) -> None:
        self.path, self.most_bytes, self._lock = path, most_bytes, RLock()
        path.parent.mkdir(exist_ok=True)
        with self._named():
            self._db = sqlite3.connect(path, check_same_thread=False)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if not version:
                self._db.executescript(_TABLES)
        if version > VERSION:
            raise InputError(
                f"{path}: has format version {version}, and this orthokeep reads up to version "
                f"{VERSION}; upgrade orthokeep"
            )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def answers(self) -> dict[int, Answer]:
        """By id, the oldest first."""
        with self._transaction() as db:
            rows = db.execute("SELECT id, frame, box, name, is_right FROM answers ORDER BY id")
            return {
                id: Answer(frame, tuple(json.loads(box)), name, bool(right))
                for id, frame, box, name, right in rows
            }

    def learned(self, lessons: Collection[str]) -> set[int]:
        """The answers that those lessons have learned. So an undone one leaves them unlearned."""
        with self._transaction() as db:
            return {
                id for id, own in db.execute("SELECT id, lesson FROM answers") if own in lessons
            }

    def mark_learned(self, ids: Iterable[int], lesson: str) -> None:
        with self._transaction() as db:
            db.executemany("UPDATE answers SET lesson = ? WHERE id = ?", [(lesson, n) for n in ids])

    def add(
        self, answer: Answer, frame: KeptFrame, replaces: int | None, lessons: Collection[str]
    ) -> int:
        """Returns its id. Giving it twice is harmless, and contradicting another is refused."""
        with self._transaction() as db:
            others = self.answers()
            if replaces is not None and not others.pop(replaces, None):
                raise ConflictError("That answer has been changed or taken back meanwhile.")
            db.execute("DELETE FROM answers WHERE id = ?", [replaces])
            same = {id: other for id, other in others.items() if other.is_on(answer)}
            for id, other in same.items():
                if other.contradicts(answer):
                    said = f"{'' if other.right else 'not '}{other.name or 'nothing to detect'}"
                    raise ConflictError(
                        f"An earlier answer says that this is {said}. To change it, take that back."
                    )
                if other.name == answer.name:
                    return id
            self._put(frame)
            row = answer.frame, json.dumps(answer.box), answer.name, answer.right
            added = db.execute("INSERT INTO answers VALUES (NULL, ?, ?, ?, ?, NULL)", row).lastrowid
            self._make_room(lessons)
            return added or 0

    def withdraw(self, ids: Iterable[int]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM answers WHERE id = ?", [[id] for id in ids])
            self._drop_unused_frames()

    def frame(self, id: str) -> KeptFrame | None:
        with self._transaction() as db:
            row = db.execute("SELECT name, width, height, jpeg FROM frames WHERE id = ?", [id])
            return next((KeptFrame(id, name, (x, y), jpeg) for name, x, y, jpeg in row), None)

    def nbytes(self) -> int:
        with self._transaction() as db:
            return db.execute("SELECT ifnull(sum(length(jpeg)), 0) FROM frames").fetchone()[0]

    def lesson(self) -> str | None:
        with self._transaction() as db:
            return next((one for (one,) in db.execute("SELECT content FROM lesson")), None)

    def set_lesson(self, content: str | None, frames: Sequence[KeptFrame] = ()) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM lesson")
            if content:
                ids = json.dumps([frame.id for frame in frames])
                db.execute("INSERT INTO lesson VALUES (?, ?)", [content, ids])
            for frame in frames:
                self._put(frame)
            self._drop_unused_frames()

    def _put(self, frame: KeptFrame) -> None:
        row = frame.id, frame.name, *frame.size, frame.jpeg
        self._db.execute("INSERT OR IGNORE INTO frames VALUES (?, ?, ?, ?, ?)", row)

    def _drop_unused_frames(self) -> None:
        self._db.execute(
            "DELETE FROM frames WHERE id NOT IN "
            "(SELECT frame FROM answers UNION SELECT value FROM lesson, json_each(lesson.frames))"
        )

    def _make_room(self, lessons: Collection[str]) -> None:
        """Only a frame whose answers have all been learned may go."""
        self._drop_unused_frames()
        while self.nbytes() > self.most_bytes:
            answers, learned = self.answers(), self.learned(lessons)
            waiting = {one.frame for id, one in answers.items() if id not in learned}
            if not (free := [one.frame for one in answers.values() if one.frame not in waiting]):
                raise ConflictError(
                    "There is no room for more frames. Learn these answers, or take some back."
                )
            self._db.execute("DELETE FROM answers WHERE frame = ?", free[:1])
            self._drop_unused_frames()
            warn(f"{self.path}: is full, so the answers that were learned longest ago are dropped")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """One inside another is part of it."""
        with self._lock, self._named():
            if self._db.in_transaction:
                yield self._db
            else:
                with self._db:
                    self._db.execute("BEGIN")
                    yield self._db

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise InputError(f"{self.path}: {error}") from error
