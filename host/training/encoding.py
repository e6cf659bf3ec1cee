"""Fitting what the bundle owns about its inputs: the framing, the summary's scales, the range of heights."""

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source, Windows
from edge.contracts.manifest import INPUT_CODES_PER_UNIT, Encoding, Framing, Rejection
from edge.pulses.classifier import summary_codes
from edge.pulses.scan import InMemory, scan
from host.readers.folder import DataFolder, Recording
from host.readers.recordings import open_lab_recording
from host.training.pulses import PulseSet

Inputs = tuple[NDArray[np.float32], NDArray[np.float32]]

_MEASURED_WINDOWS = 20_000
# Each class may have this share of its pulses clipped at either end of a summary value's range.
_CLIPPED_SHARE = 0.005
_RANGE_MARGIN = 1.1
# In the summary's units. Finer codes than this would resolve only rounding, as in a lone channel's share.
_LEAST_SCALE = 0.05
# log2 of height and of width keep room for another laser power or flow speed.
_LEAST_LOG_SCALE = 1.0
# How far beyond the training pulses heights may go. Fouling dims pulses, but little makes them brighter.
_LOG2_DIMMER, _LOG2_BRIGHTER = math.log2(10), math.log2(3)


def fit_framing(data: DataFolder, bins: int | None = None) -> Framing:
    """For segmented windows, the framing under which a stream's pulses look most like those windows."""
    if not data.segmented:
        return Framing(bins=bins or _bins_for(data.instrument.pulse_samples or math.inf))
    each = math.ceil(_MEASURED_WINDOWS / len(data.recordings))
    measurements, extremes_s = zip(*(_measure_windows(one, each) for one in data.recordings), strict=True)
    frames, length_s, width_s, centre_s = np.hstack(measurements)
    window_s, window_widths = _length_from_width(length_s, width_s)
    return Framing(
        bins=bins or _bins_for(float(np.quantile(frames, 0.9))),
        window_s=window_s,
        window_widths=window_widths,
        centre_at=float(np.clip(np.median(centre_s / length_s), 0, 1)),
        windows_are_whole=True,
        window_range_s=(float(np.min(extremes_s)), float(np.max(extremes_s))),
    )


def _bins_for(samples: float) -> int:
    return 16 if samples <= 20 else 32


def _measure_windows(recording: Recording, most: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Rows of frames, length, width and centre for the first windows, and the extreme lengths of all."""
    lengths: list[int] = []

    def first_windows(source: Source) -> Iterator[Windows]:
        for item in source.items(wait_s=1):
            if isinstance(item, Windows):
                if len(lengths) < most:
                    yield item
                lengths.extend(np.diff(item.offsets).tolist())

    with closing(open_lab_recording(recording.path, recording.instrument)) as source:
        pulses = scan(
            InMemory(source.instrument, source.name, first_windows(source), segmented=True)
        ).pulses()
    frames, rate_hz = np.array(lengths[:most]), recording.instrument.sample_rate_hz
    rows = np.vstack([frames, frames / rate_hz, pulses.width_s[:most], pulses.centre_s[:most]])
    return rows, np.divide([min(lengths), max(lengths)], rate_hz)


def _length_from_width(length_s: NDArray[np.float64], width_s: NDArray[np.float64]) -> tuple[float, float]:
    """A line through the medians of the narrowest and the widest third, with neither term negative."""
    thirds = np.array_split(np.argsort(width_s, kind="stable"), min(3, len(width_s)))
    rise, run = (
        np.median(values[thirds[-1]]) - np.median(values[thirds[0]]) for values in (length_s, width_s)
    )
    slope = float(np.clip(rise / run, 0, np.median(length_s / width_s))) if run > 0 else 0.0
    return max(0.0, float(np.median(length_s - slope * width_s))), slope


def fit_encoding(framing: Framing, pulses: PulseSet) -> Encoding:
    """Spend the 255 codes of each summary value on the range that the classes span, outliers aside."""
    limits = [
        np.quantile(pulses.summary[pulses.label == label], [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE], axis=0)
        for label in np.unique(pulses.label)
    ]
    low, high = np.min(limits, axis=(0, 1)), np.max(limits, axis=(0, 1))
    scale = np.maximum(_RANGE_MARGIN * (high - low) / 2, _LEAST_SCALE)
    scale[:2] = np.maximum(scale[:2], _LEAST_LOG_SCALE)
    return Encoding(framing=framing, summary_centre=((low + high) / 2).tolist(), summary_scale=scale.tolist())


def float_inputs(shape: NDArray[np.int8], summary: NDArray[np.float32], encoding: Encoding) -> Inputs:
    """The very values that the int8 network's codes stand for."""
    unit = np.float32(1 / INPUT_CODES_PER_UNIT)
    return shape[:, None] * unit, summary_codes(summary, encoding) * unit


def fit_rejection(pulses: PulseSet) -> Rejection:
    # A window with no signal at all has no height to speak of, and must not open the range to everything.
    signal = pulses.shape.any(axis=(1, 2))
    heights, labels = (each[signal | ~signal.any()] for each in (pulses.summary[:, 0], pulses.label))
    # Where the codes clip, regions see no further, so this limit goes by the same quantile as they do.
    top = max(float(np.quantile(heights[labels == each], 1 - _CLIPPED_SHARE)) for each in np.unique(labels))
    return Rejection(log2_height=(float(heights.min()) - _LOG2_DIMMER, top + _LOG2_BRIGHTER))
