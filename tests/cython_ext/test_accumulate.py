import numpy as np
import pytest

from cython_ext.accumulate import IntervalAccumulator
from edge.contracts.particles import EMPTY, Flag
from edge.quantify.interval_sums import BINS_PER_OCTAVE

WEIGHTS = np.array([1, 0, 2], np.float32)


def new_sums():
    return np.zeros(5), np.zeros(3), np.zeros((5, 12)), np.zeros(3)


def batch(count=2000):
    rng = np.random.default_rng(0)
    heights, areas = rng.lognormal(1, 2, (2, count, 3)).astype(np.float32)
    heights[::50] *= -1
    labels, flags = rng.integers(EMPTY, 2, count, np.int16), rng.integers(0, 32, count, np.uint8)
    return heights, areas, labels, flags, rng.uniform(1, 3, count).astype(np.float32)


def test_the_sums_are_those_that_numpy_gives():
    counts, spacings, histogram, area_sums = sums = new_sums()
    heights, areas, labels, flags, thresholds = columns = batch()
    times = np.random.default_rng(1).exponential(1, len(flags)).cumsum()
    accumulator, previous = IntervalAccumulator(*sums, WEIGHTS, 0.5), -np.inf
    for rows in (slice(0, 7), slice(7, None)):
        accumulator.add(*(column[rows] for column in columns))
        previous = accumulator.add_spacings(times[rows], previous)

    saturated, too_long, coincident = (
        flags & int(each) > 0 for each in (Flag.SATURATED, Flag.TOO_LONG, Flag.COINCIDENT)
    )
    assert counts.tolist() == [len(flags), saturated.sum(), too_long.sum(), (coincident & ~too_long).sum(), 0]
    bins = np.minimum(BINS_PER_OCTAVE * np.log2(np.maximum(heights @ WEIGHTS / thresholds, 1)), 11).astype(
        int
    )
    expected = np.zeros_like(histogram)
    np.add.at(expected, (labels[~too_long] - EMPTY, bins[~too_long]), 1)
    assert np.array_equal(histogram, expected)
    assert area_sums == pytest.approx(areas[~too_long].sum(axis=0, dtype=float))
    gaps = np.diff(times, prepend=-np.inf)
    assert spacings == pytest.approx([(gaps > 0.5).sum(), (gaps > 1).sum(), np.minimum(gaps, 0.5).sum()])


def test_glitches_and_repeated_pulses_are_not_among_the_pulses():
    counts, _, histogram, _ = sums = new_sums()
    heights, areas, labels, _, thresholds = batch(6)
    flags = np.array([0, *[Flag.GLITCH] * 2, *[Flag.REPEATED | Flag.SATURATED] * 3], np.uint8)
    IntervalAccumulator(*sums, WEIGHTS, 0.5).add(heights, areas, labels, flags, thresholds)
    assert (counts.tolist(), histogram.sum()) == ([1, 0, 0, 0, 2], 4)


def test_nothing_is_written_out_of_bounds():
    heights, areas, labels, flags, thresholds = batch(10)
    accumulator = IntervalAccumulator(*new_sums(), WEIGHTS, 0.5)
    with pytest.raises(ValueError, match="has no row"):
        accumulator.add(heights, areas, labels + 5, flags, thresholds)
    with pytest.raises(ValueError, match="for each pulse"):
        accumulator.add(heights, areas, labels, flags, thresholds[:9])
    with pytest.raises(ValueError, match="3 channels"):
        accumulator.add(heights[:, :2].copy(), areas, labels, flags, thresholds)
    with pytest.raises(ValueError, match="do not agree"):
        IntervalAccumulator(*new_sums(), WEIGHTS[:2], 0.5)
