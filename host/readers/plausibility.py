"""Recognising what the trigger would miscount: a table with a row per particle, and pulses that oscillate."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host.readers.table import Column

# So much of a stream's start is searched for oscillating pulses.
SEARCHED_FRAMES = 1 << 17
OSCILLATING = (
    "its pulses oscillate about the background, so the trigger would miscount them; save their envelope, or "
    "a window for each particle. If the bursts are interference, give the pulses' polarity in [trigger]"
)
ROW_PER_PARTICLE = (
    "seems to hold a row per particle, not waveforms; export each pulse's samples, a row per sample, with a "
    "column of ids"
)
_MIN_ROWS = 30
_FEATURE = re.compile(r"(?i)area|height|width|diameter|duration|^[fs]sc.?[ahw]$")


def has_row_per_particle(columns: Sequence[Column], has_uneven_times: bool) -> bool:
    """Neighbouring rows are unrelated, and something shows that they are not just a blank's white noise."""
    if len(columns) < 2 or (rows := min(len(column.head) for column in columns)) < _MIN_ROWS:
        return False
    chance, is_skewed = 4 / np.sqrt(rows), False
    with np.errstate(all="ignore"):
        for values in (column.head.astype(np.float64) for column in columns):
            deviations = values - values.mean()
            if abs(deviations[1:] @ deviations[:-1]) > chance * (deviations @ deviations):
                return False
            # Kelly's skewness, which rare pulses do not move. Counted or clipped noise is skewed too.
            low, middle, high = np.quantile(values, [0.1, 0.5, 0.9])
            is_continuous = np.unique(values, return_counts=True)[1].max() < rows / 20
            is_skewed |= is_continuous and abs(high + low - 2 * middle) > max(0.1, chance) * (high - low)
    return is_skewed or has_uneven_times or any(_FEATURE.search(column.name) for column in columns)


def oscillates(signal: NDArray[Any], pulse_samples: float = 0) -> bool:
    """Whether the tallest events are bursts of lobes that alternate in sign. A steady tone is not."""
    with np.errstate(all="ignore"):
        signal = signal - np.median(signal[::7])
        sizes = np.abs(signal)
        if not sizes.max() > 18 * np.median(sizes[::7]):
            return False
        loud = np.flatnonzero(sizes > 0.4 * sizes.max())
    flips = np.flatnonzero(np.diff(signal[loud] > 0)) + 1
    lobe_frames = np.diff(loud[flips])
    # Within a burst, a lobe's loud samples fill much of the time until the next. A bipolar pulse's half do.
    within = lobe_frames[4 * np.diff(flips) >= lobe_frames]
    bursts = len(lobe_frames) - len(within)
    # The ringing of a spike is far shorter than a pulse.
    return bool(len(within) > 2 * bursts > 2 and within.sum() / bursts > pulse_samples / 8)
