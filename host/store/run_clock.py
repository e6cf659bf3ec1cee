"""Between a run's own seconds and UTC."""

import math

import numpy as np
from numpy.typing import NDArray

from edge.records.reader import Records, Run
from host.store.selection import RecordFilter


class RunClock:
    """UTC from the latest anchor before each particle. Cut windows are all at their run's start."""

    def __init__(self, records: Records, run: Run) -> None:
        anchors = records.anchors(run.id)
        self._records, self._run, self._segmented = records, run.id, run.segmented
        self._anchored_s = np.array([anchor.frame for anchor in anchors]) / run.instrument.sample_rate_hz
        self._utc_ns = np.array([anchor.utc_ns for anchor in anchors], np.int64)
        self.qualities = [anchor.quality for anchor in anchors]

    def locate(self, position: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """Microseconds of UTC, and indices into `qualities`. There must be an anchor."""
        time_s = np.zeros(len(position)) if self._segmented else position
        anchor = np.maximum(np.searchsorted(self._anchored_s, time_s, side="right") - 1, 0)
        since_ns = np.rint((time_s - self._anchored_s[anchor]) * 1e9).astype(np.int64)
        return (self._utc_ns[anchor] + since_ns) // 1000, anchor

    def is_in(self, span: RecordFilter, position: NDArray[np.float64]) -> NDArray[np.bool_]:
        if not self.qualities:
            return np.full(len(position), not (span.start or span.end))
        (start_us, end_us), utc_us = span.limits_us, self.locate(position)[0]
        return (start_us <= utc_us) & (utc_us < end_us)

    def block_ids(self, span: RecordFilter) -> range:
        """Of the blocks that may hold particles of the span."""
        first, last = self._reach(span)
        return self._records.block_ids(self._run, first, last) if first <= last else range(0)

    def _reach(self, span: RecordFilter) -> tuple[float, float]:
        """Positions between which all of the span lies, even if the clock was set back."""
        if self._segmented or not self.qualities:
            return -math.inf, math.inf
        # A millisecond either way covers rounding.
        first_s, last_s = (
            self._anchored_s + (limit_us - self._utc_ns // 1000) / 1e6 + margin_s
            for limit_us, margin_s in zip(span.limits_us, (-1e-3, 1e-3), strict=True)
        )
        first_s[1:] = np.maximum(first_s[1:], self._anchored_s[1:])
        last_s[:-1] = np.minimum(last_s[:-1], self._anchored_s[1:])
        met = first_s <= last_s
        return first_s[met].min(initial=math.inf), last_s[met].max(initial=-math.inf)
