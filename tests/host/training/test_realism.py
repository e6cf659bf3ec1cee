"""Giving made-up DATA the traits of an instrument that is slower, noisier and hums."""

import json
from contextlib import closing

import numpy as np
import pytest
from scipy import signal

from edge.contracts.errors import PolarpulseError
from host.cli.train import _describe_likeness
from host.readers.folder import read_data_folder
from host.readers.recordings import open_lab_recording
from host.training.dataset import load_dataset
from host.training.domain_adaptation import match_instrument
from host.training.encoding import fit_framing
from tests.host.training import made_up

STRETCH, LAG_FRAMES, NOISE, HUM = 1.25, 6, 8, 6


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("like")
    made_up.write_data(folder, made_up.write_stream, {"round": 300, "skewed": 300}, channels=2)
    return read_data_folder(folder, made_up.instrument(2))


def stream(count=300):
    both = np.stack([made_up.pulses(name, count // 2, 7, channels=2)[0] for name in ("round", "skewed")], 1)
    return both.reshape(-1, 2)


def save(path, samples, **sidecar):
    np.save(path / "own.npy", samples.astype(np.float32))
    (path / "own.json").write_text(json.dumps(sidecar))
    return path / "own.npy"


def samples_of(folder):
    """The first recording, as it is read."""
    first = folder.recordings[0]
    with closing(open_lab_recording(first.path, first.instrument)) as source:
        altered = folder.alter(source, first) if hasattr(folder, "alter") else source
        return np.concatenate([block.copy() for block in altered.items(1)])


def background_of(folder):
    return samples_of(folder).reshape(-1, made_up.SPACING, 2)[:, :120] - 500


def test_stretch_lag_noise_and_shared_hum_are_estimated_and_applied(data, tmp_path):
    samples = signal.resample_poly(stream(600) - 500, 5, 4, axis=0)
    kept = np.exp(-1 / LAG_FRAMES)
    samples = signal.lfilter([1 - kept], [1, -kept], samples, axis=0)
    samples += np.random.default_rng(0).normal(0, NOISE, samples.shape)
    samples += HUM * 2**0.5 * np.sin(2 * np.pi * 50 * np.arange(len(samples)) / made_up.RATE_HZ)[:, None]

    altered = match_instrument(data, save(tmp_path, samples, gaps=[[100_000, 50]], origin="measured"))

    found = altered.estimates
    assert found["stretch"] == pytest.approx(STRETCH, rel=0.06)
    assert found["lag_s"] * made_up.RATE_HZ == pytest.approx(LAG_FRAMES, rel=0.2)
    assert found["background"] == pytest.approx([np.hypot(NOISE, HUM)] * 2, rel=0.1)
    assert found["data_background"] == pytest.approx([3, 3], rel=0.1)
    background = background_of(altered).reshape(-1, 2)
    assert background.std(axis=0) == pytest.approx(np.hypot(NOISE, HUM), rel=0.15)
    assert np.cov(background.T)[0, 1] == pytest.approx(HUM**2, rel=0.3)
    # The first frames of each slot lie two whole cycles apart, so only a steady tone survives their mean.
    assert background_of(altered)[:20].mean(axis=0).std() > 0.7 * HUM
    dataset, plain = (load_dataset(folder, fit_framing(folder)) for folder in (altered, data))
    widening = 2 ** (dataset.split.train.summary[:, 1].mean() - plain.split.train.summary[:, 1].mean())
    assert STRETCH < widening < 1.25 * STRETCH
    assert all(row["used"] > 270 for row in dataset.counts.values())
    assert dataset.provenance()["like"]["origin"] == "measured"
    assert _describe_likeness(found).startswith("Made like own.npy: pulses 1.")


def test_a_recording_of_the_same_instrument_changes_next_to_nothing(data, tmp_path):
    altered = match_instrument(data, save(tmp_path, stream()))
    assert altered.estimates["stretch"] == pytest.approx(1, abs=0.04)
    assert altered.estimates["lag_s"] * made_up.RATE_HZ < 2
    assert background_of(altered).std() == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("change", "sidecar", "cause"),
    [
        (lambda samples: samples[:8000], {}, "and 50 are needed"),
        (lambda samples: samples.reshape(-1, made_up.SPACING, 2), {}, "needs continuous recordings"),
        (lambda samples: -samples, {}, "opposite signs"),
        (lambda samples: samples, {"unit": "V"}, "its unit is 'V'"),
        (lambda samples: samples, {"gaps": [[at, 5] for at in range(800, 120_000, 800)]}, "too little quiet"),
    ],
)
def test_a_recording_that_cannot_teach_is_refused(data, tmp_path, change, sidecar, cause):
    with pytest.raises(PolarpulseError, match=f"own.npy: .*{cause}"):
        match_instrument(data, save(tmp_path, change(stream()), **sidecar))
