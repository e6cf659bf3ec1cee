from dataclasses import replace

import numpy as np
import pytest

from edge.contracts.particles import UNKNOWN, Flag
from edge.pulses.classifier import Classifier, Decision
from edge.quantify.fractions import estimate_fractions, label_histogram
from host.training.confusion_model import decide_all, with_confusion_model
from host.training.pulses import join
from host.training.reference_quantifiers import (
    area_shares_of,
    bin_counts,
    counting_error,
    fit_baselines,
    read_baselines,
)
from tests.support.bundles import variant
from tests.support.mixtures import corrected_bundle, cultures, particles_of


def rejected_share(bundle, pulses):
    return np.mean(decide_all(Classifier(bundle), pulses).label == UNKNOWN)


def with_parts(change):
    split = cultures()
    return replace(split, **{part: change(getattr(split, part)) for part in ("train", "validation")})


def test_few_known_particles_are_rejected_and_the_top_class_stays():
    test = cultures().test
    assert 0 < rejected_share(corrected_bundle(), test) <= 0.03
    before, after = (decide_all(Classifier(each), test) for each in (variant(), corrected_bundle()))
    assert np.array_equal(before.top_class, after.top_class)
    assert np.array_equal(before.score, after.score)


def test_a_coincident_pulse_is_given_more_room():
    pulses = cultures().overlapping
    as_if_isolated = replace(pulses, flags=np.zeros_like(pulses.flags))
    assert rejected_share(corrected_bundle(), pulses) < rejected_share(corrected_bundle(), as_if_isolated) / 2


def test_corrected_shares_beat_counting_on_recordings_that_were_held_out():
    test, bundle, rng = cultures().test, corrected_bundle(), np.random.default_rng(0)
    decision, errors, covered = decide_all(Classifier(bundle), test), [], []
    for truth in rng.dirichlet(np.ones(8), 60):
        rows = rng.choice(len(test), 3000, p=(truth / np.bincount(test.label))[test.label])
        particles = particles_of(decision.label[rows], decision.grade[rows])
        found = estimate_fractions(label_histogram(particles, bundle.manifest), bundle.manifest)
        own, counted = (
            np.bincount(each[rows], minlength=8) / 3000 for each in (test.label, decision.top_class)
        )
        errors.append([np.abs(found.share - own).mean(), np.abs(counted - own).mean()])
        covered.append((found.share_low <= truth) & (truth <= found.share_high))
    corrected, counting = np.mean(errors, axis=0)
    assert corrected < 0.6 * counting
    assert np.mean(covered) >= 0.93


def test_the_test_decides_nothing():
    split = cultures()
    assert (
        with_confusion_model(variant(), replace(split, test=split.test[:0])).packed
        == corrected_bundle().packed
    )


@pytest.mark.parametrize(
    "scarcer",
    [
        lambda pulses: pulses[np.arange(0, len(pulses), 40)],
        lambda pulses: replace(pulses, recording=pulses.label.astype(np.int32)),
    ],
    ids=["two held-out pulses a class", "one recording a class"],
)
def test_little_data_rejects_less(scarcer):
    test = cultures().test
    bundle = with_confusion_model(variant(), replace(with_parts(scarcer), overlapping=test[:0]))
    assert rejected_share(bundle, test) < min(0.01, rejected_share(corrected_bundle(), test))


def test_stray_debris_among_few_held_out_pulses_does_not_let_strangers_in():
    split, rng = cultures(), np.random.default_rng(0)

    def recoloured(pulses, log2_change):
        summary = pulses.summary.copy()
        summary[:, 2:6] += log2_change * rng.choice([-1, 1], (len(pulses), 4))
        return replace(pulses, summary=summary)

    few = split.validation[np.arange(0, len(split.validation), 2)]
    debris = recoloured(few[np.unique(few.label, return_index=True)[1]], 2)
    bundle = with_confusion_model(variant(), replace(split, validation=join([few, debris])))
    assert rejected_share(bundle, recoloured(split.test, 0.5)) > 0.8
    assert rejected_share(bundle, split.test) <= 0.03


def test_one_bright_stray_does_not_raise_the_limit_on_height():
    split = cultures()
    summary = split.train.summary.copy()
    summary[0, 0] += 20
    bundle = with_confusion_model(variant(), replace(split, train=replace(split.train, summary=summary)))
    assert bundle.manifest.rejection.log2_height[1] < split.train.summary[:, 0].max() + 2


def test_a_class_that_the_network_never_names_or_that_is_always_coincident_still_gets_a_correction():
    def spoil(pulses):
        # Class 6 becomes a copy of class 5, and class 0 is flagged throughout.
        twins = replace(pulses[pulses.label == 5], label=np.full((pulses.label == 5).sum(), 6, np.int16))
        pulses = join([pulses[pulses.label != 6], twins])
        return replace(pulses, flags=np.where(pulses.label == 0, Flag.COINCIDENT, 0).astype(np.uint8))

    manifest = with_confusion_model(
        variant(), replace(with_parts(spoil), overlapping=cultures().test[:0])
    ).manifest
    assert manifest.correction.responses[0].coincident_share == 1
    found = estimate_fractions(label_histogram(particles_of([5] * 1000), manifest), manifest)
    assert found.share_low[[5, 6]].tolist() == [0, 0]


def test_countings_error_lies_between_the_least_and_the_greatest():
    confusion = np.array([[90, 8, 2], [5, 95, 0], [2, 18, 180]])
    least, expected, greatest = counting_error(confusion, [0.1, 0.1, 0.1])
    recall = confusion / confusion.sum(axis=1, keepdims=True)
    errors = [0.1 - ([0.1, rest, 0.9 - rest] @ recall)[0] for rest in (0.9, 0.45, 0)]
    assert (least[0], expected[0], greatest[0]) == pytest.approx(errors)


def test_a_threshold_lets_one_stray_in_ten_thousand_through_or_says_why_not():
    rng, pulses = np.random.default_rng(0), cultures().train
    truth = np.repeat(np.arange(3, dtype=np.int16), [18_000, 2000, 2000])
    label = np.where(rng.random(len(truth)) < 0.1, rng.integers(3, size=len(truth)), truth).astype(np.int16)
    score = np.where((label == truth) & (truth == 1), rng.uniform(0.6, 1, len(truth)), 0.4)
    score[label != truth] = rng.uniform(0.5, 0.8, (label != truth).sum())
    held_out = replace(pulses[rng.choice(len(pulses), len(truth))], label=truth)
    baselines = fit_baselines(held_out, Decision(label, label, score, None), "abc")
    assert baselines.over_threshold(label[truth != 1], score[truth != 1]).tolist() == [0, 2, 0]
    common, clear, blurred = baselines.thresholds
    assert (
        "10,000 needs that many held-out pulses of the other classes, and there are 4,000" in common.refusal
    )
    assert clear.recall == pytest.approx(0.47, abs=0.04)
    assert "none of its own held-out pulses" in blurred.refusal


def test_the_distribution_fit_finds_a_mixture_of_two_beads():
    test, baselines = cultures().test, read_baselines(corrected_bundle())
    rows = np.r_[np.flatnonzero(test.label == 4)[:240], np.flatnonzero(test.label == 5)[:80]]
    shares = baselines.fit_curves(bin_counts(area_shares_of(test[rows]), baselines.curve_edges))
    assert shares[4:6] == pytest.approx([0.75, 0.25], abs=0.1)
