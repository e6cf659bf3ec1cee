"""The signal between pulses, as mains hum and a Welch cross-spectrum: measuring it, and making more."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import fft, signal

from edge.contracts.instrument import Instrument

Floats = NDArray[np.float64]
Matrices = NDArray[np.complex128]

# Hum is kept apart from the spectrum. The front end cancels a steady tone, but not noise in the same band.
_TONES_HZ = np.outer([50, 60], [1, 2, 3]).ravel()
# Long enough to tell the tones apart, and too short for the mains to wander.
_HUM_BLOCK_S = 0.2
# A spectrum resolves drift that is this many pulse widths slow. Decimated drift the front end removes.
_SEGMENT_WIDTHS, _MOST_SPECTRUM_VALUES = 32, 1 << 22
_LEAST_QUIET_SHARE = 0.2
_LOOP_SEGMENTS, _MOST_LOOP_VALUES = 128, 1 << 23


@dataclass(frozen=True)
class NoiseSpectrum:
    """Both parts are (frequencies, channels, channels). Off the diagonal is what two channels share."""

    # In the unit squared per hertz, at multiples of `step_hz`.
    density: Matrices
    step_hz: float
    # In the unit squared, for each tone.
    hum: Matrices

    def density_like(self, other: "NoiseSpectrum") -> Matrices:
        """At the other's frequencies. There is nothing above the highest that was recorded."""
        rows = np.rint(np.arange(len(other.density)) * other.step_hz / self.step_hz).astype(int)
        return np.asarray(self.density.take(rows, 0, mode="clip") * (rows < len(self.density))[:, None, None])

    def stretched(self, stretch: float) -> "NoiseSpectrum":
        """As if time ran slower for everything but the mains."""
        return replace(self, density=self.density * stretch, step_hz=self.step_hz / stretch)

    def beyond(self, other: "NoiseSpectrum") -> "NoiseSpectrum":
        """What this has more of than the other. Noise can be added, but not taken away."""
        roots = (_root(self.density - other.density_like(self)), _root(self.hum - other.hum))
        density, hum = (root @ root.conj().transpose(0, 2, 1) for root in roots)
        return NoiseSpectrum(density, self.step_hz, hum)

    def deviations(self) -> Floats:
        return np.asarray(
            np.sqrt((self.density.sum(axis=0) * self.step_hz + self.hum.sum(axis=0)).diagonal().real)
        )

    def loop(self, rate_hz: float) -> NDArray[np.float32]:
        """(frames, channels) of such a background, whose end runs seamlessly into its start."""
        channels = self.density.shape[1]
        frames = round(min(_LOOP_SEGMENTS * rate_hz / self.step_hz, _MOST_LOOP_VALUES / channels))
        frames = fft.next_fast_len(frames, real=True)
        waves = fft.rfft(np.random.default_rng(0).standard_normal((frames, channels), np.float32), axis=0)
        rows = np.rint(fft.rfftfreq(frames, 1 / rate_hz) / self.step_hz)
        edges = np.searchsorted(rows, np.arange(len(self.density) + 1))
        for root, start, end in zip(_root(self.density * rate_hz / 2), edges, edges[1:], strict=False):
            waves[start:end] = waves[start:end] @ root.T
        waves[edges[-1] :] = 0
        for row, root in zip(np.rint(_TONES_HZ * frames / rate_hz).astype(int), _root(self.hum), strict=True):
            # A tone has one source, so only its strongest pattern over the channels is more than noise.
            waves[row : row + 1] += root[:, -1] * frames / 2**0.5
        return np.asarray(fft.irfft(waves, frames, axis=0), np.float32)


def _root(matrices: Matrices) -> Matrices:
    """Of each matrix's positive part, with the strongest column last."""
    powers, modes = np.linalg.eigh(matrices)
    return np.asarray(modes * np.sqrt(powers.clip(0))[:, None])


