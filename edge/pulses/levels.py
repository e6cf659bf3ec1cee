"""Each channel's level (median), noise (sigma clipping), extremes and clipping, measured with no trigger."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Block
from edge.contracts.instrument import Instrument

# Some converters stop a few codes short of their nominal rails.
_RAIL_MARGIN = 1 / 4096
# Enough for the noise to about 1%, and few enough to sort several times a second on a Pi.
_KEPT_FRAMES = 4096
_OUTLIER_SIGMAS, _CLIPPING_ROUNDS = 3.5, 4
_SIGMAS_PER_MEDIAN_DEVIATION = 1.4826


@dataclass(frozen=True)
class ChannelLevel:
    """In the instrument's unit."""

    # The median, and the RMS around it without the pulses. Hum and drift count as noise.
    level: float
    noise: float
    lowest: float
    highest: float
    # The share of samples at either rail.
    clipped_share: float


class LevelMeter:
    """Extremes and clipping see every sample; level and noise, an even sample of the last `span_s`."""

    def __init__(self, instrument: Instrument, span_s: float) -> None:
        self._instrument = instrument
        self._rails = saturation_levels(instrument)
        self._stride = math.ceil(span_s * instrument.sample_rate_hz / _KEPT_FRAMES)
        self._kept = np.empty((len(instrument.channels), _KEPT_FRAMES))
        self._whole_counts = False
        self._restart()

    def _restart(self) -> None:
        channels = len(self._kept)
        self._frames = self._frames_kept = 0
        self._lowest, self._highest = np.full(channels, np.inf), np.full(channels, -np.inf)
        self._clipped = np.zeros(channels, np.int64)

    def add(self, block: Block) -> None:
        # A row per channel, because NumPy reduces a short last axis slowly.
        rows = np.ascontiguousarray(block.T)
        lowest, highest = rows.min(axis=1), rows.max(axis=1)
        self._lowest, self._highest = np.minimum(self._lowest, lowest), np.maximum(self._highest, highest)
        low_rail, high_rail = self._rails
        if lowest.min() <= low_rail or highest.max() >= high_rail:
            self._clipped += np.count_nonzero((rows <= low_rail) | (rows >= high_rail), axis=1)
        chosen = rows[:, -self._frames % self._stride :: self._stride][:, -_KEPT_FRAMES:]
        self._kept[:, (self._frames_kept + np.arange(chosen.shape[1])) % _KEPT_FRAMES] = chosen
        self._frames_kept += chosen.shape[1]
        self._frames += len(block)
        self._whole_counts = block.dtype.kind == "i"

    def take(self) -> dict[str, ChannelLevel]:
        """The levels since the last call, by channel. Empty if no sample has come."""
        if not self._frames:
            return {}
        kept = self._kept[:, : self._frames_kept]
        level = np.median(kept, axis=1)
        counts = [level, self._noise(np.abs(kept - level[:, None])), self._lowest, self._highest]
        columns = np.array(
            [*np.multiply(counts, self._instrument.units_per_count), self._clipped / self._frames]
        )
        self._restart()
        return {
            name: ChannelLevel(*values)
            for name, values in zip(self._instrument.channels, columns.T.tolist(), strict=True)
        }

    def _noise(self, deviations: NDArray[np.float64]) -> NDArray[np.float64]:
        """A median deviation alone moves in whole counts, and is zero on a coarse converter."""
        sigma = _SIGMAS_PER_MEDIAN_DEVIATION * np.median(deviations, axis=1)
        for _ in range(_CLIPPING_ROUNDS):
            limit = np.maximum(_OUTLIER_SIGMAS * sigma, self._whole_counts)
            sigma = np.sqrt(np.mean(deviations**2, axis=1, where=deviations <= limit[:, None]))
        return np.asarray(sigma)


def saturation_levels(instrument: Instrument) -> tuple[float, float]:
    if instrument.clip_counts is None:
        return -math.inf, math.inf
    low, high = instrument.clip_counts
    margin = (high - low) * _RAIL_MARGIN
    return low + margin, high - margin


def rails_in_units(instrument: Instrument) -> tuple[float, float] | None:
    if instrument.clip_counts is None:
        return None
    low, high = instrument.clip_counts
    return low * instrument.units_per_count, high * instrument.units_per_count
