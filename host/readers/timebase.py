"""The time base of a column of times or sample numbers: its sample rate, and the rows that are missing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from host.readers.table import SampleRate

# Fewer rows may rise evenly by chance.
MIN_TIMEBASE_ROWS = 8
_LARGEST = 1e30


class TimebaseError(Exception):
    def __init__(self, row: int, cause: str) -> None:
        self.row, self.cause = row, cause


class Timebase:
    """Follows a time column through a file. Times may jitter, or be rounded so coarsely that they repeat."""

    def __init__(self, head: NDArray[Any]) -> None:
        """Measure the step. Raises `TimebaseError` if there is none."""
        times = _from_first(head, head[0])
        steps = np.diff(times)
        _require_forward(times, steps)
        if not times[-1] > 0:
            raise TimebaseError(len(times) - 1, "stands still")
        self._last: Any = None
        lost = _lost(times, steps, float(np.quantile(steps, 0.5, method="lower")))
        positions = np.arange(len(times)) + np.r_[0, np.cumsum(lost)]
        self.step = float(times[-1] / positions[-1])
        deviation = float(np.abs(times - positions * self.step).max())
        # The relative error of the step that rounding allows.
        self._rounding_error = max(2 * deviation / float(times[-1]), 2e-8)
        self._tolerance = max(self._rounding_error, 1e-4)

    def rate(self, seconds_per_unit: float, source: str) -> SampleRate:
        hz = 1 / (self.step * seconds_per_unit)
        # The shortest number that the rounding allows, so that 499,999.97 Hz reads 500,000.
        shortest = (float(f"{hz:.{digits}g}") for digits in range(1, 11))
        rounded = next((each for each in shortest if abs(each / hz - 1) <= self._rounding_error), hz)
        return SampleRate(rounded, source, max(2 * self._rounding_error, 1e-4))

    def lost_before(self, column: NDArray[Any]) -> NDArray[np.int64]:
        """The number of rows missing before each time. Successive calls must pass consecutive blocks."""
        is_first, before = self._last is None, self._last
        self._last = column[-1]
        joined = column if is_first else np.r_[before, column]
        if len(joined) < 2:
            return np.zeros(1, np.int64)
        times = _from_first(joined, joined[0])
        steps = np.diff(times)
        try:
            _require_forward(times, steps)
            lost = _lost(times, steps, self.step)
            # Where rounding repeats a time, a few rows cannot show the step.
            expected = (len(steps) + lost.sum()) * self.step
            slack = 2 * max(steps[lost == 0].max(initial=0), self.step) + 2 * self._tolerance * expected
            if times[-1] > 0 and abs(times[-1] - expected) > slack:
                raise TimebaseError(len(times) - 1, "has changed its step")
        except TimebaseError as error:
            raise TimebaseError(max(error.row - (not is_first), 0), error.cause) from None
        return np.r_[0, lost] if is_first else lost


def rises_evenly(head: NDArray[Any]) -> bool:
    """A column that rises evenly is time, whatever its name: no detector's signal does so."""
    if len(head) < MIN_TIMEBASE_ROWS or head.dtype.kind not in "iuf":
        return False
    try:
        Timebase(head)
    except TimebaseError:
        return False
    # A square wave's edge is one step, and rounded times are many.
    return len(np.unique(head)) >= MIN_TIMEBASE_ROWS


def _from_first(column: NDArray[Any], first: Any) -> NDArray[np.float64]:
    """Whole nanoseconds since 1970 need the subtraction first, as floats would round them."""
    if column.dtype.kind in "iu":
        return (column.astype(np.int64) - np.array(first).astype(np.int64)).astype(np.float64)
    with np.errstate(all="ignore"):
        times = column.astype(np.float64) - float(first)
    return np.where(np.abs(times) < _LARGEST, times, np.nan)


def _require_forward(times: NDArray[np.float64], steps: NDArray[np.float64]) -> None:
    if np.isnan(times).any():
        raise TimebaseError(int(np.isnan(times).argmax()), "is not a number")
    if (steps < 0).any():
        raise TimebaseError(int((steps < 0).argmax()) + 1, "runs backwards")


def _lost(times: NDArray[np.float64], steps: NDArray[np.float64], step: float) -> NDArray[np.int64]:
    none = np.zeros(len(steps), np.int64)
    multiples = np.minimum(steps / step, 2.0**40) if step > times[-1] / _LARGEST else np.zeros(len(steps))
    whole = np.rint(multiples)
    if (whole == 1).all():
        return none
    jumps, is_coarse = int((whole > 1).sum()), bool((steps == 0).any())
    deviation = np.abs(times - np.linspace(0, times[-1], len(times))).max()
    # Rounding makes long steps too, but it makes many, and they keep the times on a straight line.
    resolution = (
        np.quantile(steps[steps > 0], 0.9, method="lower") if is_coarse and times[-1] else np.median(steps)
    )
    if (is_coarse or jumps > 2 or not jumps) and deviation <= 1.01 * resolution:
        return none
    irregular = (whole < 1) | ((np.abs(multiples - whole) > 0.25) & (whole < 10))
    if irregular.any() or jumps > max(1, len(steps) // 10):
        raise TimebaseError(
            int((irregular if irregular.any() else whole > 1).argmax()) + 1, "is not evenly spaced"
        )
    return (whole - 1).astype(np.int64)
