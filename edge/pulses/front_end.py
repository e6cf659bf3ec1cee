"""The one path from samples to measured and encoded pulses, for the node and the host alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cython_ext.encode import Encoder
from cython_ext.history import NotFiniteError
from cython_ext.keeper import Holder
from cython_ext.lowpass import frames_per_cell
from cython_ext.scanner import Scanner
from cython_ext.windows import encode_windows
from edge.acquire.source import Block, Bridged, Gap, Item, Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.manifest import Framing
from edge.pulses import texture

# Enough to spread the cost of a call into Python and LiteRT, few enough to stay in cache.
BATCH_PULSES = 2048
_SIGNS = {"auto": 0, "positive": 1, "negative": -1}
# Some converters stop a few codes short of their nominal rails.
_RAIL_MARGIN = 1 / 4096
# The trigger's noise over its signal's roughness is 0.6 for white noise, and about 10 for a crowd of pulses.
_SMOOTHNESS = 4

OnWaveform = Callable[[float, NDArray[np.float32]], None]


@dataclass(frozen=True)
class Pulses:
    """One batch. Its arrays are reused for the next, so copy what you keep."""

    # How many pulses came before these.
    first: int
    # From the start of the stream or, if the pulse came cut, of its window.
    centre_s: NDArray[np.float64]
    width_s: NDArray[np.float32]
    heights: NDArray[np.float32]
    areas: NDArray[np.float32]
    flags: NDArray[np.uint8]
    # (pulses, bins, channels) and (pulses, 2 + 2 x channels). Filled only once there is a framing.
    shape: NDArray[np.int8]
    summary: NDArray[np.float32]
    # What each pulse had to exceed, in counts, and its centre in live frames.
    thresholds: NDArray[np.float32]
    live_centres: NDArray[np.float64]
    # Of the pulses whose raw samples were asked for: the particle's position, and (frames, channels) counts.
    waveforms: list[tuple[float, NDArray[np.float32]]]


class Levels(NamedTuple):
    """The signal at one moment, in the instrument's unit."""

    # Per channel, before calibration: the background, and the deviation of one sample.
    baseline: list[float]
    channel_noise: list[float]
    trigger_noise: float
    polarity: int
    # A channel's background is at the converter's rail.
    railed: bool = False
    # The signal is flat, or repeats itself.
    dead: bool = False
    # It is of sparse counts, so that a probe may well find no noise.
    counted: bool = False
    # Of the noise: see `texture`. The last two are measured only if it is smooth, as a crowd of pulses is.
    tonal_share: float = 0.0
    slow: bool = False
    skewness: float | None = None
    # The skewness and kurtosis in time of recent pulses.
    usual_shape: tuple[float, float] = (0.0, 0.0)


class Totals(NamedTuple):
    """Since the start of the stream. The first six are frames."""

    read: int = 0
    # Searched for pulses, and not. The two leave out the few that wait for the trigger.
    live: int = 0
    blind: int = 0
    # Of the blind ones. Those at a rail are flat too.
    flat: int = 0
    railed: int = 0
    stuck: int = 0
    pulses_while_blind: int = 0
    # Excursions against the pulses' polarity.
    reversals: int = 0


