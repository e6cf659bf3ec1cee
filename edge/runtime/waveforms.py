"""The two random samples of raw waveforms that a node keeps: of all particles, and of unknown ones."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cython_ext.keeper import Holder
from edge.contracts.particles import UNKNOWN, Particles
from edge.contracts.settings import StorageSettings
from edge.pulses.front_end import FrontEnd
from edge.records.commit import Sample, Waveform
from edge.records.retention import RESERVED_AT_ALERT

# Without labels the waveforms are all there is to train on.
UNLABELLED_FACTOR = 100
# A label is known after the samples have gone by, so this many pulses are held for each that may be kept.
CANDIDATE_FACTOR = 10
CANDIDATE_BURST = 64
BURST_MINUTES = 3
# The first waveform of each sample in every such stretch of the clock joins the reserve: 42 a week.
RESERVE_EVERY_S = 4 * 3600
_RESERVE_MEMORY, _OWED_MEMORY = "reserve", "owed_to_reserve"


class WaveformSampler:
    def __init__(
        self, front_end: FrontEnd, settings: StorageSettings, on_waveform: Callable[[Waveform], None]
    ) -> None:
        self._front_end, self._on_waveform = front_end, on_waveform
        self._per_s = settings.waveforms_per_minute / 60
        self._holder: Holder | None = None
        self._credit, self._credited_until_s = _burst(self._per_s), 0.0
        # Remembered, as an alert may come in the last moment of a cycle.
        self._to_reserve = self._remembered_owed = 0
        # By sample: the stretch of the clock that was last served, and the same as it stands in the records.
        self._served: dict[str, int] = {}
        self._remembered: dict[str, int] = {}
        self.restart(labelling=False)

    def recall(self, memory: Mapping[str, Any]) -> None:
        self._served = self._remembered = dict(memory.get(_RESERVE_MEMORY, {}))
        self._to_reserve = self._remembered_owed = int(memory.get(_OWED_MEMORY, 0))

    def take_news(self) -> dict[str, Any]:
        news: dict[str, Any] = {} if self._served == self._remembered else {_RESERVE_MEMORY: self._served}
        if self._to_reserve != self._remembered_owed:
            news[_OWED_MEMORY] = self._to_reserve
        self._remembered, self._remembered_owed = self._served, self._to_reserve
        return news

    def reserve_next(self) -> None:
        self._to_reserve = RESERVED_AT_ALERT

    def restart(self, labelling: bool) -> None:
        """Call it between batches, when the model changes."""
        per_s = self._per_s * (1 if labelling else UNLABELLED_FACTOR)
        self._front_end.keep_waveforms(partial(self._keep, "all"), per_s, _burst(per_s))
        held_per_s = CANDIDATE_FACTOR * self._per_s if labelling else 0
        self._holder = self._front_end.hold_waveforms(held_per_s, CANDIDATE_BURST if held_per_s else 0)

    def keep_unknown(self, particles: Particles) -> None:
        """Take the batch that the front end is passing on."""
        if self._holder is None or not self._holder.count:
            return
        for index, row in self._holder.labelled(particles.label, UNKNOWN):
            time_s = float(particles.position[row])
            earned = (time_s - self._credited_until_s) * self._per_s
            self._credit, self._credited_until_s = min(self._credit + earned, _burst(self._per_s)), time_s
            if self._credit >= 1:
                self._credit -= 1
                self._keep("unknown", time_s, self._holder.samples(index))

    def _keep(self, sample: Sample, time_s: float, counts: NDArray[np.float32]) -> None:
        stretch = int(time.time() // RESERVE_EVERY_S)
        is_first = self._served.get(sample) != stretch
        if is_first:
            self._served = self._served | {sample: stretch}
        self._on_waveform(Waveform(sample, time_s, counts, is_first or self._to_reserve > 0))
        self._to_reserve = max(self._to_reserve - 1, 0)


def _burst(per_s: float) -> float:
    return max(1, 60 * per_s * BURST_MINUTES) if per_s else 0
