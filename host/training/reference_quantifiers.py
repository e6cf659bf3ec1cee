"""The aerosol paper's ways to proportions, to compare with the corrected shares."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge.contracts.bundle import Bundle
from edge.contracts.documents import StrictModel, parse_json, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import Particles
from edge.pulses.classifier import Decision
from host.training.pulses import PulseSet

Array = NDArray[np.float64]

BASELINES = "baselines.json"
FALSE_POSITIVE_RATE = 1e-4
_CURVE_BINS = 24


class CountingError(NamedTuple):
    """Per class, the true share minus the share of labels, over all ways to make up the rest."""

    least: Array
    expected: Array
    greatest: Array


def counting_error(confusion: ArrayLike, share: ArrayLike) -> CountingError:
    """`confusion` has a row for each true class. The expectation takes the other classes as alike."""
    counts, own_share = np.asarray(confusion, float), np.asarray(share, float)
    recall = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    strays = recall.T[~np.eye(len(recall), dtype=bool)].reshape(len(recall), -1)
    missed = own_share * (1 - recall.diagonal())
    rates = strays.max(axis=1), strays.mean(axis=1), strays.min(axis=1)
    return CountingError(*(missed - (1 - own_share) * rate for rate in rates))


class Threshold(StrictModel):
    # A pulse counts only if it has the class's label and a score above this. None if none could be set.
    score: float | None = None
    # The share of the class's own held-out pulses that count.
    recall: float | None = None
    refusal: str | None = None


class Baselines(StrictModel):
    # Per class.
    thresholds: tuple[Threshold, ...]
    # Per channel: the inner edges of the bins of its share of a pulse's area.
    curve_edges: tuple[tuple[float, ...], ...]
    # Per class: the share of its pulses in each bin, channel by channel.
    curves: tuple[tuple[float, ...], ...]

    @property
    def tally_length(self) -> int:
        return len(self.thresholds) + len(self.curves[0])

    def tally(self, particles: Particles) -> Array:
        """Additive: the pulses over each class's threshold, and then those in each bin."""
        labelled = particles.top_class >= 0
        areas = np.abs(particles.areas[labelled])
        area_shares = areas / np.maximum(areas.sum(axis=1, keepdims=True), np.finfo(np.float32).tiny)
        passed = self.over_threshold(particles.label, particles.score)
        return np.append(passed, bin_counts(area_shares, self.curve_edges))

    def over_threshold(self, label: NDArray[np.int16], score: NDArray[np.float32]) -> NDArray[np.intp]:
        limits = np.array([math.inf if each.score is None else each.score for each in self.thresholds])
        label, score = label[label >= 0], score[label >= 0]
        return np.bincount(label[score > limits[label]], minlength=len(limits))

    def fit_curves(self, counts: Array) -> Array:
        """The paper's older method: the blend of the classes' curves that is nearest, by least squares."""
        from scipy.optimize import nnls

        shares = nnls(np.array(self.curves).T, counts)[0]
        return np.asarray(shares / (shares.sum() or 1))


def read_baselines(bundle: Bundle) -> Baselines:
    if bundle.manifest.field:
        raise PolarpulseError(f"{bundle.source}: the paper's methods have no background; leave out --compare")
    if BASELINES not in bundle.members:
        raise PolarpulseError(f"{bundle.source}: has nothing to compare with; `host quantise` adds it")
    try:
        return validate(Baselines, parse_json(bundle.members[BASELINES]), f"{bundle.source}: {BASELINES}")
    except ValueError as error:
        raise PolarpulseError(f"{bundle.source}: the bundle is damaged: {BASELINES}: {error}") from None


def fit_baselines(held_out: PulseSet, decision: Decision, classes: Sequence[str]) -> Baselines:
    area_shares = area_shares_of(held_out)
    edges = np.quantile(area_shares, np.linspace(0, 1, _CURVE_BINS + 1)[1:-1], axis=0).T.round(6).tolist()
    members = [held_out.label == label for label in range(len(classes))]
    return Baselines(
        thresholds=tuple(_threshold(decision, label, own) for label, own in enumerate(members)),
        curve_edges=edges,
        curves=tuple((bin_counts(area_shares[own], edges) / own.sum()).round(6).tolist() for own in members),
    )


def area_shares_of(pulses: PulseSet) -> NDArray[np.float32]:
    """The summary ends in their roots. Every polarisation index is a ratio of these."""
    return np.square(pulses.summary[:, -pulses.shape.shape[2] :])


def bin_counts(area_shares: NDArray[Any], edges: Sequence[Sequence[float]]) -> Array:
    counts = [
        np.bincount(np.searchsorted(inner, values), minlength=len(inner) + 1)
        for values, inner in zip(area_shares.T, edges, strict=True)
    ]
    return np.concatenate(counts, dtype=np.float64)


def _threshold(decision: Decision, label: int, own: NDArray[np.bool_]) -> Threshold:
    others, needed = int((~own).sum()), round(1 / FALSE_POSITIVE_RATE)
    if others < needed:
        return Threshold(
            refusal=f"a false-positive rate of 1 in {needed:,} needs that many held-out pulses of the other "
            f"classes, and there are {others:,}; train on at least {math.ceil(needed / others)} times as many"
        )
    scores = np.where(decision.label == label, decision.score, 0)
    limit = float(np.sort(scores[~own])[-1 - others // needed])
    recall = float((scores[own] > limit).mean())
    if not recall:
        return Threshold(refusal="none of its own held-out pulses scores above the other classes' strays")
    return Threshold(score=limit, recall=recall)