class FrontEnd:
    """Takes a source's items and calls `on_pulses` whenever a batch is full or flushed."""

    def __init__(
        self, instrument: Instrument, source_name: str, cut: bool, on_pulses: Callable[[Pulses], None]
    ) -> None:
        self.instrument = instrument
        self._window_frames = 0
        self.frames_lost = 0
        self._source_name = source_name
        self._on_pulses = on_pulses
        self._delivered = 0
        # Hears of each step in the background: its live frame, and its size in the pulses' direction.
        self.on_step: Callable[[int, float], None] = lambda _frame, _size: None
        self._encoder = Encoder(
            [float(name in instrument.trigger_channels) for name in instrument.channels],
            instrument.sample_rate_hz,
            instrument.units_per_count,
            saturation_levels(instrument),
            BATCH_PULSES,
            self.flush,
        )
        if instrument.calibration:
            self._encoder.calibrate(instrument.calibration.mixing(instrument.channels))
        self._scanner = None if cut else self._new_scanner()
        # By row of the batch being passed on: what its pulse had to exceed, in counts, and its live frame.
        self.thresholds = self._scanner.thresholds if self._scanner else np.ones(BATCH_PULSES, np.float32)
        self.live_centres = self._scanner.live_centres if self._scanner else np.zeros(BATCH_PULSES)

    def _new_scanner(self) -> Scanner:
        instrument, trigger = self.instrument, self.instrument.trigger
        if instrument.pulse_samples is None:
            raise PolarpulseError(
                f"{self._source_name}: a continuous signal needs a trigger; add [trigger] with pulse_width_s "
                f"(a typical pulse, foot to foot) to the file of instrument '{instrument.name}'"
            )
        return Scanner(
            self._encoder,
            instrument.sample_rate_hz,
            instrument.pulse_samples,
            _SIGNS[trigger.polarity],
            trigger.threshold_sigma,
            trigger.release_sigma,
            trigger.too_long_widths,
            (trigger.threshold or 0) / instrument.units_per_count,
            lambda frame, size: self.on_step(frame, size),
        )

    @property
    def frames_read(self) -> int:
        return self._scanner.position - self.frames_lost if self._scanner else self._window_frames

    @property
    def position(self) -> int:
        """The number of the next frame, counting lost ones."""
        return self.frames_read + self.frames_lost

    @property
    def found(self) -> int:
        """Pulses so far, passed on or not."""
        return self._delivered + self.waiting

    @property
    def waiting(self) -> int:
        """Pulses found but not yet passed on."""
        return self._encoder.count

    @property
    def frames_blind(self) -> int:
        """Frames read in which no pulse could have been found, as during a bubble."""
        return self._scanner.dead_time.blind_frames if self._scanner else 0

    @property
    def noise(self) -> float | None:
        """The sigma of the filtered trigger signal, in the instrument's unit, once it is known."""
        sigma_counts = self._scanner.noise_counts if self._scanner else 0
        return sigma_counts * self.instrument.units_per_count or None

    def totals(self) -> Totals:
        if not self._scanner:
            return Totals(self.frames_read)
        dead = self._scanner.dead_time
        frames = (
            dead.live_frames,
            dead.blind_frames,
            dead.flat_frames,
            dead.railed_frames,
            dead.stuck_frames,
        )
        return Totals(self.frames_read, *frames, dead.pulses_while_blind, self._scanner.reversals)

    def probe(self, with_spectrum: bool = True) -> Levels | None:
        """None for cut windows, while the trigger warms up, and just after a gap."""
        counts, scanner, instrument = (
            np.empty((2, len(self.instrument.channels))),
            self._scanner,
            self.instrument,
        )
        if not scanner or (roughness := scanner.probe(counts[0], counts[1])) is None:
            return None
        sigma, (smoothed, unsmoothed) = scanner.noise_counts, scanner.recent_cells()
        tonal, is_slow, skewness = 0.0, False, None
        if sigma > scanner.least_noise_counts and not scanner.dead_time.dead_run:
            is_smooth = sigma > _SMOOTHNESS * roughness
            if with_spectrum or is_smooth:
                tonal = texture.tonal_share(smoothed, unsmoothed, instrument.trigger.threshold_sigma * sigma)
            if is_smooth:
                samples = instrument.pulse_samples or 0
                is_slow = texture.is_slow(smoothed, round(samples / frames_per_cell(samples) / 2))
                skewness = None if is_slow else texture.skewness((scanner.polarity or 1) * smoothed)
        (low, high), scale = saturation_levels(instrument), instrument.units_per_count
        baseline, channel_noise = (counts * scale).tolist()
        return Levels(
            baseline,
            channel_noise,
            sigma * scale,
            scanner.polarity,
            railed=bool(counts[0].min() <= low or counts[0].max() >= high),
            dead=scanner.dead_time.dead_run > 0,
            counted=scanner.dead_time.is_counted,
            tonal_share=tonal,
            slow=is_slow,
            skewness=skewness,
            usual_shape=scanner.usual_shape,
        )

    def trigger_weights(self) -> NDArray[np.float32]:
        """What turns a pulse's calibrated heights back into the counts that the trigger saw."""
        instrument = self.instrument
        weights = np.isin(instrument.channels, instrument.trigger_channels) / instrument.units_per_count
        if instrument.calibration:
            weights = weights @ np.linalg.pinv(instrument.calibration.mixing(instrument.channels))
        return np.asarray(weights, np.float32)

    def frame_with(self, framing: Framing | None, unit: str | None = None) -> None:
        """Encode later pulses for a network that knows heights in `unit`. The trigger runs on."""
        self.flush()
        if framing is None:
            self._encoder.configure(0, 0, 0, 0, (0, 0), 1)
            return
        factor = unit_factor(self.instrument.unit, unit or self.instrument.unit)
        if factor is None:
            raise PolarpulseError(f"{self._source_name}: its unit is '{self.instrument.unit}', not '{unit}'")
        rate_hz, (shortest_s, longest_s) = self.instrument.sample_rate_hz, framing.whole_range_s
        self._encoder.configure(
            framing.bins,
            framing.window_s * rate_hz,
            framing.window_widths,
            framing.centre_at,
            (shortest_s * rate_hz, longest_s * rate_hz),
            self.instrument.units_per_count * factor,
        )

    def keep_waveforms(self, on_waveform: OnWaveform, per_second: float, burst: float) -> None:
        """Pass on some of a stream's pulses, as their `time_s` and their samples in counts."""
        rate_hz = self.instrument.sample_rate_hz
        if self._scanner:
            self._scanner.keep_waveforms(
                lambda frame, samples: on_waveform(frame / rate_hz, samples), per_second / rate_hz, burst
            )

    def hold_waveforms(self, per_second: float, burst: float) -> Holder | None:
        """Have the samples of some of each batch's pulses at hand while it is passed on."""
        self.flush()
        per_frame = per_second / self.instrument.sample_rate_hz
        return self._scanner.hold_waveforms(per_frame, burst) if self._scanner else None

    def push(self, item: Item | None) -> None:
        """Take any item of a source. Those that are neither samples nor about samples are passed over."""
        if isinstance(item, np.ndarray):
            self.push_block(item)
        elif isinstance(item, Windows):
            self._push_windows(item)
        elif isinstance(item, Gap) and self._scanner:
            self._scanner.skip(item.frames)
            self.frames_lost += item.frames
        elif isinstance(item, Bridged) and self._scanner:
            self._scanner.mark_bridged(item.frames)

    def push_block(self, block: Block) -> None:
        assert self._scanner is not None
        try:
            self._scanner.feed(block)
        except NotFiniteError as error:
            frame, channel = error.args
            raise self._not_finite(f"sample {frame - self.frames_lost}", channel) from None

    def _push_windows(self, windows: Windows) -> None:
        smoothing = frames_per_cell(samples) if (samples := self.instrument.pulse_samples) else 0
        sign = _SIGNS[self.instrument.trigger.polarity] or 1
        try:
            encode_windows(self._encoder, windows.samples, windows.offsets, smoothing, sign)
        except NotFiniteError as error:
            frame, channel = error.args
            raise self._not_finite(f"window {self.found}, sample {frame}", channel) from None
        self._window_frames += int(windows.offsets[-1] - windows.offsets[0])

    def _not_finite(self, where: str, channel: int) -> PolarpulseError:
        return PolarpulseError(
            f"{self._source_name}: {where} of channel '{self.instrument.channels[channel]}' is NaN, infinite "
            "or beyond 1e15; check the sample format, or cut that stretch out"
        )

    def flush(self) -> None:
        encoder, count = self._encoder, self._encoder.count
        if not count:
            return
        first, self._delivered = self._delivered, self._delivered + count
        encoder.count = 0
        self._on_pulses(self.rows(first, count))

    def rows(self, first: int, count: int) -> Pulses:
        encoder = self._encoder
        return Pulses(
            first,
            encoder.centre_frames[:count] / self.instrument.sample_rate_hz,
            encoder.width_s[:count],
            encoder.heights[:count],
            encoder.areas[:count],
            encoder.flags[:count],
            encoder.shape[:count],
            encoder.summary[:count],
            self.thresholds[:count],
            self.live_centres[:count],
            [],
        )

    def finish(self) -> None:
        """The source has ended: pass on every pulse that is left."""
        if self._scanner:
            self._scanner.skip(0)
        self.flush()


def saturation_levels(instrument: Instrument) -> tuple[float, float]:
    if instrument.clip_counts is None:
        return -math.inf, math.inf
    low, high = instrument.clip_counts
    margin = (high - low) * _RAIL_MARGIN
    return low + margin, high - margin
