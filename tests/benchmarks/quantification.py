"""How good the corrected shares are, on simulated pulses: python -m tests.benchmarks.quantification CACHE

Needs the `benchmark` extra. CACHE is a folder that keeps the data and the networks between runs.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.console import format_table
from edge.contracts.particles import UNKNOWN, Flag
from edge.pulses.classifier import Classifier, summary_codes
from edge.quantify.fractions import estimate_fractions, label_histogram
from host.training.confusion_model import decide_all, with_confusion_model
from host.training.metrics import logits_of
from host.training.pulses import join
from host.training.reference_quantifiers import area_shares_of, bin_counts, read_baselines
from tests.benchmarks.quantification_trials import (
    LEAVE_OUT_STEPS,
    SIZES,
    load_trial,
    uncorrected_bundle,
    without_class,
)
from tests.support.mixtures import particles_of

PARTICLES = 10_000
# The seawater paper's Table 2.
ALGAE = ("cryptomonas", "chaetoceros", "phaeocystis", "dunaliella")
GROUPS = ((100, 100, 100, 100), (200, 300, 100, 200), (200, 400, 100, 300))


class Water:
    """Isolated pulses that the model never saw, from which samples are drawn without replacement."""

    def __init__(self, pulses, bundle):
        self.pulses = pulses = pulses[~pulses.having(Flag.COINCIDENT)]
        self.manifest, self.classifier = bundle.manifest, Classifier(bundle)
        self.baselines = read_baselines(bundle)
        self.decision = decide_all(self.classifier, pulses)
        self.rng = np.random.default_rng(0)
        self._rows = [np.flatnonzero(pulses.label == label) for label in np.unique(pulses.label)]
        self._days = [
            [rows[pulses.recording[rows] == day] for day in np.unique(pulses.recording[rows])]
            for rows in self._rows
        ]

    def draw(self, counts, one_day):
        """Each class from all recordings alike, or from one and as few more as it takes."""
        parts = []
        for rows, days, count in zip(self._rows, self._days, counts, strict=True):
            if one_day:
                chosen = [days[at] for at in self.rng.permutation(len(days))]
                enough = np.searchsorted(np.cumsum([len(day) for day in chosen]), count) + 1
                rows = np.concatenate(chosen[:enough])
            parts.append(self.rng.choice(rows, count, replace=False))
        return np.concatenate(parts)

    def sample(self, shares, one_day, particles=PARTICLES):
        counts = self.rng.multinomial(particles, shares)
        return self.draw(counts, one_day), counts / particles

    def shares(self, rows):
        particles = particles_of(self.decision.label[rows], self.decision.grade[rows])
        return estimate_fractions(label_histogram(particles, self.manifest), self.manifest)

    def counted(self, rows):
        return np.bincount(self.decision.top_class[rows], minlength=len(self.manifest.classes)) / len(rows)

    def curve_fit(self, rows):
        counts = bin_counts(area_shares_of(self.pulses[rows]), self.baselines.curve_edges)
        return self.baselines.fit_curves(counts)

    def softmax(self, pulses):
        from scipy.special import softmax

        network = self.classifier.network
        logits = logits_of(network, pulses, self.manifest.encoding)
        return softmax(logits * np.float64(network.output["quantization"][0]), axis=1)


def pass_through(classes):
    """A classifier whose input is its own scores."""
    from sklearn.base import BaseEstimator, ClassifierMixin

    class PassThrough(ClassifierMixin, BaseEstimator):
        classes_ = np.arange(classes)

        def __sklearn_is_fitted__(self):
            return True

        def fit(self, scores, labels):
            return self

        def predict_proba(self, scores):
            return scores

        def predict(self, scores):
            return scores.argmax(axis=1)

    return PassThrough()


def quapy_methods(water, held_out):
    """QuaPy's own estimators, given the same int8 scores and the same held-out pulses."""
    from quapy.method.aggregative import ACC, EMQ, PACC, KDEyML

    held_out = held_out[~held_out.having(Flag.COINCIDENT)]
    known, scores = (water.softmax(held_out), held_out.label.astype(int)), water.softmax(water.pulses)
    acc, pacc, kde = (
        kind(pass_through(len(water.manifest.classes)), fit_classifier=False, val_split=known).fit(*known)
        for kind in (ACC, PACC, KDEyML)
    )
    emq = EMQ(pass_through(len(water.manifest.classes)), fit_classifier=False).fit(*known)
    # The network was trained on classes drawn equally often.
    emq.train_prevalence = np.full(scores.shape[1], 1 / scores.shape[1])
    # KDEy's densities at each pulse are worked out once, by its own estimators' data and bandwidth.
    densities = {id(one): _density(one, scores) for one in kde.mix_densities}
    kde.pdf = lambda one, rows, *_, **__: densities[id(one)][rows]
    return {
        "QuaPy ACC": lambda rows: acc.predict(scores[rows]),
        "QuaPy PACC": lambda rows: pacc.predict(scores[rows]),
        "QuaPy EMQ": lambda rows: emq.predict(scores[rows]),
        "QuaPy KDEy": kde.aggregate,
    }


