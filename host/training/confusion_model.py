"""Fitting how each class's pulses come out of the int8 classifier, for label-shift correction.

Rejection and the confusion model are set on the validation pulses, through the node's own classifier. The
test decides nothing here. Outcomes run label by label, within a label from the widest margin down, and end
with rejection. Batch effects are how far their probabilities may differ in a new recording.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.bundle import Bundle, pack_bundle, unpack_bundle
from edge.contracts.manifest import ConfusionModel, Response
from edge.contracts.particles import UNKNOWN, Flag
from edge.pulses.classifier import Classifier, Decision
from host.training.metrics import calibrate, logits_of
from host.training.open_set import fit_regions
from host.training.pulses import PulseSet, Rehearsed, join
from host.training.reference_quantifiers import BASELINES, fit_baselines
from host.training.split import Split

Array = NDArray[np.float64]

# Calibrated log-odds of the top class against the next, at which margin bins change.
_MARGINS = (10.0, 7.0, 4.0, 2.0, 1.0)
# Beyond this many classes the table of probabilities would be too large to hold margin bins as well.
_MOST_GRADED_CLASSES = 40
# Probabilities are part counted and part implied by the calibrated scores, which are worth this many pulses.
_SCORES_WORTH_PULSES = 500
# Of a pulse, spread over all of a class's outcomes: none is impossible for not having been seen.
_UNSEEN_PULSES = 0.05
_LEAST_ISOLATED = 5


def with_confusion_model(bundle: Bundle, split: Split, *, reject: bool = True) -> Bundle:
    """The same networks, with rejection, correction and baselines fitted to `split`."""
    network, manifest = Classifier(bundle).network, bundle.manifest
    rejection = (
        fit_regions(network, manifest, split, np.random.default_rng(0)) if reject else manifest.rejection
    )
    is_rehearsed = isinstance(split.train, Rehearsed)
    held_out = _isolated(join([split.train, split.validation]) if is_rehearsed else split.validation)
    logit_step = network.output["quantization"][0]
    logits = logit_step * logits_of(network, held_out, manifest.encoding)
    scale, _, posteriors = calibrate(logits, held_out.label)
    margins = _MARGINS if len(manifest.classes) <= _MOST_GRADED_CLASSES else ()
    margin_steps = sorted({min(math.ceil(each / scale / logit_step), 255) for each in margins}, reverse=True)

    # The classifier reads only the margins, so it can grade pulses before there are responses.
    grading = ConfusionModel(margin_steps=tuple(margin_steps), responses=())
    manifest = manifest.model_copy(update={"rejection": rejection, "correction": grading})
    classifier = Classifier(replace(bundle, manifest=manifest))
    responses = _responses(classifier, split, held_out, posteriors, grading.grades)
    correction = grading.model_copy(update={"responses": responses})
    baselines = fit_baselines(held_out, decide_all(classifier, held_out), manifest.classes)
    members = {**bundle.members, BASELINES: baselines.model_dump_json().encode()}
    manifest = manifest.model_copy(update={"correction": correction})
    return unpack_bundle(pack_bundle(manifest, members), bundle.source)


def decide_all(classifier: Classifier, pulses: PulseSet) -> Decision:
    encoding = classifier.bundle.manifest.encoding
    parts = [
        classifier.decide(one.shape, one.summary, one.flags, logits_of(classifier.network, one, encoding))
        for one in pulses.batches()
    ]
    return Decision(*map(np.concatenate, zip(*parts, strict=True)))


def _isolated(pulses: PulseSet) -> PulseSet:
    """Those on which shares rest. A class that has next to none must make do with its coincident ones."""
    isolated = ~pulses.having(Flag.COINCIDENT)
    scarce = np.bincount(pulses.label, isolated) < _LEAST_ISOLATED
    return pulses[isolated | scarce[pulses.label]]


def _responses(
    classifier: Classifier, split: Split, held_out: PulseSet, posteriors: Array, grades: int
) -> tuple[Response, ...]:
    classes = posteriors.shape[1]
    rejected = classes * grades

    def outcomes_of(pulses: PulseSet) -> NDArray[np.intp]:
        decision = decide_all(classifier, pulses)
        accepted = decision.label.astype(np.intp) * grades + decision.grade
        return np.where(decision.label == UNKNOWN, rejected, accepted)

    outcomes, pulses = outcomes_of(held_out), np.bincount(held_out.label)
    counted, implied = np.zeros((2, rejected + 1, classes))
    np.add.at(counted, (outcomes, held_out.label), 1)
    np.add.at(implied, outcomes, posteriors / pulses[held_out.label, None])
    blend = counted + _SCORES_WORTH_PULSES * implied / implied.sum(axis=0)
    blend = blend / blend.sum(axis=0) * pulses + _UNSEEN_PULSES / len(blend)
    # A limit at the farthest held-out pulse rejects none of them, but will reject some new ones.
    blend[rejected] += 0.5
    chances = (blend / blend.sum(axis=0)).T

    # Too few pulses are held out to compare recordings by, so training ones help.
    recorded = join([split.train, split.validation, split.overlapping])
    compared = _isolated(recorded)
    drifts = fit_batch_effects(chances, outcomes_of(compared), compared)
    coincident = np.bincount(recorded.label, recorded.having(Flag.COINCIDENT)) / np.bincount(recorded.label)
    return tuple(
        Response(
            chances=tuple(float(f"{chance:.6g}") for chance in chances[label, :-1]),
            pulses=int(pulses[label]),
            drifts=drifts[label].rows[:, :-1].round(6).tolist(),
            drift_pulses=round(drifts[label].pulses, 2),
            coincident_share=coincident[label].round(4),
        )
        for label in range(classes)
    )


MOST_RECORDINGS = 8
# A network fits the recordings that it was trained on, so they differ less than new ones do. This ratio of
# standard deviations was set on simulated cultures.
_NEW_RECORDING_FACTOR = 1.25
# In log-odds a margin bin.
_MOST_TILT = 0.5


class BatchEffect(NamedTuple):
    # Their squares add up to a variance, which includes that of counting this many pulses.
    rows: Array
    pulses: float


def fit_batch_effects(chances: Array, outcomes: NDArray[np.intp], pulses: PulseSet) -> list[BatchEffect]:
    """A class with one recording gets none: nothing shows how its recordings differ."""
    classes, size = chances.shape
    members = [pulses.label == label for label in range(classes)]
    seen = [between_recordings(outcomes[own], pulses.recording[own], size) for own in members]
    blurs = [_ExponentialTilt(chances[label], label, classes) for label in range(classes)]
    tilts = np.array([blur.tilt_to_match(drift) for blur, drift in zip(blurs, seen, strict=True)])
    # A few recordings may agree by luck, so no class is taken to be steadier than classes usually are.
    weights = np.array(
        [blur.mistaken * bool(len(drift.rows)) for blur, drift in zip(blurs, seen, strict=True)]
    )
    usual = math.sqrt(weights @ tilts**2 / (weights.sum() or 1))
    return [
        BatchEffect(
            np.vstack([rows, _NEW_RECORDING_FACTOR * blur.at(max(tilt, usual))]) if len(rows) else rows,
            counted,
        )
        for (rows, counted), blur, tilt in zip(seen, blurs, tilts, strict=True)
    ]


def between_recordings(outcomes: NDArray[np.intp], recordings: NDArray[np.int32], size: int) -> BatchEffect:
    """A one-way analysis of variance on a class's longest recordings, scaled to predict a new one."""
    from scipy.stats import norm, t

    names, lengths = np.unique(recordings, return_counts=True)
    longest = names[np.argsort(-lengths, kind="stable")[:MOST_RECORDINGS]]
    if len(longest) < 2:
        return BatchEffect(np.empty((0, size)), 1.0)
    table = np.array([np.bincount(outcomes[recordings == name], minlength=size) for name in longest])
    pulses, freedom = table.sum(axis=1, keepdims=True), len(table) - 1
    typical = float(pulses.sum() - (pulses**2).sum() / pulses.sum()) / freedom
    # The mean is itself uncertain, and so is a variance from few recordings. An estimate depends on about
    # two classes' drifts, which doubles the degrees of freedom.
    widening = float((1 + 1 / len(table)) * (t.ppf(0.975, 2 * freedom) / norm.ppf(0.975)) ** 2)
    deviations = table / pulses - table.sum(axis=0) / pulses.sum()
    return BatchEffect(deviations * np.sqrt(widening * pulses / freedom / typical), typical / widening)


