import numpy as np
from numpy.typing import NDArray

class IntervalAccumulator:
    def __init__(
        self,
        counts: NDArray[np.float64],
        spacings: NDArray[np.float64],
        histogram: NDArray[np.float64],
        areas: NDArray[np.float64],
        weights: NDArray[np.float32],
        reach: float,
    ) -> None: ...
    def add(
        self,
        heights: NDArray[np.float32],
        areas: NDArray[np.float32],
        labels: NDArray[np.int16],
        flags: NDArray[np.uint8],
        thresholds: NDArray[np.float32],
    ) -> None: ...
    def add_spacings(self, times: NDArray[np.float64], previous: float) -> float: ...
