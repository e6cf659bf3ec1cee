"""A template fit over a background that drifts: open-set label shift, by generalised least squares.

The counts in the cells are the classes' templates plus the site's background. The background may move along
the modes that its field recordings showed, and smoothly in any other way, as a Gaussian process. Cells beside
a class then say how much background lies under it, as sidebands do in a search for a peak.

How far the background has moved is estimated from each sample too, by MacKay's evidence update. Water that is
unlike the field recordings therefore widens its own confidence intervals.
"""

from typing import NamedTuple

import numpy as np

from edge.contracts.field_model import STEPS_PER_SIGMA, Background, FieldModel
from edge.quantify.unmixing import Array, Mixture, Templates, non_negative_solution, wilson_bounds

_ITERATIONS = 4
# The degrees of freedom of the prior on a sample's drift, and the least share of the usual that it is
# taken for.
_DRIFT_PRIOR, _LEAST_DRIFT = 4.0, 0.7
# In the wild a class differs smoothly from its template, by this share over this many sigmas.
_TEMPLATE_ERROR, _TEMPLATE_LENGTH = 0.15, 1.0
# In standard errors. A class is weighted as if it had this much more, so that the estimate of an absent one
# does not rest on a few cells in which its template is barely known.
_ASSUMED_EXCESS = 3
# In water unlike the field's, so many strange particles may pass for a class for each that shows as strange.
_PASSING_PER_EXCESS = 0.3
# However far a fit goes, a cell keeps this share of its usual background.
_LEAST_BACKGROUND = 0.1


class FieldTemplates(NamedTuple):
    """In shares of the particles, by cell."""

    # A row for each class, and (classes, cells, cells) of their errors.
    classes: Array
    class_covariance: Array
    background: Array
    # Of the background: what the field recordings showed, the rest relative to it, and the error of its mean.
    mode_covariance: Array
    kernel: Array
    mean_error: Array


class FieldFit(NamedTuple):
    """Vectors have a value for each class, unless they say otherwise."""

    share: Array
    # The estimate before it is kept from going negative.
    unconstrained: Array
    # Its variance were the class absent: from counting, from the background, and from other classes'
    # templates.
    counting_variance: Array
    background_variance: Array
    resemblance_variance: Array
    # The background that was subtracted from under it.
    subtracted: Array
    # What a share s of the class adds to that, as coefficients of s and of s squared.
    own_counting: Array
    own_template: Array
    # The variance of this sample's drift, over the usual one.
    drift: float
    # The share of the particles by which cells exceed twice their usual background.
    excess: float


def squared_distances(field: FieldModel) -> Array:
    """Between the cells' centres, in sigmas."""
    centres = np.array([cell.centre for cell in field.cells]) / STEPS_PER_SIGMA
    return np.asarray(np.square(centres[:, None] - centres).sum(axis=2))


def squared_exponential(distances: Array, length: float) -> Array:
    return np.asarray(np.exp(distances * (-0.5 / length**2)))


def logarithmic_mean(first: Array, second: Array) -> Array:
    """Their difference over that of their logarithms."""
    logs = np.log(first / second) + 1e-9
    return np.asarray(second * np.expm1(logs) / logs)


def kernel_of(terms: tuple[tuple[float, float], ...], nugget: float, distances: Array) -> Array:
    smooth = sum(variance * squared_exponential(distances, length) for variance, length in terms)
    return np.asarray(smooth + nugget * np.eye(len(distances)))


def class_covariances(templates: Templates, distances: Array) -> Array:
    """Of each template: its batch effects, its counting error, and the difference that the wild makes."""
    shares = templates.probabilities
    smooth = _TEMPLATE_ERROR**2 * squared_exponential(distances, _TEMPLATE_LENGTH)
    relative = shares[:, :, None] * (
        smooth * shares[:, None, :] + np.eye(len(distances)) * templates.template_error[:, None, None]
    )
    # A template adds up to 1 whatever its errors.
    keep_sum = np.eye(len(distances)) - shares[:, :, None]
    return np.asarray(
        keep_sum @ relative @ keep_sum.transpose(0, 2, 1)
        + templates.drifts.transpose(0, 2, 1) @ templates.drifts
    )


def field_templates(classes: Templates, background: Background, distances: Array) -> FieldTemplates:
    modes = np.reshape(background.modes, (-1, len(distances)))
    return FieldTemplates(
        classes.probabilities,
        class_covariances(classes, distances),
        np.array(background.mean),
        modes.T @ modes,
        kernel_of(background.kernel, background.nugget, distances),
        np.array(background.mean_error),
    )


