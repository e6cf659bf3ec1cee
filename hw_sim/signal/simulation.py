"""An instrument with particles flowing through it, as an endless stream with its ground truth."""

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cython_ext import synthesis
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, load_instrument
from edge.contracts.optics import Polarisation
from hw_sim.optics.geometry import REACH_SIGMAS
from hw_sim.optics.spheres import Array
from hw_sim.signal.arrivals import PARTICLE, TRUTH_FIELDS, ParticleArrivals, blank_crossings
from hw_sim.signal.detectors import Detectors
from hw_sim.signal.faults import FaultInjector
from hw_sim.signal.optical_setup import OpticalSetup
from hw_sim.signal.scenario import resolve_scenario, value_at

# The truth of this many particles waits for `take_truth`; a stream that never asks stays in bounded memory.
MOST_TRUTH_ROWS = 500_000
LONGEST_S = 1e9

_CHUNK_FRAMES = 8192
_LONGEST_CHUNK_S = 0.25


class Simulation:
    """The same seed gives the same stream, however it is cut into calls.

    `scenario` is a TOML file or a setup's name. Any key may also be given as a keyword, which then wins:
    `laser_power=0.9`, `added_per_s={"bubble": 1}` or `hardware={"unit": 1}`. `relit` shows the very
    same crossings under another incident polarisation.
    """

    def __init__(
        self,
        instrument: Instrument | str | Path,
        *,
        seed: int = 0,
        mixture: Mapping[str, float] | None = None,
        rate_per_s: float | None = None,
        evenly_spaced: bool = False,
        scenario: str | Path | None = None,
        relit: Polarisation | None = None,
        **settings: Any,
    ) -> None:
        if seed < 0:
            raise PolarpulseError(f"the seed must be 0 or more, found {seed}")
        self.instrument = load_instrument(instrument)
        settings |= {"mixture": mixture, "rate_per_s": rate_per_s, "evenly_spaced": evenly_spaced or None}
        self.scenario = resolve_scenario(self.instrument, scenario, settings)
        self.rig = OpticalSetup(self.instrument, self.scenario.hardware, relit)
        # Frames delivered so far.
        self.frames = 0
        self._arrivals = ParticleArrivals(self.rig, self.scenario, seed)
        self._detectors = Detectors(self.rig, self.scenario, np.random.default_rng([seed, 0]))
        rate_hz, dark_v = self.instrument.sample_rate_hz, self._detectors.dark_v
        self._faults = [
            FaultInjector(fault, rate_hz, dark_v, np.random.default_rng([seed, 3, number]))
            for number, fault in enumerate(self.scenario.faults)
        ]
        self._crossings = blank_crossings(0, self.rig)
        self._truth: deque[Array] = deque()
        self._truth_rows = self._truth_dropped = 0
        # Rendering in chunks of a fixed length is what makes the stream independent of the calls.
        self._chunk_frames = min(_CHUNK_FRAMES, 1 + int(_LONGEST_CHUNK_S * rate_hz))
        self._unread = np.empty((0, len(self.instrument.channels)), np.float32)

    @property
    def classes(self) -> tuple[str, ...]:
        """The kinds of particle that can arrive, in alphabetical order."""
        return self._arrivals.names

    def rates_per_s(self, times_s: Array) -> Array:
        """The true arrival rates (classes, times)."""
        return self._arrivals.rates_per_s(times_s)

    def per_ml(self, time_s: float) -> dict[str, float]:
        """The true concentration of each kind at this time."""
        times_s = np.array([time_s])
        ml_per_s = self.rig.ml_per_s * value_at(self.scenario.flow_speed, times_s)
        return dict(zip(self.classes, (self.rates_per_s(times_s) / ml_per_s)[:, 0].tolist(), strict=True))

    def light(self, frames: int) -> NDArray[np.float32]:
        """The next (frames, channels) detector volts, before any clipping or digitising."""
        volts = np.empty((frames, self._unread.shape[1]), np.float32)
        filled = 0
        while filled < frames:
            if not len(self._unread):
                self._unread = self._render()
            count = min(frames - filled, len(self._unread))
            volts[filled : filled + count], self._unread = self._unread[:count], self._unread[count:]
            filled += count
            self.frames += count
        return volts

    def samples(self, frames: int) -> NDArray[np.int16]:
        """The next (frames, channels) counts, clipped at the rails."""
        counts = self.light(frames)
        counts *= 1 / self.rig.volts_per_count
        np.clip(counts, self.rig.rails[0], self.rig.rails[1], out=counts)
        return np.rint(counts, out=counts).astype(np.int16)

    def blocks(self, frames: int, block_frames: int = _CHUNK_FRAMES) -> Iterator[NDArray[np.int16]]:
        """The next `frames` of `samples`, a block at a time."""
        for start in range(0, frames, block_frames):
            yield self.samples(min(block_frames, frames - start))

    def frames_in(self, seconds: float) -> int:
        frames = round(seconds * self.instrument.sample_rate_hz) if 0 < seconds <= LONGEST_S else 0
        if not frames:
            raise PolarpulseError(
                f"the length must be from one sample to {LONGEST_S:g} s, found {seconds:g} s"
            )
        return frames

    def take_truth(self) -> Array:
        """The particles whose centres have been delivered since the last call, as a structured array.

        Fields: time_s, class, diameter_um, index, aspect_ratio, width_s, height_v, peak_sigma, saturated.
        """
        if self._truth_dropped:
            dropped, self._truth_dropped = self._truth_dropped, 0
            raise PolarpulseError(
                f"the truth of {dropped:,} particles was dropped; take it at least every {MOST_TRUTH_ROWS:,}"
            )
        waiting = np.concatenate([np.empty(0, PARTICLE), *self._truth])
        due = np.searchsorted(waiting["time_s"], self.frames / self.instrument.sample_rate_hz)
        self._truth, self._truth_rows = deque([waiting[due:]]), len(waiting) - int(due)
        names = np.array(self.classes, str)
        fields = [
            ("class", names.dtype.str) if name == "kind" else (name, kind) for name, kind in TRUTH_FIELDS
        ]
        truth = waiting[:due][[name for name, _ in TRUTH_FIELDS]].astype(fields)
        truth["class"] = names[waiting["kind"][:due]]
        return truth

    def _render(self) -> NDArray[np.float32]:
        rate_hz, lead_s = self.instrument.sample_rate_hz, self._arrivals.lead_s
        start_s, end_s = self.frames / rate_hz, (self.frames + self._chunk_frames) / rate_hz
        while self._arrivals.drawn_until_s < end_s + lead_s:
            self._admit_slice()
        first, last = np.searchsorted(self._crossings.particles["time_s"], [start_s - lead_s, end_s + lead_s])
        near, self._crossings = self._crossings[first:last], self._crossings[first:]

        volts = np.zeros((self._chunk_frames, self._unread.shape[1]), np.float32)
        particles = near.particles
        widths = particles["width_s"].astype(float) * rate_hz
        centres = particles["time_s"] * rate_hz - self.frames - widths * particles["envelope_lead"]
        sigmas = widths * particles["envelope_sigma"]
        synthesis.add_pulses(volts, centres, sigmas, near.knots, REACH_SIGMAS)
        self._detectors.read_out(volts, self.frames)
        for fault in self._faults:
            fault.apply(volts, self.frames)
        return volts

    def _admit_slice(self) -> None:
        crossings = self._arrivals.next_slice()
        particles = crossings.particles
        if not len(particles):
            return
        measured = self._detectors.measure(crossings.knots, particles["time_s"])
        particles["height_v"], particles["peak_sigma"], particles["saturated"] = measured
        self._crossings += crossings
        self._truth.append(particles)
        self._truth_rows += len(particles)
        while self._truth_rows - len(self._truth[0]) > MOST_TRUTH_ROWS:
            dropped = len(self._truth.popleft())
            self._truth_rows -= dropped
            self._truth_dropped += dropped
