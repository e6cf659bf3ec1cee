"""Cutting a stream's pulses as a lab cut its own, so that a network cannot tell which came segmented."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.acquire.source import Gap
from edge.contracts.manifest import Framing
from edge.pulses.front_end import Pulses
from edge.pulses.scan import InMemory, scan
from host.readers.folder import DataFolder, Recording


@dataclass(frozen=True)
class CutFolder(DataFolder):
    """DATA whose streams are read as windows, like those of its segmented recordings."""

    # Their length, and for each the share of it that comes before its pulse's centre.
    windows: Framing
    centres_at: NDArray[np.float64]

    @property
    def segmented(self) -> bool:
        return True

    def cut(self, recording: Recording, found: Pulses, framing: Framing) -> Iterator[Pulses]:
        """The pulses of a stream, encoded from their windows. One whose window is incomplete is left out."""
        like, rate_hz = self.windows, recording.instrument.sample_rate_hz
        length_s = np.clip(like.window_s + like.window_widths * found.width_s, *like.window_range_s or ())
        centres_at = np.random.default_rng(0).choice(self.centres_at, len(length_s))
        starts = np.rint((found.position - centres_at * length_s) * rate_hz).astype(int)
        ends = starts + np.rint(length_s * rate_hz).astype(int)
        longest, read = np.max(ends - starts, initial=1), 0
        with closing(recording.open()) as source:
            held = np.empty((0, len(source.instrument.channels)), np.int8)
            for item in source.items(wait_s=1):
                if isinstance(item, Gap):
                    held, read = held[:0], read + item.frames
                elif isinstance(item, np.ndarray):
                    held, read = np.concatenate([held[-longest:], item]), read + len(item)
                    first = read - len(held)
                    rows = np.flatnonzero((read - len(item) < ends) & (ends <= read) & (starts >= first))
                    if len(rows):
                        windows = [held[starts[row] - first : ends[row] - first] for row in rows]
                        content = InMemory.of_windows(source.instrument, source.name, windows)
                        pulses = scan(content, framing=framing, unit=self.instrument.unit).pulses()
                        yield pulses._replace(position=found.position[rows], flags=found.flags[rows])
