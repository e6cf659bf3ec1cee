"""Stretches in which the detectors worked but no particle could come: a laser that was out, or a blockage.

Either looks like clear water. It shows as a spacing far longer than those on both sides of it, or as a step
in the background that is undone before the next particle. Times are the front end's live frames.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import Instrument
from edge.contracts.intervals import Fault
from edge.pulses.front_end import Levels

Vector = NDArray[np.float64]
# Each with its live frame.
Probes = list[tuple[int, Levels]]

# The spacings on each side that give the usual one, those that will do, and the fewest of any use.
_NEIGHBOURS, _TRUSTED_NEIGHBOURS, _FEWEST_NEIGHBOURS = 32, 16, 3
# In usual spacings. Random arrivals leave the first about once in a million, and a step bears out the second.
_SILENT, _SILENT_AFTER_STEP = 18, 9
# Since the last cycle the water may have changed, so its rate is trusted less.
_SILENT_SINCE_LAST_RUN = 50
# Sparser water than this may simply have run out of particles.
_LONGEST_USUAL_S, _FEWEST_PER_INTERVAL = 5.0, 12
# Among pulses, the trigger may take this long to find that the background has stepped.
_STEP_DELAY_WIDTHS, _MOST_STEPS = 48, 4096
# Water that clears does so gradually, and its last pulses are as high and as wide as the earlier ones.
_REMEMBERED, _LAST = 256, 16
_FADED_SPACING, _FADED_HEIGHT, _FADED_WIDTH = 2.5, 0.4, 1.3


class Outage(NamedTuple):
    start: float
    end: float
    cause: Fault
    # Without a step, the water may really have been empty.
    is_certain: bool


class Outages:
    def __init__(self, instrument: Instrument) -> None:
        self._rate_hz, self._width = instrument.sample_rate_hz, instrument.pulse_samples or 0
        # What outlasts a run: whether the laser was out, and the spacing that the next run should expect.
        self.is_dark, self.is_blocked = False, False
        self.usual_s: float | None = None
        # A column for each recent particle: time, height and width. The first stands for the run's start.
        self._pulses = np.zeros((3, 1))
        self._decided, self._noise = 0, math.inf
        self._longest_usual = _LONGEST_USUAL_S * self._rate_hz
        self._steps: list[tuple[float, float]] = []
        self._found: list[Outage] = []

    def add_step(self, frame: int, size: float) -> None:
        """`size` is positive in the direction of the pulses."""
        self._steps.append((frame, size))
        del self._steps[1:-_MOST_STEPS]

    def add_particles(
        self, frames: Vector, heights: NDArray[np.float32], widths: NDArray[np.float32]
    ) -> None:
        self._pulses = np.hstack([self._pulses, [frames, heights, widths]])
        until = self._pulses.shape[1] - 1 - _NEIGHBOURS
        if until > self._decided:
            self._found += self._among(self._decided, until)
            self._steps = [step for step in self._steps if step[0] >= self._pulses[0, until] - self._width]
            dropped = max(until - _REMEMBERED, 0)
            self._pulses, self._decided = self._pulses[:, dropped:], until - dropped

    def between(self, start: float, end: float, probes: Probes, closed: bool) -> list[Outage]:
        """Those in this stretch, cut to fit it. Once it is closed, nothing before its end is asked again."""
        last = self._pulses.shape[1] - 1
        self._longest_usual = max(self._longest_usual, (end - start) / _FEWEST_PER_INTERVAL)
        ongoing = self._within_spacing(last, end)
        found = self._explained([*self._found, *self._among(self._decided, last), *ongoing], probes)
        if closed:
            self._found = []
            causes = [each.cause for each in found if each.end == end]
            noises = [levels.trigger_noise for frame, levels in probes if frame < self._pulses[0, -1]]
            self._noise = min(noises, default=self._noise)
            self.is_dark, self.is_blocked = Fault.LASER_DECAY in causes, Fault.BLOCKAGE in causes
            if last >= _TRUSTED_NEIGHBOURS:
                self.usual_s = None if self._has_faded(last) else self._usual(last) / self._rate_hz
        return [each._replace(start=max(each.start, start)) for each in found if each.end > start]

    def _explained(self, found: list[Outage], probes: Probes) -> list[Outage]:
        """Pulses also cease when a crowd or noise lifts the threshold. What may be a crowd is left live."""
        explained = []
        for outage in found:
            within = [levels for frame, levels in probes if outage.start <= frame <= outage.end]
            before = min(
                [self._noise, *(levels.trigger_noise for frame, levels in probes if frame < outage.start)]
            )
            if all(levels.skewness is None for levels in within):
                is_noisy = any(each.trigger_noise > 2 * before for each in within)
                explained.append(outage._replace(cause=Fault.NOISE) if is_noisy else outage)
        return explained

    def _among(self, first: int, until: int) -> list[Outage]:
        """In the spacings that follow these particles. Their neighbours' span rules most out at once."""
        times = self._pulses[0]
        spacings = np.diff(times[first : until + 1])
        rows = np.flatnonzero(spacings > _SILENT_AFTER_STEP * self._width)
        spacings, rows = spacings[rows], rows + first
        before = times[rows] - times.take(rows - _NEIGHBOURS, mode="clip")
        after = times.take(rows + 1 + _NEIGHBOURS, mode="clip") - times[rows + 1]
        mean_before = before / np.clip(rows, 1, _NEIGHBOURS)
        mean_after = after / np.clip(len(times) - 2 - rows, 1, _NEIGHBOURS)
        is_long = spacings > _SILENT_AFTER_STEP * np.minimum(mean_before, mean_after)
        stepped = np.searchsorted(times, [frame + self._width for frame, _ in self._steps], "right") - 1
        suspects = {*rows[is_long].tolist(), *stepped[(first <= stepped) & (stepped < until)].tolist()}
        return [each for row in sorted(suspects) for each in self._within_spacing(row, times[row + 1])]

    def _within_spacing(self, row: int, end: float) -> list[Outage]:
        start, is_open = self._pulses[0, row], row == self._pulses.shape[1] - 1
        if is_open and not row and (self.is_dark or self.is_blocked):
            return [Outage(start, end, Fault.LASER_DECAY if self.is_dark else Fault.BLOCKAGE, self.is_dark)]
        latest = end + _STEP_DELAY_WIDTHS * self._width
        steps, usual = (
            [step for step in self._steps if start - self._width <= step[0] <= latest],
            self._usual(row),
        )
        if steps and steps[0][0] - start < _SILENT_AFTER_STEP * usual < end - steps[0][0]:
            return [Outage(steps[0][0], end, _cause(steps[0][1]), True)]
        is_sparse = is_open and usual > self._longest_usual
        if end - start > _SILENT * usual and not is_sparse and not self._has_faded(row):
            return [Outage(start + usual, end, Fault.BLOCKAGE, False)]
        # The light came back about a spacing before the first particle that it showed.
        return [
            each._replace(end=until)
            for each in _undone(steps)
            if (until := each.end if each.end < end else end - usual) > each.start
        ]

    def _usual(self, row: int) -> float:
        """The mean spacing beside the one after this particle, on its sparser side, from their medians."""
        times = self._pulses[0]
        sides = [np.diff(times[max(row - _NEIGHBOURS, 0) : row + 1]), np.diff(times[row + 1 :][:_NEIGHBOURS])]
        if (count := max(map(len, sides))) >= _FEWEST_NEIGHBOURS:
            median = max(*(float(np.median(side)) for side in sides if len(side)), self._width)
            # The median of a few may be far too short.
            return median / math.log(2) * max(_TRUSTED_NEIGHBOURS / count, 1)
        return self.usual_s * self._rate_hz * _SILENT_SINCE_LAST_RUN / _SILENT if self.usual_s else math.inf

    def _has_faded(self, row: int) -> bool:
        pulses = self._pulses[:, max(row - _REMEMBERED, 1) : row + 1]
        if pulses.shape[1] < 3 * _LAST:
            return False
        earlier, last = pulses[:, :-_LAST], pulses[:, -_LAST:]
        height, width = np.median(last[1:], axis=1) / np.median(earlier[1:], axis=1)
        is_sparser = np.diff(last[0]).mean() > _FADED_SPACING * np.diff(earlier[0]).mean()
        return bool(is_sparser and height > _FADED_HEIGHT and width < _FADED_WIDTH)


def _cause(step: float) -> Fault:
    """A laser takes its stray light with it. What lodges in the beam or a pore is like a lasting particle."""
    return Fault.LASER_DECAY if step < 0 else Fault.BLOCKAGE


def _undone(steps: list[tuple[float, float]]) -> list[Outage]:
    """From each step to the one that brings the background back."""
    found, first, level = [], None, 0.0
    for frame, size in steps:
        first, level = first or (frame, size), level + size
        if abs(level) < abs(first[1]) / 2:
            found.append(Outage(first[0], max(frame, first[0]), _cause(first[1]), True))
            first, level = None, 0.0
    return found
