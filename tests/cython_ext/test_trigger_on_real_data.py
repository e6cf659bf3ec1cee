import numpy as np
import pytest

from tests.support.signals import Found, rig

FIRST_PULSE = 203
SAMPLES_PER_US = 250
DROPLET_PERIOD = 369


@pytest.mark.parametrize("width", [25, 40])
def test_finds_the_second_of_two_photomultiplier_pulses_within_50_ns(real_data, width):
    folder = real_data / "double_pulses"
    records = np.load(folder / "waveforms.npz")["volts"].transpose(0, 2, 1)
    delays = np.loadtxt(next(folder.glob("*.dat")), delimiter=",")[:, 2] * SAMPLES_PER_US
    found = Found(rig(width, 2, 250e6), np.ascontiguousarray(records).reshape(-1, 2))
    # The rest are the tubes' afterpulses, of a few millivolts.
    found.frames = found.frames[found.heights.max(axis=1) > 0.02]
    firsts = np.arange(len(records)) * records.shape[1] + FIRST_PULSE
    assert np.mean((found.near(firsts, 12.5) == 1) & (found.near(firsts + delays, 12.5) == 1)) >= 0.99


@pytest.mark.parametrize("columns", [[0], [1], [0, 1]])
def test_counts_the_droplets(real_data, columns):
    trace = np.ascontiguousarray(np.loadtxt(real_data / "droplets" / "data.txt")[:, columns])
    found = Found(rig(DROPLET_PERIOD, len(columns)), trace)
    assert 25 <= len(found) <= 27
    assert np.median(np.diff(found.frames)) == pytest.approx(DROPLET_PERIOD, abs=5)


def test_finds_the_flash_at_the_front_of_each_droplet(real_data):
    trace = np.loadtxt(real_data / "droplets" / "data.txt")[:, :1].copy()
    assert (Found(rig(100), trace).near(135 + DROPLET_PERIOD * np.arange(20), 45) == 1).all()
