"""The steady level of each channel in a capture."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import unit_factor
from edge.pulses.front_end import saturation_levels
from host.readers.description import describe_lab_recording
from host.readers.folder import Recording
from host.readers.recordings import open_lab_recording

_SLICES = 16
_FEWEST_FRAMES = 16 * _SLICES
# So few clipped samples, such as a spike's, do not move the mean.
_MOST_CLIPPED_SHARE = 1e-3


@dataclass(frozen=True)
class Level:
    """Arrays have one value per channel."""

    path: Path
    mean: NDArray[np.float64]
    # The deviation of single samples.
    noise: NDArray[np.float64]
    # From the lowest to the highest mean of a sixteenth of the capture.
    wander: NDArray[np.float64]


def read_level(recording: Recording, unit: str) -> Level:
    path, instrument = recording.path, recording.instrument
    if recording.segmented:
        raise PolarpulseError(f"{path}: holds cut pulses; darkness and the lamp need a continuous recording")
    low, high = saturation_levels(instrument)
    sums, squares = np.zeros((2, _SLICES, len(instrument.channels)))
    counts, clipped, done = np.zeros((_SLICES, 1)), np.zeros(len(instrument.channels)), 0
    with closing(open_lab_recording(path, instrument)) as source:
        frames = source.frames or describe_lab_recording(path, instrument)["samples"]
        if frames < _FEWEST_FRAMES:
            raise PolarpulseError(f"{path}: has {frames} frames; record at least {_FEWEST_FRAMES}")
        for block in source.items(wait_s=1):
            if isinstance(block, np.ndarray):
                if not np.isfinite(block).all():
                    raise PolarpulseError(f"{path}: holds NaN or infinity; replace this capture")
                slices = np.arange(done, done + len(block)) * _SLICES // frames
                present, starts, lengths = np.unique(slices, return_index=True, return_counts=True)
                sums[present] += np.add.reduceat(block, starts, dtype=float)
                squares[present] += np.add.reduceat(np.square(block, dtype=float), starts)
                counts[present, 0] += lengths
                clipped += ((block <= low) | (block >= high)).sum(axis=0)
                done += len(block)
    if clipped.max() > _MOST_CLIPPED_SHARE * frames:
        raise PolarpulseError(
            f"{path}: channel '{instrument.channels[clipped.argmax()]}' is clipped in "
            f"{clipped.max() / frames:.1%} of its samples; dim the lamp, or if it is dark, move its offset "
            "into the converter's range, and replace this capture"
        )
    means = sums / counts
    noise = np.sqrt(np.maximum(np.median(squares / counts - means**2, axis=0), 0))
    per_count = instrument.units_per_count * (unit_factor(instrument.unit, unit) or 1)
    return Level(path, means.mean(axis=0) * per_count, noise * per_count, np.ptp(means, axis=0) * per_count)
