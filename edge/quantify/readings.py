"""Averaging other sensors' readings over an interval, as sums that add up over any step.

A position is summed as a unit vector from the Earth's centre (its n-vector), so the mean is right across the
antimeridian and at the poles.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from edge.contracts.readings import SCALARS, Readings
from edge.quantify.interval_sums import IntervalSums

_Vector = tuple[float, ...]


class _DespikedMean:
    """The mean of a running median of three: a lone wild value goes, and steps and slopes stay."""

    def __init__(self) -> None:
        self._latest: list[_Vector] = []
        self._total: list[float] = []
        self._count = 0

    def add(self, value: _Vector) -> None:
        self._latest = [*self._latest[-2:], value]
        if len(self._latest) == 3:
            medians = [sorted(three)[1] for three in zip(*self._latest, strict=True)]
            self._total = [a + b for a, b in zip(self._total or [0.0] * len(value), medians, strict=True)]
            self._count += 1

    def mean(self) -> _Vector:
        return tuple(np.divide(self._total, self._count) if self._count else np.mean(self._latest, axis=0))


class ReadingMeans:
    """Those of one interval."""

    def __init__(self) -> None:
        self._means: dict[str, _DespikedMean] = defaultdict(_DespikedMean)

    def add(self, readings: Readings) -> None:
        for name, value in _as_vectors(readings):
            self._means[name].add(value)

    def enter(self, sums: IntervalSums) -> None:
        """Weighted by the interval's length, so that an hour's mean is one over time."""
        for name, mean in self._means.items():
            sums[name] = np.multiply(mean.mean(), sums.duration_s)


def readings_of(sums: IntervalSums) -> Readings:
    return _from_vectors(sums.readings().tolist())


def mean_readings(parts: Sequence[Readings], weights: Sequence[float]) -> Readings:
    """Of each quantity, over the parts that have it."""
    totals = {"position": np.zeros(3)} | {name: np.zeros(2) for name in SCALARS}
    for readings, weight in zip(parts, weights, strict=True):
        for name, value in _as_vectors(readings):
            totals[name] += np.multiply(value, weight)
    return _from_vectors(np.concatenate(list(totals.values())).tolist())


def _as_vectors(readings: Readings) -> Iterable[tuple[str, _Vector]]:
    if "latitude" in readings:
        north, east = math.radians(readings["latitude"]), math.radians(readings["longitude"])
        across = math.cos(north)
        yield "position", (across * math.cos(east), across * math.sin(east), math.sin(north))
    yield from ((name, (value, 1.0)) for name, value in readings.items() if name in SCALARS)


def _from_vectors(sums: list[float]) -> Readings:
    x, y, z, *scalars = sums
    found = {}
    if x or y or z:
        found["latitude"] = math.degrees(math.atan2(z, math.hypot(x, y)))
        found["longitude"] = math.degrees(math.atan2(y, x))
    pairs = zip(SCALARS, scalars[::2], scalars[1::2], strict=True)
    found |= {name: total / weight for name, total, weight in pairs if weight > 0}
    # Finer than any sensor, and a steady 12.5 stays 12.5.
    return {name: round(value, 7) for name, value in found.items()}
