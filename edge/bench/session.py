"""Following a source without touching the records: what `edge doctor`, `scope` and `record` share."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.acquire.signals import stopping_on_signals
from edge.acquire.source import Block, Bridged, Gap, Item, Notice, Source
from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import RESERVED_LABELS, UNKNOWN, UNLABELLED, Flag, Particles
from edge.contracts.settings import NodeSettings
from edge.pulses.classifier import Classifier
from edge.pulses.levels import LevelMeter
from edge.pulses.scan import Batch, ScanEvent, scan
from edge.runtime.cycle import Cycle, wet_end_for, wet_end_on
from edge.runtime.folder import is_running
from edge.runtime.sources import StopReason, first_frames, open_source
from edge.updates.version_store import installed_model_id, read_installed_model

RECENT_PULSES = 50
_WAIT_S = 0.1


@dataclass(frozen=True)
class SeenPulse:
    time_s: float
    width_s: float
    heights: list[float]
    label: str | None
    flags: list[str]


@contextmanager
def opened_stream(node: Path, settings: NodeSettings, name: str | None) -> Iterator[Cycle]:
    """A continuous source, with laser and pumps on. The ADC and wet end of a running node are left alone."""
    wet_end = wet_end_for(settings, name)
    held = "ADC" if name is None and settings.converter else "wet end" if wet_end else None
    if held and is_running(node):
        raise PolarpulseError(f"{node}: a node is running in this folder and holds the {held}; stop it first")

    def wait(seconds: float) -> None:
        until = time.monotonic() + seconds
        if name is None or not seconds:
            time.sleep(seconds)
            return
        # What a DAQ sends before the sample is fresh must not pile up in its pipe.
        with closing(open_source(node, settings, name)) as pipe:
            for _ in pipe.items(min(seconds, _WAIT_S)):
                if time.monotonic() >= until:
                    break

    with ExitStack() as cleanup:
        if wet_end:
            # Left to themselves, SIGTERM and a hang-up would end the process with the laser on.
            cleanup.enter_context(stopping_on_signals(_interrupt))
            note(f"Switching the wet end on, which takes about {wet_end.lead_s:.0f} s")
        cycle = cleanup.enter_context(wet_end_on(node, settings, name, wait))
        if cycle.source.segmented:
            raise PolarpulseError(
                f"{cycle.source.name}: holds pulses that are already cut; give a continuous signal"
            )
        yield cycle


def _interrupt() -> None:
    raise KeyboardInterrupt


def installed_classifier(node: Path) -> Classifier | None:
    model_id = installed_model_id(node)
    return None if model_id is None else Classifier(read_installed_model(node, model_id))


class BenchSession:
    """Counts, levels and the latest pulses of a stream. With no trigger described, it finds no pulses."""

    def __init__(self, source: Source, span_s: float, classifier: Classifier | None = None) -> None:
        self.source, self.instrument = source, source.instrument
        self.meter = LevelMeter(source.instrument, span_s)
        self.frames_read = self.frames_lost = self.frames_bridged = 0
        self.particles = self.saturated = self.labelled = self.unknown = 0
        # By channel. Heights are signed, so those of mere noise cancel.
        self.height_sums = np.zeros(len(source.instrument.channels))
        self.recent: deque[SeenPulse] = deque(maxlen=RECENT_PULSES)
        # The latest message of each kind.
        self.notices: dict[str, str] = {}
        self.ending = StopReason.SOURCE_ENDED
        self._labels = RESERVED_LABELS | dict(
            enumerate(classifier.bundle.manifest.classes if classifier else ())
        )
        self.triggers = source.instrument.pulse_samples is not None
        self._scan = scan(source, classifier) if self.triggers else None

    @property
    def elapsed_s(self) -> float:
        return (self.frames_read + self.frames_lost) / self.instrument.sample_rate_hz

    @property
    def live_s(self) -> float:
        return self.frames_read / self.instrument.sample_rate_hz

    def stopping_on_signals(self) -> AbstractContextManager[None]:
        """A signal to stop ends `follow` after what was acquired."""

        def stop() -> None:
            self.ending = StopReason.STOPPED
            self.source.stop()

        return stopping_on_signals(stop)

    def follow(self, seconds: float | None, piece_s: float = 1.0) -> Iterator[Item | None]:
        """Take in and pass on the source's items. No block or gap crosses a multiple of `piece_s`."""
        try:
            for item in self._pieces(self._items(seconds), self.frames_in(piece_s)):
                self._take_in(item)
                yield item
        finally:
            if self._scan:
                self._count(self._scan.finish())

    def frames_in(self, seconds: float) -> int:
        return max(1, round(seconds * self.instrument.sample_rate_hz))

    def flush(self) -> None:
        if self._scan:
            self._count(self._scan.flush())

    def _items(self, seconds: float | None) -> Iterator[Item | None]:
        items = self.source.items(_WAIT_S)
        if seconds is None:
            yield from items
        elif (yield from first_frames(items, self.frames_in(seconds))):
            self.ending = StopReason.TIME_UP

    def _pieces(self, items: Iterator[Item | None], piece_frames: int) -> Iterator[Item | None]:
        position = 0
        for item in items:
            if not isinstance(item, np.ndarray | Gap):
                yield item
                continue
            done, frames = 0, item.frames if isinstance(item, Gap) else len(item)
            while done < frames:
                size = min(frames - done, piece_frames - position % piece_frames)
                yield from [Gap(size)] if isinstance(item, Gap) else self._finite(item[done : done + size])
                done, position = done + size, position + size
                if self.ending is StopReason.STOPPED and not self.source.live:
                    return

    def _finite(self, block: Block) -> Iterator[Block]:
        """The block, or its frames before a NaN and then an error."""
        if block.dtype.kind != "f" or np.isfinite(block).all():
            yield block
            return
        frame, channel = np.argwhere(~np.isfinite(block))[0]
        if frame:
            yield block[:frame]
        raise PolarpulseError(
            f"{self.source.name}: sample {self.frames_read} of channel '{self.instrument.channels[channel]}' "
            "is NaN or infinite; check sample_format in node.toml"
        )

    def _take_in(self, item: Item | None) -> None:
        if self._scan:
            self._count(self._scan.feed([item]))
        if isinstance(item, np.ndarray):
            self.meter.add(item)
            self.frames_read += len(item)
        elif isinstance(item, Gap):
            self.frames_lost += item.frames
        elif isinstance(item, Bridged):
            self.frames_bridged += item.frames
        elif isinstance(item, Notice):
            self.notices[item.kind] = item.message

    def _count(self, events: Iterable[ScanEvent]) -> None:
        for event in events:
            if isinstance(event, Batch):
                self._add(event.particles)

    def _add(self, particles: Particles) -> None:
        self.particles += len(particles)
        self.saturated += int(np.count_nonzero(particles.flags & int(Flag.SATURATED)))
        self.labelled += int(np.count_nonzero(particles.label != UNLABELLED))
        self.unknown += int(np.count_nonzero(particles.label == UNKNOWN))
        self.height_sums += particles.heights.sum(axis=0)
        self.recent.extend(
            SeenPulse(
                float(particles.position[row]),
                float(particles.width_s[row]),
                particles.heights[row].tolist(),
                self._labels.get(int(particles.label[row])),
                [str(flag.name).lower() for flag in Flag if flag & int(particles.flags[row])],
            )
            for row in range(len(particles))[-RECENT_PULSES:]
        )
