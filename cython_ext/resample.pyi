from typing import Final

import numpy as np
from numpy.typing import NDArray

from cython_ext.ring import Ring

class Resampler:
    ring: Final[Ring]
    channels: Final[int]
    # Frames of the grid so far, delivered or lost.
    produced: Final[int]
    bridged: Final[int]

    def __init__(self, ring: Ring, max_bridged: int, batch_frames: int) -> None: ...
    def add(self, position: float, values: NDArray[np.int32]) -> None:
        """Place a read that was taken `position` sample periods after frame 0."""

    def skip_to(self, position: float) -> None:
        """Deliver what is held, and count the remaining frames before `position` as lost."""
