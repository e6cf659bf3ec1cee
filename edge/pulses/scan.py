"""The one way from samples to particles, for the node, every host command and training.

    scan(source, classifier).particles()               # all of them, unlabelled if the classifier is None
    scan(source, framing=framing, unit=unit).pulses()  # all of them, with their encoding for a network
    for batch in scan(source, classifier, on_frames=advance).batches():  # the same in bounded memory
        batch.particles, batch.pulses.shape, batch.pulses.summary, batch.pulses.thresholds
    for batch in scan(source, waveforms=100).batches():
        batch.pulses.waveforms                         # (position, counts) of the first 100 pulses
    scan(InMemory(instrument, name, [block]))          # a stream that is already in memory
    scan(InMemory.of_windows(instrument, name, arrays))  # segmented pulses, likewise
    for event in scan(source, classifier): ...         # batches and marks: Gap, Anchor, Notice, Tick

A batch owns its arrays. The scan's `front_end` has the totals so far: `frames_read`, `frames_blind`, `noise`.
`scan` itself reads nothing, and raises if the instrument lacks a trigger or the model does not fit it.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from edge.acquire.source import Anchor, Block, Gap, Item, Notice, Windows
from edge.contracts.instrument import Instrument
from edge.contracts.manifest import Framing
from edge.contracts.particles import Particles, concatenate, no_particles
from edge.pulses.classifier import Classifier
from edge.pulses.front_end import Pulses
from edge.pulses.pipeline import Pipeline


class Samples(Protocol):
    """What a scan needs of a `Source`."""

    instrument: Instrument
    name: str
    segmented: bool

    def items(self, wait_s: float) -> Iterator[Item | None]: ...


@dataclass
class InMemory:
    """Blocks of a stream, or `Windows` if `segmented`, from a list or a generator."""

    instrument: Instrument
    name: str
    content: Iterable[Item | None] = ()
    segmented: bool = False

    @classmethod
    def of_windows(cls, instrument: Instrument, name: str, windows: Sequence[Block]) -> "InMemory":
        offsets = np.cumsum([0, *map(len, windows)], dtype=np.int64)
        return cls(instrument, name, [Windows(np.concatenate(windows), offsets)], segmented=True)

    def items(self, wait_s: float) -> Iterator[Item | None]:
        return iter(self.content)


class Batch(NamedTuple):
    """Consecutive pulses, row for row: as they were measured and encoded, and as they are recorded."""

    pulses: Pulses
    particles: Particles


class Tick:
    """Every pulse found so far has been yielded."""


ScanEvent = Batch | Gap | Anchor | Notice | Tick


class Scan:
    def __init__(
        self, source: Samples, waveforms: int, tick_s: float, on_frames: Callable[[float], None] | None
    ) -> None:
        self._source, self._tick_s, self._on_frames = source, tick_s, on_frames
        self._ready: deque[Batch] = deque()
        self._pipeline = Pipeline(source, lambda particles: self._ready.append(Batch(self._last, particles)))  # type: ignore[arg-type]
        self.front_end = self._pipeline.front_end
        self.front_end._on_pulses = self._take
        self._captured: list[tuple[float, Block]] = []
        self._wanted, self._windows = waveforms, 0
        if waveforms:
            self.front_end.keep_waveforms(lambda *each: self._captured.append(each), 0, waveforms)

    def _take(self, pulses: Pulses) -> None:
        columns = [getattr(pulses, each.name).copy() for each in fields(Pulses)[1:-1]]
        count = len(pulses.flags)
        self._last = Pulses(pulses.first, *columns, self._captured[:count])  # type: ignore[call-arg]
        del self._captured[:count]
        self._pipeline._decide(pulses)

    def __iter__(self) -> Iterator[ScanEvent]:
        front_end, next_tick = self.front_end, 0.0
        for item in self._source.items(1):
            if isinstance(item, Gap | Anchor | Notice):
                yield item
            if isinstance(item, Windows):
                for start, end in pairwise(item.offsets[: self._wanted - self._windows + 1]):
                    self._captured.append((self._windows, item.samples[start:end].astype(np.float32)))
                    self._windows += 1
            before = front_end.frames_read
            front_end.push(item)
            if self._on_frames:
                self._on_frames(front_end.frames_read - before)
            if is_due := self._tick_s < math.inf and time.monotonic() >= next_tick:
                next_tick = time.monotonic() + self._tick_s
                front_end.flush()
            while self._ready:
                yield self._ready.popleft()
            if is_due:
                yield Tick()
        yield from self.finish()

    def finish(self) -> Iterator[ScanEvent]:
        """What is still to be yielded of the samples read so far. Only a loop that ends early needs it."""
        self.front_end.finish()
        while self._ready:
            yield self._ready.popleft()

    def batches(self) -> Iterator[Batch]:
        return (event for event in self if isinstance(event, Batch))

    def particles(self) -> Particles:
        none = no_particles(len(self._source.instrument.channels))
        return concatenate([none, *(batch.particles for batch in self.batches())])

    def pulses(self) -> Pulses:
        parts = [self.front_end.rows(0, 0), *(batch.pulses for batch in self.batches())]
        columns = [np.concatenate([getattr(p, each.name) for p in parts]) for each in fields(Pulses)[1:-1]]
        return Pulses(0, *columns, [each for part in parts for each in part.waveforms])  # type: ignore[call-arg, arg-type]


def scan(
    source: Samples,
    classifier: Classifier | None = None,
    *,
    framing: Framing | None = None,
    unit: str | None = None,
    waveforms: int = 0,
    tick_s: float = math.inf,
    on_frames: Callable[[float], None] | None = None,
) -> Scan:
    """Without a classifier, `framing` has pulses encoded all the same, with their heights in `unit`.

    The first so many `waveforms` come with their raw samples. `on_frames` is for a progress bar.
    A batch is yielded when it is full, and also before a `Tick`, which comes every `tick_s` of the wall
    clock: with 0, after each block.
    """
    scanning = Scan(source, waveforms, tick_s, on_frames)
    scanning._pipeline.use(classifier)
    if framing:
        scanning.front_end.frame_with(framing, unit)
    return scanning
