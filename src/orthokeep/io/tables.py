"""CSV files as spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from dateutil import parser as dates

from orthokeep.errors import InputError, listing
from orthokeep.io.files import read_text, replacing

_DELIMITERS = ",;\t"
_TITLE_ROWS = 20  # the most that may stand above the header
_UNIT = re.compile(r"\s*[(\[](s|kg|kg/s)[)\]]$")  # after a column's name
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Thousands that are set apart beyond doubt: by a space or an apostrophe, twice, or before decimals.
_GROUPED = re.compile(
    r"(?![+-]?\d+[.,]\d+$)[+-]?[1-9]\d{0,2}(?P<mark>[.,'\u2019\s])\d{3}((?P=mark)\d{3})*"
    r"((?!(?P=mark))[.,]\d+)?"
)
_YEAR_FIRST = re.compile(r"\d{4}")
_WITH_DOTS = re.compile(r"\d+\.\s?\d+\.")
_DATE_AS_A_NUMBER = re.compile(r"[45]\d{4}[.,]\d{5,10}")  # days since 1900
_DAY = 86_400
_NO_DATE = datetime(1970, 1, 1)


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: list[Row]
    delimiter: str

    def error(self, row: Row, cause: str) -> InputError:
        return InputError(f"{self.path}: line {row.line}: {cause}")

    def text(self, row: Row, column: str) -> str:
        if not row.cells.get(column):
            raise self.error(row, f"{column} is empty")
        return row.cells[column]

    def number(self, row: Row, column: str) -> float:
        text = self.text(row, column)
        if grouped := _GROUPED.fullmatch(text):
            return float(text.replace(grouped["mark"], "").replace(",", "."))
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text.replace(",", "."))):
            raise self.error(row, f"{column} is {text!r}, not a number")
        if _MAYBE_THOUSANDS.fullmatch(text) and text[-4] != self._decimal_mark:
            raise self.error(row, f"{column} is {text!r}, in which {text[-4]!r} may mark thousands")
        return float(text.replace(",", "."))

    def seconds(self, columns: Sequence[str]) -> tuple[list[list[float]], bool]:
        """Each row's times, and whether they were dates or clock times, counted from 1970."""
        texts = [self.text(row, column) for row in self.rows for column in columns]
        if all(map(_NUMBER.fullmatch, texts)):
            if serial := next(filter(_DATE_AS_A_NUMBER.fullmatch, texts), None):
                raise InputError(
                    f"{self.path}: {serial} may be seconds or a spreadsheet's date; format it as a "
                    "date, or round it to milliseconds"
                )
            return [[self.number(row, column) for column in columns] for row in self.rows], False
        readings, errors = [], []
        for day_first in (True, False):
            try:
                readings.append([[self._date(r, c, day_first) for c in columns] for r in self.rows])
            except InputError as error:
                errors.append(error)
        if not readings:
            raise errors[0]
        if readings[0] != readings[-1]:
            raise InputError(
                f"{self.path}: in dates like {texts[0]!r}, the day or the month may come first; "
                "write them as 2026-03-04"
            )
        times = [time for row in readings[0] for time in row]
        if any(earlier - later > _DAY / 2 and earlier < _DAY for earlier, later in pairwise(times)):
            raise InputError(
                f"{self.path}: its clock times may pass midnight; write their dates too"
            )
        return readings[0], True

    def _date(self, row: Row, column: str, day_first: bool) -> float:
        text = row.cells[column]
        day_first = bool(_WITH_DOTS.match(text) or day_first) and not _YEAR_FIRST.match(text)
        try:
            if _NUMBER.fullmatch(text):
                raise ValueError("a number among dates")
            when = dates.parse(text, default=_NO_DATE, dayfirst=day_first)
            # dateutil swaps day and month where the order that it was given is impossible.
            first = re.match(r"(\d{1,2})[/-]\d", text)
            if first and int(first[1]) != (when.day if day_first else when.month):
                raise ValueError("day and month are in another order than above")
        except (ValueError, OverflowError) as error:
            raise self.error(row, f"{column} is {text!r}, not seconds or a time") from error
        return when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp()

    @cached_property
    def _decimal_mark(self) -> str:
        """The one that other numbers show, or else the only one, or else the usual one."""
        numbers = [t for row in self.rows for t in row.cells.values() if _NUMBER.fullmatch(t)]
        sure = {m for t in numbers for m in ".," if m in t and not _MAYBE_THOUSANDS.fullmatch(t)}
        return sure.pop() if len(sure) == 1 else "," if self.delimiter == ";" else "."


def read_table(path: Path, required: Sequence[str], spelled: Callable[[str], str] = str) -> Table:
    """The header is the first row with the `required` names, in any letter case.

    Columns are given in lower case, unless `spelled` knows another way.
    """
    text = read_text(path)
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                names = [spelled(_UNIT.sub("", cell.strip()).lower()) for cell in cells]
                if set(required) <= set(names):
                    lines = [(reader.line_num, [c.strip() for c in cells]) for cells in reader]
                    return _table(path, names, lines, delimiter)
                if reader.line_num > _TITLE_ROWS:
                    break
        except csv.Error as error:
            raise InputError(f"{path}: line {reader.line_num}: {error}") from error
    raise InputError(f"{path}: found no header row with the columns {listing(required)}")


def _table(
    path: Path, names: list[str], lines: list[tuple[int, list[str]]], delimiter: str
) -> Table:
    columns = [name for name in names if name]
    if twice := [name for name in columns if columns.count(name) > 1]:
        raise InputError(f"{path}: has two columns named {twice[0]}")
    rows = []
    for line, cells in lines:
        if any(cell and not name for name, cell in zip(names + [""] * len(cells), cells)):  # noqa: B905
            raise InputError(f"{path}: line {line}: has more cells than the header has columns")
        if any(cells):
            rows.append(Row(line, dict(zip(names, cells, strict=False))))
    if not rows:
        raise InputError(f"{path}: has no rows below its header")
    return Table(path, columns, rows, delimiter)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8-sig") as file,
    ):
        csv.writer(file).writerows([*map(_as_text, row)] for row in [header, *rows])


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
