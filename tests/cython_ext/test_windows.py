"""Segmented pulses that are padded with zeros, or far shorter than their windows."""

import numpy as np
import pytest

from edge.contracts.instrument import Instrument
from edge.pulses.scan import InMemory, scan
from tests.support.signals import gaussians, noise


def measured(*windows, **trigger):
    names = [f"c{k}" for k in range(windows[0].shape[1])]
    instrument = Instrument(name="rig", sample_rate_hz=1, channels=names, trigger=trigger)
    return scan(InMemory.of_windows(instrument, "test", windows)).pulses()


@pytest.mark.parametrize("padding", [1, 2, 300])
@pytest.mark.parametrize("level", [10, -10])
def test_zero_padding_is_neither_background_nor_signal(padding, level):
    window = level + gaussians(40, 20, 50, 12) * [1, 0] + noise(40, 2, 0.3)
    plain, padded = measured(window), measured(np.pad(window, [(0, padding), (0, 0)]))
    assert padded.heights == pytest.approx(plain.heights, abs=1e-3)
    assert padded.areas == pytest.approx(plain.areas, abs=1e-3)


@pytest.mark.parametrize("start", [[0, 0, 9, 40, 30], [9, 40, 8, 2, 1], [5, -4, 9, 40, 30]])
def test_zeros_that_the_signal_reaches_are_kept(start):
    window = np.r_[start, np.zeros(20)][:, None]
    assert measured(window).areas == pytest.approx(measured(window + 100).areas)


@pytest.mark.parametrize("trigger", [{}, {"pulse_width_s": 24}])
@pytest.mark.parametrize("frames", [1200, 10_000])
@pytest.mark.parametrize("height", [100, -100])
def test_a_short_pulse_in_a_long_capture_keeps_its_height_and_area(trigger, frames, height):
    pulse = gaussians(frames, frames // 3, height, 24)
    found = measured(*(500 + pulse + noise(frames, seed=seed) for seed in range(20)), **trigger)
    assert found.heights == pytest.approx(height, rel=0.06)
    assert found.areas == pytest.approx(pulse.sum(), rel=0.06)


def test_a_later_pulse_and_another_channels_broad_signal_are_kept():
    double = gaussians(4000, [500, 3000], [100, 30], 24)
    assert measured(double + noise(4000, sigma=0.1)).areas[0] == pytest.approx(double.sum(), rel=0.05)
    both = np.hstack([gaussians(4000, 500, 300, 24), gaussians(4000, 2500, 2, 1500)])
    found = measured(both + noise(4000, 2, 0.1))
    assert found.heights[0, 0] == pytest.approx(300, rel=0.05)
    assert found.areas[0] == pytest.approx(both.sum(axis=0), rel=0.05)


def test_a_spike_does_not_pass_for_the_pulse():
    window = gaussians(4000, 2000, 10, 2000) + noise(4000)
    window[700] += 50
    assert measured(window).heights[0, 0] == pytest.approx(10, rel=0.05)
