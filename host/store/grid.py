"""The hours or days on which every node's figures lie. Days may be those of a time zone."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple, cast, get_args
from zoneinfo import ZoneInfo, available_timezones

from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import Period
from edge.records.clock import utc_from_microseconds, utc_in_microseconds
from edge.records.intervals import HOUR_US

_OFFSET = re.compile(r"(?:utc|gmt)?\s*([+-])(0?\d|1[0-4])(?::?([0-5]\d))?")


class Step(NamedTuple):
    """[start, end) in microseconds of UTC."""

    start_us: int
    end_us: int


@dataclass(frozen=True)
class Grid:
    period: Period
    # Of days. One on which the clocks change is longer or shorter. Hours are those of UTC in any zone.
    zone: tzinfo = timezone.utc

    def step_at(self, moment_us: int) -> Step:
        if self.period == "hour":
            return Step(start_us := moment_us - moment_us % HOUR_US, start_us + HOUR_US)
        day = self.date_at(moment_us)
        # Where clocks go back across midnight, the old date returns after the new day has begun.
        while (step := _day(day, self.zone)).end_us <= moment_us:
            day += timedelta(days=1)
        return step

    def splits_hour(self, moment_us: int) -> bool:
        """As midnight does in a zone that is half an hour off."""
        start_us = moment_us - moment_us % HOUR_US
        return self.step_at(start_us).end_us < start_us + HOUR_US

    def date_at(self, moment_us: int) -> date:
        return utc_from_microseconds(moment_us).astimezone(self.zone).date()


@lru_cache(maxsize=4096)
def _day(day: date, zone: tzinfo) -> Step:
    """A midnight that the clocks skip comes out as the moment of the change."""
    ends = (datetime.combine(day + timedelta(days=later), time(), zone) for later in (0, 1))
    return Step(*map(utc_in_microseconds, ends))


def grid_of(per: str, zone: tzinfo = timezone.utc) -> Grid | None:
    """None for intervals as they were recorded."""
    if per != "interval" and per not in get_args(Period):
        raise PolarpulseError(
            f"intervals come per interval, {' or '.join(get_args(Period))}, not per '{per}'"
        )
    return None if per == "interval" else Grid(cast(Period, per), zone)


def zone_named(name: str | None) -> tzinfo:
    """An IANA name in any case, or an offset that holds all year."""
    if (folded := (name or "utc").strip().lower()) == "utc":
        return timezone.utc
    if offset := _OFFSET.fullmatch(folded):
        sign, hours, minutes = offset.groups("0")
        return timezone(int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes)))
    known = {each.lower(): each for each in available_timezones()}
    if found := known.get(folded.replace(" ", "_")):
        return ZoneInfo(found)
    close = [each for each in sorted(known) if each.endswith(f"/{folded}")] or get_close_matches(
        folded, known
    )
    hint = f"did you mean {known[close[0]]}?" if close else "write it as Europe/Berlin or +02:00"
    raise PolarpulseError(f"'{name}' is not a time zone; {hint}")
