"""`host train --like`: simulated recordings as a user's own instrument would have made them.

Its noise, speed and bandwidth are estimated from a recording with no labels.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, signal, spatial

from edge.acquire.source import Gap, Item, Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.manifest import Framing
from edge.contracts.particles import UNCLASSIFIABLE, Flag
from edge.pulses.front_end import Pulses
from edge.pulses.scan import InMemory, scan
from host.readers.folder import DataFolder, Recording
from host.readers.recordings import open_lab_recording
from host.training.noise_spectrum import NoiseSpectrum, mean_spectrum, measure_spectrum
from host.training.pulses import AdaptedFolder, SourceView

# Recordings of DATA, spread over its classes, that stand for all of it.
_MEASURED_RECORDINGS = 16
Floats = NDArray[np.float64]
Opener = Callable[[], Source]

LEAST_PULSES = 50
# No more than this many values of a set of recordings are read, which bounds time and memory.
_MOST_VALUES = 1 << 24
_OUTLINE_BINS, _OUTLINE_WIDTHS = 96, 3.0
_NEIGHBOURS = 5
_MOST_STRETCH = 3.0


@dataclass(frozen=True)
class CleanPulses:
    """The clean pulses of some recordings."""

    # (pulses, bins): the trigger channels about the pulse's centre, in a frame of fixed duration.
    outlines: Floats
    # (pulses, values): log2 of height and the channels' shares, none of which depends much on speed.
    features: Floats


def match_instrument(data: DataFolder, recording: Path) -> AdaptedFolder:
    """DATA, labels kept, as the instrument that made `recording` would have given it.

    DATA keeps its own clock, so that its hum stays at the mains' frequency, where the front end cancels it.
    The lag and the noise are put on that clock, and the stretch goes into the encoded widths alone.
    """
    open_wanted = partial(open_lab_recording, recording, data.instrument)
    with closing(open_wanted()) as source:
        if source.segmented or any(each.segmented for each in data.recordings):
            raise PolarpulseError(
                f"{recording if source.segmented else data.path}: holds segmented pulses, which show nothing "
                "of the background between them; --like needs continuous recordings"
            )
        origin = source.origin
    wanted, wanted_background = measure_instrument([open_wanted], data.instrument, recording)
    model, own_background = _measure_data(data, lag_s=0)
    stretch, lag_widths = fit_response(model, wanted, recording)
    lag_s = lag_widths * (data.instrument.trigger.pulse_width_s or 0)
    # The lag smooths DATA's own noise too, so what is missing is known only now.
    _, lagged_background = _measure_data(data, lag_s / stretch)
    loop_at = cache(wanted_background.stretched(1 / stretch).beyond(lagged_background).loop)

    def alter(source: Source, one: Recording) -> Source:
        # Each recording enters the loop at a place of its own, wherever DATA lies.
        start = zlib.crc32(f"{one.path.parent.name}/{one.path.name}".encode(errors="replace"))
        loop = loop_at(source.instrument.sample_rate_hz)
        return WithAddedNoise(LowPassed(source, lag_s / stretch), loop, data.instrument.unit, start)

    estimates = {
        "recording": recording.name,
        "origin": origin,
        "pulses": len(wanted.outlines),
        "stretch": stretch,
        "lag_s": lag_s,
        "unit": data.instrument.unit,
        "background": wanted_background.deviations().tolist(),
        "data_background": own_background.deviations().tolist(),
    }
    kept = {field.name: getattr(data, field.name) for field in fields(DataFolder)}
    return AdaptedFolder(**kept, alter=alter, stretch=stretch, estimates=estimates)


def _measure_data(data: DataFolder, lag_s: float) -> tuple[CleanPulses, NoiseSpectrum]:
    def open_lagging(one: Recording) -> Source:
        return LowPassed(open_lab_recording(one.path, one.instrument), lag_s)

    chosen = np.unique(np.linspace(0, len(data.recordings) - 1, _MEASURED_RECORDINGS).round().astype(int))
    return measure_instrument(
        [partial(open_lagging, data.recordings[at]) for at in chosen], data.instrument, data.path
    )


class LowPassed(SourceView):
    """A stream through a one-pole low-pass filter."""

    def __init__(self, source: Source, lag_s: float) -> None:
        super().__init__(source, source.instrument)
        # The pole whose response has the lag's variance, which is right even for a lag under one sample.
        variance = (lag_s * source.instrument.sample_rate_hz) ** 2
        self._pole = np.float32(2 * variance / (2 * variance + 1 + (4 * variance + 1) ** 0.5))

    def items(self, wait_s: float) -> Iterator[Item | None]:
        taps, state = np.array([[1 - self._pole, 0], [1, -self._pole]], np.float32), None
        for item in self._source.items(wait_s):
            if isinstance(item, np.ndarray) and len(item):
                block = item.astype(np.float32)
                state = block[:1] * self._pole if state is None else state
                block, state = signal.lfilter(*taps, block, axis=0, zi=state)
                yield np.ascontiguousarray(block)
            else:
                yield item


class WithAddedNoise(SourceView):
    """A stream laid on a loop of background, whose values are in `unit`."""

    def __init__(self, source: Source, loop: NDArray[np.float32], unit: str, start: int) -> None:
        own = source.instrument
        super().__init__(source, own)
        self._counts_per_unit = np.float32((unit_factor(unit, own.unit) or 1) / own.units_per_count)
        self._loop, self._start = loop, start

    def items(self, wait_s: float) -> Iterator[Item | None]:
        at = self._start
        for item in self._source.items(wait_s):
            if isinstance(item, np.ndarray):
                rows = np.arange(at, at + len(item)) % len(self._loop)
                at += len(item)
                yield item + self._counts_per_unit * self._loop.take(rows, axis=0)
            else:
                yield item


def measure_instrument(
    openers: Sequence[Opener], instrument: Instrument, name: object
) -> tuple[CleanPulses, NoiseSpectrum]:
    """Read the start of each recording. Heights and background are in the unit of `instrument`."""
    outlines, features, backgrounds, weights = [], [], [], []
    for opener in openers:
        with closing(opener()) as source:
            stretches = list(_stretches(source, _MOST_VALUES // len(openers)))
            own = source.instrument
        scale = own.units_per_count * (unit_factor(own.unit, instrument.unit) or 1)
        window_s = _OUTLINE_WIDTHS * (own.trigger.pulse_width_s or 0)
        framing = Framing(bins=_OUTLINE_BINS, window_s=window_s, window_widths=0)
        for counts in stretches:
            stretch = InMemory(own, source.name, [counts])
            found = scan(stretch, framing=framing, unit=instrument.unit).pulses()
            clean = found.flags & int(UNCLASSIFIABLE | Flag.COINCIDENT | Flag.SATURATED) == 0
            outlines.append(_outlines(found.shape[clean], found.summary[clean], own))
            features.append(np.delete(found.summary[clean], 1, axis=1))
            is_quiet = _quiet_frames(len(counts), found, own)
            if background := measure_spectrum(counts * np.float32(scale), is_quiet, own):
                backgrounds.append(background)
                weights.append(len(counts))
    if (pulses := sum(map(len, outlines))) < LEAST_PULSES:
        raise PolarpulseError(
            f"{name}: has {pulses} clean pulses, and {LEAST_PULSES} are needed to learn what they are like; "
            "record for longer, or check the instrument's [trigger] with `host detect`"
        )
    if not backgrounds:
        raise PolarpulseError(
            f"{name}: has too little quiet between its pulses and gaps to show the noise; record a more "
            "dilute sample"
        )
    return CleanPulses(np.vstack(outlines), np.vstack(features)), mean_spectrum(backgrounds, weights)


def _stretches(source: Source, most_values: int) -> Iterator[NDArray[np.float32]]:
    """The samples from gap to gap."""
    blocks: list[NDArray[np.float32]] = []
    for item in source.items(wait_s=1):
        if isinstance(item, np.ndarray):
            blocks.append(item.astype(np.float32))
            most_values -= item.size
        if isinstance(item, Gap) and blocks:
            yield np.concatenate(blocks)
            blocks = []
        if most_values <= 0:
            break
    if blocks:
        yield np.concatenate(blocks)


def _outlines(shape: NDArray[np.int8], summary: NDArray[np.float32], own: Instrument) -> Floats:
    shares = np.exp2(summary[:, 2 : 2 + len(own.channels)]) * np.isin(own.channels, own.trigger_channels)
    return np.asarray(np.einsum("pbc,pc->pb", shape, shares / shares.sum(axis=1, keepdims=True)), float)


def _quiet_frames(frames: int, found: Pulses, own: Instrument) -> NDArray[np.bool_]:
    # Three times area over height is seven standard deviations of a Gaussian, which leaves room for a tail.
    centres, reaches = found.centre_s * own.sample_rate_hz, 3 * found.width_s * own.sample_rate_hz
    starts, ends = (np.clip(centres + side * reaches, 0, frames).astype(int) for side in (-1, 1))
    entered = np.bincount(starts, minlength=frames + 1) - np.bincount(ends, minlength=frames + 1)
    return np.asarray(entered.cumsum()[:frames] == 0)


def fit_response(model: CleanPulses, wanted: CleanPulses, name: object) -> tuple[float, float]:
    """The stretch, and the one-pole lag in pulse widths, that turn `model`'s outlines into `wanted`'s.

    The two hold different mixtures, and big particles give wide pulses. So each wanted pulse is compared with
    the model's pulses that look most like it. Only the brighter half count: noise hides the others' tails.
    """
    is_bright = wanted.features[:, 0] >= np.median(wanted.features[:, 0])
    spread = model.features.std(axis=0) + 0.01
    _, neighbours = spatial.KDTree(model.features / spread).query(
        wanted.features[is_bright] / spread, _NEIGHBOURS
    )
    before, after = model.outlines[neighbours].mean(axis=(0, 1)), wanted.outlines[is_bright].mean(axis=0)
    if before.sum() * after.sum() < 0:
        raise PolarpulseError(
            f"{name}: its pulses and those of DATA have opposite signs; state the polarity in the "
            "instrument's [trigger], and simulate DATA with that instrument"
        )
    # In pulse widths. The lag is applied as a spectrum, so that the fit is smooth in it down to zero.
    times = (np.arange(_OUTLINE_BINS) + 0.5 - _OUTLINE_BINS / 2) * _OUTLINE_WIDTHS / _OUTLINE_BINS
    turns = 2j * np.pi * np.fft.rfftfreq(_OUTLINE_BINS, times[1] - times[0])

    def residuals(guess: Floats) -> Floats:
        stretch, lag, delay, gain = guess
        waves = np.fft.rfft(np.interp(times / stretch, times, before)) * np.exp(turns * (lag - delay))
        return np.asarray(gain * np.fft.irfft(waves / (1 + turns * lag), _OUTLINE_BINS) - after)

    limits = ([1 / _MOST_STRETCH, 0, -0.5, 0], [_MOST_STRETCH, 1, 0.5, np.inf])
    stretch, lag, _, _ = optimize.least_squares(residuals, [1, 0.05, 0, 1], bounds=limits).x
    return float(stretch), float(lag)
