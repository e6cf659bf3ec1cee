from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Encoder:
    waiting: int
    found: int
    output: deque[Any]

    def __init__(
        self,
        weights: Sequence[float],
        sample_rate_hz: float,
        units_per_count: float,
        clip: tuple[float, float],
        capacity: int,
    ) -> None: ...
    def columns(self) -> list[NDArray[Any]]: ...
    def flush(self) -> None: ...
    def calibrate(self, mixing: NDArray[np.float64]) -> None: ...
    def configure(
        self,
        bins: int,
        window_frames: float,
        window_widths: float,
        centre_at: float,
        whole_frames: tuple[float, float],
        model_units_per_count: float,
    ) -> None: ...

def quantise_summary(
    summary: NDArray[np.float32], centre: NDArray[np.float32], scale: NDArray[np.float32]
) -> NDArray[np.int8]: ...
