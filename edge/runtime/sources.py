"""Where a node's samples come from, and why they stop."""

import sys
from collections.abc import Generator, Iterator
from enum import Enum
from pathlib import Path

import numpy as np

from edge.acquire.source import Gap, Item, Source, Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import SETTINGS_FILE, NodeSettings, read_node_instrument


class StopReason(str, Enum):
    """The values are stored in the records, and printed."""

    SOURCE_ENDED = "source ended"
    TIME_UP = "time was up"
    CYCLE_ENDED = "cycle ended"
    RECONFIGURED = "settings changed"
    REOPENED = "source was opened again"
    SILENT = "source fell silent"
    STOPPED = "stopped"

    def __str__(self) -> str:
        return self.value


def open_source(node: Path, settings: NodeSettings, source: str | None) -> Source:
    """A file, standard input for "-", or the node's ADC or DAQ for None."""
    instrument = read_node_instrument(node)
    block_frames, sample_format = settings.source.block_frames, settings.source.sample_format
    if source is None:
        if settings.daq:
            from edge.acquire.daq import DaqSource

            return DaqSource(settings.daq, instrument, block_frames)
        if settings.adc is None:
            raise PolarpulseError(
                f"{node / SETTINGS_FILE}: has no [adc]; give --source FILE or --source -, or add a [daq]"
            )
        from edge.acquire.spi import open_adc

        return open_adc(settings.adc, instrument, block_frames=block_frames)
    if source == "-":
        from edge.acquire.pipe import PipeSource

        return PipeSource(sys.stdin.fileno(), instrument, block_frames, sample_format)
    from edge.acquire.recording import open_recording, require_finite

    # Found halfway through, a NaN would leave half a run in the records.
    require_finite(Path(source), instrument, sample_format=sample_format)
    return open_recording(Path(source), instrument, block_frames=block_frames, sample_format=sample_format)


def no_samples_error(source: Source) -> PolarpulseError:
    return PolarpulseError(f"{source.name}: ended before its first sample; check its writer")


def first_frames(items: Iterator[Item | None], frames_left: int) -> Generator[Item | None, None, bool]:
    """The items of so many frames, lost ones included. Returns whether the source lasted that long."""
    for item in items:
        if isinstance(item, np.ndarray):
            yield item[:frames_left]
            frames_left -= len(item)
        elif isinstance(item, Gap):
            yield Gap(min(item.frames, frames_left))
            frames_left -= item.frames
        elif isinstance(item, Windows):
            ends = item.offsets - item.offsets[0]
            yield Windows(item.samples, item.offsets[ends <= frames_left])
            frames_left -= int(ends[-1])
        else:
            yield item
        if frames_left <= 0:
            return True
    return False
