"""How much of a bead standard is not beads.

Beads are all alike. They divide their light between the channels in one way, and differ in height only by
their path through the beam.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import chi2

from host.calibrate.mie import Array

_MOST_FITTED = 600
_NEIGHBOURS, _NEAR = 4, 0.01
# Of a channel's share of the light: what beads may differ by unseen, in a lot's tails.
_SHARE_SD = 0.02
_FALSE_STRANGERS = 1e-4
# In the root of the log of a pulse's dimming, which is its distance from the beam's axis.
_BIN = 0.4
# In a focused flow, no bead is this many times dimmer than the bright ones.
_FOCUSED_DIMMING = 20


def debris_share(heights: Array, noise: float, focused: bool) -> float:
    """Of single pulses, as (pulses, channels) heights with this noise. Some dim debris goes unseen."""
    heights = heights[heights.sum(axis=1) > 0]
    alike = heights[_has_the_beads_balance(heights, noise)].sum(axis=1)
    if focused:
        alike = alike[alike * _FOCUSED_DIMMING >= np.quantile(alike, 0.95)]
    return 1 - (len(alike) - _dim_excess(alike)) / len(heights)


def _has_the_beads_balance(heights: Array, noise: float) -> Array:
    """Like the core of the brightest third, by the minimum covariance determinant."""
    from sklearn.covariance import MinCovDet

    totals, free = heights.sum(axis=1), heights.shape[1] - 1
    if not free:
        return np.ones(len(heights), bool)
    shares = heights[:, 1:] / totals[:, None]
    bright = shares[totals >= np.quantile(totals, 2 / 3)][:_MOST_FITTED]
    # The jitter gives the fit full rank, whatever the channels.
    jitter = np.random.default_rng(0).normal(0, _SHARE_SD, bright.shape)
    core = MinCovDet(random_state=0).fit(bright + jitter)
    variances, axes = np.linalg.eigh(core.covariance_)
    squares = ((shares - core.location_) @ axes) ** 2 / (variances + (2 * noise / totals[:, None]) ** 2)
    # A lot's sizes trace a thin curve, whose ends leave the core. Debris is a cloud, with no such neighbours.
    nearest, _ = KDTree(shares[:_MOST_FITTED]).query(shares, [_NEIGHBOURS])
    return np.asarray((squares.sum(axis=1) <= chi2.isf(_FALSE_STRANGERS, free)) | (nearest[:, 0] < _NEAR))


def _dim_excess(totals: Array) -> float:
    """Beads grow no more common away from the beam's axis, so a rise among the dim pulses is debris."""
    distances = np.sqrt(np.maximum(np.log(np.quantile(totals, 0.95) / totals), 0))
    counts = np.bincount(((distances[distances >= 1] - 1) / _BIN).astype(int))
    ceiling, excess = _BIN * np.count_nonzero(distances < 1), 0.0
    for count in counts.tolist():
        if count > ceiling + 3 * np.sqrt(2 * ceiling):
            excess += count - ceiling
        ceiling = min(ceiling, count + np.sqrt(count))
    return excess
