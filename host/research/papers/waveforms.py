"""The raw samples of the very pulses that `host train` learns from and is tested on."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source, Windows
from edge.console import progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.pulses.front_end import FrontEnd
from host.readers.folder import DataFolder
from host.readers.recordings import open_lab_recording
from host.training.pulses import PulseSet

Floats = NDArray[np.float32]

# A Gaussian's six deviations, foot to foot, over its area per height.
_FEET_PER_WIDTH = 2.4
_UNLIMITED = 1e18


@dataclass(frozen=True, eq=False)
class Observed:
    """Particles as our model sees them and as the papers' methods do."""

    pulses: PulseSet
    # For each pulse, (samples, channels) calibrated and in the instrument's unit, with its background.
    waveforms: list[Floats]


@dataclass(frozen=True)
class Geometry:
    """What is needed to find the pulse and the background in a waveform."""

    instrument: Instrument
    rate_hz: float
    segmented: bool
    # Of a typical pulse, foot to foot.
    pulse_samples: float
    # -1 if light lowers the signal.
    sign: int

    def margin(self, waveform: Floats) -> int:
        """The samples at either end that are background. The front end keeps a quarter of a pulse."""
        return max(1, min(len(waveform) // (10 if self.segmented else 3), int(self.pulse_samples / 4)))

    def trigger_signal(self, samples: Floats) -> Floats:
        return _trigger_signal(samples, self.instrument)


def _trigger_signal(samples: Floats, instrument: Instrument) -> Floats:
    weights = np.array([name in instrument.trigger_channels for name in instrument.channels], np.float32)
    return samples @ weights


def common_rate_hz(*folders: DataFolder) -> float:
    first, *others = (recording for folder in folders for recording in folder.recordings)
    for other in others:
        if not np.isclose(other.instrument.sample_rate_hz, first.instrument.sample_rate_hz, rtol=1e-3):
            raise PolarpulseError(
                f"{other.path}: is sampled at {other.instrument.sample_rate_hz:g} Hz but {first.path} at "
                f"{first.instrument.sample_rate_hz:g} Hz, and these methods read raw samples; use one rate"
            )
    return first.instrument.sample_rate_hz


def measure_geometry(folder: DataFolder, train: Observed) -> Geometry:
    instrument, rate_hz = folder.instrument, common_rate_hz(folder)
    width_s = instrument.trigger.pulse_width_s or _FEET_PER_WIDTH * 2 ** np.median(train.pulses.summary[:, 1])
    sign = {"positive": 1, "negative": -1}.get(instrument.trigger.polarity)
    if sign is None:
        signals = (_trigger_signal(waveform, instrument) for waveform in train.waveforms)
        sign = 1 if sum(np.sign(one.mean() - (one[0] + one[-1]) / 2) for one in signals) >= 0 else -1
    return Geometry(instrument, rate_hz, folder.segmented, float(width_s * rate_hz), sign)


def observe(folder: DataFolder, pulses: PulseSet) -> Observed:
    """Read the recordings again for the samples of these pulses."""
    order = np.lexsort((pulses.position, pulses.recording))

    def in_order() -> Iterator[Floats]:
        indices = np.unique(pulses.recording)
        with progress("Reading waveforms", len(indices)) as advance:
            for index in indices:
                recording = folder.recordings[index]
                mixing = _counts_to_signal(recording.instrument, folder.instrument.unit)
                wanted = np.sort(pulses.position[pulses.recording == index])
                with closing(open_lab_recording(recording.path, recording.instrument)) as source:
                    for counts in _pick(source, wanted):
                        yield counts @ mixing
                advance(1)

    waveforms = spool(in_order())
    return Observed(pulses, [waveforms[place] for place in np.argsort(order)])


def _counts_to_signal(instrument: Instrument, unit: str) -> Floats:
    """The calibration, if there is one, so that every method has what our model has."""
    factor, calibration = unit_factor(instrument.unit, unit), instrument.calibration
    assert factor is not None
    mixing = calibration.mixing(instrument.channels) if calibration else np.eye(len(instrument.channels))
    return np.asarray(mixing.T * instrument.units_per_count * factor, np.float32)


def _pick(source: Source, positions: NDArray[np.float64]) -> Iterator[Floats]:
    tolerance = 0.01 if source.segmented else 0.01 / source.instrument.sample_rate_hz
    offered = _windows(source) if source.segmented else _triggered(source)
    for wanted in positions.tolist():
        counts = next((samples for at, samples in offered if abs(at - wanted) < tolerance), None)
        if counts is None:
            raise PolarpulseError(f"{source.name}: changed while it was being read; run the study again")
        yield counts


def _windows(source: Source) -> Iterator[tuple[float, Floats]]:
    batches = (item for item in source.items(wait_s=1) if isinstance(item, Windows))
    return enumerate(
        np.asarray(batch.samples[start:end], np.float32)
        for batch in batches
        for start, end in pairwise(batch.offsets)
    )


def _triggered(source: Source) -> Iterator[tuple[float, Floats]]:
    kept: list[tuple[float, Floats]] = []
    front_end = FrontEnd(source.instrument, source.name, False, lambda _pulses: None)
    front_end.keep_waveforms(lambda time_s, counts: kept.append((time_s, counts)), 0, _UNLIMITED)
    for item in source.items(wait_s=1):
        front_end.push(item)
        yield from kept
        kept.clear()
    front_end.finish()
    yield from kept


def spool(waveforms: Iterable[Floats]) -> list[Floats]:
    """The same arrays, mapped from a temporary file: those of a large study would take gigabytes."""
    ends, channels = [0], 0
    with tempfile.TemporaryFile() as file:
        for waveform in waveforms:
            file.write(waveform.astype(np.float32).tobytes())
            ends.append(ends[-1] + len(waveform))
            channels = waveform.shape[1]
        file.flush()
        samples = np.asarray(np.memmap(file, np.float32, "r", shape=(ends[-1], channels)))
    return [samples[start:end] for start, end in pairwise(ends)]
