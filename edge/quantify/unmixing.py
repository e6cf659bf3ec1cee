"""Label-shift correction by a template fit: which mixture of classes gave these counts, and how surely.

Each class has a template: the probability of each outcome. The counts are therefore linear in the mixture.
Unknown particles are one more class, which is always rejected. The fit is iteratively reweighted non-negative
least squares, which comes close to maximum likelihood.

A confidence interval holds every share from which the estimate lies within 1.96 standard errors, each error
being that which the share itself implies, as in Wilson's interval. It therefore holds up at counts near zero.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

Z_INTERVAL = 1.959964
# One-sided 95%: the chance of detecting a class that is at its detection limit.
_Z_POWER = 1.644854
# One-sided 99.9%.
_Z_MISFIT = 3.090232
# However many particles there are, a count may be off by this share: no two waters are quite alike.
_TOLERATED_MISFIT = 0.05
_REWEIGHTINGS = 4
# Expected in any sample that a network labelled, so that a single pulse never proves a class present.
_OUTLIER_PARTICLES = 0.15
# In standard errors. A class is weighted as if it had this many particles more, so that the estimate of an
# absent one does not rest on a single outlier.
_ASSUMED_EXCESS = 3
# Chi-squared per degree of freedom beyond which a sample widens its own intervals, and the most that it may
# multiply a variance by. The test allows for drift, so a sample that has none comes out well below 1.
_USUAL_DISPERSION, _MOST_WIDENING = 0.5, 9.0
# The chi-squared test pools outcomes that expect fewer particles than this.
_LEAST_EXPECTED = 5.0


class Templates(NamedTuple):
    """A row for each class and a last for unknown particles. The last outcome is rejection."""

    # (classes, outcomes), each row adding up to 1.
    probabilities: Array
    # 1 over the pulses on which a row was counted.
    template_error: Array
    # (classes, recordings, outcomes), and 1 over the pulses whose counting noise is in them.
    drifts: Array
    drift_noise: Array


class Mixture(NamedTuple):
    """A value for each class, and a last one for unknown particles."""

    share: Array
    low: Array
    high: Array
    detection_limit: Array
    misfit: bool

    @classmethod
    def of_nothing(cls, classes: int) -> "Mixture":
        zeros, ones = np.zeros(classes), np.ones(classes)
        return cls(zeros, zeros, ones, ones, misfit=False)


def unmix(observed: Array, templates: Templates) -> Mixture:
    probabilities, total = templates.probabilities, float(observed.sum())
    if total <= 0:
        return Mixture.of_nothing(len(probabilities))
    assumed = np.full(len(probabilities), total / len(probabilities))
    for _ in range(_REWEIGHTINGS):
        weighted = probabilities / ((assumed + assumed**2 * templates.template_error) @ probabilities)
        normal = weighted @ probabilities.T
        # Classes that the model cannot tell apart then get wide intervals, not an error.
        normal.flat[:: len(normal) + 1] *= 1 + 1e-9
        inverse, target = np.linalg.inv(normal), weighted @ observed
        if (particles := inverse @ target).min() < 0:
            particles = non_negative_solution(normal, target, particles > 0)
        assumed = particles + 0.5 + _ASSUMED_EXCESS * np.sqrt(np.abs(inverse.diagonal()))
    share = particles / particles.sum()
    # What one particle of each outcome adds to the unconstrained estimate of each class.
    gain = np.linalg.solve(normal, weighted)
    dispersion, misfit = _goodness_of_fit(observed, particles, templates)
    low, high, limit = _intervals(gain, observed, share, templates, dispersion)
    # Of classes that come out exactly alike, only the sum is known.
    alike = np.abs((gain * probabilities).sum(axis=1) - 1) > 1e-3
    low[alike], high[alike], limit[alike] = 0, 1, 1
    return Mixture(share, low.clip(0, share), high.clip(share, 1), np.minimum(limit, 1), misfit)


def non_negative_solution(normal: Array, target: Array, free: NDArray[np.bool_] | None = None) -> Array:
    """Block principal pivoting, with Murty's single exchanges once it has had its turn. `free` is a guess."""
    size = len(target)
    free, tolerance = np.ones(size, bool) if free is None else free, 1e-9 * np.abs(target).max()
    for attempt in range(10 * size):
        solution = np.zeros(size)
        solution[free] = np.linalg.solve(normal[free][:, free], target[free])
        wrong = np.flatnonzero(np.where(free, solution < 0, normal @ solution - target < -tolerance))
        if not len(wrong):
            break
        free[wrong if attempt < 5 else wrong[-1]] ^= True
    return np.maximum(solution, 0)


