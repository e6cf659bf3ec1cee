from typing import Any

import numpy as np
from numpy.typing import NDArray

from cython_ext.encode import Encoder

def encode_windows(
    encoder: Encoder,
    samples: NDArray[Any],
    offsets: NDArray[np.int64],
    smoothing: int,
    sign: int,
    baseline: NDArray[np.float64] | None = None,
) -> None: ...
