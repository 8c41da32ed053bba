"""CSV files as spreadsheets save them, and workbooks."""

import csv
import io
import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from orthokeep.errors import InputError, listing
from orthokeep.io import times
from orthokeep.io.files import check_writable, read_data, replacing, sized

_DELIMITERS = ",;\t"
_TITLE_ROWS = 20  # the most that may stand above the header
_UNIT = re.compile(r"\s*[(\[](s|kg|kg/s)[)\]]$")  # after a column's name
_ANY_UNIT = re.compile(r"\s*[(\[]([^()\[\]]+)[)\]]$")
_WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# Thousands that are set apart beyond doubt: by a space or an apostrophe, twice, or before decimals.
_GROUPED = re.compile(
    r"(?![+-]?\d+[.,]\d+$)[+-]?[1-9]\d{0,2}(?P<mark>[.,'\u2019\s])\d{3}((?P=mark)\d{3})*"
    r"((?!(?P=mark))[.,]\d+)?"
)
_DATE_AS_A_NUMBER = re.compile(r"[45]\d{4}[.,]\d{5,10}")  # days since 1900
_MINUS = re.compile(r"(?:^|(?<=\d[eE]))\u2212(?=[.,]?\d)")  # a typesetter's, in a number
_AMOUNT = re.compile(r"([+-]?[\d.,][\d.,'\u2019\s]*(?:[eE][+-]?\d+)?)\s*([^\d\s.,:+-][^\d]*)")
_DAY = 86_400

Lines = Iterator[tuple[int, list[str]]]  # each with its number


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
    units: dict[str, str]  # of the columns that name one
    day_first: tuple[bool, ...] = (True, False)  # what its dates may be

    def error(self, row: Row, cause: str) -> InputError:
        return InputError(f"{self.path}: line {row.line}: {cause}")

    def text(self, row: Row, column: str) -> str:
        if not row.cells.get(column):
            raise self.error(row, f"{column} is empty")
        return row.cells[column]

    def amount(self, row: Row, column: str) -> tuple[float, str]:
        """With the unit that its cell gives, or else its column, or else none."""
        text, unit = _apart(self.text(row, column))
        return self._number(row, column, text), unit or self.units.get(column, "")

    def number(self, row: Row, column: str) -> float:
        return self._number(row, column, self.text(row, column))

    def _number(self, row: Row, column: str, text: str) -> float:
        if grouped := _GROUPED.fullmatch(text):
            return float(text.replace(grouped["mark"], "").replace(",", "."))
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text.replace(",", "."))):
            raise self.error(row, f"{column} is {text!r}, not a number")
        if _MAYBE_THOUSANDS.fullmatch(text) and text[-4] != self._decimal_mark:
            raise self.error(row, f"{column} is {text!r}, in which {text[-4]!r} may mark thousands")
        return float(text.replace(",", "."))

    def seconds(
        self, columns: Sequence[str], zone: tzinfo | None = None
    ) -> tuple[list[list[float]], bool]:
        """Each row's times, and whether they were dates or clock times, counted from 1970.

        `zone` is that of the times which name none.
        """
        texts = [self.text(row, column) for row in self.rows for column in columns]
        if all(map(_NUMBER.fullmatch, texts)):
            if serial := next(filter(_DATE_AS_A_NUMBER.fullmatch, texts), None):
                raise InputError(
                    f"{self.path}: {serial} may be seconds or a spreadsheet's date; format it as a "
                    "date, or round it to milliseconds"
                )
            numbers = [[self.number(row, column) for column in columns] for row in self.rows]
            tick = times.epoch_tick(min(map(min, numbers)))
            return [[one / (tick or 1) for one in row] for row in numbers], bool(tick)
        readings, errors = [], []
        for day_first in self.day_first:
            try:
                readings.append(self._dates(columns, day_first, zone))
            except InputError as error:
                errors.append(error)
        if not readings:
            raise errors[0]
        if readings[0] != readings[-1]:
            raise InputError(
                f"{self.path}: in dates like {texts[0]!r}, the day or the month may come first; "
                "write them as 2026-03-04"
            )
        flat = [time for row in readings[0] for time in row]
        if any(earlier - later > _DAY / 2 and earlier < _DAY for earlier, later in pairwise(flat)):
            raise InputError(
                f"{self.path}: its clock times may pass midnight; write their dates too"
            )
        return readings[0], True

    def own_zone(self, column: str, zone: tzinfo | None) -> tzinfo | None:
        """That which its times name, if they do."""
        for day_first in self.day_first:
            with suppress(ValueError):
                own = (times.parsed(row.cells[column], day_first, zone) for row in self.rows)
                if (first := next(own)).tzinfo:
                    return times.LoggedZone([first, *(one for one in own if one.tzinfo)])
        return None

    def _dates(
        self, columns: Sequence[str], day_first: bool, zone: tzinfo | None
    ) -> list[list[float]]:
        result, last = list[list[float]](), -math.inf
        for row in self.rows:
            result.append(own := list[float]())
            for column in columns:
                try:
                    when = times.parsed(row.cells[column], day_first, zone)
                except ValueError as error:
                    raise self.error(row, f"{column} is {row.cells[column]!r}, {error}") from error
                own.append(times.seconds_of(when, zone, own[-1] if own else last))
            last = own[0]
        return result

    @cached_property
    def _decimal_mark(self) -> str:
        """The one that other numbers show, or else the only one, or else the usual one."""
        cells = (_apart(text)[0] for row in self.rows for text in row.cells.values())
        numbers = [*filter(_NUMBER.fullmatch, cells)]
        sure = {m for t in numbers for m in ".," if m in t and not _MAYBE_THOUSANDS.fullmatch(t)}
        return sure.pop() if len(sure) == 1 else "," if self.delimiter == ";" else "."


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text) or _GROUPED.fullmatch(text))


