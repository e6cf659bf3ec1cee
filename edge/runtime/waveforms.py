"""The two random samples of raw waveforms that a node keeps: of all particles, and of unknown ones."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from edge.contracts.bundle import Bundle
from edge.contracts.particles import UNKNOWN
from edge.contracts.settings import StorageSettings
from edge.pulses.front_end import Counts, FrontEnd
from edge.pulses.scan import Batch
from edge.quantify.rising import Population
from edge.records.commit import Sample, Waveform
from edge.records.retention import RESERVED_AT_ALERT

# Without labels the waveforms are all there is to train on.
UNLABELLED_FACTOR = 100
# A label is known after the samples have gone by, so this many pulses are captured for each that may be kept.
CANDIDATE_FACTOR = 10
CANDIDATE_BURST = 64
BURST_MINUTES = 3
# The first waveform of each sample in every such stretch of the clock joins the reserve: 42 a week.
RESERVE_EVERY_S = 4 * 3600
_RESERVE_MEMORY, _OWED_MEMORY = "reserve", "owed_to_reserve"


class WaveformSampler:
    def __init__(self, settings: StorageSettings) -> None:
        self._per_s = settings.waveforms_per_minute / 60
        # A token bucket for the unknown ones.
        self._tokens, self._refilled_at_s = _burst(self._per_s), 0.0
        # Saved, as an alert may come in the last moment of a cycle.
        self._owed = 0
        # By sample: the last stretch of the clock that gave one to the reserve.
        self._reserved_in: dict[str, int] = {}
        self._saved = self._state()
        self._knows_background = False

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._reserved_in = dict(state.get(_RESERVE_MEMORY, {}))
        self._owed = int(state.get(_OWED_MEMORY, 0))
        self._saved = self._state()

    def changed_state(self) -> dict[str, Any]:
        saved, self._saved = self._saved, self._state()
        return {key: value for key, value in self._saved.items() if value != saved[key]}

    def reserve_next(self) -> None:
        self._owed = RESERVED_AT_ALERT

    def start_capture(self, front_end: FrontEnd, model: Bundle | None) -> None:
        """Call it between batches, whenever the model changes."""
        labelling, self._knows_background = model is not None, bool(model and model.manifest.field)
        per_s = self._per_s * (1 if labelling else UNLABELLED_FACTOR)
        candidates_per_s = CANDIDATE_FACTOR * self._per_s if labelling else 0
        candidates = (candidates_per_s, CANDIDATE_BURST if candidates_per_s else 0)
        front_end.capture_sample((per_s, _burst(per_s)), candidates)

    def select(self, batch: Batch, rising: Population | None) -> Iterator[Waveform]:
        """A rising population's pulses take the place of the unknown ones, whatever their label."""
        for time_s, counts in batch.pulses.waveforms:
            yield self._waveform("all", time_s, counts)
        # What a field model calls unknown is the usual background, which would bury a rising population.
        if not batch.pulses.candidates or (self._knows_background and not rising):
            return
        is_wanted = rising.holds(batch.particles) if rising else batch.particles.label == UNKNOWN
        for row, counts in batch.pulses.candidates:
            time_s = float(batch.particles.position[row])
            if is_wanted[row] and self._take_token(time_s):
                yield self._waveform("unknown", time_s, counts)

    def _state(self) -> dict[str, Any]:
        return {_RESERVE_MEMORY: dict(self._reserved_in), _OWED_MEMORY: self._owed}

    def _take_token(self, time_s: float) -> bool:
        tokens = min(self._tokens + (time_s - self._refilled_at_s) * self._per_s, _burst(self._per_s))
        self._tokens, self._refilled_at_s = tokens - (tokens >= 1), time_s
        return tokens >= 1

    def _waveform(self, sample: Sample, time_s: float, counts: Counts) -> Waveform:
        stretch = int(time.time() // RESERVE_EVERY_S)
        is_reserved = self._reserved_in.get(sample) != stretch or self._owed > 0
        self._reserved_in[sample], self._owed = stretch, max(self._owed - 1, 0)
        return Waveform(sample, time_s, counts, is_reserved)


def _burst(per_s: float) -> float:
    return max(1, 60 * per_s * BURST_MINUTES) if per_s else 0
