"""A DATA folder's pulses, encoded by the node's own front end and held in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Item, Source
from edge.console import progress
from edge.contracts.instrument import Instrument
from edge.contracts.manifest import Framing, feature_count
from edge.contracts.particles import Flag
from edge.pulses.front_end import BATCH_PULSES, Pulses
from edge.pulses.scan import scan
from host.readers.folder import DataFolder, Recording
from host.training.cutting import CutFolder

MEMORY_BYTES = 64 << 20
# Beside a pulse's shape and summary.
_ROW_OVERHEAD_BYTES = 32

# A pulse's recording and position, whatever its framing, as one number that NumPy can sort and match.
Identities = NDArray[np.complex128]


@dataclass(frozen=True)
class PulseSet:
    shape: NDArray[np.int8]
    summary: NDArray[np.float32]
    flags: NDArray[np.uint8]
    label: NDArray[np.int16]
    # An index into the folder's recordings, and the pulse's time there or the number of its window.
    recording: NDArray[np.int32]
    position: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "PulseSet":
        return type(self)(*(getattr(self, column.name)[rows] for column in fields(self)))

    @property
    def identity(self) -> Identities:
        return np.asarray(self.recording + 1j * self.position)

    def rows_of(self, identities: Identities) -> NDArray[np.intp]:
        """-1 for a pulse that is not here."""
        order = np.append(np.argsort(self.identity), -1)
        known = np.append(self.identity[order[:-1]], np.inf)
        places = np.searchsorted(known, identities)
        return np.where(known[places] == identities, order[places], -1)

    def without(self, identities: Identities) -> "PulseSet":
        return self[~np.isin(self.identity, identities)]

    def batches(self) -> Iterator["PulseSet"]:
        return (self[start : start + BATCH_PULSES] for start in range(0, len(self), BATCH_PULSES))

    def having(self, flags: Flag) -> NDArray[np.bool_]:
        return (self.flags & int(flags)).astype(bool)


@dataclass(frozen=True)
class Rehearsed(PulseSet):
    """Pulses that a network has learnt, and that can stand for new ones all the same."""

    # What each logit owes to that, by cross-validation.
    gained: NDArray[np.float64]


def join(parts: Sequence[PulseSet]) -> PulseSet:
    columns = (column.name for column in fields(parts[0]))
    return type(parts[0])(*(np.concatenate([getattr(part, name) for part in parts]) for name in columns))


def no_pulses(bins: int, channels: int) -> PulseSet:
    return PulseSet(
        np.empty((0, bins, channels), np.int8),
        np.empty((0, feature_count(channels)), np.float32),
        *(np.empty(0, kind) for kind in (np.uint8, np.int16, np.int32, np.float64)),  # type: ignore[arg-type]
    )


class SourceView:
    """A recorded stream as another instrument would have given it."""

    live = segmented = False
    frames: int | None = None

    def __init__(self, source: Source, instrument: Instrument) -> None:
        self.instrument, self.origin, self.name = instrument, source.origin, source.name
        self._source = source

    def items(self, wait_s: float) -> Iterator[Item | None]:
        return self._source.items(wait_s)

    def stop(self) -> None:
        self._source.stop()

    def health(self) -> dict[str, Any]:
        return self._source.health()

    def close(self) -> None:
        self._source.close()


@dataclass(frozen=True)
class AdaptedFolder(DataFolder):
    """DATA whose recordings are changed as they are read."""

    alter: Callable[[Source, Recording], Source]
    # Pulses are taken to last this many times as long. Framed by their width, they keep their shape.
    stretch: float
    # What the change rests on, for the manifest.
    estimates: dict[str, Any]


def scan_recording(
    data: DataFolder,
    index: int,
    framing: Framing,
    on_pulses: Callable[[PulseSet], None],
    view: Callable[[Source], Source] = lambda source: source,
) -> float:
    """Pass on every pulse of one recording, as seen through `view`, in batches. Returns its live seconds."""
    recording = data.recordings[index]
    altered = data if isinstance(data, AdaptedFolder) else None
    with closing(recording.open()) as opened:
        source = view(altered.alter(opened, recording) if altered else opened)
        scanning = scan(source, framing=framing, unit=data.instrument.unit)
        found: Iterator[Pulses] = (batch.pulses for batch in scanning.batches())
        if isinstance(data, CutFolder) and not source.segmented:
            found = data.cut(recording, scanning.pulses(), framing)
        for pulses in found:
            pulses.summary[:, 1] += math.log2(altered.stretch) if altered else 0
            label = np.full(len(pulses.flags), recording.label, np.int16)
            number = np.full(len(pulses.flags), index, np.int32)
            on_pulses(PulseSet(pulses.shape, pulses.summary, pulses.flags, label, number, pulses.position))
    front_end = scanning.front_end
    return (front_end.frames_read - front_end.frames_blind) / source.instrument.sample_rate_hz


def scan_folder(data: DataFolder, framing: Framing, on_pulses: Callable[[PulseSet], None]) -> list[float]:
    """Returns each class's live seconds."""
    live_s = [0.0] * len(data.classes)
    with progress("Reading pulses", len(data.recordings)) as advance:
        for index, recording in enumerate(data.recordings):
            live_s[recording.label] += scan_recording(data, index, framing, on_pulses)
            advance(1)
    return live_s


def reframe(data: DataFolder, sets: Sequence[PulseSet], framing: Framing) -> list[PulseSet]:
    """The same pulses, read and encoded again."""
    size = framing.bins, len(data.instrument.channels)
    sets = [
        replace(one, shape=np.zeros((len(one), *size), np.int8), summary=one.summary.copy()) for one in sets
    ]

    def take(found: PulseSet) -> None:
        for one in sets:
            own = np.flatnonzero(one.recording == found.recording[0])
            rows = found.rows_of(one[own].identity)
            own, rows = own[rows >= 0], rows[rows >= 0]
            one.shape[own], one.summary[own] = found.shape[rows], found.summary[rows]

    scan_folder(data, framing, take)
    return sets


class Reservoir:
    """Keeps every pulse of each class up to an equal share of memory, and beyond it a uniform sample."""

    def __init__(self, data: DataFolder, bins: int, rng: np.random.Generator) -> None:
        channels = len(data.instrument.channels)
        row_bytes = bins * channels + 4 * feature_count(channels) + _ROW_OVERHEAD_BYTES
        self._room = max(1, MEMORY_BYTES // row_bytes // len(data.classes))
        self._rng = rng
        self._parts = [[no_pulses(bins, channels)] for _ in data.classes]
        self._priorities = [[np.empty(0)] for _ in data.classes]
        self._held = [0] * len(data.classes)

    def add(self, pulses: PulseSet) -> None:
        """Take a batch of one class."""
        if not len(pulses):
            return
        label = int(pulses.label[0])
        self._parts[label].append(pulses)
        self._priorities[label].append(self._rng.random(len(pulses)))
        self._held[label] += len(pulses)
        if self._held[label] > 1.25 * self._room:
            self._thin(label)

    def _thin(self, label: int) -> None:
        priorities = np.concatenate(self._priorities[label])
        kept = np.sort(np.argsort(priorities)[: self._room])
        self._parts[label], self._priorities[label] = [join(self._parts[label])[kept]], [priorities[kept]]
        self._held[label] = len(kept)

    def pulses(self) -> PulseSet:
        """By class, and in the order in which they came."""
        for label in range(len(self._parts)):
            self._thin(label)
        return join([parts[0] for parts in self._parts])