def _density(estimator, points):
    """What `estimator.score_samples` gives, by matrix products, which is many times quicker here."""
    from sklearn.metrics.pairwise import rbf_kernel

    data, variance = np.asarray(estimator.tree_.data), estimator.bandwidth_**2
    parts = [
        rbf_kernel(part, data, gamma=0.5 / variance).mean(axis=1) for part in np.array_split(points, 100)
    ]
    density = np.concatenate(parts) / (2 * np.pi * variance) ** (data.shape[1] / 2)
    assert np.allclose(density[:50], np.exp(estimator.score_samples(points[:50])), rtol=1e-4, atol=1e-6)
    return density


def show(title, rows):
    print(f"\n{title}\n{format_table(rows)}", flush=True)


def errors(water, held_out, mixtures, peers):
    methods = {
        "counting": water.counted,
        "distribution fit": water.curve_fit,
        **(quapy_methods(water, held_out) if peers else {}),
        "corrected": lambda rows: water.shares(rows).share,
    }
    classes, table = len(water.manifest.classes), {name: [] for name in methods}
    for one_day in (False, True):
        samples = [
            water.sample(shares, one_day) for shares in water.rng.dirichlet(np.ones(classes), mixtures)
        ]
        for name, method in methods.items():
            table[name].append(100 * np.mean([np.abs(method(rows) - own).mean() for rows, own in samples]))
    rows = [[name, *(f"{error:.3f}" for error in pair)] for name, pair in table.items()]
    show("Mean absolute error of a share, in points", [["", "all days", "one day"], *rows])


def coverage(water, mixtures):
    classes, rows = len(water.manifest.classes), [["", "covered", "worst class", "absent", "width", "misfit"]]
    for one_day in (False, True):
        covered, absent, widths, misfits = [], [], [], []
        for number, truth in enumerate(water.rng.dirichlet(np.ones(classes), mixtures)):
            found = water.shares(water.sample(truth, one_day)[0])
            covered.append((found.share_low <= truth) & (truth <= found.share_high))
            widths.append(found.share_high - found.share_low)
            misfits.append(found.misfit)
            truth[number % classes] = 0
            found = water.shares(water.sample(truth / truth.sum(), one_day)[0])
            absent.append(found.share_low[number % classes] == 0)
        values = np.mean(covered), np.mean(covered, axis=0).min(), *map(np.mean, (absent, widths, misfits))
        rows.append(["one day" if one_day else "all days", *(f"{value:.1%}" for value in values)])
    show("95% intervals against the water's shares", rows)


def rare_classes(water, repeats=40):
    """Detected means a lower bound above zero. The rest of the water is the other classes in equal shares."""
    classes = water.manifest.classes
    cases = ((0, 10_000), (1e-3, 10_000), (0, 100_000), (1e-3, 100_000), (1e-4, 100_000))
    rows = [["", *(f"{share:.2%} of {count:,}" for share, count in cases), "limit", "threshold's recall"]]
    for label, name in enumerate(classes):
        cells = []
        for share, count in cases:
            truth = np.where(np.arange(len(classes)) == label, share, (1 - share) / (len(classes) - 1))
            found = [water.shares(water.sample(truth, False, count)[0]) for _ in range(repeats)]
            cells.append(f"{np.mean([each.share_low[label] > 0 for each in found]):.0%}")
        limit, recall = found[0].detection_limit[label], water.baselines.thresholds[label].recall
        rows.append([name, *cells, f"{limit:.3%}", "refused" if recall is None else f"{recall:.1%}"])
    pulses = min(each.pulses for each in water.manifest.correction.responses)
    show(f"Samples in which a rare class is detected, with {pulses:,} held-out pulses a class", rows)


def paper_mixtures(water, repeats=200):
    labels, rows = [water.manifest.classes.index(name) for name in ALGAE], []
    for group in GROUPS:
        counts = np.zeros(len(water.manifest.classes), int)
        counts[labels] = group
        row = [str(group)]
        for one_day in (False, True):
            samples = [water.draw(counts, one_day) for _ in range(repeats)]
            for method in (water.counted, lambda rows: water.shares(rows).share):
                ratios = np.array([method(sample)[labels] for sample in samples]) * counts.sum() / group
                worst = np.abs(ratios - 1).max(axis=1)
                row.append(f"{np.median(worst):.1%} ({np.mean(worst <= 0.125):.0%})")
        rows.append(row)
    heads = [f"{method}, {days}" for days in ("all days", "one day") for method in ("counting", "corrected")]
    show(
        "The paper's mixtures: median worst relative error (samples within 12.5%)",
        [["", *heads], *rows],
    )


