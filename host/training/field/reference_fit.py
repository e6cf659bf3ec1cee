"""Tying the instrument's estimates to the microscope's counts, by Deming regression for all classes at once.

In each field recording the instrument reads an offset, plus a response times the counted share. The offset is
the background that passes for the class. The responses share a common factor, for the flow or for
particles too dim to trigger, and each has a small one of its own. Both sides' errors are estimated as
variance components.
"""

from typing import NamedTuple

import numpy as np

from edge.quantify.unmixing import Z_INTERVAL, Array

# Of a count, beyond its Poisson error: if its cells are known, and if not.
HANDLING_ERROR, UNSTATED_ERROR = 0.1, 0.2
# Of the background under a class, as a share of it.
_SUBTRACTION_ERROR = 0.12
# The degrees of freedom of the priors on the two sides' errors.
_PRIOR_FREEDOM = 4
_ROUNDS = 4
# Beyond this many recordings, they are left out in groups.
MOST_FOLDS = 12
# In standard errors. A residual beyond this, such as a mistyped count, loses weight.
_OUTLYING = 3.0
# An uncounted class is taken to be absent from the recordings that read within so many errors of the lowest.
_AS_LOW = 2.5


class References(NamedTuple):
    """Arrays are (recordings, classes), in shares of the pulses if every response were 1."""

    # NaN where it was not counted.
    share: Array
    # What one more cell would have added, or NaN if that is not known.
    one_cell: Array
    # Standard deviations of the priors on the logarithms of the common factor, and of each class's own.
    common_error: float
    own_error: Array


class Regression(NamedTuple):
    # (recordings, classes): the best estimates of the true shares, from instrument and microscope together.
    share: Array
    offset: Array
    log_common: float
    log_own: Array
    # Of the offsets, the own factors and then the common one.
    covariance: Array
    # As a share of the background under a class.
    subtraction_error: float


def regress(read: Array, variance: Array, subtracted: Array, references: References) -> Regression:
    """`read` is what the instrument made of each recording, when that was left out.

    It has this `variance`, and an error in proportion to the background that was `subtracted`.
    """
    from scipy.optimize import least_squares

    classes, is_uncounted = read.shape[1], np.isnan(references.share).all(axis=0)
    lowest = read.argmin(axis=0), np.arange(classes)
    is_low = read - read[lowest] <= _AS_LOW * np.sqrt(variance + variance[lowest])
    counts = np.where(is_uncounted & is_low, 0, references.share)
    is_counted, counts = ~np.isnan(counts), np.nan_to_num(counts)
    has_cells = ~np.isnan(references.one_cell)
    stated_error = np.where(has_cells, HANDLING_ERROR, UNSTATED_ERROR)
    least = np.min(counts, where=counts > 0, initial=1) * ~is_uncounted
    prior = np.append(references.own_error, references.common_error)
    values = np.zeros(2 * classes + 1)
    if counts.any():
        values[-1] = np.log(np.abs(read - read[lowest])[is_counted].sum() / counts.sum() + 1e-30) * (
            prior[-1] > 1
        )
    likely, dispersion, count_dispersion = counts, 1.0, 1.0

    outlying = np.ones(read.shape)

    def parts(values: Array) -> tuple[Array, Array, Array]:
        response = np.exp(values[classes:-1] + values[-1])
        return response, read - values[:classes] - response * counts, response**2 * count_variance

    def residuals(values: Array) -> Array:
        _, misses, microscope = parts(values)
        return np.append(
            (misses / np.sqrt((reading + microscope) * outlying))[is_counted],
            values[classes:] / prior,
        )

    for _ in range(_ROUNDS):
        systematic = dispersion * (_SUBTRACTION_ERROR * subtracted) ** 2
        reading, relative = variance + systematic, count_dispersion * stated_error**2
        one_cell = np.where(has_cells, references.one_cell, relative * least)
        count_variance = relative * likely**2 + one_cell * np.maximum(likely * has_cells, one_cell / 2)
        solved = least_squares(residuals, values, x_scale="jac")
        values, covariance = solved.x, np.linalg.pinv(solved.jac.T @ solved.jac, hermitian=True)
        response, misses, microscope = parts(values)
        misfits = misses**2 / (reading + microscope)
        outlying, squares = (
            np.maximum(misfits / _OUTLYING**2, 1),
            np.minimum(misfits, _OUTLYING**2)[is_counted],
        )
        instrument = reading / (reading + microscope)
        share = np.maximum(read - values[:classes] - instrument / outlying**2 * misses * is_counted, 0)
        likely = share / response
        used = np.count_nonzero(is_counted)
        freedom = 1 - ((solved.jac @ covariance) * solved.jac).sum(axis=1)[:used]
        part = (systematic / (reading + microscope) * ~is_uncounted)[is_counted]
        dispersion = (_PRIOR_FREEDOM + dispersion * part @ squares) / (_PRIOR_FREEDOM + part @ freedom)
        part = ((1 - instrument) * relative * likely**2 / (count_variance + 1e-30))[is_counted].clip(0, 1)
        count_dispersion = (_PRIOR_FREEDOM + count_dispersion * part @ squares) / (
            _PRIOR_FREEDOM + part @ freedom
        )
    return Regression(
        share,
        values[:classes],
        values[-1],
        values[classes:-1],
        covariance,
        _SUBTRACTION_ERROR * dispersion**0.5,
    )


def cross_validate(read: Array, variance: Array, subtracted: Array, references: References) -> Array:
    """(recordings, classes, 3): the share and its limits, by a regression without that recording."""
    estimates, classes = np.zeros((*read.shape, 3)), read.shape[1]
    folds = np.arange(len(read)) % MOST_FOLDS
    for fold in np.unique(folds) if len(read) > 1 else ():
        own, rest = folds == fold, folds != fold
        others = references._replace(share=references.share[rest], one_cell=references.one_cell[rest])
        fit = regress(read[rest], variance[rest], subtracted[rest], others)
        share, errors = np.maximum(read[own] - fit.offset, 0), fit.covariance.diagonal()
        relative = errors[classes:-1] + errors[-1] + 2 * fit.covariance[-1, classes:-1]
        systematic = (fit.subtraction_error * subtracted[own]) ** 2 + errors[:classes] + relative * share**2
        reach = Z_INTERVAL * np.sqrt(variance[own] + systematic)
        bounds = np.maximum([share, share - reach, share + reach], 0) / np.exp(fit.log_own + fit.log_common)
        estimates[own] = np.moveaxis(bounds, 0, -1)
    return estimates
