"""The one interface behind which files, pipes, ADCs and DAQs deliver samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import Origin

# (frames, channels) in the instrument's channel order: C-contiguous, in native byte order, and of
# int16, int32, float32 or float64. It may be overwritten once the next item is asked for.
Block = NDArray[Any]


@dataclass(frozen=True)
class Gap:
    """So many frames were lost here."""

    frames: int


@dataclass(frozen=True)
class Bridged:
    """So many frames at the start of the next block were interpolated, not converted."""

    frames: int


@dataclass(frozen=True)
class Anchor:
    """Frame number `frame`, counting lost ones, was taken at this time of the monotonic clock."""

    frame: int
    monotonic_ns: int


@dataclass(frozen=True)
class Notice:
    """Something that the operator should hear about and the records should keep."""

    kind: str
    message: str


# The kind of a notice that the source would do better if it were opened again.
REOPEN = "reopen"


@dataclass(frozen=True)
class RateNotice(Notice):
    """Frames are coming at `speed` times the stated rate. 1 says that a wrong rate has ended."""

    speed: float


@dataclass(frozen=True)
class Windows:
    """Segmented pulses: pulse `i` is `samples[offsets[i]:offsets[i + 1]]`."""

    samples: Block
    offsets: NDArray[np.int64]
    # If a trigger found them, and their background is gone: each one's centre in frames, its sign and flags.
    triggers: NDArray[np.float32] | None = None


Item = Block | Gap | Bridged | Anchor | Notice | Windows


class Source(Protocol):
    """Samples in order. Opening a source checks all that can be checked before any is delivered."""

    # The instrument as this source delivers it: its rate, units and clipping levels.
    instrument: Instrument
    origin: Origin
    # A path, or words that name a pipe or device, for messages and records.
    name: str
    # Whether samples arrive as they happen, from a pipe or a device.
    live: bool
    # Whether the items are `Windows` rather than a stream.
    segmented: bool
    # Frames that will be delivered, if known.
    frames: int | None

    def items(self, wait_s: float) -> Iterator[Item | None]:
        """Deliver items until the source ends, and None whenever `wait_s` passes without one."""

    def stop(self) -> None:
        """End `items` after what was already acquired. Safe to call from a signal handler."""

    def health(self) -> dict[str, Any]:
        """Plain figures about acquisition so far, for `edge status`."""

    def close(self) -> None: ...
