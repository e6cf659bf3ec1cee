"""Placing times and values in a panel, whose width and height each run from 0 to 100."""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from matplotlib import dates
from matplotlib.ticker import MaxNLocator

from edge.contracts.intervals import Interval

Tick = tuple[float, str]

# Narrower than this, a gap would not show, and a flag is widened to it.
HAIRLINE = 0.15
_MOST_DECADES = 5
_HEADROOM = 1.06


def short_figure(value: float) -> str:
    for factor, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= factor:
            return f"{value / factor:.4g}{suffix}"
    return f"{value:.4g}"


class ValueAxis:
    """It takes in all the values, and zero unless it is logarithmic or `tight`."""

    def __init__(self, values: Iterable[float | None], log: bool = False, tight: bool = False) -> None:
        known = [value for value in values if value is not None and math.isfinite(value)]
        self._log = log and any(value > 0 for value in known)
        if self._log:
            powers = [math.log10(value) for value in known if value > 0]
            self._high: float = math.floor(max(powers)) + 1
            self._low: float = max(math.floor(min(powers)), self._high - _MOST_DECADES)
            marks = [10.0**power for power in range(int(self._low), int(self._high) + 1)]
        else:
            known += [] if tight and known else [0.0]
            low, high = min(known), max(known)
            # A percentage that is full needs no room above it.
            headroom = 1 if math.isclose(high, 100, rel_tol=1e-2) and high <= 100 else _HEADROOM
            high = low + (headroom * (high - low) or abs(low) or 1)
            marks = list(map(float, MaxNLocator(3, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)))
            self._low, self._high = marks[0], marks[-1]
        self.ticks: list[Tick] = [(self.place(mark), short_figure(mark)) for mark in marks]

    def place(self, value: float) -> float:
        """From the top."""
        if self._log:
            value = math.log10(value) if value > 0 else self._low
        return round(min(max(100 * (self._high - value) / (self._high - self._low), 0), 100), 2)


class TimeAxis:
    """Where each interval lies. One is drawn up to the next if under `step_s` lies between them."""

    def __init__(self, intervals: Sequence[Interval], step_s: float) -> None:
        first, last = intervals[0].start_utc, max(one.end_utc for one in intervals)
        self.start_s, self.end_s = first.timestamp(), max(last.timestamp(), first.timestamp() + 1)
        self.spans = [(self.place(one.start_utc), self.place(one.end_utc)) for one in intervals]
        self.gaps: list[tuple[float, float]] = []
        joining, reached = max(HAIRLINE, 100 * step_s / (self.end_s - self.start_s)), 0.0
        for index, (start, end) in enumerate(list(self.spans)):
            if start - reached >= joining:
                self.gaps.append((reached, start))
            # A new time anchor makes neighbours overlap by a little.
            elif index and start - reached > -HAIRLINE:
                before = self.spans[index - 1][0]
                self.spans[index - 1] = before, max(start, before)
            reached = max(reached, end)
        self.ticks = self._ticks(first, datetime.fromtimestamp(self.end_s, UTC))

    def place(self, moment: datetime) -> float:
        share = (moment.timestamp() - self.start_s) / (self.end_s - self.start_s)
        return round(100 * min(max(share, 0), 1), 3)

    def _ticks(self, first: datetime, last: datetime) -> list[Tick]:
        locator = dates.AutoDateLocator(UTC, minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
        marks = dates.num2date(locator.tick_values(first, last), UTC)  # type: ignore[no-untyped-call]
        clock = "%H:%M:%S" if any(mark.second for mark in marks) else "%H:%M"
        day = "%b %Y" if (last - first).days > 366 else "%d %b"
        return [
            (self.place(mark), mark.strftime(clock if mark.hour or mark.minute or mark.second else day))
            for mark in marks
            if first <= mark <= last and not mark.microsecond
        ]

    def steps(self, values: Sequence[float | None], axis: ValueAxis) -> str:
        """An SVG path, broken at each gap and unknown value."""
        path, reached = [], None
        for (start, end), value in zip(self.spans, values, strict=True):
            if value is not None:
                path.append(f"{'L' if start == reached else 'M'}{start} {axis.place(value)}H{end}")
            reached = None if value is None else end
        return "".join(path)

    def band(self, lows: Sequence[float | None], highs: Sequence[float | None], axis: ValueAxis) -> str:
        return "".join(
            f"M{start} {axis.place(low)}H{end}V{axis.place(high)}H{start}Z"
            for (start, end), low, high in zip(self.spans, lows, highs, strict=True)
            if low is not None and high is not None
        )

    def where(self, chosen: Iterable[bool]) -> str:
        return columns(span for span, is_chosen in zip(self.spans, chosen, strict=True) if is_chosen)


def columns(spans: Iterable[tuple[float, float]]) -> str:
    """An SVG path of the panel's whole height over each span."""
    return "".join(
        f"M{min(start, 100 - HAIRLINE)} 0H{max(end, start + HAIRLINE):.3f}V100H{min(start, 100 - HAIRLINE)}Z"
        for start, end in spans
    )
