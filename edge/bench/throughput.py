"""How many particles a second this computer can take, timed on a made-up pulse train."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge.acquire.source import Block
from edge.contracts.instrument import Instrument
from edge.pulses.classifier import Classifier
from edge.pulses.scan import InMemory, scan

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


def _pulse_train(instrument: Instrument, width_frames: float, spacing: int) -> Block:
    """Gaussian pulses in noise, to be played in a loop."""
    channels, rng = len(instrument.channels), np.random.default_rng(0)
    pulses = min(max(_LOOP_SAMPLES // (spacing * channels), 1), _LOOP_PULSES)
    shape = np.exp(-0.5 * ((np.arange(spacing) - spacing / 2) * 6 / width_frames) ** 2)
    sign = -1 if instrument.trigger.polarity == "negative" else 1
    light = sign * rng.uniform(*_HEIGHT_COUNTS, (pulses, 1, channels)) * shape[:, None]
    return np.rint(rng.normal(light.reshape(-1, channels), _NOISE_COUNTS)).astype(np.int16)


def measure_headroom(instrument: Instrument, classifier: Classifier | None, tick_s: float) -> Headroom:
    """CPU time of this thread, so other programs barely move it. Acquisition and storage are left out."""
    width_frames, rate_hz = instrument.pulse_samples, instrument.sample_rate_hz
    assert width_frames is not None
    spacing = round(SPACING_WIDTHS * width_frames)
    loop = _pulse_train(instrument, width_frames, spacing)
    unclipped = instrument.model_copy(update={"clip_counts": None})
    scanning = scan(InMemory(unclipped, "a made-up pulse train"), classifier)
    front_end = scanning.front_end

    def run(blocks: Iterator[Block], *, flush: bool) -> tuple[float, float]:
        """Particles, and seconds of signal, for each second of CPU."""
        found, frames, started = front_end.found, front_end.frames_read, time.thread_time()
        while time.thread_time() - started < _TIMED_CPU_S:
            list(scanning.feed([next(blocks)]))
            if flush:
                list(scanning.flush())
        list(scanning.flush())
        cpu_s = time.thread_time() - started
        return (front_end.found - found) / cpu_s, (front_end.frames_read - frames) / rate_hz / cpu_s

    while front_end.frames_read < max(_WARM_UP_LOOPS * len(loop), _WARM_UP_WIDTHS * width_frames):
        list(scanning.feed([loop]))
    list(scanning.flush())
    particles_per_s, _ = run(itertools.repeat(loop), flush=False)
    tick_frames = max(1, round(tick_s * rate_hz))
    ticks = np.split(loop, range(tick_frames, len(loop), tick_frames))
    _, times_real_time = run(itertools.cycle(ticks), flush=True)
    return Headroom(particles_per_s, rate_hz / spacing, 1 / times_real_time)
