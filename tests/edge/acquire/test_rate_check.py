from contextlib import closing

import numpy as np
import pytest

from edge.acquire.live import LiveSource
from edge.acquire.pipe import PipeSource
from edge.acquire.rate_check import RateCheck
from edge.acquire.source import Anchor, RateNotice
from edge.contracts.intervals import Qartod
from tests.support.simulated_water import RATE_HZ, new_node, run_node, seawater, water


def reported(speeds):
    check = RateCheck("pipe", 1000)
    return [notice.speed for speed in speeds for notice in check.add(round(2000 * speed), 2)]


@pytest.mark.parametrize(
    ("speeds", "expected"),
    [
        ([1.001, 0.995] * 10, []),
        ([0.96] * 20, [0.96]),
        ([3, 0.5, 0.5, 0.1, 0.5, 0.5, 0.5], [0.5]),
        ([1] * 7 + [2] * 7 + [1] * 7, [2, 1]),
        ([0.975] * 7 + [0.982] * 7, [0.975]),
        pytest.param([4, 1, 1, 0.1, 1.9, 1, 1, 1, 0.3, 1], [], id="stalls and bursts"),
        pytest.param([3, 9, 5, 12, 2, 7, 15] * 2, [], id="an uneven replay"),
        pytest.param([100] * 9, [], id="a fast replay"),
    ],
)
def test_only_a_steady_error_is_reported_and_only_once(speeds, expected):
    assert reported(speeds) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("origin", "is_backed_up", "expected"),
    [
        ("measured", False, [0.96]),
        ("unknown", False, [0.96]),
        ("simulated", False, []),
        ("unknown", True, []),
    ],
)
def test_a_pipe_is_timed_unless_it_is_a_replay(monkeypatch, tmp_path, origin, is_backed_up, expected):
    stamps = [Anchor(192_000 * second, second * 10**9) for second in range(0, 70, 2)]
    monkeypatch.setattr(LiveSource, "items", lambda *_: iter(stamps))
    monkeypatch.setenv("POLARPULSE_ORIGIN", origin)
    with (
        (tmp_path / "unread").open("w") as nothing,
        closing(PipeSource(nothing.fileno(), seawater(rate_hz=200_000))) as pipe,
    ):
        if is_backed_up:
            pipe._ring.offer(np.zeros(8 << 20, np.uint8))
        items = list(pipe.items(1))
    assert [item.speed for item in items if isinstance(item, RateNotice)] == pytest.approx(expected)
    assert [item for item in items if isinstance(item, Anchor)] == stamps[::30]


@pytest.mark.parametrize("speed", [0.9, 1.5])
def test_a_wrong_rate_fails_qc_and_the_limits_still_hold(tmp_path, speed):
    mixture = {"polystyrene-10um": 1}
    sample = water(30 / speed, rate_hz=round(speed * RATE_HZ), rate_per_s=50, mixture=mixture)
    first, second, third = np.split(sample.samples, [5 * RATE_HZ, 15 * RATE_HZ])
    items = [first, RateNotice("rate", "wrong", speed), second, RateNotice("rate", "right", 1), third]
    *failed, after = run_node(new_node(tmp_path / "node", settings="[intervals]\nlength_s = 10"), items)
    assert (len(failed), after.warnings) == (2, ())
    for interval in failed:
        assert (interval.warnings, interval.flags["aggregate"]) == (("wrong_rate",), Qartod.FAIL)
        found = interval.total.concentration_per_ml
        assert found.low < sample.per_ml["total"] < found.high