class _ExponentialTilt:
    """A batch effect that lowers recall. It raises most the rare, confident mistakes that fake a class."""

    def __init__(self, chances: Array, label: int, classes: int) -> None:
        grades = len(chances) // classes
        labels, grade = np.divmod(np.arange(len(chances)), grades)
        self._chances, self._right = chances, labels == label
        # From surely right, through unsure or rejected, to surely wrong.
        self._wrongness = np.where(self._right, grade, 2 * grades - 1 - grade)
        self._wrongness[-1] = grades
        self.mistaken = float(chances[:-1][~self._right[:-1]].sum())

    def at(self, tilt: float) -> Array:
        tilted = self._chances * np.exp(tilt * self._wrongness)
        return np.asarray(tilted / tilted.sum() - self._chances)

    def tilt_to_match(self, drift: BatchEffect) -> float:
        """That which lowers recall by its standard deviation between recordings."""
        recall = self._chances[self._right].sum()
        variance = (drift.rows[:, self._right].sum(axis=1) ** 2).sum() - recall * (1 - recall) / drift.pulses
        tilts = np.linspace(0, _MOST_TILT, 51)
        falls = [-self.at(tilt)[self._right].sum() for tilt in tilts]
        return float(np.interp(math.sqrt(max(variance, 0)), falls, tilts))
