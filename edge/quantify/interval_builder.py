"""Cuts a run into reporting intervals of signal time, and keeps the open one ready to be committed."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Item, Source
from edge.contracts.bundle import Bundle
from edge.contracts.intervals import QcFlag
from edge.contracts.particles import NO_PARTICLE, Flag, Particles, concatenate
from edge.pulses.front_end import FrontEnd, Totals
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.outages import Outages, Probes
from edge.quantify.pulse_profile import PulseSample
from edge.quantify.quality import Observations, QcResult

PROBES_PER_INTERVAL = 12
LONGEST_BETWEEN_PROBES_S = 10.0
# In pulse widths: how soon to look again when the trigger is warming up, or has just come out of a gap.
PROBE_RETRY_WIDTHS = 32
# A gap of more intervals than this is recorded as fewer and longer ones.
MOST_INTERVALS_IN_A_GAP = 1000
_MOST_WAITING_PULSES = 8192
_SETTLING_WIDTHS = 12
_SPECTRUM_EVERY, _SOME_LINES = 3, 0.2
# What is left of a dead interval, at its edges, is too little to say that the water was empty.
_LEAST_LIVE_SHARE = 0.01

Judge = Callable[[IntervalSums, Observations, int, bool], QcResult]


class IntervalRow(NamedTuple):
    number: int
    first_frame: int
    end_frame: int
    model: Bundle | None
    closed: bool
    verdict: QcResult
    statistics: bytes


class IntervalBuilder:
    """Feeds the front end, stopping at marks to probe the signal or to close an interval.

    Marks depend only on the signal, so a replay gives the same intervals whatever its blocks and speed.
    `judge` is given an interval's statistics, what else was seen of it, its end, and whether it is closed.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        source: Source,
        length_s: float,
        outages: Outages,
        judge: Judge,
        on_closed: Callable[[IntervalRow], None],
    ) -> None:
        self._front_end, self._outages, self._judge, self._on_closed = front_end, outages, judge, on_closed
        self._instrument, self._segmented = source.instrument, source.segmented
        rate_hz = source.instrument.sample_rate_hz
        self._length = max(1, round(length_s * rate_hz))
        self._retry = math.ceil(PROBE_RETRY_WIDTHS * (source.instrument.pulse_samples or 1))
        between_s = min(length_s / PROBES_PER_INTERVAL, LONGEST_BETWEEN_PROBES_S)
        self._between_probes = max(round(between_s * rate_hz), self._retry)
        # Cut windows have no time, so they make one interval.
        self._end = self._next_probe = 1 << 62
        if not source.segmented:
            self._end, self._next_probe = self._length, self._retry
        self._weights = front_end.trigger_weights()
        front_end.on_step = outages.add_step
        self._model: Bundle | None = None
        self._number = self._start = self._probed_at = 0
        self._before, self._previous_s = Totals(), -math.inf
        # Batches are far cheaper to add up together, so they wait, with their thresholds and live frames.
        self._waiting: list[tuple[Particles, NDArray[np.float32], NDArray[np.float64]]] = []
        self._waiting_pulses, self._added, self._one_in = 0, 0, 1
        # Probes whose pulses may still be waiting: the pulses before each, and its slice's live frames.
        self._slice_ends: list[tuple[int, int]] = []
        self._sample = PulseSample()
        # The latest verdict, and what it entered in the statistics.
        self._judged: tuple[QcResult, IntervalSums] | None = None
        self._start_afresh()

    def push(self, item: Item | None) -> int:
        """Take any item of a source. Returns how many frames may now go straight to the front end."""
        front_end = self._front_end
        if isinstance(item, np.ndarray):
            # A mark is passed only by the frame after it, so that a run never ends on an empty interval.
            while len(item) > (room := self._room()):
                front_end.push(item[:room])
                self._pass_marks(front_end.position + 1)
                item = item[room:]
        front_end.push(item)
        self._pass_marks(front_end.position)
        return self._room()

    def add(self, particles: Particles, one_in: int) -> None:
        """Take the batch that the front end is passing on, of which one in so many was classified."""
        if one_in != self._one_in or self._waiting_pulses >= _MOST_WAITING_PULSES:
            self._add_waiting()
            self._one_in = one_in
        count, front_end = len(particles), self._front_end
        self._waiting.append(
            (particles, front_end.thresholds[:count].copy(), front_end.live_centres[:count].copy())
        )
        self._waiting_pulses += count

    def use(self, model: Bundle | None) -> None:
        """End the interval here. The next has this model, and ends when this one would have."""
        self._close(self._front_end.position)
        self._model, self._sample = model, PulseSample()
        self._start_afresh()

    def finish(self) -> None:
        """The source has ended: take the pulses that are left, and close the last interval."""
        self._probe_if_few()
        self._front_end.finish()
        self._close(self._front_end.position)

    def open_row(self) -> IntervalRow | None:
        return self._row(self._front_end.position, closed=False)

    def _room(self) -> int:
        return min(self._end, self._next_probe) - self._front_end.position

    def _pass_marks(self, before: int) -> None:
        if self._next_probe < before:
            self._next_probe = self._front_end.position + (
                self._between_probes if self._probe() else self._retry
            )
        stride = 1 + (before - self._end) // self._length // MOST_INTERVALS_IN_A_GAP
        while self._end < before:
            self._close(self._end)
            self._end += self._length * max(min(stride, (before - 1 - self._end) // self._length), 1)

    def _probe(self) -> bool:
        # A spectrum costs more than the rest of a probe, so it waits its turn unless the last one had lines.
        is_due = len(self._probes) % _SPECTRUM_EVERY == 0 or self._probes[-1][1].tonal_share > _SOME_LINES
        if levels := self._front_end.probe(with_spectrum=is_due):
            live_frame = self._front_end.totals().live
            self._probes.append((live_frame, levels))
            self._slice_ends.append((self._front_end.found, live_frame - self._probed_at))
            self._probed_at = live_frame
            self._judged = None
        return levels is not None

    def _probe_if_few(self) -> None:
        """A short interval's only probe needs a second opinion if it found a crowd."""
        crowded = sum(levels.skewness is not None for _, levels in self._probes)
        if len(self._probes) == crowded <= 1 and self._front_end.position > self._start:
            self._probe()

    def _close(self, end: int) -> None:
        self._front_end.flush()
        self._probe_if_few()
        if row := self._row(end, closed=True):
            self._number, self._start, self._before = self._number + 1, end, self._front_end.totals()
            self._start_afresh()
            self._on_closed(row)

    def _row(self, end: int, closed: bool) -> IntervalRow | None:
        self._add_waiting()
        if end == self._start and not self._sums["pulses"]:
            return None
        statistics = self._sums.copy()
        observations = self._observe(statistics, end, closed)
        # An open interval is judged only as often as the signal is probed.
        if closed or not self._judged or not self._probes:
            unjudged = statistics.copy()
            self._judged = self._judge(statistics, observations, end, closed), statistics - unjudged
        else:
            statistics += self._judged[1]
        return IntervalRow(
            self._number, self._start, end, self._model, closed, self._judged[0], statistics.pack()
        )

    def _observe(self, statistics: IntervalSums, end: int, closed: bool) -> Observations:
        """Also enters the interval's time and its probes in `statistics`."""
        now = self._front_end.totals()
        own = Totals(*(after - before for after, before in zip(now, self._before, strict=True)))
        outages = (
            []
            if self._segmented
            else self._outages.between(self._before.live, now.live, self._probes, closed)
        )
        dead = Counter(
            {QcFlag.DEAD_SENSOR: own.flat, QcFlag.SATURATION: own.railed, QcFlag.STUCK_BUFFER: own.stuck}
        )
        blind, silent = own.blind, 0
        for outage in outages:
            dead[outage.cause] += (frames := round(outage.end - outage.start))
            blind, silent = blind + frames, silent + frames * (not outage.is_certain)
        if blind > (1 - _LEAST_LIVE_SHARE) * own.read:
            blind = own.read
        statistics["frames_read"], statistics["frames_lost"] = own.read, end - self._start - own.read
        statistics["frames_blind"], statistics["frames_silent"] = blind, min(silent, blind)
        # After a step, dim pulses merge with the raised background until it has been found.
        settling = _SETTLING_WIDTHS * (self._instrument.pulse_samples or 0)
        statistics["frames_insensitive"] = settling * sum(outage.is_certain for outage in outages)
        statistics["pulses_while_blind"] = own.pulses_while_blind
        # The levels of dead time are not those at which the particles were counted.
        probes = [
            levels
            for frame, levels in self._probes
            if not levels.dead and not any(each.start <= frame <= each.end for each in outages)
        ] or [levels for _, levels in self._probes]
        for levels in probes:
            statistics.add_probe(levels)
        classes = self._model.manifest.classes if self._model else ()
        return Observations(probes, dead, own.reversals, self._sample, classes)

    def _start_afresh(self) -> None:
        self._sums = IntervalSums(self._instrument, self._model.manifest if self._model else None)
        self._census = self._sums.new_census(self._weights)
        self._probes: Probes = []
        self._sample = self._sample.carried_over()
        self._judged = None

    def _add_waiting(self) -> None:
        if self._waiting:
            batches, *columns = zip(*self._waiting, strict=True)
            self._waiting, self._waiting_pulses = [], 0
            self._add(concatenate(batches), *map(np.concatenate, columns))
        self._end_slices(self._added)

    def _add(self, pulses: Particles, thresholds: NDArray[np.float32], frames: NDArray[np.float64]) -> None:
        first, self._added = self._added, self._added + len(pulses)
        self._census.add(pulses.heights, pulses.areas, pulses.label, pulses.flags, thresholds)
        is_repeated = pulses.flags & int(Flag.REPEATED) > 0
        self._sums.add_labels(pulses[~is_repeated] if is_repeated.any() else pulses, self._one_in)
        if self._segmented:
            return
        is_spaced = pulses.flags & int(Flag.GLITCH | Flag.REPEATED) == 0
        self._previous_s = self._census.add_spacings(
            frames[is_spaced] / self._instrument.sample_rate_hz, self._previous_s
        )
        rows = np.flatnonzero(pulses.flags & int(NO_PARTICLE | Flag.REPEATED) == 0)
        counts = pulses.heights @ self._weights
        self._outages.add_particles(frames[rows], (counts / thresholds)[rows], pulses.width_s[rows])
        heights = counts * self._instrument.units_per_count
        for part in np.split(rows, np.searchsorted(rows, [found - first for found, _ in self._slice_ends])):
            if len(part):
                self._end_slices(first + part[0])
                self._sample.add(pulses, part, heights)

    def _end_slices(self, before: int) -> None:
        """Those that ended before the pulse of this number was found."""
        while self._slice_ends and self._slice_ends[0][0] <= before:
            self._sample.end_slice(self._slice_ends.pop(0)[1])
