"""How the paths of like particles through a Gaussian beam spread their heights."""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_PATHS = (np.arange(96) + 0.5) / 96
# The trigger's threshold is about six deviations of the noise. This is one, in octaves at that height.
_NOISE_OCTAVES = 1 / (6 * np.log(2))


def height_chances(edges: Array, on_axis: Array, dimming: Array, spread: Array) -> Array:
    """(kinds, bins): where the pulses of each kind of particle fall, of those that pass the first edge.

    All is in octaves, with the threshold at 0. Offsets from the axis are uniform and dim by their square, up
    to `dimming`. The last bin is open.
    """
    # Paths that fall well below the threshold need no points.
    depth = np.minimum(dimming, on_axis + 2)
    means = on_axis[:, None] - depth[:, None] * _PATHS**2
    deviations = np.hypot(spread[:, None], _NOISE_OCTAVES * 2 ** -np.maximum(means, 0))
    scores = (edges - means[..., None]) / deviations[..., None]
    # The normal distribution's tail, to within 0.0003.
    above = (1 - np.tanh(0.7979 * scores * (1 + 0.0447 * scores**2))).mean(axis=1)
    return np.asarray(-np.diff(above, append=0) / above[:, :1])
