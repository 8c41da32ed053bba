"""What outlasts a kill: the answers, their frames, and a lesson that awaits its decision."""

import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from threading import RLock
from typing import NamedTuple, TypedDict

from orthokeep.errors import InputError, warn
from orthokeep.page.errors import ConflictError
from orthokeep.page.frames import KeptFrame
from orthokeep.vision.discovery.answers import Answer

VERSION = 2
SET_ASIDE = "set aside"  # in place of a lesson

# Each leads to the next version.
_MIGRATIONS = [
    """
    CREATE TABLE frames (id TEXT PRIMARY KEY, name TEXT, width INT, height INT, jpeg BLOB);
    CREATE TABLE answers (
        id INTEGER PRIMARY KEY AUTOINCREMENT, frame TEXT, box TEXT, name TEXT, is_right INT,
        lesson TEXT  -- the id of the entry in the model's history that has learned it
    );
    CREATE TABLE lesson (content TEXT, frames TEXT);
    """,
    """
    ALTER TABLE answers ADD COLUMN author TEXT;
    CREATE TABLE decisions (id INTEGER PRIMARY KEY, time TEXT, kind TEXT, text TEXT, author TEXT);
    """,
]


class Stored(NamedTuple):
    answer: Answer
    lesson: str | None
    author: str | None  # a browser


class Decision(TypedDict):
    """On a lesson. The model's own history has no trace of one that was discarded or undone."""

    id: int
    time: str
    kind: str  # accepted, discarded or undone
    text: str
    author: str | None


class Store:
    """One SQLite file, whose frames take at most `most_bytes`."""

    def __init__(self, path: Path, most_bytes: float) -> None:
        self.path, self.most_bytes, self._lock = path, most_bytes, RLock()
        path.parent.mkdir(exist_ok=True)
        with self._named():
            self._db = sqlite3.connect(path, check_same_thread=False)
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            for number, steps in enumerate(_MIGRATIONS[version:], version + 1):
                self._db.executescript(f"BEGIN; {steps} PRAGMA user_version = {number}; COMMIT;")
        if version > VERSION:
            raise InputError(
                f"{path}: has format version {version}, and this orthokeep reads up to version "
                f"{VERSION}; upgrade orthokeep"
            )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def stored(self) -> dict[int, Stored]:
        """By id, the oldest first."""
        with self._transaction() as db:
            return {
                id: Stored(Answer(frame, tuple(json.loads(box)), name, bool(right)), *rest)
                for id, frame, box, name, right, *rest in db.execute(
                    "SELECT * FROM answers ORDER BY id"
                )
            }

    def answers(self, lessons: Collection[str]) -> dict[int, Answer]:
        """Those that count: they wait, or one of these lessons has learned them.

        The others are set aside, as are therefore those of a lesson that was undone.
        """
        rows = self.stored().items()
        return {id: one.answer for id, one in rows if one.lesson is None or one.lesson in lessons}

    def mark(self, ids: Iterable[int], lesson: str | None) -> None:
        with self._transaction() as db:
            db.executemany("UPDATE answers SET lesson = ? WHERE id = ?", [(lesson, n) for n in ids])

    def add(
        self,
        answer: Answer,
        frame: KeptFrame,
        replaces: int | None,
        lessons: Collection[str],
        author: str | None = None,
    ) -> int:
        """Returns its id. Giving it twice is harmless, and contradicting another is refused."""
        with self._transaction() as db:
            others = self.answers(lessons)
            if replaces is not None and not others.pop(replaces, None):
                raise ConflictError("That answer has been changed or taken back meanwhile.")
            same = {id: one.answer for id, one in self.stored().items() if one.answer.is_on(answer)}
            for id, other in same.items():
                if id not in others:
                    continue
                if other.contradicts(answer):
                    said = other.in_words()
                    raise ConflictError(
                        f"An earlier answer says that this is {said}. To change it, take that back."
                    )
                if other.name == answer.name:
                    self.withdraw([replaces])
                    return id
            outdated = (
                id
                for id, other in same.items()
                if id not in others and (other.name == answer.name or other.contradicts(answer))
            )
            self.withdraw({*outdated, replaces})
            self._put(frame)
            row = answer.frame, json.dumps(answer.box), answer.name, answer.right, author
            added = db.execute(
                "INSERT INTO answers VALUES (NULL, ?, ?, ?, ?, NULL, ?)", row
            ).lastrowid
            self._make_room()
            return added or 0

    def withdraw(self, ids: Iterable[int | None]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM answers WHERE id = ?", [[id] for id in ids])
            self._drop_unused_frames()

    def decide(self, kind: str, text: str, author: str | None) -> None:
        row = datetime.now(timezone.utc).isoformat(timespec="seconds"), kind, text, author
        with self._transaction() as db:
            db.execute("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?)", row)

    def decisions(self, most: int) -> list[Decision]:
        """The last, the oldest first."""
        with self._transaction() as db:
            rows = db.execute("SELECT * FROM decisions ORDER BY id DESC LIMIT ?", [most]).fetchall()
        return [Decision(id=a, time=b, kind=c, text=d, author=e) for a, b, c, d, e in rows[::-1]]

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

    def _make_room(self) -> None:
        """Only a frame whose answers have all been learned or set aside may go."""
        self._drop_unused_frames()
        while self.nbytes() > self.most_bytes:
            frames = [(one.answer.frame, one.lesson) for one in self.stored().values()]
            waiting = {frame for frame, lesson in frames if lesson is None}
            if not (free := [frame for frame, _ in frames if frame not in waiting]):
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