def mean_spectrum(parts: Sequence[NoiseSpectrum], weights: Sequence[float]) -> NoiseSpectrum:
    shares = np.divide(weights, sum(weights))
    density = sum(share * part.density_like(parts[0]) for share, part in zip(shares, parts, strict=True))
    hum = np.average([part.hum for part in parts], axis=0, weights=shares)
    return NoiseSpectrum(np.asarray(density), parts[0].step_hz, np.asarray(hum))


def measure_spectrum(
    values: NDArray[np.float32], is_quiet: NDArray[np.bool_], instrument: Instrument
) -> NoiseSpectrum | None:
    """None if the stretch is too short or too busy."""
    rate_hz, pulse_frames = instrument.sample_rate_hz, instrument.pulse_samples or 0
    longest = min(_SEGMENT_WIDTHS * pulse_frames, _MOST_SPECTRUM_VALUES / values.shape[1] ** 2)
    segment = 2 ** round(np.log2(longest))
    values, hum = _without_hum(values, is_quiet, rate_hz)
    is_quiet = is_quiet[: len(values)]
    if len(values) < segment or is_quiet.mean() < _LEAST_QUIET_SHARE:
        return None
    bridged = _bridged(values, is_quiet, max(1, round(pulse_frames / 2)))
    # Welch's estimate, for every pair of channels at once.
    segments = bridged[: len(values) // segment * segment].reshape(-1, segment, values.shape[1])
    window = signal.get_window("hann", segment).astype(np.float32)[:, None]
    waves = fft.rfft((segments - segments.mean(axis=1, keepdims=True)) * window, axis=1)
    return NoiseSpectrum(_cross_power(waves) * 2 / rate_hz / np.square(window).sum(), rate_hz / segment, hum)


def _cross_power(waves: NDArray[np.complex128]) -> Matrices:
    """From (repeats, frequencies, channels)."""
    return np.asarray(waves.transpose(1, 2, 0) @ waves.conj().transpose(1, 0, 2) / len(waves), complex)


def _without_hum(
    values: NDArray[np.float32], is_quiet: NDArray[np.bool_], rate_hz: float
) -> tuple[NDArray[np.float32], Matrices]:
    """The stretch's whole blocks less their hum, and that hum. One that has no whole block is left alone."""
    frames, channels, tones = round(_HUM_BLOCK_S * rate_hz), values.shape[1], len(_TONES_HZ)
    if len(values) < frames or _TONES_HZ.max() > rate_hz / 2:
        return values, np.zeros((tones, channels, channels), complex)
    phases = 2 * np.pi * np.outer(np.arange(frames) / rate_hz, _TONES_HZ)
    design = np.column_stack([np.cos(phases), -np.sin(phases), np.ones(frames), np.linspace(-1, 1, frames)])
    values, amplitudes = values[: len(values) // frames * frames].copy(), []
    for start in range(0, len(values), frames):
        block, quiet = values[start : start + frames], is_quiet[start : start + frames]
        seen = design[quiet]
        # What a block's quiet frames hardly show is left at nothing.
        fit = np.linalg.lstsq(seen.T @ seen, seen.T @ block[quiet], rcond=0.01)[0]
        block -= design[:, : 2 * tones] @ fit[: 2 * tones]
        amplitudes.append(fit[:tones] + 1j * fit[tones : 2 * tones])
    return values, _cross_power(np.array(amplitudes)) / 2


def _bridged(values: NDArray[np.float32], is_quiet: NDArray[np.bool_], span: int) -> NDArray[np.float32]:
    """With each pulse replaced by the baseline, which is the mean of `span` quiet frames at a time."""
    quiet, frames = np.flatnonzero(is_quiet), np.arange(len(values))
    groups = quiet[: len(quiet) // span * span].reshape(-1, span)
    levels = values[groups].mean(axis=1)
    baseline = np.column_stack([np.interp(frames, groups.mean(axis=1), level) for level in levels.T])
    # The noise about the baseline is missing wherever a pulse was, so what is left of it counts for more.
    weights = is_quiet[:, None] * np.sqrt(len(values) / len(quiet))
    return np.asarray(baseline + weights * (values - baseline), np.float32)
