import numpy as np
import pytest

from edge.pulses.levels import LevelMeter
from tests.support.signals import gaussians, noise, rig


def measure(samples, block_frames=None, **instrument):
    meter = LevelMeter(rig(**instrument).model_copy(update={"units_per_count": 0.5}), span_s=1)
    for start in range(0, len(samples), block_frames or len(samples)):
        meter.add(samples[start : start + (block_frames or len(samples))])
    return meter.take()["c0"]


def test_pulses_move_neither_level_nor_noise():
    samples = 100 + noise(100_000, sigma=3) + gaussians(100_000, np.arange(250, 100_000, 499), 900, 48)
    level = measure(samples)
    assert (level.level, level.noise) == (pytest.approx(50, abs=0.3), pytest.approx(1.5, rel=0.1))
    assert (level.lowest, level.highest) == (samples.min() / 2, samples.max() / 2)
    assert measure(samples, block_frames=7) == level


def test_noise_under_a_count_is_still_seen():
    counts = np.rint(noise(100_000, sigma=0.35)).astype(np.int16)
    assert measure(counts).noise == pytest.approx(counts.std() / 2, rel=0.1)


def test_a_single_clipped_sample_is_counted_at_either_rail():
    samples = noise(100_000)
    samples[[1, 2], 0] = -100, 100
    assert measure(samples, clip_counts=(-100, 100)).clipped_share == 2e-5
