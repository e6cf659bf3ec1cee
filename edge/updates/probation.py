"""When a new model has proved itself, and when it is to blame."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edge.contracts.particles import UNLABELLED
from edge.pulses.thinning import Load
from edge.updates import trial
from edge.updates.version_store import History
from edge.updates.yardsticks import LEAST_PULSES

# With no model to go back to there is more to lose, should the deaths be chance.
_MOST_CRASHES_OF_ONLY_MODEL = 10
_MOST_STRAINED_S = 10.0
# Below this, two models' timings may differ by chance.
_CLEARLY_COSTLIER = 1.5
_USUALLY_NAMED, _HARDLY_NAMED = 0.5, 0.01


class ModelProbation(trial.Trial):
    def __init__(self, node: Path, history: History, cpu_share: float) -> None:
        super().__init__(node, "model", history.versions[0])
        self._has_fallback, self._cpu_share = len(history.versions) > 1, cpu_share

    def count(self, labels: NDArray[np.int16]) -> None:
        self.progress.pulses += int(np.count_nonzero(labels != UNLABELLED))
        self.progress.named += int(np.count_nonzero(labels >= 0))

    def weigh(self, load: Load) -> None:
        """A bloom that would have overwhelmed the model before it too is not held against it."""
        cost = self.version.relative_cost
        fits, would_have = (load.finding + load.classifying / each <= self._cpu_share for each in (1, cost))
        if cost >= _CLEARLY_COSTLIER and would_have and not fits:
            self.progress.strained_s += load.signal_s

    @property
    def is_served(self) -> bool:
        """A model that has seen only clear water has shown nothing."""
        return self.progress.signal_s >= trial.PROBATION_S and self.progress.pulses >= LEAST_PULSES

    def fault(self) -> str | None:
        progress, version = self.progress, self.version
        if progress.crashes >= (trial.MOST_CRASHES if self._has_fallback else _MOST_CRASHES_OF_ONLY_MODEL):
            return f"the node died {progress.crashes} times in a row while running its network"
        if not self._has_fallback:
            return None
        if progress.strained_s >= _MOST_STRAINED_S:
            return f"it cannot keep up, as a pulse costs it {version.relative_cost:.1f} times as much"
        is_silent = self.is_served and progress.named < _HARDLY_NAMED * progress.pulses
        if is_silent and version.named_before >= _USUALLY_NAMED:
            return (
                f"it gave a class to {progress.named:,} of {progress.pulses:,} pulses, and the model "
                f"before it to {version.named_before:.0%}"
            )
        return None
