from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cython_ext.dead_time import DeadTime
from cython_ext.encode import Encoder
from cython_ext.reservoir import Reservoir
from cython_ext.waveform_capture import WaveformCapture

class BaselineStep(NamedTuple):
    live_frame: int
    size: float

class PulseFinder:
    dead_time: DeadTime
    reversals: int
    usual_shape: tuple[float, float]
    position: int
    noise_counts: float
    least_noise_counts: float
    polarity: int
    is_counted: bool
    waveforms: WaveformCapture
    reservoir: Reservoir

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
    ) -> None: ...
    def recent_cells(self) -> NDArray[np.float32]: ...
    def measure_levels(self, level: NDArray[np.float64], noise: NDArray[np.float64]) -> float | None: ...
    def mark_bridged(self, frames: int) -> None: ...
    def feed(self, block: NDArray[Any]) -> None: ...
    def skip(self, lost_frames: int) -> None: ...
