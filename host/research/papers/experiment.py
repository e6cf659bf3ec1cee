"""What every method is given: the raw samples of the pulses of `host train`, on the same split."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from edge.acquire.source import Source
from edge.console import progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.pulses.scan import scan
from host.readers.folder import DataFolder
from host.readers.recordings import open_lab_recording
from host.research.papers.results import MethodDetails
from host.training.dataset import Dataset, load_dataset
from host.training.encoding import fit_framing
from host.training.pulses import PulseSet, join

Floats = NDArray[np.float32]
Labels = NDArray[np.int16]

# A Gaussian's six deviations, foot to foot, over its area per height.
_FEET_PER_WIDTH = 2.4
_ALL_WAVEFORMS = 10**15
# The low-pass filter's standard deviation, as a share of a pulse.
_SMOOTHING = 1 / 16
# A pulse lasts while it is above this share of its height.
_THRESHOLD = 0.2


@dataclass(frozen=True)
class WaveformLayout:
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

    def low_pass(self, samples: Floats, axis: int = 0) -> Floats:
        sigma = _SMOOTHING * self.pulse_samples
        return np.asarray(gaussian_filter1d(samples, sigma, axis, mode="nearest"))

    def envelope(self, waveform: Floats) -> Floats:
        """The pulse alone: less its background, low-pass filtered, and trimmed at the threshold."""
        margin, waveform = self.margin(waveform), self.sign * waveform
        ends = np.array([waveform[:margin], waveform[-margin:]])
        levels, signals = ends.mean(axis=1), self.trigger_signal(ends)
        heights = signals.mean(axis=1)
        # An end that exceeds the other by more than the noise holds light, of this particle or the next.
        are_level = np.ptp(heights) <= signals.std(axis=1).min()
        smooth = self.low_pass(waveform - (levels.mean(axis=0) if are_level else levels[heights.argmin()]))
        signal = self.trigger_signal(smooth)
        above = np.flatnonzero(signal >= min(_THRESHOLD * signal.max(), signal.max()))
        return smooth[above[0] : above[-1] + 1]


@dataclass(frozen=True, eq=False)
class RawPulses:
    """Pulses as encoded for our model, and as the raw samples that the papers' methods take."""

    pulses: PulseSet
    # For each pulse, (samples, channels) calibrated and in the instrument's unit, with its background.
    waveforms: list[Floats]
    layout: WaveformLayout
    folder: DataFolder

    @cached_property
    def envelopes(self) -> list[Floats]:
        return _memory_mapped(map(self.layout.envelope, self.waveforms))


@dataclass(frozen=True, eq=False)
class Experiment:
    dataset: Dataset
    layout: WaveformLayout
    train: RawPulses
    validation: RawPulses
    test: RawPulses
    seed: int
    # The most passes for any network, or None for each to take what it needs.
    epochs: int | None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.dataset.folder.classes


@dataclass(frozen=True)
class FittedMethod:
    # A row per particle and a column per class, then one for `empty` if the method has it. The highest wins.
    score: Callable[[RawPulses], Floats]
    details: MethodDetails


def prepare_experiment(folder: DataFolder, seed: int = 0, epochs: int | None = None) -> Experiment:
    """On the split of `host train`, which depends on DATA alone."""
    dataset = load_dataset(folder, fit_framing(folder))
    parts = [dataset.split.train, dataset.split.validation, dataset.split.test]
    waveforms = read_waveforms(folder, join(parts))
    layout, rest = _measure_layout(folder, parts[0], waveforms[: len(parts[0])]), iter(waveforms)
    train, validation, test = (
        RawPulses(part, list(islice(rest, len(part))), layout, folder) for part in parts
    )
    return Experiment(dataset, layout, train, validation, test, seed, epochs)


def _trigger_signal(samples: Floats, instrument: Instrument) -> Floats:
    weights = np.array([name in instrument.trigger_channels for name in instrument.channels], np.float32)
    return samples @ weights


def common_rate_hz(*folders: DataFolder) -> float:
    first, *others = (recording for folder in folders for recording in folder.recordings)
    for other in others:
        if other.segmented != first.segmented:
            cut, stream = (first, other) if first.segmented else (other, first)
            raise PolarpulseError(
                f"{cut.path}: holds segmented pulses but {stream.path} is continuous, and these methods "
                "read raw samples; use one kind"
            )
        if not np.isclose(other.instrument.sample_rate_hz, first.instrument.sample_rate_hz, rtol=1e-3):
            raise PolarpulseError(
                f"{other.path}: is sampled at {other.instrument.sample_rate_hz:g} Hz but {first.path} at "
                f"{first.instrument.sample_rate_hz:g} Hz, and these methods read raw samples; use one rate"
            )
    return first.instrument.sample_rate_hz


def _measure_layout(folder: DataFolder, pulses: PulseSet, waveforms: list[Floats]) -> WaveformLayout:
    instrument, rate_hz = folder.instrument, common_rate_hz(folder)
    width_s = instrument.trigger.pulse_width_s or _FEET_PER_WIDTH * 2 ** np.median(pulses.summary[:, 1])
    sign = {"positive": 1, "negative": -1}.get(instrument.trigger.polarity)
    if sign is None:
        signals = (_trigger_signal(waveform, instrument) for waveform in waveforms)
        sign = 1 if sum(np.sign(one.mean() - (one[0] + one[-1]) / 2) for one in signals) >= 0 else -1
    return WaveformLayout(instrument, rate_hz, folder.segmented, float(width_s * rate_hz), sign)


def read_waveforms(folder: DataFolder, pulses: PulseSet) -> list[Floats]:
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

    waveforms = _memory_mapped(in_order())
    return [waveforms[at] for at in np.argsort(order)]


def _counts_to_signal(instrument: Instrument, unit: str) -> Floats:
    """The calibration, if there is one, so that every method has what our model has."""
    factor, calibration = unit_factor(instrument.unit, unit), instrument.calibration
    assert factor is not None
    mixing = calibration.mixing(instrument.channels) if calibration else np.eye(len(instrument.channels))
    return np.asarray(mixing.T * instrument.units_per_count * factor, np.float32)


def _pick(source: Source, positions: NDArray[np.float64]) -> Iterator[Floats]:
    tolerance = 0.01 if source.segmented else 0.01 / source.instrument.sample_rate_hz
    batches = scan(source, waveforms=_ALL_WAVEFORMS).batches()
    available = (one for batch in batches for one in batch.pulses.waveforms)
    for wanted in positions.tolist():
        counts = next((samples for at, samples in available if abs(at - wanted) < tolerance), None)
        if counts is None:
            raise PolarpulseError(f"{source.name}: changed while it was being read; run the study again")
        yield counts


def _memory_mapped(waveforms: Iterable[Floats]) -> list[Floats]:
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
