"""The papers' classifier inputs: normalised Stokes parameters, and raw segments of one length."""

import math

import numpy as np

from edge.contracts.instrument import Instrument
from edge.pulses.stokes import StokesSolver
from host.research.papers.experiment import Floats, WaveformLayout

# Noise takes the ratios of a dim sample far past 1, and a few such values would set their scale.
_LARGEST_RATIO = 1.5
# Intensity is logarithmic above this quantile, and linear below it, where it may be zero.
_DIM_QUANTILE = 0.01

# A stream's segment, in pulses: 64 samples for the paper's 50.
_SEGMENT_PULSES = 1.28
# Longer segments are averaged down to this many samples, and shorter ones padded for two poolings.
_MAX_SAMPLES, _MIN_SAMPLES = 128, 4
_WINDOWS_TAKEN_WHOLE = 0.99


def visible_parameters(instrument: Instrument) -> list[str]:
    """The Stokes columns that the analysers give: no `v` behind linear ones, and a set for each angle."""
    columns = StokesSolver(instrument)(np.ones((1, len(instrument.channels)), np.float32))
    return [name for name, values in columns.items() if np.isfinite(values[0])]


class PolarisationInputs:
    """Turns rows of channel values into parameters, standardised on the rows that it was made from."""

    def __init__(self, instrument: Instrument, rows: Floats) -> None:
        self._solver, self._names = StokesSolver(instrument), visible_parameters(instrument)
        self._is_intensity = np.array([name.partition("_")[0] == "i" for name in self._names])
        intensities = self.parameters(rows)[:, self._is_intensity]
        self._dim = np.array(
            [np.quantile(one[one > 0], _DIM_QUANTILE) if one.any() else 1 for one in intensities.T],
            np.float32,
        )
        compressed = self._compressed(rows)
        self._mean, self._spread = compressed.mean(axis=0), np.maximum(compressed.std(axis=0), 1e-3)

    def parameters(self, rows: Floats) -> Floats:
        """Where there is no light, all are zero."""
        columns = self._solver(rows)
        values = np.nan_to_num(np.column_stack([columns[name] for name in self._names]))
        low = np.where(self._is_intensity, 0, -_LARGEST_RATIO)
        high = np.where(self._is_intensity, np.inf, _LARGEST_RATIO)
        return np.asarray(np.clip(values, low, high), np.float32)

    def _compressed(self, rows: Floats) -> Floats:
        values = self.parameters(rows)
        values[:, self._is_intensity] = np.arcsinh(values[:, self._is_intensity] / self._dim)
        return values

    def __call__(self, rows: Floats) -> Floats:
        return np.asarray((self._compressed(rows) - self._mean) / self._spread, np.float32)


class Segmenter:
    """The aerosol paper's segments. A stream's pulse is centred; a segmented one stays in place."""

    def __init__(self, layout: WaveformLayout, waveforms: list[Floats]) -> None:
        self._layout = layout
        if layout.segmented:
            length = float(np.quantile([len(one) for one in waveforms], _WINDOWS_TAKEN_WHOLE))
        else:
            length = round(_SEGMENT_PULSES * layout.pulse_samples)
        self._averaged = math.ceil(length / _MAX_SAMPLES)
        self.samples = max(_MIN_SAMPLES, math.ceil(length / self._averaged))
        self.sample_s = self._averaged / layout.rate_hz

    def without_background(self, waveform: Floats) -> Floats:
        tail = waveform[-self._layout.margin(waveform) :]
        return np.asarray(self._layout.sign * (waveform - tail.mean(axis=0)), np.float32)

    def segments(self, waveforms: list[Floats]) -> Floats:
        """(pulses, samples, channels). Beyond a waveform's ends a segment is zero."""
        return np.array([self._segment(self.without_background(one)) for one in waveforms])

    def _segment(self, signal: Floats) -> Floats:
        length, start = self.samples * self._averaged, 0
        if not self._layout.segmented:
            power = np.square(self._layout.trigger_signal(signal), dtype=np.float64)
            centre = power @ np.arange(len(power)) / power.sum() if power.any() else len(power) / 2
            start = round(centre) - length // 2
        kept = signal[max(start, 0) : start + length]
        segment = np.zeros((length, signal.shape[1]), np.float32)
        segment[max(-start, 0) :][: len(kept)] = kept
        return self._average(segment)

    def _average(self, segment: Floats) -> Floats:
        return np.asarray(segment.reshape(self.samples, self._averaged, -1).mean(axis=1))

    def empties(self, waveforms: list[Floats], count: int, rng: np.random.Generator) -> Floats:
        """The `empty` class: tails of these waveforms, joined end to end."""
        length, segments = self.samples * self._averaged, []
        for _ in range(count):
            tails: list[Floats] = []
            while sum(map(len, tails)) < length:
                waveform = waveforms[rng.integers(len(waveforms))]
                tails.append(self.without_background(waveform)[-self._layout.margin(waveform) :])
            segments.append(self._average(np.concatenate(tails)[:length]))
        return np.array(segments)

    def peaks(self, segments: Floats) -> Floats:
        """Every channel at the instant when the filtered trigger signal is highest."""
        smooth = segments if self._averaged > 1 else self._layout.low_pass(segments, axis=1)
        peak = self._layout.trigger_signal(smooth).argmax(axis=1)
        return np.asarray(smooth[np.arange(len(smooth)), peak])