def is_amount(text: str) -> bool:
    """A number, which a unit may follow."""
    return is_number(_apart(text)[0])


def _apart(text: str) -> tuple[str, str]:
    found = _AMOUNT.fullmatch(text)
    return (found[1].strip(), found[2].lower()) if found else (text, "")


def read_table(
    path: Path,
    required: Sequence[str],
    spelled: Callable[[str], str] = str,
    *,
    any_unit: bool = False,
) -> Table:
    """The header is the first row with the `required` names, in any letter case.

    Columns are given in lower case, unless `spelled` knows another way. A caller that asks for
    `any_unit` after their names has to heed the table's `units`.
    """

    def named(cell: str) -> tuple[str, str]:
        whole = cell.strip().lower()
        unit = (_ANY_UNIT if any_unit else _UNIT).search(whole)
        if not unit or (any_unit and spelled(whole) != whole):
            return spelled(whole), ""
        return spelled(whole[: unit.start()]), unit[1].strip()

    for delimiter, lines in _sheets(path) if path.suffix.lower() in _WORKBOOKS else _parsings(path):
        for line, cells in lines:
            names = [*map(named, cells)]
            if set(required) <= {name for name, _ in names}:
                below = [(number, [*map(_plain, own)]) for number, own in lines]
                return _table(path, names, below, delimiter)
            if line > _TITLE_ROWS:
                break
    raise InputError(f"{path}: found no header row with the columns {listing(required)}")


def _plain(cell: str) -> str:
    return _MINUS.sub("-", cell.strip()) if "\u2212" in cell else cell.strip()


def _parsings(path: Path) -> Iterator[tuple[str, Lines]]:
    def lines(delimiter: str) -> Lines:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            yield from ((reader.line_num, cells) for cells in reader)
        except csv.Error as error:
            raise InputError(f"{path}: line {reader.line_num}: {error}") from error

    text = read_data(path)
    return ((delimiter, lines(delimiter)) for delimiter in _DELIMITERS)


def _sheets(path: Path) -> Iterator[tuple[str, Lines]]:
    from python_calamine import CalamineError, CalamineWorkbook  # which orthokeep-edge lacks

    def text(cell: object) -> str:
        """A number gets an exponent, so that its point cannot be taken to mark thousands."""
        if isinstance(cell, float):
            return str(int(cell)) if cell.is_integer() else _with_an_exponent(repr(cell))
        return str(cell)

    try:
        with CalamineWorkbook.from_path(sized(path)) as book, warnings.catch_warnings():
            # We read no merged ranges, and its releases for Python 3.10 lack that argument.
            warnings.filterwarnings("ignore", "The default load_merged_cells", DeprecationWarning)
            sheets = [book.get_sheet_by_name(one).to_python(False) for one in book.sheet_names]
    except CalamineError as error:
        raise InputError(f"{path}: cannot be read as a workbook: {error}") from error
    return ((",", enumerate(([*map(text, row)] for row in rows), 1)) for rows in sheets)


def _with_an_exponent(number: str) -> str:
    return f"{number}e0" if _MAYBE_THOUSANDS.fullmatch(number) else number


def _table(
    path: Path, header: list[tuple[str, str]], lines: list[tuple[int, list[str]]], delimiter: str
) -> Table:
    names = [name for name, _ in header]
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
    return Table(path, columns, rows, delimiter, {name: unit for name, unit in header if unit})


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8-sig") as file,
    ):
        csv.writer(file).writerows([*map(_as_text, row)] for row in [header, *rows])


def appending(
    path: Path, header: Sequence[str], *, afresh: bool
) -> Callable[[Iterable[Sequence[object]]], None]:
    """Returns what adds rows at once. No table with another header is added to or replaced."""
    check_writable(path)
    first = ""
    with suppress(FileNotFoundError), path.open(encoding="utf-8-sig", errors="replace") as file:
        first = file.readline(1000).strip()
    if first not in ("", ",".join(header)):
        raise InputError(f"{path}: exists, and has other columns; choose another file")
    missing = [header] if afresh or not first else []

    def add(rows: Iterable[Sequence[object]]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w" if missing else "a", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([*map(_as_text, row)] for row in [*missing, *rows])
        missing.clear()

    return add


def _as_text(cell: object) -> object:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@")) else cell
