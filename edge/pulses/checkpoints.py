"""The frames at which a scan stops to probe the signal, or to end a reporting interval.

They depend only on the signal, so a replay gives the same intervals whatever its blocks and speed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from edge.pulses.front_end import FrontEnd, Levels, Totals

PROBES_PER_INTERVAL = 12
LONGEST_BETWEEN_PROBES_S = 10.0
# In pulse widths: how soon to look again when the trigger is warming up, or has just come out of a gap.
PROBE_RETRY_WIDTHS = 32
# A gap of more intervals than this is recorded as fewer and longer ones.
MOST_INTERVALS_IN_A_GAP = 1000
NEVER = 1 << 62
_SPECTRUM_EVERY, _SOME_LINES = 3, 0.2


class Probe(NamedTuple):
    levels: Levels
    live_frame: int
    # Some of them may come in a later batch.
    pulses_before: int


class IntervalEnd(NamedTuple):
    """It follows the interval's last batch."""

    frame: int
    totals: Totals


class Checkpoints:
    def __init__(self, front_end: FrontEnd, length_s: float) -> None:
        """An interval of infinite length is not probed, and ends only with the source or on request."""
        self._front_end, instrument = front_end, front_end.instrument
        self._retry = math.ceil(PROBE_RETRY_WIDTHS * (instrument.pulse_samples or 1))
        between_s = min(length_s / PROBES_PER_INTERVAL, LONGEST_BETWEEN_PROBES_S)
        self._between_probes = max(round(between_s * instrument.sample_rate_hz), self._retry)
        self._length = max(1, round(min(length_s * instrument.sample_rate_hz, NEVER)))
        self._start, self._end = 0, self._length
        self._next_probe = self._retry if length_s < math.inf else NEVER
        self.next_frame = min(self._end, self._next_probe)
        # Of the open interval.
        self._levels: list[Levels] = []

    def before(self, frame: int) -> Iterator[Probe | IntervalEnd]:
        """Pass those that lie before this frame."""
        if self._next_probe < frame:
            probes = self._probe()
            self._next_probe = self._front_end.position + (self._between_probes if probes else self._retry)
            yield from probes
        stride = 1 + (frame - self._end) // self._length // MOST_INTERVALS_IN_A_GAP
        while (end := self._end) < frame:
            self._end += self._length * max(min(stride, (frame - 1 - end) // self._length), 1)
            yield from self.end_interval(end)
        self.next_frame = min(self._end, self._next_probe)

    def end_interval(self, frame: int) -> Iterator[Probe | IntervalEnd]:
        self._front_end.flush()
        yield from self.probe_if_few()
        if frame > self._start:
            self._start, self._levels = frame, []
        yield IntervalEnd(frame, self._front_end.totals())

    def probe_if_few(self) -> list[Probe]:
        """A short interval needs a probe, and a second if its only one found a crowd."""
        crowded = sum(levels.skewness is not None for levels in self._levels)
        is_needed = len(self._levels) == crowded <= 1 and self._front_end.position > self._start
        return self._probe() if is_needed and self._length < NEVER else []

    def _probe(self) -> list[Probe]:
        """One, or none if the trigger is not ready."""
        # A spectrum costs more than the rest of a probe, so it waits its turn unless the last one had lines.
        is_due = len(self._levels) % _SPECTRUM_EVERY == 0 or self._levels[-1].tonal_share > _SOME_LINES
        if (levels := self._front_end.probe(with_spectrum=is_due)) is None:
            return []
        self._levels.append(levels)
        return [Probe(levels, self._front_end.totals().live, self._front_end.found)]
