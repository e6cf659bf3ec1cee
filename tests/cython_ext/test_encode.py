"""A pulse is encoded alike from a stream and from a cut window."""

import numpy as np
import pytest

from edge.acquire.source import Windows
from edge.contracts.manifest import Framing
from tests.support.signals import Found, gaussians, noise, rig

STREAM = (gaussians(8000, 6000, 1, 48) * [3000, 1000] + noise(8000, 2)).astype(np.float32)
# As learnt from windows of 100 to 120 frames.
FRAMING = Framing(window_s=110e-5, window_widths=0, windows_are_whole=True, window_range_s=(100e-5, 120e-5))


def cut(stream, frames, instrument, framing):
    window = Windows(stream[6000 - frames // 2 : 6000 + frames // 2], np.array([0, frames]))
    return Found(instrument, window, segmented=True, framing=framing)


@pytest.mark.parametrize("polarity", ["auto", "negative"])
def test_area_shares_keep_the_recorded_sign(polarity):
    instrument = rig(48, 2, polarity=polarity)
    for found in Found(instrument, -STREAM, framing=Framing()), cut(-STREAM, 110, instrument, Framing()):
        assert found.shape[0].min(axis=0).tolist() == [-127, -127]
        assert found.summary[0, -2:] == pytest.approx(-np.sqrt([0.75, 0.25]), abs=0.01)


@pytest.mark.parametrize(
    ("frames", "is_whole"), [(70, False), (94, True), (100, True), (120, True), (130, True), (400, False)]
)
def test_only_a_window_like_those_of_training_is_taken_whole(frames, is_whole):
    instrument = rig(48, 2)
    whole = cut(STREAM, frames, instrument, FRAMING.model_copy(update={"window_range_s": None})).shape
    streamed = Found(instrument, STREAM, framing=FRAMING).shape.astype(int)
    assert np.abs(whole - streamed).max() > 5
    expected = whole if is_whole else streamed
    assert cut(STREAM, frames, instrument, FRAMING).shape == pytest.approx(expected, abs=2)
