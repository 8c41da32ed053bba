"""Dates and clock times, as people and historians write them."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone, tzinfo
from functools import lru_cache

from dateutil import parser as dates

_NO_DATE = datetime(1970, 1, 1)
_YEAR_FIRST = re.compile(r"\d{4}")
_WITH_DOTS = re.compile(r"\d+\.\s?\d+\.")
_EPOCH_SECONDS = 1e9, 1e10  # from the year 2001 on
# Hours from UTC, of those that mean one thing. CST, IST and BST do not.
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_ZONES |= {"MEZ": 1, "MESZ": 2, "JST": 9, "EST": -5, "EDT": -4, "MDT": -6, "PDT": -7}


def epoch_tick(number: float) -> float | None:
    """How many make a second, if it is a time since 1970 in seconds, or in ms, µs or ns."""
    low, high = _EPOCH_SECONDS
    return next((tick for tick in (1, 1e3, 1e6, 1e9) if low <= number / tick < high), None)


def parsed(text: str, day_first: bool, zone: tzinfo | None) -> datetime:
    """`zone` only settles what an abbreviation means. A `ValueError` says what it is not."""
    try:
        when, name = _parsed(text, day_first)
    except (ValueError, OverflowError) as error:
        raise ValueError("not seconds or a time") from error
    if not name:
        return when
    for fold in (0, 1) if zone else ():
        if (local := when.replace(tzinfo=zone, fold=fold)).tzname() == name:
            return local
    if name not in _ZONES:
        raise ValueError(f"in which {name} may be several time zones; give it as +01:00")
    return when.replace(tzinfo=timezone(timedelta(hours=_ZONES[name]), name))


def seconds_of(when: datetime, zone: tzinfo | None, last: float) -> float:
    """A local time that comes twice in autumn is the first that is not before `last`."""
    if when.tzinfo:
        return when.timestamp()
    first, second = (when.replace(tzinfo=zone or timezone.utc, fold=n).timestamp() for n in (0, 1))
    return second if first < last <= second else first


@lru_cache(1024)
def _parsed(text: str, day_first: bool) -> tuple[datetime, str | None]:
    """And the abbreviation of its zone, if it has one and no offset."""
    names: list[str | None] = [None]

    def zone_of(name: str | None, offset: int | None) -> tzinfo | None:
        names.append(name if offset is None else None)
        return None if offset is None else timezone(timedelta(seconds=offset))

    if re.fullmatch(r"[\d.,+-]*\d", text) and len(re.findall(r"[.,-]", text)) < 2:
        raise ValueError("a number among dates")
    day_first = bool(_WITH_DOTS.match(text) or day_first) and not _YEAR_FIRST.match(text)
    when = dates.parse(text, default=_NO_DATE, dayfirst=day_first, tzinfos=zone_of)
    # dateutil swaps day and month where the order that it was given is impossible.
    first = re.match(r"(\d{1,2})[/ -]\d{1,2}[/ -]\d|(\d{1,2})[/-]\d", text)
    if first and int(first[1] or first[2]) != (when.day if day_first else when.month):
        raise ValueError("day and month are in another order than above")
    return when, names[-1]


class LoggedZone(tzinfo):
    """The time zone that some times show by their offsets, with its changes of daylight saving."""

    def __init__(self, times: Iterable[datetime]) -> None:
        self._starts, self._zones = list[float](), list[timezone]()
        for when in sorted(times):
            zone = timezone(when.utcoffset() or timedelta(), when.tzname() or "")
            if [zone] != self._zones[-1:]:
                self._starts.append(when.timestamp())
                self._zones.append(zone)

    def utcoffset(self, when: datetime | None) -> timedelta:
        return self._zone_of(when).utcoffset(None)

    def tzname(self, when: datetime | None) -> str:
        return self._zone_of(when).tzname(None)

    def dst(self, when: datetime | None) -> None:
        return None

    def fromutc(self, when: datetime) -> datetime:
        offset = self._at(when.replace(tzinfo=timezone.utc).timestamp()).utcoffset(None)
        return (when + offset).replace(fold=int((when + offset).utcoffset() != offset))

    def _at(self, seconds: float) -> timezone:
        return self._zones[max(bisect_right(self._starts, seconds) - 1, 0)]

    def _zone_of(self, when: datetime | None) -> timezone:
        if when is None:
            return self._zones[0]
        guesses = [(zone, self._at(when.replace(tzinfo=zone).timestamp())) for zone in self._zones]
        fitting = [zone for zone, then in guesses if zone == then] or [guesses[0][1]]
        return fitting[-when.fold]
