"""Coincidence correction: how many particles passed unseen because another was in the beam.

Particles arrive at random, so spacings too long for one pulse to hide the next are exponential, and their
decay gives the true rate. That rate, times the time spent within reach of a pulse, is how many came in that
time. Nothing is assumed of how the trigger parts two pulses, and in patchy water the rate found is that
inside the patches, which is the one that matters.
"""

import math
from typing import NamedTuple

import numpy as np

from edge.quantify.interval_sums import IntervalSums, Vector, reach_s

# Particles per pulse width. The correction has been tried up to 1, and falls short soon after.
MERGING_LOAD = 0.8
# The trigger takes pulses for its noise from about 3 per width on, so this many is safely too few.
_CROWDING_LOAD = 2.0
# Fewer close spacings than this can be chance.
_FEWEST_TO_MERGE = 30
_CROWDED_PROBE_SHARE = 0.1
# Random arrivals hide one or two particles for each overlap that shows. A test signal's regular pulses can be
# as close and hide none, and this limit keeps them from being taken for a crowd.
_MOST_HIDDEN_PER_OVERLAP = 5


class Arrivals(NamedTuple):
    # Particles that passed for each one seen.
    factor: float
    # The corrected number is as certain as a count of this share of those seen.
    effective_fraction: float
    # The correction no longer holds, so the corrected number is a lower bound.
    merged: bool
    # The least rate that explains a beam that was never empty, though perhaps nothing was counted.
    least_per_s: float
    # That was so for most of the time, and the true rate may be any number of times higher.
    beyond_range: bool


def arrivals(sums: IntervalSums) -> Arrivals:
    pulses, clear, far = (float(sums[name]) for name in ("pulses", "clear_spacings", "far_spacings"))
    reach, width_s = reach_s(sums.instrument), sums.instrument.trigger.pulse_width_s or 0
    crowded = float(sums["crowded_probes"] / max(sums["probes"], 1))
    # A probe sees a few milliseconds, so a lone one does not speak for a sixth of an interval.
    if sums["crowded_probes"] == 1 and crowded <= 0.5:
        crowded = 0.0
    is_crowded = crowded >= _CROWDED_PROBE_SHARE
    crowd = (crowded * _CROWDING_LOAD / width_s if crowded else 0.0, crowded > 0.5)
    most_hidden = _MOST_HIDDEN_PER_OVERLAP * (float(sums["coincident"]) + 1)
    may_merge = pulses - far >= _FEWEST_TO_MERGE and most_hidden > pulses / 2
    if not far:
        return Arrivals(1, 1, is_crowded or may_merge, *crowd)
    per_s, dead_time_s = math.log(clear / far) / reach, float(sums["dead_time_s"])
    passed = min(max(clear + per_s * dead_time_s, pulses), pulses + most_hidden)
    rate_variance = (1 / far - 1 / clear) / reach**2
    variance = passed**2 / pulses + rate_variance * dead_time_s**2
    merged = per_s * width_s > MERGING_LOAD and may_merge
    return Arrivals(passed / pulses, min(passed**2 / variance / pulses, 1), merged or is_crowded, *crowd)


def rate_between_pauses(sums: IntervalSums) -> tuple[float, float]:
    """Per second, from the close spacings alone; and its standard error. Both are 0 with too few of those."""
    clear, far = float(sums["clear_spacings"]), float(sums["far_spacings"])
    if far < _FEWEST_TO_MERGE:
        return 0.0, 0.0
    reach = reach_s(sums.instrument)
    return math.log(clear / far) / reach, math.sqrt(1 / far - 1 / clear) / reach


def echoes(sums: IntervalSums) -> float:
    """The pulses that follow another more closely than random arrivals would: reflections and afterpulses."""
    close = float(sums["pulses"] - sums["clear_spacings"])
    expected = rate_between_pauses(sums)[0] * float(sums["dead_time_s"])
    is_real = sums["far_spacings"] >= _FEWEST_TO_MERGE and close - expected > 4 * math.sqrt(
        close + expected + 1
    )
    return close - expected if is_real else 0.0


def coincidence_factors(heights: Vector, factor: float) -> Vector:
    """For each bin of a histogram of all heights, the particles that passed for each one seen.

    Of two pulses that merge, the brighter is what is counted. A particle with a share b of all others above
    it is then seen with chance exp(-k b), where k is such that the factors average to `factor`.
    """
    k = 0.0
    for _ in range(30):
        k = factor * -math.expm1(-k) if k else 2 * (factor - 1)
    seen_above = (heights[::-1].cumsum()[::-1] - heights / 2) / max(heights.sum(), 1)
    return np.asarray(1 / (1 + seen_above * math.expm1(-k)))
