"""When to sample. Cycles begin at multiples of `every_s` by the wall clock, so a fleet samples together."""

from typing import NamedTuple

from edge.contracts.settings import Schedule

# What is left of a cycle after a restart is sampled if it is at least this share.
_LEAST_SHARE = 1 / 6


class Slot(NamedTuple):
    rest_s: float
    sample_s: float


def next_slot(schedule: Schedule, lead_s: float, utc_s: float, may_join: bool) -> Slot:
    """Only durations come out, so a clock that jumps during the rest shifts one cycle and skips none.

    `lead_s` is what the wet end needs after the rest. `may_join` is False once this cycle has been sampled.
    """
    phase_s = (utc_s + lead_s) % schedule.every_s
    left_s = schedule.sample_s - phase_s
    if may_join and left_s >= _LEAST_SHARE * schedule.sample_s:
        return Slot(0, left_s)
    return Slot(schedule.every_s - phase_s, schedule.sample_s)
