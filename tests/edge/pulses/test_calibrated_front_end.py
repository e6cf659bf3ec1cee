import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

from cython_ext.encode import Encoder
from edge.acquire.source import Windows
from edge.contracts.manifest import Framing
from edge.contracts.particles import Flag
from edge.pulses.scan import InMemory, scan
from tests.support.calibrations import with_correction
from tests.support.signals import FIELDS, Found, gaussians, noise, rig

FRAMES = 8000
CENTRES = np.arange(300, FRAMES, 400)


def stream(channels):
    heights = np.random.default_rng(channels).uniform(200, 900, (channels, len(CENTRES)))
    return (
        np.hstack([gaussians(FRAMES, CENTRES, each, 48) for each in heights]) + noise(FRAMES, channels) + 50
    )


def mixing(*sizes):
    rng = np.random.default_rng(0)
    return block_diag(*(np.eye(size) + rng.uniform(-0.3, 0.3, (size, size)) / size for size in sizes))


@pytest.mark.parametrize("arms", [(1,), (3,), (4,), (1, 4, 4), (1, 4, 4, 4, 4), (64,)])
def test_it_is_the_same_as_calibrating_the_samples(arms):
    matrix, instrument = mixing(*arms), rig(channels=sum(arms))
    samples, offsets = stream(sum(arms))[100:], np.arange(0, FRAMES - 100, 400)
    options = {"framing": Framing(), "segmented": True}
    found = Found(with_correction(instrument, matrix / 2, scale=2), Windows(samples, offsets), **options)
    expected = Found(instrument, Windows(samples @ matrix.T, offsets), **options)
    assert len(found) == len(offsets) - 1
    for field in ("centre_s", "width_s", "heights", "areas", "summary"):
        np.testing.assert_allclose(getattr(found, field), getattr(expected, field), rtol=1e-4, err_msg=field)
    assert np.abs(found.shape.astype(int) - expected.shape).max() <= 1


def test_a_calibration_that_changes_nothing_changes_no_bit():
    instrument = rig(channels=5)
    plain = Found(instrument, stream(5), framing=Framing())
    found = Found(with_correction(instrument, np.eye(5)), stream(5), framing=Framing())
    assert len(found) == len(CENTRES)
    assert all(np.array_equal(getattr(found, field), getattr(plain, field)) for field in FIELDS)


@given(st.lists(st.integers(0, FRAMES), max_size=12))
def test_blocks_do_not_matter(cuts):
    instrument, samples = with_correction(rig(channels=5), mixing(1, 4)), stream(5)
    whole = Found(instrument, samples, framing=Framing())
    pieces = Found(instrument, *np.split(samples, sorted(cuts)), framing=Framing())
    assert len(whole) == len(CENTRES)
    assert all(np.array_equal(getattr(whole, field), getattr(pieces, field)) for field in FIELDS)


@pytest.mark.parametrize("factor", [0.01, 100])
def test_clipping_is_judged_on_raw_counts(factor):
    instrument, samples = rig(channels=2, clip_counts=(-800, 800)), stream(2).clip(-800, 800)
    plain, found = Found(instrument, samples), Found(with_correction(instrument, factor * np.eye(2)), samples)
    assert 0 < np.count_nonzero(plain.flags & Flag.SATURATED) < len(plain)
    assert np.array_equal(found.flags, plain.flags)
    np.testing.assert_allclose(found.heights, factor * plain.heights, rtol=1e-4)


def test_kept_waveforms_stay_raw():
    def kept(instrument):
        pulses = scan(InMemory(instrument, "test", [stream(4)]), waveforms=5).pulses()
        return np.concatenate([counts for _, counts in pulses.waveforms])

    assert np.array_equal(kept(with_correction(rig(channels=4), mixing(4))), kept(rig(channels=4)))


def test_the_encoder_refuses_a_matrix_of_another_size():
    with pytest.raises(ValueError, match="2 by 2"):
        Encoder([1, 1], 1, 1, (-1, 1), 1).calibrate(np.eye(3))
