"""Labelling batches on a live node: load shedding by random subsampling, and surviving a model that fails.

In a bloom too dense for the processor, every pulse is counted and a random one in so many is classified.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edge.pulses.classifier import Classifier, Decision
from edge.pulses.front_end import Pulses

# The load is measured again after this much signal, or sooner once classifying has cost this much.
_REVIEW_SIGNAL_S = 1.0
_REVIEW_CPU_S = 0.05
# However busy the trigger is, classifying keeps this part of the allowance.
_LEAST_PART = 1 / 16
_MOST_SKIPPED_LOG2 = 10


class Load(NamedTuple):
    """Over a stretch of signal: processor seconds for each of its seconds, had nothing been skipped."""

    signal_s: float
    finding: float
    classifying: float


class Supervisor(Protocol):
    """Is told how the classifier does. Under one, a batch that the classifier fails on goes unlabelled."""

    def classifying(self) -> None: ...

    def classified(self, labels: NDArray[np.int16]) -> None: ...

    def failed(self, error: Exception) -> None: ...

    def loaded(self, load: Load) -> None: ...


class Subsampler:
    """Keeps this thread within `cpu_share` seconds of processor for each second of signal."""

    def __init__(self, cpu_share: float, clock: Callable[[], float] = time.thread_time) -> None:
        self.one_in = 1
        # What the latest `choose` found, if it measured the load.
        self.load: Load | None = None
        self._cpu_share, self._clock = cpu_share, clock
        self._rng = np.random.default_rng(0)
        self._since: tuple[float, float] | None = None
        self._classifying_s = self._started = 0.0

    def choose(self, centres_s: NDArray[np.float64]) -> NDArray[np.intp] | None:
        """The rows of this batch to classify, or None for all. Call `done` when they have been."""
        self._started, self.load = self._clock(), None
        if self._since is None:
            self._since = (float(centres_s[0]), self._started)
        signal_s = float(centres_s[0]) - self._since[0]
        if signal_s >= _REVIEW_SIGNAL_S or (self._classifying_s >= _REVIEW_CPU_S and signal_s > 0):
            classifying = self._classifying_s / signal_s
            everything = (self._started - self._since[1]) / signal_s
            self.load = Load(signal_s, everything - classifying, self.one_in * classifying)
            self._review(classifying, everything)
            self._since, self._classifying_s = (float(centres_s[0]), self._started), 0.0
        if self.one_in == 1:
            return None
        return np.flatnonzero(self._rng.random(len(centres_s)) * self.one_in < 1)

    def done(self) -> None:
        self._classifying_s += self._clock() - self._started

    def restart(self) -> None:
        """Forget the time spent so far, which was another model's, or went on loading this one."""
        self._since, self._classifying_s = None, 0.0

    def _review(self, classifying: float, everything: float) -> None:
        allowed = max(self._cpu_share - (everything - classifying), _LEAST_PART * self._cpu_share)
        needed = max(self.one_in * classifying / allowed, 1)
        self.one_in = 1 << min(math.ceil(math.log2(needed)), _MOST_SKIPPED_LOG2)


def label_pulses(
    classifier: Classifier, pulses: Pulses, subsampler: Subsampler | None, supervisor: Supervisor | None
) -> Decision:
    if supervisor is None:
        return _label_subsample(classifier, pulses, subsampler)
    supervisor.classifying()
    try:
        decision = _label_subsample(classifier, pulses, subsampler)
    except Exception as error:
        supervisor.failed(error)
        decision = Decision.unlabelled(len(pulses.flags))
    supervisor.classified(decision.label)
    if subsampler and subsampler.load:
        supervisor.loaded(subsampler.load)
    return decision


def _label_subsample(classifier: Classifier, pulses: Pulses, subsampler: Subsampler | None) -> Decision:
    rows = subsampler.choose(pulses.centre_s) if subsampler else None
    if rows is None:
        decision = classifier.decide(pulses.shape, pulses.summary, pulses.flags)
    else:
        decision = Decision.unlabelled(len(pulses.flags))
        if len(rows):
            decided = classifier.decide(pulses.shape[rows], pulses.summary[rows], pulses.flags[rows])
            for name in Decision._fields:
                getattr(decision, name)[rows] = getattr(decided, name)
    if subsampler:
        subsampler.done()
    return decision
