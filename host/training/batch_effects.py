"""How far a class's chances may lie from the fitted ones in a recording that the model has not seen.

Outcomes run label by label, within a label from the clearest grade down, and end with rejection.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from host.training.pulses import PulseSet

Array = NDArray[np.float64]

_MOST_RECORDINGS = 8
# A network fits the recordings that it was trained on, so they differ less than new ones do. This ratio of
# standard deviations was set on simulated cultures.
_UNFAMILIARITY = 1.25
# In log-odds a grade.
_MOST_TILT = 0.5


class Drift(NamedTuple):
    # Their squares add up to a variance, which includes that of counting this many pulses.
    rows: Array
    pulses: float


def fit_drifts(chances: Array, outcomes: NDArray[np.intp], pulses: PulseSet) -> list[Drift]:
    """A class with one recording gets none: nothing shows how its recordings differ."""
    classes, size = chances.shape
    members = [pulses.label == label for label in range(classes)]
    seen = [_between_recordings(outcomes[own], pulses.recording[own], size) for own in members]
    blurs = [_Blur(chances[label], label, classes) for label in range(classes)]
    tilts = np.array([blur.tilt_to_match(drift) for blur, drift in zip(blurs, seen, strict=True)])
    # A few recordings may agree by luck, so no class is taken to be steadier than classes usually are.
    weights = np.array(
        [blur.mistaken * bool(len(drift.rows)) for blur, drift in zip(blurs, seen, strict=True)]
    )
    usual = math.sqrt(weights @ tilts**2 / (weights.sum() or 1))
    return [
        Drift(np.vstack([rows, _UNFAMILIARITY * blur.at(max(tilt, usual))]) if len(rows) else rows, counted)
        for (rows, counted), blur, tilt in zip(seen, blurs, tilts, strict=True)
    ]


def _between_recordings(outcomes: NDArray[np.intp], recordings: NDArray[np.int32], size: int) -> Drift:
    """A one-way analysis of variance on a class's longest recordings, scaled to predict a new one."""
    from scipy.stats import norm, t

    names, lengths = np.unique(recordings, return_counts=True)
    longest = names[np.argsort(-lengths, kind="stable")[:_MOST_RECORDINGS]]
    if len(longest) < 2:
        return Drift(np.empty((0, size)), 1.0)
    table = np.array([np.bincount(outcomes[recordings == name], minlength=size) for name in longest])
    pulses, freedom = table.sum(axis=1, keepdims=True), len(table) - 1
    typical = float(pulses.sum() - (pulses**2).sum() / pulses.sum()) / freedom
    # The mean is itself uncertain, and so is a variance from few recordings. An estimate depends on about
    # two classes' drifts, which doubles the degrees of freedom.
    widening = float((1 + 1 / len(table)) * (t.ppf(0.975, 2 * freedom) / norm.ppf(0.975)) ** 2)
    deviations = table / pulses - table.sum(axis=0) / pulses.sum()
    return Drift(deviations * np.sqrt(widening * pulses / freedom / typical), typical / widening)


class _Blur:
    """Drift towards being less right. It raises most the rare, confident mistakes that fake a class."""

    def __init__(self, chances: Array, label: int, classes: int) -> None:
        grades = len(chances) // classes
        labels, grade = np.divmod(np.arange(len(chances)), grades)
        self._chances, self._right = chances, labels == label
        # From surely right, through unsure or rejected, to surely wrong.
        self._wrongness = np.where(self._right, grade, 2 * grades - 1 - grade)
        self._wrongness[-1] = grades
        self.mistaken = float(chances[:-1][~self._right[:-1]].sum())

    def at(self, tilt: float) -> Array:
        tilted = self._chances * np.exp(tilt * self._wrongness)
        return np.asarray(tilted / tilted.sum() - self._chances)

    def tilt_to_match(self, drift: Drift) -> float:
        """That which lowers recall by its standard deviation between recordings."""
        recall = self._chances[self._right].sum()
        variance = (drift.rows[:, self._right].sum(axis=1) ** 2).sum() - recall * (1 - recall) / drift.pulses
        tilts = np.linspace(0, _MOST_TILT, 51)
        falls = [-self.at(tilt)[self._right].sum() for tilt in tilts]
        return float(np.interp(math.sqrt(max(variance, 0)), falls, tilts))
