"""Learning a site's background and how it varies, from the field recordings' counts in each cell.

Three steps take turns. Each recording is estimated by a model of the others. Those estimates are tied to the
microscope's counts. The classes so found are then taken out, and what is left is the background.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.field_model import MAX_MODES, Background
from edge.quantify.background_fit import (
    FieldFit,
    class_covariances,
    field_templates,
    fit_field,
    kernel_of,
    logarithmic_mean,
    squared_exponential,
)
from edge.quantify.unmixing import Array, Templates
from host.training.field.reference_fit import MOST_FOLDS, References, Regression, cross_validate, regress

_ROUNDS = 4
# The kernel's lengths in sigmas; and priors on its variances, the nugget's, and the weight of the modes.
_LENGTHS = (3.0, 1.0)
_USUAL_VARIANCES, _PRIOR_LOG_ERROR = np.array([0.2**2, 0.1**2, 0.05**2, 1.0]), np.array([1.5, 1.5, 1.5, 0.7])
# Water is unlike the field recordings if it has drifted this many times as much as any of them, in variance.
_DRIFT_MARGIN, _LEAST_MOST_DRIFT = 2.0, 4.0
# The template of a species with no culture is at first this uncertain in every cell, as a share.
_UNCULTURED_ERROR = 0.5
_FRINGE_ERROR, _FRINGE_LENGTHS = 0.15, (0.7, 1.4)
# As shares of a cell's count, for weighing the recordings: the background's drift, and a class's error.
_USUAL_DRIFT, _SUBTRACTION_ERROR = 0.3, 0.15


class SiteFit(NamedTuple):
    templates: Templates
    background: Background
    regression: Regression
    # As `cross_validate` gives them.
    left_out: Array


class _Waters(NamedTuple):
    """The field recordings less their classes, as (recordings, cells) shares of what is left."""

    shares: Array
    # From counting, and from the templates that were taken out.
    variance: Array

    def of(self, rows: NDArray[np.bool_]) -> "_Waters":
        return _Waters(self.shares[rows], self.variance[rows])

    def mean(self) -> tuple[Array, Array]:
        """And its error. In each cell it rests on the recordings that had least of the classes there."""
        from scipy.special import erfcx

        mean = self.shares.mean(axis=0)
        for _ in range(2):
            weights = 1 / (self.variance + (_USUAL_DRIFT * mean) ** 2)
            weights /= weights.sum(axis=0)
            mean, error = (
                (weights * self.shares).sum(axis=0),
                np.sqrt((weights**2 * self.variance).sum(axis=0)),
            )
        # The mean of a normal distribution cut off at zero, since no background is negative.
        mean = mean + error * np.sqrt(2 / np.pi) / erfcx(np.maximum(-mean / error / np.sqrt(2), -20))
        return mean / mean.sum(), error


def fit_site(
    observed: Array, templates: Templates, references: References, distances: Array, cultured: int
) -> SiteFit:
    """`observed` is (recordings, cells). The classes after the first `cultured` have no culture."""
    variances, prior, folds = _USUAL_VARIANCES, templates, np.arange(len(observed)) % MOST_FOLDS
    share = np.nan_to_num(references.share) * (references.common_error < 1)
    for round_number in range(_ROUNDS):
        waters = _without_classes(observed, share, templates)
        if round_number and len(observed) > 1:
            variances = _fit_variances(waters, distances, folds)
        # At first the recordings' differences still hold the classes, and must not pass for drift.
        trial = np.append(variances[:-1], variances[-1] * bool(round_number))
        fits: list[FieldFit] = []
        for counts, fold in zip(observed, folds, strict=True):
            background = _background(waters.of((folds != fold) | (len(folds) == 1)), trial)
            fits.append(fit_field(counts, field_templates(templates, background, distances)))
        read = np.array([each.unconstrained for each in fits])
        subtracted = np.array([each.subtracted for each in fits])
        readings = read, np.array([_variance(each) for each in fits]), subtracted
        regression = regress(*readings, references)
        share = regression.share
        if round_number < _ROUNDS - 1:
            templates = _updated(prior, templates, observed, share, distances, cultured)
    background = _background(_without_classes(observed, share, templates), variances)
    most_drift = max(_DRIFT_MARGIN * max(each.drift for each in fits), _LEAST_MOST_DRIFT)
    changes = {
        "most_drift": round(most_drift, 2),
        "subtraction_error": round(regression.subtraction_error, 4),
    }
    return SiteFit(
        templates, background.model_copy(update=changes), regression, cross_validate(*readings, references)
    )


def _variance(fit: FieldFit) -> Array:
    own = fit.share * fit.own_counting + fit.share**2 * fit.own_template
    return fit.counting_variance + fit.background_variance + fit.resemblance_variance + own


def _rest(share: Array) -> Array:
    return np.asarray(np.maximum(1 - share.sum(axis=1, keepdims=True), 0.02))


def _without_classes(observed: Array, share: Array, templates: Templates) -> _Waters:
    particles, classes = observed.sum(axis=1, keepdims=True), share @ templates.probabilities
    seen = observed / particles
    # Weighting by a cell's own count would favour low ones.
    expected = np.maximum((seen - classes).mean(axis=0), 0) * _rest(share) + classes + 0.5 / particles
    variance = expected / particles + (_SUBTRACTION_ERROR * classes) ** 2
    return _Waters((seen - classes) / _rest(share), variance / _rest(share) ** 2)


def _background(waters: _Waters, variances: Array) -> Background:
    (mean, error), (*smooth, nugget, weight) = waters.mean(), variances.tolist()
    # Where a recording shows more noise than the others, as under a bloom, little of that is drift.
    drift = (_USUAL_DRIFT * mean) ** 2
    trust = np.minimum((drift + np.quantile(waters.variance, 0.25, axis=0)) / (drift + waters.variance), 1)
    modes = (waters.shares - mean) * np.sqrt(trust * weight / max(len(trust) - 1, 1))
    _, sizes, axes = np.linalg.svd(modes / np.sqrt(mean), full_matrices=False)
    modes = (sizes[:, None] * axes * np.sqrt(mean))[: min(len(modes) - 1, MAX_MODES)]
    return Background.model_construct(
        mean=significant(mean),
        mean_error=significant(error),
        modes=tuple(map(significant, modes)),
        kernel=tuple(zip(significant(np.array(smooth)), _LENGTHS, strict=True)),
        nugget=float(f"{nugget:.4g}"),
        most_drift=1,
    )


def significant(values: Array) -> tuple[float, ...]:
    """Few digits keep the manifest small."""
    return tuple(float(f"{value:.4g}") for value in values.tolist())


def _fit_variances(waters: _Waters, distances: Array, folds: NDArray[np.intp]) -> Array:
    """Those under which each recording's background is likeliest, given the others': cross-validated ML."""
    from scipy.linalg import cho_factor, cho_solve
    from scipy.optimize import minimize

    terms = [kernel_of(((1, length),), 0, distances) for length in _LENGTHS] + [np.eye(len(distances))]
    cases = []
    for at in np.linspace(0, len(folds) - 1, min(len(folds), MOST_FOLDS)).round().astype(int):
        others = _background(waters.of(folds != folds[at]), np.ones(len(_USUAL_VARIANCES)))
        mean, modes = np.array(others.mean), np.reshape(others.modes, (-1, len(distances)))
        level = logarithmic_mean(np.maximum(waters.shares[at] - np.sqrt(waters.variance[at]), mean), mean)
        parts = np.array([*(np.outer(level, level) * term for term in terms), modes.T @ modes])
        cases.append(
            (waters.shares[at] - mean, np.diag(waters.variance[at] + np.square(others.mean_error)), parts)
        )

    def loss(logs: Array) -> tuple[float, Array]:
        variances, total, slope = _USUAL_VARIANCES * np.exp(logs), 0.0, np.zeros(len(logs))
        for residual, counting, parts in cases:
            factor = cho_factor(counting + np.tensordot(variances, parts, 1), check_finite=False)
            inverse = cho_solve(factor, np.eye(len(residual)), check_finite=False)
            pull = inverse @ residual
            total += residual @ pull / 2 + np.log(factor[0].diagonal()).sum()
            slope += np.tensordot(parts, inverse - np.outer(pull, pull), 2) * variances / 2
        return total + ((logs / _PRIOR_LOG_ERROR) ** 2).sum() / 2, slope + logs / _PRIOR_LOG_ERROR**2

    start = np.zeros(len(_USUAL_VARIANCES))
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-8, 5)] * len(start), tol=1e-5)
    return np.asarray(_USUAL_VARIANCES * np.exp(best.x))


def _updated(
    prior: Templates, now: Templates, observed: Array, share: Array, distances: Array, cultured: int
) -> Templates:
    """Each template, drawn towards how the cells rose and fell with its class in the field."""
    waters, particles = _without_classes(observed, share, now), observed.sum(axis=1, keepdims=True)
    mean, _ = waters.mean()
    residuals = (waters.shares - mean) * _rest(share)
    # The modes are left out, because they hold the very errors that are sought.
    drift = float(np.median(residuals.var(axis=0) / mean**2))
    kernel = kernel_of(tuple((drift / 2, length) for length in _LENGTHS), drift / 10, distances)
    counting = (observed + 0.5) / particles**2
    covariances, updated = class_covariances(prior, distances), prior.probabilities.copy()
    for at, (template, covariance) in enumerate(zip(prior.probabilities, covariances, strict=True)):
        contrast = share[:, at] - share[:, at].mean()
        noise = np.outer(mean, mean) * kernel + np.diag(np.average(counting, 0, contrast**2 + 1e-30))
        if at >= cultured:
            spread = _UNCULTURED_ERROR * (template + 0.1 * mean)
            covariance = covariance + np.diag(spread**2) - np.outer(spread**2, spread**2) / (spread @ spread)
            # Its first labels tend to miss its fringes.
            for length in _FRINGE_LENGTHS:
                fringe = mean * (squared_exponential(distances, length) @ template)
                fringe = _FRINGE_ERROR * (fringe / fringe.sum() - template)
                covariance = covariance + np.outer(fringe, fringe)
        evidence = contrast @ residuals + contrast @ contrast * (now.probabilities[at] - template)
        updated[at] += covariance @ np.linalg.solve(contrast @ contrast * covariance + noise, evidence)
    updated = np.maximum(updated, prior.probabilities / 10)
    return prior._replace(probabilities=updated / updated.sum(axis=1, keepdims=True))
