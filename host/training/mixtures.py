"""Finding class folders that hold more than their class, and telling those from classes that overlap.

Shares are shares of what the folders held, so a mixture taught as a class gives wrong ones that fit well.
Rank a folder's pulses among those of another class. Where two classes merely overlap, the folder thins out
towards the other's most typical pulses, and the other does likewise. Where it holds the other class, it has
the same share of them throughout, and also a part of its own (Blanchard, Lee and Scott's irreducibility).
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from edge.contracts.errors import PolarpulseError
from host.readers.folder import BLANK, DataFolder
from host.training.likeness import Scores, features_of, likeness, share_among, votes
from host.training.pulses import PulseSet

# An empty file in a class folder, by which its owner vouches that it holds nothing else.
PURE_FILE = ".pure"

_MOST_PULSES, _SCREENED_PULSES, _MOST_PAIRS = 8000, 1000, 40
# With fewer, a forest ranks so roughly that classes which overlap look level.
_FEWEST_PULSES = 100
_SIGMAS = 2.5
# Of a folder: the least that is of one other class, and the least of each of several.
_LEAST_HELD, _LEAST_TRACE = 0.05, 0.012
# The least that lies beyond nearly all of the other class.
_LEAST_OWN, _NEARLY_ALL = 0.26, 0.95
# The least that lies beyond all of it, where the folder is level to the very edge.
_LEAST_APART_OWN = 0.03
# Of that part, the most that may lie across the other's middle from the rest.
_MOST_ACROSS = 0.04
# Two folders share a population if so much of each is alike, and the rest is far from the other.
_LEAST_SHARED, _LEAST_APART, _MOST_AT_THE_ENDS = 0.5, 0.1, 0.08
# With fewer, pulses vary in so few ways that a broad class can match several narrow ones.
_CHANNELS_FOR_TRACES = 3


class MixedFolder(NamedTuple):
    folder: int
    # By class: the share of the folder that is like it.
    shares: dict[int, float]
    # The other folder is a mixture too, and what they have in common is neither's class.
    is_mutual: bool = False


class Overlap:
    """Of a folder with another class. `scores` are the likeness of both to that class."""

    def __init__(self, scores: Scores, other: Scores) -> None:
        def among(start: float, end: float) -> tuple[float, float]:
            return share_among(scores, other, start, end)

        self.share, error = among(0, 0.5)
        self.core, core_error = among(0, 0.25)
        self.is_own = scores < np.quantile(other, 1 - _NEARLY_ALL)
        is_nested = (
            self.is_own.mean() >= _LEAST_OWN and share_among(-other, -scores, 0, 0.1)[0] <= self.share / 3
        )
        whole, whole_error = among(0, 0.9)
        outer, outer_error = among(0.65, 0.95)
        # Out to the other's edge, where any class that only overlaps it would gain on it.
        is_level = outer + np.hypot(error, outer_error) <= 1.5 * self.share
        self.is_held = is_nested and is_level and whole - _SIGMAS * whole_error >= _LEAST_HELD
        # A small part of its own will do if it is well apart, as a slight bloom is from its water.
        (edge, edge_error), beyond = among(0.9, 0.99), among(0.99, 1)[0] / 100
        is_apart = beyond - _SIGMAS * np.sqrt(beyond / len(scores) + 0.01 / len(other)) >= _LEAST_APART_OWN
        self.is_held |= is_level and is_apart and edge + edge_error <= 1.5 * self.share
        # The rest of the folder may itself overlap the other's edge.
        following, following_error = among(0.5, 0.7)
        is_level = following + following_error <= 1.72 * self.share and self.core >= 0.72 * self.share
        self.holds_core = is_nested and is_level and self.share - _SIGMAS * error >= _LEAST_HELD
        is_sure = self.core - _SIGMAS * core_error >= _LEAST_TRACE
        self.is_trace = is_nested and is_sure and self.core >= 0.67 * self.share


def is_declared_pure(data: DataFolder, name: str) -> bool:
    return (data.path / name / PURE_FILE).exists()


def require_no_mixture(data: DataFolder, pulses: PulseSet) -> None:
    names, findings = data.classes, []
    for folder, shares, is_mutual in find_mixtures([pulses[pulses.label == at] for at in range(len(names))]):
        if all(is_declared_pure(data, names[at]) for at in (folder, *(shares if is_mutual else ()))):
            continue
        parts = ", ".join(f"{share:.0%} are like {names[other]}" for other, share in shares.items())
        findings.append(
            f"of the pulses in {names[folder]}, about {parts}" + ", which is a mixture too" * is_mutual
        )
    if findings:
        raise PolarpulseError(
            f"{data.path}: a class folder is a mixture, and a model would give wrong shares: "
            f"{'; '.join(findings)}. Record each class alone, or put recordings of what it is mixed with, "
            f"such as the same site before a bloom, in {BLANK}/ and in no class. If a folder does hold only "
            f"its class, put an empty file named {PURE_FILE} in it"
        )


def find_mixtures(classes: Sequence[PulseSet]) -> list[MixedFolder]:
    classes = [_sample(one, _MOST_PULSES) for one in classes]
    held: list[dict[int, float]] = [{} for _ in classes]
    traces: list[dict[int, float]] = [{} for _ in classes]
    mutual = []
    for first, second in _suspect_pairs(classes):
        ours, theirs = likeness(classes[first], classes[second])
        overlaps = Overlap(ours, theirs), Overlap(-theirs, -ours)
        for (folder, other), overlap in zip(((first, second), (second, first)), overlaps, strict=True):
            if overlap.is_held or (
                overlap.holds_core and _lies_aside(classes[folder][overlap.is_own], classes[other])
            ):
                held[folder][other] = overlap.share
            if overlap.is_trace:
                traces[folder][other] = overlap.core
        if shared := _shared_part(ours, theirs):
            mutual.append(MixedFolder(first, {second: shared}, is_mutual=True))
    has_traces = classes[0].shape.shape[2] >= _CHANNELS_FOR_TRACES
    found = [
        MixedFolder(folder, faint | whole)
        for folder, (whole, faint) in enumerate(zip(held, traces, strict=True))
        if whole or (has_traces and len(faint) > 1)
    ]
    return found + mutual


def _sample(pulses: PulseSet, most: int) -> PulseSet:
    return pulses[np.random.default_rng(0).permutation(len(pulses))[:most]]


def _suspect_pairs(classes: Sequence[PulseSet]) -> Iterator[tuple[int, int]]:
    """One forest for all classes spares most pairs one of their own."""
    ample = [at for at, one in enumerate(classes) if len(one) >= _FEWEST_PULSES]
    if len(ample) < 3:
        return combinations(ample, 2)
    shares = votes([_sample(one, _SCREENED_PULSES) for one in classes])

    def inside(folder: int, other: int) -> float:
        return share_among(shares[folder][:, other], shares[other][:, other], 0, 0.5)[0]

    pairs = {pair: max(inside(*pair), inside(*pair[::-1])) for pair in combinations(ample, 2)}
    worst = sorted(pairs, key=pairs.__getitem__, reverse=True)[:_MOST_PAIRS]
    return (pair for pair in worst if pairs[pair] >= _LEAST_TRACE)


def _lies_aside(own: PulseSet, other: PulseSet) -> bool:
    """Whether a folder's own pulses are all to one side of the other class, which a broad class surrounds."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
    from sklearn.model_selection import cross_val_predict

    if len(own) * _MOST_ACROSS < 3:
        return False
    features = np.vstack([features_of(own), features_of(other)]).astype(float)
    is_other = np.arange(len(features)) >= len(own)
    plane = LinearDiscriminantAnalysis("lsqr", shrinkage="auto")
    # Held out, as a plane fitted to few pulses seems to part any two sets.
    scores = cross_val_predict(plane, features, is_other, method="decision_function")
    return bool(np.mean(scores[~is_other] > np.median(scores[is_other])) <= _MOST_ACROSS)


def _shared_part(ours: Scores, theirs: Scores) -> float:
    """The share of two folders that cannot be told apart, if each also has a part that is its own; else 0."""
    from scipy.stats import ks_2samp

    apart = float(ks_2samp(ours, theirs, method="asymp").statistic)
    if not _LEAST_APART + _SIGMAS / np.sqrt(min(len(ours), len(theirs))) <= apart <= 1 - _LEAST_SHARED:
        return 0
    # Classes that are merely shifted by this much have an eighth or more of the other at each end.
    ends = share_among(ours, theirs, 0, 0.75 * apart), share_among(-theirs, -ours, 0, 0.75 * apart)
    return 1 - apart if all(share + error <= _MOST_AT_THE_ENDS for share, error in ends) else 0
