"""The aerosol paper's input: raw segments of one length, less the background that their tails show."""

import math

import numpy as np

from host.research.papers.dense_sampling import low_pass
from host.research.papers.waveforms import Floats, Geometry

# A stream's segment, in pulses: 64 samples for the paper's 50.
_SEGMENT_PULSES = 1.28
# Longer segments are averaged down to this many samples, and shorter ones padded for two poolings.
_MOST_SAMPLES, _FEWEST_SAMPLES = 128, 4
_WINDOWS_TAKEN_WHOLE = 0.99


class Segmenter:
    """A stream's pulse is centred in its segment; a cut window stays as its instrument triggered it."""

    def __init__(self, geometry: Geometry, waveforms: list[Floats]) -> None:
        self._geometry = geometry
        if geometry.segmented:
            length = float(np.quantile([len(one) for one in waveforms], _WINDOWS_TAKEN_WHOLE))
        else:
            length = round(_SEGMENT_PULSES * geometry.pulse_samples)
        self._averaged = math.ceil(length / _MOST_SAMPLES)
        self.samples = max(_FEWEST_SAMPLES, math.ceil(length / self._averaged))
        self.sample_s = self._averaged / geometry.rate_hz

    def without_background(self, waveform: Floats) -> Floats:
        tail = waveform[-self._geometry.margin(waveform) :]
        return np.asarray(self._geometry.sign * (waveform - tail.mean(axis=0)), np.float32)

    def segments(self, waveforms: list[Floats]) -> Floats:
        """(pulses, samples, channels). Beyond a waveform's ends a segment is zero."""
        return np.array([self._segment(self.without_background(one)) for one in waveforms])

    def _segment(self, signal: Floats) -> Floats:
        length, start = self.samples * self._averaged, 0
        if not self._geometry.segmented:
            power = np.square(self._geometry.trigger_signal(signal), dtype=np.float64)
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
                tails.append(self.without_background(waveform)[-self._geometry.margin(waveform) :])
            segments.append(self._average(np.concatenate(tails)[:length]))
        return np.array(segments)

    def peaks(self, segments: Floats) -> Floats:
        """Every channel at the instant when the filtered trigger signal is highest."""
        smooth = segments if self._averaged > 1 else low_pass(segments, self._geometry, axis=1)
        return np.asarray(
            smooth[np.arange(len(smooth)), self._geometry.trigger_signal(smooth).argmax(axis=1)]
        )
