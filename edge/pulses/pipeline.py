"""SHIM: the callback interface, until its last user has moved to `scan`."""

from collections.abc import Callable
from typing import Any

from edge.contracts.particles import Particles
from edge.pulses.classifier import Classifier
from edge.pulses.front_end import FrontEnd
from edge.pulses.labelling import Subsampler
from edge.pulses.scan import Samples, Scan


class Pipeline(Scan):
    front_end: Any

    def __init__(
        self, source: Samples, take: Callable[[Particles], None], thinning: Subsampler | None = None
    ) -> None:
        super().__init__(source, subsampler=thinning)
        self.front_end = FrontEnd(
            source.instrument,
            source.name,
            source.segmented,
            lambda pulses: take(self._batch(pulses).particles),
        )

    def use(self, classifier: Classifier | None) -> None:
        self.front_end.flush()
        super().use(classifier)
