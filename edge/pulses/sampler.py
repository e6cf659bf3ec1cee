"""Drawing each interval's sample from a scan, and making segmented pulses of it again."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from cython_ext.reservoir import Reservoir, expand
from edge.acquire.source import Windows
from edge.contracts.particles import Particles, concatenate
from edge.contracts.sample import BINS, FIRST_LAYER_PULSES, Rows, SampleLayer, measured_type, waveform_type
from edge.pulses.front_end import Counts, FrontEnd
from edge.pulses.scan import Batch

MOST_PER_INTERVAL = 1 << 16
# Batches are far cheaper to look through together, and at most so many pulses wait for that.
_MOST_WAITING_PULSES = 8192
# Expanded at a time: few enough to stay in the cache.
_PULSES_PER_ITEM = 256


class Sampler:
    """Add every batch, and call `close` at the end of each interval."""

    def __init__(self, front_end: FrontEnd, pulses_per_interval: float) -> None:
        slots = math.ceil(min(pulses_per_interval, MOST_PER_INTERVAL))
        self._channels = len(front_end.instrument.channels)
        self._reservoir = Reservoir(slots, BINS, self._channels)
        self._measured, self._position = np.zeros(slots, measured_type(self._channels)), np.zeros(slots)
        self._waiting: list[tuple[Particles, NDArray[np.float32], int]] = []
        self._waiting_pulses, self._rng = 0, np.random.default_rng(0)
        front_end.sample_into(self._reservoir)

    def add(self, batch: Batch) -> None:
        if self._reservoir.latest >= batch.pulses.first:
            self._waiting.append((batch.particles, batch.pulses.thresholds, batch.pulses.first))
            self._waiting_pulses += len(batch.particles)
            if self._waiting_pulses >= _MOST_WAITING_PULSES:
                self._measure_waiting()

    def close(
        self, number: int, start_s: float, is_rising: Callable[[Particles], NDArray[np.bool_]] | None = None
    ) -> list[SampleLayer]:
        self._measure_waiting()
        reservoir = self._reservoir
        # A slot's number tells when its pulse is likely to have come, so the layers are dealt at random.
        slots = self._rng.permutation(min(reservoir.offered, len(self._measured)))
        measured, waveforms = self._measured[slots], np.zeros(len(slots), waveform_type(self._channels))
        measured["offset_s"] = self._position[slots] - start_s
        measured["is_rising"] = is_rising(as_particles(measured)) if is_rising else False
        waveforms["frames"], waveforms["centre"], waveforms["sign"] = reservoir.extents[slots].T
        waveforms["scales"], waveforms["codes"] = reservoir.scales[slots], reservoir.codes[slots]
        layers: list[SampleLayer] = []
        start = 0
        while start < len(slots):
            end = min(FIRST_LAYER_PULSES << len(layers), len(slots))
            data = measured[start:end].tobytes(), waveforms[start:end].tobytes()
            layers.append(SampleLayer(number, len(layers), reservoir.offered, end - start, *data))
            start = end
        reservoir.clear()
        return layers

    def _measure_waiting(self) -> None:
        if not self._waiting:
            return
        batches, thresholds, firsts = zip(*self._waiting, strict=True)
        self._waiting, self._waiting_pulses = [], 0
        particles, lengths = concatenate(batches), np.array([*map(len, batches)])
        numbers = np.arange(len(particles)) + np.repeat(firsts - (lengths.cumsum() - lengths), lengths)
        held = self._reservoir.numbers[: self._reservoir.offered]
        rows = np.minimum(np.searchsorted(numbers, held), len(numbers) - 1)
        slots = np.flatnonzero(numbers[rows] == held)
        rows = rows[slots]
        self._position[slots] = particles.position[rows]
        self._measured["threshold"][slots] = np.concatenate(thresholds)[rows]
        for name in ("width_s", "heights", "areas", "label", "flags"):
            self._measured[name][slots] = getattr(particles, name)[rows]


def as_particles(measured: Rows) -> Particles:
    """With no score and no grade."""
    width_s, heights, areas, flags, label = (
        np.ascontiguousarray(measured[name]) for name in ("width_s", "heights", "areas", "flags", "label")
    )
    score, grade = np.full(len(label), np.nan, np.float32), np.zeros(len(label), np.uint8)
    return Particles(
        measured["offset_s"].astype(float), width_s, heights, areas, flags, label, label, score, grade
    )


def as_windows(measured: Rows, waveforms: Rows) -> Iterator[Windows]:
    """Items of a segmented source, in counts less the background. A scan frames them as in their stream."""
    for start in range(0, len(waveforms), _PULSES_PER_ITEM):
        rows = slice(start, start + _PULSES_PER_ITEM)
        some = waveforms[rows]
        yield Windows(
            *_expand(some), np.column_stack([some["centre"], some["sign"], measured["flags"][rows]])
        )


def as_waveforms(waveforms: Rows) -> list[Counts]:
    samples, offsets = _expand(waveforms)
    return np.split(samples, offsets[1:])[:-1]


def _expand(waveforms: Rows) -> tuple[Counts, NDArray[np.int64]]:
    offsets = np.append(0, np.cumsum(waveforms["frames"], dtype=np.int64))
    return expand(waveforms["codes"].copy(), waveforms["scales"].copy(), offsets), offsets