def left_out(cache, instrument, trial):
    """Half of the water is the class left out. `moved` is the others' summed error over their share."""
    rows, pulses = [], trial.water[np.arange(0, len(trial.water), 4)]
    for label, name in enumerate(trial.dataset.folder.classes):
        dataset = without_class(trial.dataset, label)
        plain = uncorrected_bundle(cache, f"{instrument}-without-{name}", dataset, LEAVE_OUT_STEPS)
        water = Water(pulses, with_confusion_model(plain, dataset.split))
        accepting = Water(pulses, with_confusion_model(plain, dataset.split, reject=False))
        new, rejected, score = (
            water.pulses.label == label,
            water.decision.label == UNKNOWN,
            water.decision.score,
        )
        by_softmax = score < np.quantile(score[~new], rejected[~new].mean())
        known = len(dataset.folder.classes)
        counts = np.insert(np.full(known, 4000 // known), label, 4000 // known * known)
        samples = [water.draw(counts, False) for _ in range(20)]
        found = [[each.shares(sample) for sample in samples] for each in (accepting, water)]
        moved = [np.mean([np.abs(one.share - 0.5 / known).sum() / 0.5 for one in each]) for each in found]
        noticed = (
            np.mean([one.misfit for one in found[1]]),
            np.mean([one.unknown_share_low > 0 for one in found[1]]),
        )
        rows.append([rejected[~new].mean(), rejected[new].mean(), by_softmax[new].mean(), *moved, *noticed])
    heads = [
        "known rejected",
        "caught",
        "by softmax",
        "moved, no rejection",
        "moved",
        "misfit",
        "unknown > 0",
    ]
    named = zip([*trial.dataset.folder.classes, "mean"], [*rows, np.mean(rows, axis=0)], strict=True)
    show("Each class left out", [["", *heads], *([name, *(f"{v:.1%}" for v in row)] for name, row in named)])


def cost(water, accepting, batch=1024):
    pulses = water.pulses[water.rng.choice(len(water.pulses), 40 * batch)]
    classifier, manifest, batches = water.classifier, water.manifest, list(pulses.batches())
    decisions = [classifier.decide(one.shape, one.summary, one.flags) for one in batches]
    particles = [particles_of(each.label, each.grade) for each in decisions]
    tallies = [label_histogram(each, manifest) for each in particles]
    jobs = {
        "network": lambda: [
            classifier.network(one.shape, summary_codes(one.summary, manifest.encoding)) for one in batches
        ],
        "network and decision": lambda: [
            accepting.decide(one.shape, one.summary, one.flags) for one in batches
        ],
        "network, decision and rejection": lambda: [
            classifier.decide(one.shape, one.summary, one.flags) for one in batches
        ],
        "label_histogram": lambda: [label_histogram(each, manifest) for each in particles],
        "estimate_fractions, a call": lambda: [estimate_fractions(each, manifest) for each in tallies],
    }
    best = dict.fromkeys(jobs, np.inf)
    for name in [*jobs] * 15:
        start = time.process_time()
        jobs[name]()
        best[name] = min(best[name], time.process_time() - start)
    rows = [[name, f"{1e6 * best[name] / len(batches if 'call' in name else pulses):.3f}"] for name in jobs]
    show("CPU microseconds a pulse", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--mixtures", type=int, default=1000)
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out QuaPy, which takes most of the time"
    )
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    for instrument in SIZES:
        trial = load_trial(options.cache, instrument)
        plain, split = uncorrected_bundle(options.cache, instrument, trial.dataset), trial.dataset.split
        water = Water(trial.water, with_confusion_model(plain, split))
        right, rejected = water.decision.top_class == water.pulses.label, water.decision.label == UNKNOWN
        worst = max(np.bincount(water.pulses.label, rejected) / np.bincount(water.pulses.label))
        print(
            f"\n== {instrument}, simulated: accuracy {right.mean():.1%} on other days' recordings, ", end=""
        )
        print(f"{rejected.mean():.1%} rejected, of one class {worst:.1%}")
        errors(water, split.validation, options.mixtures, not options.no_peers)
        coverage(water, options.mixtures)
        if instrument == "seawater":
            paper_mixtures(water)
        else:
            rare_classes(water)
            # No accuracy is reported on the test here, so it can show what more held-out pulses would buy.
            ample = replace(split, validation=join([split.validation, split.test]))
            rare_classes(Water(trial.water, with_confusion_model(plain, ample)))
        left_out(options.cache, instrument, trial)
        cost(water, Classifier(plain))


if __name__ == "__main__":
    main()