def unmix_field(observed: Array, templates: FieldTemplates, field: FieldModel) -> tuple[Mixture, FieldFit]:
    """Shares of the classes and then of the background, tied to the microscope's counts."""
    assert field.background
    fit, references, total = fit_field(observed, templates), field.references, float(observed.sum())
    covariance, relative, undetected, response = np.transpose(
        [(one.covariance, one.response_variance, one.undetected_share, one.response) for one in references]
    )
    v0 = sum(variances_at_zero(fit, field).values(), np.zeros(len(references)))
    v1, v2 = fit.own_counting + 2 * covariance, fit.own_template + relative
    low, high, limit = wilson_bounds(fit.share, v0, v1, v2, total)
    misfit = fit.drift > field.background.most_drift
    passing = _PASSING_PER_EXCESS * fit.excess * misfit
    bounds = [fit.share, low - passing, high + undetected, limit + passing]
    share, low, high, limit = np.clip(bounds / response, 0, 1)
    share /= max(share.sum(), 1)
    low, high, rest = np.minimum(low, share), np.maximum(high, share), 1 - share.sum()
    rest_low, rest_high = rest - np.linalg.norm(high - share), rest + np.linalg.norm(share - low)
    ends = np.clip([rest, rest_low, rest_high, 0], 0, 1)
    share, low, high, limit = np.column_stack([[share, low, high, limit], ends])
    return Mixture(share, low, high, limit, misfit), fit


def variances_at_zero(fit: FieldFit, field: FieldModel) -> dict[str, Array]:
    """The parts of the variance of an absent class's estimate, which set its detection limit."""
    assert field.background
    return {
        "counting": fit.counting_variance,
        "background": fit.background_variance + (field.background.subtraction_error * fit.subtracted) ** 2,
        "references": np.array([each.zero_variance for each in field.references]),
        "other_classes": fit.resemblance_variance,
    }


def limiting_terms(fit: FieldFit, field: FieldModel) -> list[str]:
    """For each class, the largest of `variances_at_zero`."""
    variances = variances_at_zero(fit, field)
    return [[*variances][at] for at in np.argmax([*variances.values()], axis=0)]


def fit_field(observed: Array, templates: FieldTemplates) -> FieldFit:
    """There must be a particle in `observed`."""
    total, usual = observed.sum(), templates.background
    seen, design = observed / total, np.vstack([templates.classes, usual])
    share, assumed = np.zeros((2, len(design) - 1))
    background, drift = usual, 1.0
    for iteration in range(_ITERATIONS):
        water = max(background.sum(), 1 / total)
        # The process is on the logarithm, so its scale is the logarithmic mean of the two levels.
        level = logarithmic_mean(background, water * usual)
        moving = water**2 * templates.mode_covariance + np.outer(level, level) * templates.kernel
        systematic = drift * moving + np.tensordot(assumed**2, templates.class_covariance, 1)
        # At first the counts themselves must say how many to expect.
        expected = background + assumed @ templates.classes if iteration else (usual + seen) / 2
        mean_variance = (water * templates.mean_error) ** 2
        counting = (expected + 0.5 / total / len(seen)) / total
        inverse = np.linalg.inv(systematic + np.diag(counting + mean_variance))
        weighted = design @ inverse
        normal = weighted @ design.T
        normal[np.diag_indices_from(normal)] *= 1 + 1e-9
        errors = np.linalg.inv(normal)
        gain = errors @ weighted
        amounts, precision = non_negative_solution(normal, weighted @ seen), inverse - weighted.T @ gain
        share = amounts[:-1] / max(amounts[:-1].sum(), 1)
        assumed = np.minimum(share + _ASSUMED_EXCESS * np.sqrt(np.abs(errors.diagonal()[:-1])), 1)
        pull = precision @ seen
        least = _LEAST_BACKGROUND * max(1 - share.sum(), 1 / total) * usual
        background = np.maximum(gain[-1] @ seen * usual + drift * moving @ pull, least)
        evidence = _DRIFT_PRIOR + drift * pull @ systematic @ pull
        drift = max(evidence / (_DRIFT_PRIOR + (precision * systematic).sum()), _LEAST_DRIFT)
    gain = gain[:-1]
    # [j, i]: the variance that class i gives the estimate of class j, through one particle and its template.
    scatter = gain**2 @ templates.classes.T
    template = np.einsum("ijc,jc->ji", gain @ templates.class_covariance, gain)
    others = share * (1 - np.eye(len(share)))
    return FieldFit(
        share=share,
        unconstrained=gain @ seen,
        counting_variance=(gain**2 @ background + (scatter * others).sum(axis=1)) / total,
        background_variance=drift * ((gain @ moving) * gain).sum(axis=1) + gain**2 @ mean_variance,
        resemblance_variance=(template * others**2).sum(axis=1),
        subtracted=np.maximum(gain, 0) @ background,
        own_counting=scatter.diagonal() / total,
        own_template=template.diagonal(),
        drift=drift,
        excess=float(np.maximum(background - 2 * water * usual, 0).sum()),
    )