def _intervals(
    gain: Array, observed: Array, share: Array, templates: Templates, dispersion: float
) -> tuple[Array, Array, Array]:
    """The bounds and the detection limit of each class, with the others in their present proportions."""
    total, own = observed.sum(), np.eye(len(share))
    # [j, i]: the variance that class i gives the estimate of class j, through one particle's outcome...
    scatter = np.maximum(gain**2 @ templates.probabilities.T - (gain @ templates.probabilities.T) ** 2, 0)
    # ...and, were all particles of class i, through error in its template or a batch effect.
    drift = ((templates.drifts @ gain.T) ** 2).sum(axis=1).T - scatter * templates.drift_noise
    template_error = scatter * templates.template_error + np.maximum(drift, 0)
    others = (share + 1e-9) * (1 - own)
    others /= others.sum(axis=1, keepdims=True)
    own_scatter, other_scatter = scatter.diagonal(), (scatter * others).sum(axis=1)
    own_error, other_error = template_error.diagonal(), (template_error * others**2).sum(axis=1)
    # A sample that fits badly has particles where none were expected, and they may pass for this class.
    other_error *= min(max(dispersion / _USUAL_DISPERSION, 1), _MOST_WIDENING)
    # The variance of the estimate if the share were s is v0 + v1 s + v2 s^2. It is the sum of sampling,
    # s (1 - s) / total; misclassification, linear in s; and the correction's error, in s^2 and (1 - s)^2.
    v0 = other_scatter / total + other_error + _OUTLIER_PARTICLES * templates.template_error.any() / total**2
    v1 = (1 + own_scatter - other_scatter) / total - 2 * other_error
    v2 = own_error + other_error - 1 / total
    return wilson_bounds(gain @ observed / total, v0, v1, v2, total)


def wilson_bounds(
    estimate: Array, v0: Array, v1: Array, v2: Array, total: float
) -> tuple[Array, Array, Array]:
    """Confidence limits and detection limit, if the variance at a share s is v0 + v1 s + v2 s^2."""

    def reach(start: Array, z: float, sign: int) -> Array:
        """The share on one side of `start` that is z of its own standard errors away from it."""
        a, b, c = 1 - z * z * v2, start + z * z * v1 / 2, start**2 - z * z * v0
        root = np.sqrt(np.maximum(b * b - a * c, 0))
        # Where the template's error outgrows the share itself, no share is ruled out.
        return np.asarray(np.where(a > 0, (b + sign * root) / np.maximum(a, 1e-12), sign))

    # Counts are whole, so each bound gives way by half a particle.
    estimate, slack = np.clip(estimate, 0, 1), 0.5 / total
    low = reach(np.maximum(estimate - slack, 0), Z_INTERVAL, -1)
    high = reach(np.minimum(estimate + slack, 1), Z_INTERVAL, 1)
    return low, high, reach(np.minimum(slack + Z_INTERVAL * np.sqrt(v0), 1), _Z_POWER, 1)


def _goodness_of_fit(observed: Array, particles: Array, templates: Templates) -> tuple[float, bool]:
    """Pearson's test on the accepted particles, allowing for the correction's own error.

    Returns chi-squared per degree of freedom, and whether that is too much.
    """
    probabilities = templates.probabilities
    # The variance of each chance, for want of pulses and between recordings.
    template_variance = probabilities * templates.template_error[:, None] + (templates.drifts**2).sum(axis=1)
    expected = particles @ probabilities
    variance = expected + particles**2 @ template_variance + (_TOLERATED_MISFIT * expected) ** 2
    observed, expected, variance, particles = observed[:-1], expected[:-1], variance[:-1], particles[:-1]
    ample = expected >= _LEAST_EXPECTED
    excess = np.append((observed - expected)[ample], (observed - expected)[~ample].sum())
    variance = np.append(variance[ample], variance[~ample].sum() + _LEAST_EXPECTED)
    freedom = max(len(excess) - int((particles >= _LEAST_EXPECTED).sum()), 1)
    # Wilson and Hilferty's quantile of chi-squared.
    spread = 2 / (9 * freedom)
    dispersion = float((excess**2 / variance).sum() / freedom)
    return dispersion, dispersion > (1 - spread + _Z_MISFIT * math.sqrt(spread)) ** 3
