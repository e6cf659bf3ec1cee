"""Samples in, particles out. `edge run`, `host detect` and `host classify` are all this class."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.contracts.particles import UNCLASSIFIABLE, UNLABELLED, Particles
from edge.pulses.classifier import Classifier, Decision
from edge.pulses.front_end import FrontEnd, Pulses
from edge.pulses.thinning import Load, Thinning


class Supervisor(Protocol):
    """Hears how the classifier fares. Under one, a batch that the classifier fails on goes unlabelled."""

    def classifying(self) -> None: ...

    def classified(self, labels: NDArray[np.int16]) -> None: ...

    def failed(self, error: Exception) -> None: ...

    def loaded(self, load: Load) -> None: ...


class Pipeline:
    """Push items into `front_end`; `on_particles` gets each batch, labelled by the current classifier."""

    def __init__(
        self, source: Source, on_particles: Callable[[Particles], None], thinning: Thinning | None = None
    ) -> None:
        self.front_end = FrontEnd(source.instrument, source.name, source.segmented, self._decide)
        self.classifier: Classifier | None = None
        self.supervisor: Supervisor | None = None
        self._segmented = source.segmented
        self._on_particles = on_particles
        self._thinning = thinning

    def use(self, classifier: Classifier | None) -> None:
        """Change the model between two batches."""
        if classifier is None:
            self.front_end.frame_with(None)
        else:
            classifier.bundle.require_fit(self.front_end.instrument)
            manifest = classifier.bundle.manifest
            self.front_end.frame_with(manifest.encoding.framing, manifest.instrument.unit)
        self.classifier = classifier
        if self._thinning:
            self._thinning.restart()

    def _supervised(self, classifier: Classifier, pulses: Pulses, supervisor: Supervisor) -> Decision:
        supervisor.classifying()
        try:
            decision = self._classify(classifier, pulses)
        except Exception as error:
            supervisor.failed(error)
            decision = _unlabelled(len(pulses.flags))
        supervisor.classified(decision.label)
        if self._thinning and self._thinning.load:
            supervisor.loaded(self._thinning.load)
        return decision

    def _classify(self, classifier: Classifier, pulses: Pulses) -> Decision:
        if self._thinning is None:
            return classifier.decide(pulses.shape, pulses.summary, pulses.flags)
        rows = self._thinning.choose(pulses.centre_s)
        if rows is None:
            decision = classifier.decide(pulses.shape, pulses.summary, pulses.flags)
        else:
            decision = _unlabelled(len(pulses.flags))
            if len(rows):
                decided = classifier.decide(pulses.shape[rows], pulses.summary[rows], pulses.flags[rows])
                for name in Decision._fields:
                    getattr(decision, name)[rows] = getattr(decided, name)
        self._thinning.done()
        return decision

    def _decide(self, pulses: Pulses) -> None:
        count = len(pulses.flags)
        if self.classifier is None:
            decision = _unlabelled(count)
        elif self.supervisor:
            decision = self._supervised(self.classifier, pulses, self.supervisor)
        else:
            decision = self._classify(self.classifier, pulses)
        skipped = np.flatnonzero(pulses.flags & int(UNCLASSIFIABLE))
        decision.top_class[skipped] = decision.label[skipped] = UNLABELLED
        decision.score[skipped] = np.nan
        self._on_particles(
            Particles(
                np.arange(pulses.first, pulses.first + count, dtype=np.float64)
                if self._segmented
                else pulses.centre_s,
                pulses.width_s.copy(),
                pulses.heights.copy(),
                pulses.areas.copy(),
                pulses.flags.copy(),
                *decision,
            )
        )


def _unlabelled(count: int) -> Decision:
    decision = Decision.blank(count)
    decision.top_class[:] = decision.label[:] = UNLABELLED
    decision.score[:] = np.nan
    return decision
