"""Whether frames come at the stated rate, by the monotonic clock."""

import statistics
from collections import deque
from collections.abc import Iterator

from edge.acquire.source import RateNotice

SPAN_S = 2.0
# Far beyond a crystal's error, and half the step from 192 to 200 kS/s.
TOLERANCE = 0.02
# A stall or a burst spoils a span or two, whereas a clock gives the same rate in nearly all.
_SPANS, _AGREEING = 7, 5
# Of the error: the larger it is, the less closely it needs to be known.
_SCATTER = 0.25
# No mistaken setting is so far out, but a replay is.
_REPLAY_SPEED = 20


class RateCheck:
    def __init__(self, name: str, rate_hz: float) -> None:
        self._name, self._rate_hz = name, rate_hz
        self._speeds: deque[float] = deque(maxlen=_SPANS)
        self._frames, self._elapsed_s = 0, 0.0
        self._reported = 1.0
        # None until the rate has been steady.
        self.measured_hz: float | None = None

    def add(self, frames: int, elapsed_s: float) -> Iterator[RateNotice]:
        """So many frames came in this time. Yields a notice if the rate is newly wrong, or right again."""
        self._frames, self._elapsed_s = self._frames + frames, self._elapsed_s + elapsed_s
        if self._elapsed_s < SPAN_S:
            return
        self._speeds.append(self._frames / self._elapsed_s / self._rate_hz)
        self._frames, self._elapsed_s = 0, 0.0
        speed = statistics.median(self._speeds)
        scatter = max(TOLERANCE / 2, _SCATTER * min(abs(speed - 1), speed))
        if sum(abs(each - speed) <= scatter for each in self._speeds) < _AGREEING or speed > _REPLAY_SPEED:
            return
        self.measured_hz = speed * self._rate_hz
        # A rate at the edge of the tolerance must not come and go.
        is_right = abs(speed - 1) <= (TOLERANCE if self._reported == 1 else TOLERANCE / 2)
        if is_right and self._reported != 1:
            self._reported = 1.0
            yield RateNotice("rate", f"{self._name}: keeps its rate again", 1.0)
        elif not is_right and abs(speed - self._reported) > scatter:
            self._reported = speed
            found = f"delivers {self.measured_hz:,.0f} samples/s by the clock, not {self._rate_hz:,.0f}"
            yield RateNotice("rate", f"{self._name}: {found}", speed)
