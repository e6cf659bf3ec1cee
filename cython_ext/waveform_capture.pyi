from collections import deque

import numpy as np
from numpy.typing import NDArray

class WaveformCapture:
    captured: deque[tuple[int, NDArray[np.float32]]]

    def __init__(self, per_frame: float, burst: float) -> None: ...
