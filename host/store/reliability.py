"""How far each figure of an interval can be trusted. The report and the dashboard both go by this."""

from collections.abc import Sequence

import numpy as np

from edge.contracts.intervals import Interval, Qartod
from edge.records.intervals import STUB_SHARE

# Counting alone leaves a total of fewer particles uncertain by over a fifth.
_FEW_PARTICLES = 100


def has_failed(interval: Interval) -> bool:
    """Then it has no figure to show."""
    return interval.flags["aggregate"] in (Qartod.FAIL, Qartod.MISSING)


def is_suspect(interval: Interval, of_total: bool) -> bool:
    """A misfit, which natural water has all the time, concerns only the classes."""
    is_exempt = of_total and interval.warnings == ("misfit",)
    return interval.flags["aggregate"] == Qartod.SUSPECT and not is_exempt


def without_stubs(steps: Sequence[Interval], aggregated: bool) -> list[Interval]:
    """Without those that ended so early that their figures are mostly chance. One that failed stays."""
    if not any(one.live_s for one in steps):
        return list(steps)
    lengths_s = [one.live_s for one in steps]
    usual_s = np.quantile(lengths_s, 0.5, weights=lengths_s, method="inverted_cdf")
    kept = []
    before_s: dict[int, float] = {}
    for one in steps:
        is_stub = one.duration_s < STUB_SHARE * usual_s and one.total.count < _FEW_PARTICLES
        if not (aggregated or one.summary):
            is_stub |= one.duration_s < STUB_SHARE * before_s.get(one.run, 0)
            before_s[one.run] = one.live_s
        if not is_stub or has_failed(one):
            kept.append(one)
    return kept
