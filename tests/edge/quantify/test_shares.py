import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import ConfusionModel, Rejection, Response
from edge.contracts.particles import EMPTY, UNKNOWN, UNLABELLED, Flag
from edge.quantify.fractions import estimate_fractions, histogram_length, label_histogram
from tests.support.bundles import variant
from tests.support.mixtures import particles_of

PLAIN = variant().manifest
# Three classes: a clear and a close grade of each label, and then rejection.
CHANCES = np.array(
    [
        [0.70, 0.18, 0.005, 0.065, 0.002, 0.028, 0.02],
        [0.01, 0.10, 0.600, 0.220, 0.005, 0.045, 0.02],
        [0.002, 0.038, 0.002, 0.028, 0.80, 0.10, 0.03],
    ]
)


def model(chances=CHANCES, pulses=10**9, **others):
    responses = [Response(chances=row[:-1].tolist(), pulses=pulses, **others) for row in chances]
    correction = ConfusionModel(margin_steps=(10,), responses=responses)
    return PLAIN.model_copy(update={"classes": ("a", "b", "c"), "correction": correction})


def tally_of(outcomes):
    return np.c_[np.append(outcomes, 0).reshape(4, 2), np.zeros(4)].ravel()


def covers(found, truth):
    return (found.share_low <= truth) & (truth <= found.share_high)


def test_tallies_add_up_and_leave_out_what_has_no_class():
    rng = np.random.default_rng(0)
    label = rng.choice([0, 1, 2, UNKNOWN, EMPTY, UNLABELLED], 500)
    columns = label, rng.integers(2, size=500), rng.choice([0, Flag.COINCIDENT, Flag.SATURATED], 500)
    whole = label_histogram(particles_of(*columns), model())
    parts = (slice(7), slice(7, 7), slice(7, 500))
    assert np.array_equal(
        sum(label_histogram(particles_of(*(c[at] for c in columns)), model()) for at in parts), whole
    )
    found = estimate_fractions(whole, model())
    assert len(whole) == histogram_length(model())
    assert [*found.count, found.unknown_count] == [(label == each).sum() for each in (0, 1, 2, UNKNOWN)]


def test_a_rare_class_is_not_inflated_and_rejected_known_particles_are_given_back():
    truth = np.array([0.9, 0.014, 0.086])
    found = estimate_fractions(tally_of(1e5 * truth @ CHANCES), model())
    assert found.count[1] / found.particles > 0.07
    assert (*found.share, found.unknown_share) == pytest.approx((*truth, 0), abs=1e-6)


def test_unknown_particles_stay_out_of_the_known_shares():
    outcomes = np.array([2000, 1000, 0]) @ CHANCES + np.eye(7)[-1] * 7000
    found = estimate_fractions(tally_of(outcomes), model())
    assert (*found.share, found.unknown_share) == pytest.approx((0.2, 0.1, 0, 0.7), abs=1e-6)
    assert 0.68 < found.unknown_share_low < 0.7 < found.unknown_share_high < 0.72
    assert not found.misfit


@pytest.mark.parametrize(("particles", "pulses"), [(100, 5000), (10_000, 50_000), (10_000, 300)])
def test_intervals_cover_counting_noise_and_the_corrections_own_error(particles, pulses):
    rng, covered, absent, misfits = np.random.default_rng(1), [], [], 0
    for truth in rng.dirichlet(np.ones(3), 250):
        counted = rng.multinomial(pulses, CHANCES) + 0.5
        fitted = model(counted / counted.sum(axis=1, keepdims=True), pulses)
        found = estimate_fractions(tally_of(rng.multinomial(particles, truth @ CHANCES)), fitted)
        covered.append(covers(found, truth))
        misfits += found.misfit
        without = rng.multinomial(particles, [truth[0], 0, 1 - truth[0]] @ CHANCES)
        absent.append(estimate_fractions(tally_of(without), fitted).share_low[1] == 0)
    assert 0.93 <= np.mean(covered) <= 0.985
    assert np.mean(absent) >= 0.93
    assert misfits <= 2


def test_drift_between_recordings_is_covered_only_by_a_correction_that_knows_of_it():
    rng, drift = np.random.default_rng(2), np.array([-0.02, -0.01, 0.01, 0.02, 0, 0, 0])
    chances = np.array([[0.6, 0.2, 0.05, 0.1, 0.01, 0.02, 0.02], [0.1, 0.1, 0.5, 0.2, 0.03, 0.05, 0.02]])
    chances, truth = np.vstack([chances, [0.1, 0.05, 0.05, 0.08, 0.6, 0.1, 0.02]]), np.array([0.5, 0.3, 0.2])
    days = [truth @ (chances + np.outer(rng.normal(size=3), drift)) for _ in range(200)]
    samples = [tally_of(rng.multinomial(100_000, day)) for day in days]
    steady, drifting = model(chances), model(chances, drifts=[drift[:-1].tolist()], drift_pulses=1e9)
    assert np.mean([covers(estimate_fractions(each, steady), truth)[0] for each in samples]) < 0.5
    assert np.mean([covers(estimate_fractions(each, drifting), truth)[0] for each in samples]) >= 0.93


