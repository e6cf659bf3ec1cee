import numpy as np
from numpy.typing import NDArray

from cython_ext.encode import Encoder

class Reservoir:
    offered: int
    latest: int
    numbers: NDArray[np.int64]
    extents: NDArray[np.float32]
    scales: NDArray[np.float32]
    codes: NDArray[np.int8]

    def __init__(self, slots: int, bins: int, channels: int) -> None: ...
    def clear(self) -> None: ...

def expand(
    codes: NDArray[np.int8], scales: NDArray[np.float32], offsets: NDArray[np.int64]
) -> NDArray[np.float32]: ...
def encode_triggered(
    encoder: Encoder,
    samples: NDArray[np.float32],
    offsets: NDArray[np.int64],
    triggers: NDArray[np.float32],
    smoothing: int,
) -> None: ...
