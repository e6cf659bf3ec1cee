import numpy as np
import pytest

from edge.records.reader import Records
from tests.support.clocks import NEW_YEAR_S, FastClock
from tests.support.simulated_water import intervals_of, new_node, water

HOUR_S, YEAR_S = 3600, 365 * 86_400


@pytest.fixture(scope="module")
def minute():
    return [water(5, rate_per_s=20).samples] * 12


@pytest.fixture
def clock(monkeypatch):
    return FastClock(monkeypatch)


def through(clock, minute, *states):
    """A minute of signal for each error of the clock. None is a clock that is synchronised."""
    for error_s in states:
        clock.error_s, clock.synchronised = error_s or 0, error_s is None
        yield from minute


def times(node):
    return [
        (each.start_utc.timestamp() - NEW_YEAR_S, each.duration_s, each.clock) for each in intervals_of(node)
    ]


def test_steps_both_ways_keep_order_and_durations_and_are_corrected_once_the_time_is_known(
    tmp_path, clock, minute
):
    node = new_node(tmp_path / "node")
    summary = clock.serve(node, lambda: through(clock, minute, 0, -HOUR_S, YEAR_S))
    assert times(node) == [(start_s, 60, "unsynchronised") for start_s in (0, 60 - HOUR_S, 120 + YEAR_S)]
    assert sum(each.total.count for each in intervals_of(node)) == summary.particles

    clock.serve(node, lambda: through(clock, minute, None, -YEAR_S))
    qualities = [*["corrected"] * 3, "synchronised", "corrected"]
    assert times(node) == [(60 * number, 60, quality) for number, quality in enumerate(qualities)]
    with Records(node) as records:
        anchors = records.anchors(1)
    assert np.diff([anchor.utc_ns for anchor in anchors]).tolist() == [60 * 10**9] * 2


def test_a_later_boot_says_nothing_about_an_earlier_one(tmp_path, clock, minute):
    node = new_node(tmp_path / "node")
    clock.serve(node, lambda: through(clock, minute, -HOUR_S))
    clock.reboot()
    clock.serve(node, lambda: through(clock, minute, -YEAR_S, None))
    assert times(node) == [(-HOUR_S, 60, "unsynchronised"), (60, 60, "corrected"), (120, 60, "synchronised")]