def test_a_class_at_its_detection_limit_is_nearly_always_detected():
    rng = np.random.default_rng(3)
    limit = estimate_fractions(tally_of(np.array([4000, 0, 1000]) @ CHANCES), model()).detection_limit[1]
    truth = np.array([0.8 * (1 - limit), limit, 0.2 * (1 - limit)])
    samples = rng.multinomial(5000, truth @ CHANCES, 300)
    detected = [estimate_fractions(tally_of(each), model()).share_low[1] > 0 for each in samples]
    assert 0.9 <= np.mean(detected) <= 0.99


def test_a_stranger_that_passes_for_known_is_a_misfit():
    outcomes = np.array([5000, 0, 0]) @ CHANCES + np.eye(7)[3] * 1000
    assert estimate_fractions(tally_of(outcomes), model(pulses=500)).misfit


def test_classes_that_the_model_cannot_tell_apart_get_intervals_that_say_so():
    found = estimate_fractions(tally_of([400, 400, 200] @ CHANCES[[0, 0, 2]]), model(CHANCES[[0, 0, 2]], 500))
    assert (found.share_low[0], found.share_high[0]) == (0, 1)
    assert found.share[2] == pytest.approx(0.2, abs=0.01)


def test_without_a_correction_shares_are_those_of_the_labels():
    found = estimate_fractions(label_histogram(particles_of([0] * 90 + [UNKNOWN] * 10), PLAIN), PLAIN)
    assert not found.corrected
    assert (found.share[0], found.unknown_share) == pytest.approx((0.9, 0.1))
    # Wilson's interval with continuity correction, for 90 and for 0 of 100.
    assert (found.share_low[0], found.share_high[0]) == pytest.approx((0.8196, 0.9484), abs=1e-4)
    assert found.share_high[1] == pytest.approx(0.0461, abs=1e-4)


def test_no_particles_say_nothing():
    found = estimate_fractions(np.zeros(12), model()).with_coincident()
    assert (found.share.sum(), found.share_low.max(), found.share_high.min(), found.misfit) == (
        0,
        0,
        1,
        False,
    )


def test_a_class_that_is_often_coincident_gets_those_pulses_back_but_a_swamped_one_does_not():
    counts = tally_of(np.array([6000, 3000, 10]) @ CHANCES).reshape(4, 3)
    counts[:, -1] = 0, 300, 0, 0
    assert estimate_fractions(counts, model()).with_coincident().share[1] == pytest.approx(
        3300 / 9310, abs=0.005
    )
    counts[:, -1] = 0, 0, 2000, 0
    assert estimate_fractions(counts, model()).with_coincident().share[2] < 1.3 * 10 / 9010


@given(st.lists(st.sampled_from([0, 0, 1, 2.5, 40, 1e4, 1e12]), min_size=12, max_size=12))
def test_any_tally_gives_ordered_shares_that_add_up(counts):
    found = estimate_fractions(np.array(counts), model(pulses=20)).with_coincident()
    assert np.all((found.share_low >= 0) & covers(found, found.share.clip(max=1)) & (found.share_high <= 1))
    assert found.share.sum() + found.unknown_share == pytest.approx(1 if found.isolated else 0)


def correction(chances):
    return {
        "correction": ConfusionModel(margin_steps=(), responses=[Response(chances=chances, pulses=9)] * 8)
    }


def rejection(**tables):
    return {"rejection": Rejection(log2_height=(0, 1), **tables)}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (correction([0.1] * 7), "must have 8 chances for each class"),
        (correction([0.2] * 8), "add up to less than 1"),
        (rejection(watched_logits=[[8]] * 8, regions=[[]] * 8), "watch equally many of the logits"),
        (rejection(watched_logits=[[0]] * 8, regions=[[[[0, 1]]]] * 8), "regions of 11 features"),
    ],
)
def test_a_bundle_whose_tables_do_not_fit_is_refused(changes, cause):
    with pytest.raises(PolarpulseError, match=cause):
        variant(**changes)


def test_one_pulse_never_proves_a_class_present():
    clean = np.c_[np.kron(np.eye(3), [0.9, 0.08]) + 1e-9, np.full(3, 0.02)]
    found = [estimate_fractions(tally_of([9000, 800, stray, 0, 0, 0, 200]), model(clean)) for stray in (1, 3)]
    assert [each.share_low[1] > 0 for each in found] == [False, True]


def test_a_label_that_is_always_coincident_is_not_ruled_out():
    counts = tally_of(np.array([800, 0, 0]) @ CHANCES).reshape(4, 3)
    counts[2, -1] = 200
    found = estimate_fractions(counts.ravel(), model())
    assert (found.share_low[2], found.share_high[2] >= 0.2) == (0, True)
