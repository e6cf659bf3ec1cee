"""How many particles a second this computer can take, timed on a made-up pulse train."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge.acquire.source import Block
from edge.contracts.instrument import Instrument
from edge.contracts.particles import Particles
from edge.contracts.sidecar import Origin
from edge.pulses.classifier import Classifier
from edge.pulses.pipeline import Pipeline

# Much closer, and a real stream's pulses would mostly overlap.
SPACING_WIDTHS = 4
_LOOP_PULSES, _LOOP_SAMPLES = 64, 1 << 20
_NOISE_COUNTS, _HEIGHT_COUNTS = 4.0, (2_000, 20_000)
# The trigger learns the noise first, and the runtime its tensor sizes.
_WARM_UP_LOOPS, _WARM_UP_WIDTHS = 4, 100
_TIMED_CPU_S = 0.2


@dataclass(frozen=True)
class Headroom:
    # Found, measured and labelled in a second of one core, in the full batches that a backlog gives.
    particles_per_s: float
    # The train's own rate, and the share of a core that it takes in the small batches of a live node.
    train_per_s: float
    core_share: float


class _PulseTrain:
    """An endless loop of Gaussian pulses in noise, at the instrument's rate and width."""

    origin: Origin = "simulated"
    name = "a made-up pulse train"
    live = segmented = False
    frames: int | None = None

    def __init__(self, instrument: Instrument, width_frames: float) -> None:
        self.instrument = instrument.model_copy(update={"clip_counts": None})
        self.spacing_frames = spacing = round(SPACING_WIDTHS * width_frames)
        channels, rng = len(instrument.channels), np.random.default_rng(0)
        pulses = min(max(_LOOP_SAMPLES // (spacing * channels), 1), _LOOP_PULSES)
        shape = np.exp(-0.5 * ((np.arange(spacing) - spacing / 2) * 6 / width_frames) ** 2)
        sign = -1 if instrument.trigger.polarity == "negative" else 1
        light = (sign * rng.uniform(*_HEIGHT_COUNTS, (pulses, 1, channels)) * shape[:, None]).reshape(
            -1, channels
        )
        self.loop = np.rint(rng.normal(light, _NOISE_COUNTS)).astype(np.int16)

    def items(self, wait_s: float) -> Iterator[Block]:
        """Blocks that last `wait_s` at most."""
        frames = max(1, round(wait_s * self.instrument.sample_rate_hz))
        return itertools.cycle(np.split(self.loop, range(frames, len(self.loop), frames)))

    def stop(self) -> None: ...

    def health(self) -> dict[str, Any]:
        return {}

    def close(self) -> None: ...


def measure_headroom(instrument: Instrument, classifier: Classifier | None, tick_s: float) -> Headroom:
    """CPU time of this thread, so other programs barely move it. Acquisition and storage are left out."""
    assert instrument.pulse_samples is not None
    train, found = _PulseTrain(instrument, instrument.pulse_samples), 0

    def count(particles: Particles) -> None:
        nonlocal found
        found += len(particles)

    pipeline = Pipeline(train, count)
    pipeline.use(classifier)
    front_end = pipeline.front_end

    def run(blocks: Iterator[Block], *, flush: bool) -> tuple[float, float]:
        """Particles, and seconds of signal, for each second of CPU."""
        found_before, frames_before, started = found, front_end.frames_read, time.thread_time()
        while time.thread_time() - started < _TIMED_CPU_S:
            front_end.push(next(blocks))
            if flush:
                front_end.flush()
        front_end.flush()
        cpu_s = time.thread_time() - started
        signal_s = (front_end.frames_read - frames_before) / instrument.sample_rate_hz
        return (found - found_before) / cpu_s, signal_s / cpu_s

    while front_end.frames_read < max(
        _WARM_UP_LOOPS * len(train.loop), _WARM_UP_WIDTHS * instrument.pulse_samples
    ):
        front_end.push(train.loop)
    front_end.flush()
    particles_per_s, _ = run(itertools.repeat(train.loop), flush=False)
    _, times_real_time = run(train.items(tick_s), flush=True)
    return Headroom(particles_per_s, instrument.sample_rate_hz / train.spacing_frames, 1 / times_real_time)
