"""The training pulses encoded again, as the model may meet them later: sampled slower, or in a stream."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from edge.acquire.effective_instrument import amend
from edge.acquire.source import Gap, Item, Source
from edge.console import progress
from edge.contracts.particles import UNCLASSIFIABLE, Flag
from host.training.dataset import Dataset
from host.training.pulses import PulseSet, Reservoir, SourceView, scan_recording

# Models learn to do with as few samples in a pulse as this, in a few steps down from the recording's rate.
_FEWEST_SAMPLES = 20
_RATE_STEPS = 3


def augmented_pulses(dataset: Dataset, rng: np.random.Generator) -> PulseSet:
    """No particle of the validation or the test is among them, nor any that was left out as background."""
    folder, framing, train_until = dataset.folder, dataset.encoding.framing, dataset.split.train_until
    reservoir = Reservoir(folder, framing.bins, rng)

    train = dataset.split.train

    def take(pulses: PulseSet) -> None:
        # A view moves a pulse's centre a little. A segmented window keeps its number.
        is_window = folder.recordings[pulses.recording[0]].segmented
        reach = 0 if is_window else (folder.instrument.trigger.pulse_width_s or 0) / 4
        known = train[train.recording == pulses.recording[0]]
        known = known[np.argsort(known.position)]
        first = np.searchsorted(known.position, pulses.position - reach)
        in_train = np.searchsorted(known.position, pulses.position + reach, "right") > first
        in_train &= pulses.position < train_until[pulses.recording]
        in_train &= ~pulses.having(UNCLASSIFIABLE | Flag.COINCIDENT)
        # A field recording's pulses have several labels.
        originals = known[first[in_train]]
        pulses = replace(pulses[in_train], label=originals.label, position=originals.position)
        for label in np.unique(pulses.label):
            reservoir.add(pulses[pulses.label == label])

    trained_on = np.flatnonzero(train_until > -np.inf).tolist()
    with progress("Augmenting", len(trained_on)) as advance:
        for index in trained_on:
            if framing.windows_are_whole:
                scan_recording(folder, index, framing.model_copy(update={"windows_are_whole": False}), take)
            elif not folder.recordings[index].segmented:
                for factor in _decimation_factors(folder.recordings[index].instrument.pulse_samples or 0):
                    scan_recording(folder, index, framing, take, partial(Decimated, factor=factor))
            advance(1)
    return reservoir.pulses()


def _decimation_factors(pulse_samples: float) -> list[int]:
    factors = np.geomspace(1, max(1, pulse_samples / _FEWEST_SAMPLES), _RATE_STEPS + 1)
    return sorted({round(factor) for factor in factors.tolist()} - {1})


class Decimated(SourceView):
    """A recorded stream as a slower converter would take it: one frame in `factor`, with no averaging."""

    def __init__(self, source: Source, factor: int) -> None:
        rate_hz = source.instrument.sample_rate_hz / factor
        super().__init__(source, amend(source.instrument, source.name, sample_rate_hz=rate_hz))
        self._factor = factor

    def items(self, wait_s: float) -> Iterator[Item | None]:
        skip = 0
        for item in self._source.items(wait_s):
            if isinstance(item, np.ndarray):
                yield np.ascontiguousarray(item[skip :: self._factor])
                skip = (skip - len(item)) % self._factor
            elif isinstance(item, Gap):
                yield Gap(len(range(skip, item.frames, self._factor)))
                skip = (skip - item.frames) % self._factor
