import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from hw_sim.testing import Simulation

START, END = 10_000, 30_000


def volts(**fault):
    faults = [fault | {"from_s": START / 200_000, "to_s": END / 200_000}] if fault else []
    return Simulation("seawater", rate_per_s=200, faults=faults).light(40_000)


@pytest.mark.parametrize(
    ("fault", "holds"),
    [
        ({"kind": "rotated_channels"}, lambda x, was: (x == np.roll(was, -1, axis=1)).all()),
        ({"kind": "swapped_channels", "channel": 2}, lambda x, was: (x == was[:, [0, 2, 1, 3]]).all()),
        (
            {"kind": "channel_gain", "channel": 1, "gain": 0.5},
            lambda x, was: np.ptp(2 * x[:, 1] - was[:, 1]) < 1e-6,
        ),
        (
            {"kind": "unplugged_channel", "channel": 1, "gain": 0.1},
            lambda x, was: np.ptp(10 * x[:, 1] - was[:, 0]) < 1e-6,
        ),
        (
            {"kind": "tone", "volts": 0.1, "hz": 1000},
            lambda x, was: np.abs(np.fft.rfft((x - was)[:, 0])).argmax() == 100,
        ),
        ({"kind": "noise", "volts": 0.1, "hz": 5000}, lambda x, was: abs((x - was).std() - 0.1) < 0.01),
        ({"kind": "glitches", "volts": 1, "hz": 2000}, lambda x, was: 160 < (x - was)[:, 0].sum() < 240),
        (
            {"kind": "echo", "gain": 0.5, "frames": 99},
            lambda x, was: np.ptp((x - was)[99:, 0] - was[:-99, 0] / 2) < 1e-6,
        ),
        ({"kind": "rail"}, lambda x, was: (x > 5).all()),
        ({"kind": "stuck_buffer", "frames": 9001}, lambda x, was: (x[9001:] == x[:-9001]).all()),
    ],
)
def test_a_fault_does_what_it_says_and_only_in_its_time(fault, holds):
    sound, spoilt = volts(), volts(**fault)
    assert holds(spoilt[START:END], sound[START:END])
    assert np.array_equal(np.delete(spoilt, np.s_[START:END], 0), np.delete(sound, np.s_[START:END], 0))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"kind": "tone", "volts": 1}, "tone needs hz"),
        ({"kind": "rail", "channel": 4}, "not one of 0 to 3"),
        ({"kind": "rail", "from_s": 2, "to_s": 1}, "must be after"),
    ],
)
def test_a_fault_that_makes_no_sense_is_refused(fault, cause):
    with pytest.raises(PolarpulseError, match=cause):
        Simulation("seawater", faults=[fault])
