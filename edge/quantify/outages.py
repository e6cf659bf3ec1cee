"""Outage detection by a waiting-time test on Poisson arrivals, and by steps in the baseline.

In an outage the detectors work but no particle can come, as the laser is out or the flow is blocked. That
looks like clear water. It shows as a spacing far longer than those on both sides of it, or as a step in the
baseline that is undone before the next particle. Times are the front end's live frames.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import Instrument
from edge.contracts.intervals import QcFlag
from edge.pulses.front_end import Levels

Vector = NDArray[np.float64]
# Each with its live frame.
Probes = list[tuple[int, Levels]]

# The spacings on each side that give the usual one, those that will do, and the fewest of any use.
_NEIGHBOURS, _TRUSTED_NEIGHBOURS, _FEWEST_NEIGHBOURS = 32, 16, 3
# In usual spacings. Random arrivals leave the first about once in a million, and a step confirms the second.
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
# Under a light that fades slowly they are like those just before, but not like the run's first.
_FAR_DIMMER = 0.15
_COLLAPSE, _EMPTY_MEMORY_S = 200, 6 * 3600


class Outage(NamedTuple):
    start: float
    end: float
    cause: QcFlag
    # Without a step, the water may really have been empty.
    is_certain: bool


class Outages:
    def __init__(self, instrument: Instrument) -> None:
        self._rate_hz, self._width = instrument.sample_rate_hz, instrument.pulse_samples or 0
        # What outlasts a run: whether the laser was out, and the spacing that the next run should expect.
        self.is_dark, self.is_blocked = False, False
        self.usual_s: float | None = None
        # A column for each recent particle, and first the run's start: time, height over threshold, width.
        self._pulses = np.zeros((3, 1))
        self._decided, self._noise = 0, math.inf
        self._empty_at, self._first_height = -math.inf, 0.0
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
        """Those in this stretch, clipped to it. Once it is closed, nothing before its end is asked again."""
        last = self._pulses.shape[1] - 1
        self._longest_usual = max(self._longest_usual, (end - start) / _FEWEST_PER_INTERVAL)
        ongoing = self._within_spacing(last, end)
        found = self._explained([*self._found, *self._among(self._decided, last), *ongoing], probes)
        if closed:
            self._found = []
            count = np.count_nonzero(self._pulses[0] > start)
            if not found and count < min(_FEWEST_PER_INTERVAL, (end - start) / self._rate_hz / 2):
                self._empty_at = end
            causes = [each.cause for each in found if each.end == end]
            noises = [levels.trigger_noise for frame, levels in probes if frame < self._pulses[0, -1]]
            self._noise = min(noises, default=self._noise)
            self.is_dark, self.is_blocked = QcFlag.LASER_DECAY in causes, QcFlag.BLOCKAGE in causes
            if last >= _TRUSTED_NEIGHBOURS:
                self._first_height = self._first_height or float(np.median(self._pulses[1, 1:]))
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
                explained.append(outage._replace(cause=QcFlag.NOISE) if is_noisy else outage)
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
        shortest = np.minimum(np.minimum(mean_before, mean_after), (self.usual_s or math.inf) * self._rate_hz)
        is_long = spacings > _SILENT_AFTER_STEP * shortest
        stepped = np.searchsorted(times, [frame + self._width for frame, _ in self._steps], "right") - 1
        suspects = {*rows[is_long].tolist(), *stepped[(first <= stepped) & (stepped < until)].tolist()}
        return [each for row in sorted(suspects) for each in self._within_spacing(row, times[row + 1])]

    def _within_spacing(self, row: int, end: float) -> list[Outage]:
        start, is_open = self._pulses[0, row], row == self._pulses.shape[1] - 1
        if is_open and not row and (self.is_dark or self.is_blocked):
            return [Outage(start, end, QcFlag.LASER_DECAY if self.is_dark else QcFlag.BLOCKAGE, self.is_dark)]
        latest = end + _STEP_DELAY_WIDTHS * self._width
        steps, usual = (
            [step for step in self._steps if start - self._width <= step[0] <= latest],
            self._usual(row),
        )
        if steps and steps[0][0] - start < _SILENT_AFTER_STEP * usual < end - steps[0][0]:
            return [Outage(steps[0][0], end, _cause(steps[0][1]), True)]
        is_sparse = is_open and (usual > self._longest_usual or self._was_empty(row))
        if end - start > _SILENT * usual and not is_sparse and not self._has_faded(row):
            return [Outage(start + usual, end, QcFlag.BLOCKAGE, False)]
        # The light came back about a spacing before the first particle that it showed.
        return [
            each._replace(end=until)
            for each in _undone(steps)
            if (until := each.end if each.end < end else end - usual) > each.start
        ]

    def _usual(self, row: int) -> float:
        """The mean spacing beside the one after this particle, on its sparser side, from their medians."""
        times, carried = self._pulses[0], (self.usual_s or math.inf) * self._rate_hz
        sides = [np.diff(times[max(row - _NEIGHBOURS, 0) : row + 1]), np.diff(times[row + 1 :][:_NEIGHBOURS])]
        if (count := max(map(len, sides))) < _FEWEST_NEIGHBOURS:
            return carried * _SILENT_SINCE_LAST_RUN / _SILENT
        means = [max(float(np.median(side)), self._width) / math.log(2) for side in sides if len(side)]
        dense = min(carried, means[0] if len(sides[0]) >= _TRUSTED_NEIGHBOURS else math.inf)
        collapse = _SILENT if self.is_blocked or self.is_dark else _COLLAPSE
        if max(means) > collapse * dense and not self._was_empty(row):
            # Water does not thin so far at once, so what still comes is stray.
            return dense
        # The median of a few may be far too short.
        return max(means) * max(_TRUSTED_NEIGHBOURS / count, 1)

    def _was_empty(self, row: int) -> bool:
        """Whether this water has lately been all but empty, as it may then be again when a bloom ends."""
        return bool(self._pulses[0, row] - self._empty_at < _EMPTY_MEMORY_S * self._rate_hz)

    def _has_faded(self, row: int) -> bool:
        pulses = self._pulses[:, max(row - _REMEMBERED, 1) : row + 1]
        if pulses.shape[1] < 3 * _LAST or self.is_blocked or self.is_dark:
            return False
        earlier, last = pulses[:, :-_LAST], pulses[:, -_LAST:]
        height, width = np.median(last[1:], axis=1) / np.median(earlier[1:], axis=1)
        spacings = np.diff(last[0]) / max(np.diff(earlier[0]).mean(), 1)
        is_sparser = spacings.mean() > _FADED_SPACING and spacings.max() < _COLLAPSE / 2
        is_bright = height > _FADED_HEIGHT and np.median(last[1]) > _FAR_DIMMER * self._first_height
        return bool(is_sparser and is_bright and width < _FADED_WIDTH)


def _cause(step: float) -> QcFlag:
    """A laser takes its stray light with it. What lodges in the beam or a pore is like a lasting particle."""
    return QcFlag.LASER_DECAY if step < 0 else QcFlag.BLOCKAGE


def _undone(steps: list[tuple[float, float]]) -> list[Outage]:
    """From each step to the one that brings the background back."""
    found, first, level = [], None, 0.0
    for frame, size in steps:
        first, level = first or (frame, size), level + size
        if abs(level) < abs(first[1]) / 2:
            found.append(Outage(first[0], max(frame, first[0]), _cause(first[1]), True))
            first, level = None, 0.0
    return found
