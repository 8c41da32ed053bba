"""From a run's seconds to the plant's clock."""

import re
from datetime import datetime, timezone, tzinfo
from typing import NamedTuple

from orthokeep.errors import InputError


class Clock(NamedTuple):
    origin: float | None = None  # the seconds since 1970 at which the run's are zero, if known
    zone: tzinfo | None = None  # None for times that name none

    def at(self, time: float) -> datetime:
        when = datetime.fromtimestamp((self.origin or 0) + time, self.zone or timezone.utc)
        return when if self.zone else when.replace(tzinfo=None)

    def seconds_at(self, when: datetime | float) -> float:
        """A time that names no zone is in the clock's."""
        if not isinstance(when, datetime):
            return when
        if self.origin is None:
            raise InputError("its start is a date, but the readings count in seconds")
        return (
            when.replace(tzinfo=when.tzinfo or self.zone or timezone.utc).timestamp() - self.origin
        )

    def stamp(self, time: float) -> str:
        """For a table."""
        return "" if self.origin is None else self.at(time).isoformat(" ", "seconds")

    def short(self, time: float) -> str:
        return f"{time:.0f} s" if self.origin is None else f"{self.at(time):%H:%M:%S}"

    def in_text(self, text: str) -> str:
        """A node knows only seconds, and writes a span as "from 60 to 90 s"."""
        spans = r"from (\d{1,11}(?:\.\d+)?) to (\d{1,11}(?:\.\d+)?) s\b"
        return re.sub(
            spans, lambda m: f"from {self.short(float(m[1]))} to {self.short(float(m[2]))}", text
        )

    def span(self, start: float, end: float) -> str:
        first, last = self.at(start), self.at(end)
        if self.origin is None or first.year == 1970:
            return f"{self.short(start)} to {self.short(end)}"
        day = "" if last.date() == first.date() else f"{last.day} {last:%B}, "
        return f"{first.day} {first:%B %Y, %H:%M} to {day}{last:%H:%M %Z}".strip()
