import numpy as np
import pandas as pd
import pytest

from edge.contracts.errors import PolarpulseError
from tests.host.cli.test_inspect import host
from tests.host.readers.lab_files import NAMES, values
from tests.support.signals import gaussians, noise, rig

FRAMES = 40_000
CENTRES = np.arange(1000, FRAMES, 2000)
CARRIER = np.cos(2 * np.pi * np.arange(FRAMES) / 37)[:, None]
PULSES = gaussians(FRAMES, CENTRES, np.linspace(100, 300, len(CENTRES)), 360)


def saved(tmp_path, **columns):
    table = pd.DataFrame(noise(2000, 3), columns=NAMES).assign(**columns)
    table.to_csv(path := tmp_path / "a.csv", index=False)
    return path


@pytest.mark.parametrize(
    "columns",
    [
        {"fwd": np.exp(noise(2000, sigma=0.4, seed=1)[:, 0])},
        {"time": np.random.default_rng(0).exponential(size=2000).cumsum()},
        {"id": np.arange(2000) * 3},
    ],
)
def test_a_row_per_particle_is_refused_as_such(tmp_path, columns):
    with pytest.raises(PolarpulseError, match="a row per particle"):
        values(saved(tmp_path, **columns))


def test_names_of_features_are_refused_unless_a_rate_is_stated(tmp_path):
    path = saved(tmp_path, area=noise(2000, seed=1)[:, 0])
    with pytest.raises(PolarpulseError, match=r"a row per particle.*--rate"):
        values(path, channels="fwd,side,area")
    assert len(values(path, channels="fwd,side,area", rate=50_000)) == 2000


@pytest.mark.parametrize("fwd", [0, np.random.default_rng(0).poisson(0.7, 2000), PULSES[:2000, 0]])
def test_a_blank_or_a_stream_is_no_table_of_particles(tmp_path, fwd):
    assert len(values(saved(tmp_path, fwd=fwd))) == 2000


def test_pulses_that_oscillate_are_refused_unless_a_polarity_is_stated(tmp_path):
    np.save(path := tmp_path / "a.npy", PULSES * CARRIER + noise(FRAMES, sigma=5))
    with pytest.raises(PolarpulseError, match="pulses oscillate"):
        values(path, rig(300))
    with pytest.raises(PolarpulseError, match="pulses oscillate"):
        host("inspect", path, "--rate", 1e5, "--out", tmp_path / "rig.toml")
    assert not (tmp_path / "rig.toml").exists()
    assert len(values(path, rig(300, polarity="positive"))) == FRAMES


@pytest.mark.parametrize(
    "signal",
    [
        PULSES - np.roll(PULSES, 200),
        PULSES * (1 + CARRIER),
        PULSES + 300 * CARRIER,
        PULSES + gaussians(FRAMES, CENTRES + 700, 2000, 16) * (-1) ** np.arange(FRAMES)[:, None],
    ],
    ids=["bipolar", "on a pedestal", "a tone", "ringing spikes"],
)
def test_other_signals_of_both_signs_are_read(tmp_path, signal):
    np.save(path := tmp_path / "a.npy", signal + noise(FRAMES, sigma=5))
    assert len(values(path, rig(300))) == FRAMES
