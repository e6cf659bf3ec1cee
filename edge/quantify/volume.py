"""The analysed volume: how much of the flow is searched for each kind of particle.

A particle that passes x radii to the side of a Gaussian beam gives exp(-2 x^2) of its full height. If it
triggers out to X radii, then the logarithm of height over threshold is 2 (X^2 - x^2), with x uniform: its
upper quartile is 15/8 X^2 and its mean 4/3 X^2. The quartile is used, as bright pulses are labelled best. The
two agree for particles of one brightness, so their difference says how far to trust it.
"""

import numpy as np

from edge.contracts.instrument import Flow
from edge.quantify.interval_sums import BINS_PER_OCTAVE, HEIGHT_BINS, Vector, upper_quartiles

# Beams are not quite Gaussian, and a particle as large as the beam catches light further out than a speck.
_PROFILE_UNCERTAINTY = 0.05
# The standard error of X from a single particle, as a share.
_SCATTER_OF_ONE = 0.3
# A class with fewer particles is made up to this many from the others.
_FEWEST_TO_GO_BY = 8
_LOG_HEIGHTS = (np.arange(HEIGHT_BINS) + 0.5) * np.log(2) / BINS_PER_OCTAVE
# With nothing to go by, a particle is taken to trigger out to about one radius.
_ONE_RADIUS = np.eye(HEIGHT_BINS)[np.searchsorted(_LOG_HEIGHTS, 1.5)]


def effective_flow(heights: Vector, flow: Flow) -> tuple[Vector, Vector]:
    """For each row of a histogram of heights: millilitres a second, and their uncertainty as a share."""
    ml_per_s = flow.sample_ml_per_min / 60
    if flow.focused:
        return np.full(len(heights), ml_per_s), np.full(len(heights), flow.uncertainty)
    radii, uncertainty = triggering_radii(heights, flow.stream_radii)
    return ml_per_s * radii, np.hypot(uncertainty, flow.uncertainty)


def triggering_radii(heights: Vector, stream_radii: float | None) -> tuple[Vector, Vector]:
    """How far to each side of the beam each row's particles are found, and the uncertainty as a share."""
    counts, together = heights.sum(axis=1), heights.sum(axis=0)
    # A class that was hardly seen is taken to be mostly as bright as what was.
    seen = min(counts.max() / _FEWEST_TO_GO_BY, 1)
    usual = seen * together / max(together.sum(), 1) + (1 - seen) * _ONE_RADIUS
    heights = heights + np.outer(np.maximum(_FEWEST_TO_GO_BY - counts, 0), usual)
    radii = np.sqrt(8 / 15 * upper_quartiles(heights))
    by_mean = np.sqrt(3 / 4 * (heights @ _LOG_HEIGHTS) / heights.sum(axis=1))
    error = np.sqrt(
        _PROFILE_UNCERTAINTY**2 + _SCATTER_OF_ONE**2 / (counts + 0.5) + (by_mean / radii - 1) ** 2
    )
    if stream_radii is None:
        return radii, error
    # Particles bright enough to be found across the whole stream leave no doubt.
    found, least, most = np.minimum(radii * np.exp([0 * error, -error, error]), stream_radii)
    return found, np.log(most / least) / 2
