"""The statistics alone, on counts from a known model: two peaks on a background of three broad kinds."""

import numpy as np
import pytest

from edge.quantify.background_fit import field_templates, fit_field
from edge.quantify.unmixing import Templates
from host.training.field.background import fit_site
from host.training.field.reference_fit import References

PLACES = np.linspace(0, 12, 40)
DISTANCES = (PLACES[:, None] - PLACES) ** 2


def peaks(centres, width):
    shares = np.exp(-(((PLACES - np.array(centres)[:, None]) / width) ** 2) / 2) + 1e-4
    return shares / shares.sum(axis=1, keepdims=True)


CLASSES, KINDS = peaks([4, 8], 0.5), peaks([2, 6, 10], 2.5)


def water(rng, shares, particles=10_000):
    background = rng.dirichlet([4, 4, 4]) @ KINDS
    return rng.poisson(particles * (shares @ CLASSES + (1 - sum(shares)) * background)).astype(float)


def site(samples=10, count=lambda shares: shares, least=0.0, template=CLASSES, cultured=2, seed=0):
    rng = np.random.default_rng(seed)
    shares = least + rng.uniform(0, 0.12, (samples, 2)) * (np.arange(2 * samples).reshape(-1, 2) % 3 > 0)
    counts = count(shares * rng.lognormal(0, 0.15, shares.shape))
    references = References(counts, np.full(shares.shape, np.nan), 0.2, np.array([0.1, 0.1]))
    templates = Templates(template, np.full(2, 1e-3), np.zeros((2, 0, len(PLACES))), np.zeros(2))
    return fit_site(
        np.array([water(rng, each) for each in shares]), templates, references, DISTANCES, cultured
    )


def estimate(fit, observed):
    return fit_field(observed, field_templates(fit.templates, fit.background, DISTANCES))


def errors(fit, shares=(0.0, 0.05)):
    rng = np.random.default_rng(1)
    return np.array([estimate(fit, water(rng, np.array(shares))).unconstrained - shares for _ in range(30)])


def test_classes_are_measured_over_a_background_that_drifts_under_them():
    assert np.abs(errors(site())).mean() < 0.006


def test_counts_show_a_class_that_every_field_recording_holds():
    assert np.abs(errors(site(least=0.05)).mean(axis=0)).max() < 0.012


def test_without_counts_the_poorest_recordings_are_taken_to_have_none():
    fit = site(count=lambda shares: shares * np.nan, least=0.05)
    assert errors(fit, (0.05, 0.1)).mean(axis=0) == pytest.approx([-0.05, -0.05], abs=0.012)


def test_counts_that_include_more_than_the_instrument_sees_give_a_common_factor():
    regression = site(count=lambda shares: shares / 0.7).regression
    assert np.exp(regression.log_common + regression.log_own) == pytest.approx([0.7, 0.7], abs=0.08)


def test_one_mistyped_count_moves_little():
    def mistype(shares):
        shares[1, 0], shares[0, 0] = 0, 0.5
        return shares

    fit = site(count=mistype)
    assert np.abs(errors(fit)).mean() < 0.008
    assert np.exp(fit.regression.log_common + fit.regression.log_own) == pytest.approx([1, 1], abs=0.2)


def test_the_field_corrects_the_template_of_a_species_with_no_culture():
    first = peaks([4, 8.15], 0.38)
    fit = site(template=first, cultured=1)
    assert np.abs(fit.templates.probabilities - CLASSES)[1].sum() < np.abs(first - CLASSES)[1].sum() / 2


def test_more_reference_samples_fix_the_zero_better():
    few, many = (site(samples).regression.covariance.diagonal()[:2] for samples in (5, 25))
    assert (many < few / 2).all()


def test_a_single_recording_will_do():
    assert np.isfinite(errors(site(1))).all()


def test_water_unlike_any_seen_widens_its_own_errors():
    fit, rng = site(), np.random.default_rng(2)
    usual = water(rng, np.zeros(2))
    plain, odd = estimate(fit, usual), estimate(fit, usual + 4000 * peaks([5.5], 0.3)[0])
    assert plain.drift < fit.background.most_drift < odd.drift
    assert (odd.background_variance > 3 * plain.background_variance).all()


def test_left_out_estimates_are_in_the_counts_own_terms():
    counts = []
    fit = site(count=lambda shares: counts.append(shares / 0.7) or counts[0])
    value, low, high = np.moveaxis(fit.left_out, -1, 0)
    assert value.sum() == pytest.approx(counts[0].sum(), rel=0.1)
    assert ((low <= value) & (value < high)).all()
