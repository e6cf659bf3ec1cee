from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cython_ext.dead_time import DeadTime
from cython_ext.encode import Encoder
from cython_ext.keeper import Holder

class Scanner:
    dead_time: DeadTime
    reversals: int
    usual_shape: tuple[float, float]
    position: int
    noise_counts: float
    least_noise_counts: float
    polarity: int
    thresholds: NDArray[np.float32]
    live_centres: NDArray[np.float64]

    def __init__(
        self,
        encoder: Encoder,
        sample_rate_hz: float,
        width_frames: float,
        polarity: int,
        threshold_sigma: float,
        release_sigma: float,
        too_long_widths: float,
        least_peak: float,
        on_step: Callable[[int, float], None],
    ) -> None: ...
    def recent_cells(self) -> NDArray[np.float32]: ...
    def keep_waveforms(
        self, on_waveform: Callable[[float, NDArray[np.float32]], None], per_frame: float, burst: float
    ) -> None: ...
    def hold_waveforms(self, per_frame: float, burst: float) -> Holder: ...
    def probe(self, level: NDArray[np.float64], noise: NDArray[np.float64]) -> float | None: ...
    def mark_bridged(self, frames: int) -> None: ...
    def feed(self, block: NDArray[Any]) -> None: ...
    def skip(self, lost_frames: int) -> None: ...
