"""Dividing pulses between training, validation and the test, with no particle on two sides."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from host.readers.folder import DataFolder
from host.training.pulses import PulseSet, join

TEST_SHARE = 0.15
VALIDATION_SHARE = 0.1
# Whole recordings make the test only if they hold this much of their class, or this many pulses...
_LEAST_TEST_SHARE, _ENOUGH_TEST_PULSES = 0.05, 200
# ...and no more than this.
_MOST_TEST_SHARE = 0.5
# Folds of the training pulses join the validation's until candidates are compared on so many.
_ENOUGH_COMPARED, _FOLDS = 600, 4


@dataclass(frozen=True)
class Split:
    train: PulseSet
    # Chooses when training stops.
    validation: PulseSet
    # Decides nothing about the model, so accuracy on it is honest.
    test: PulseSet
    # Per recording: pulses before this position are for training.
    train_until: NDArray[np.float64]
    test_recordings: tuple[int, ...]
    # Classes tested on the end of a recording that also trained them, which flatters the result.
    optimistic: tuple[str, ...]
    # Coincident pulses that are in none of the three parts, from outside the test's stretches.
    overlapping: PulseSet


class Folds:
    """The pulses held out in turn. A fold is consecutive pulses of each class, since neighbours are alike."""

    def __init__(self, split: Split, enough: int = _ENOUGH_COMPARED) -> None:
        train = split.train
        runs = [
            np.array_split(np.sort(train.identity[train.label == own]), _FOLDS) for own in set(train.label)
        ]
        self._identities = [split.validation.identity]
        for fold in zip(*runs, strict=True):
            if sum(map(len, self._identities)) < enough:
                self._identities.insert(0, np.concatenate(fold))
        self.are_several = len(self._identities) > 1
        self.labels = join(self.of(split)).label

    def of(self, split: Split) -> list[PulseSet]:
        """The validation pulses are the last."""
        pulses = join([split.train, split.validation])
        return [pulses[pulses.rows_of(fold)] for fold in self._identities]

    def number_of(self, pulses: PulseSet) -> NDArray[np.intp]:
        """Those that are never compared get folds too, with higher numbers."""
        numbers = len(self._identities) + np.unique(pulses.identity, return_inverse=True)[1] % _FOLDS
        for number, fold in enumerate(self._identities):
            numbers[np.isin(pulses.identity, fold)] = number
        return numbers


def balanced_sample(pulses: PulseSet, most: int, rng: np.random.Generator) -> PulseSet:
    """The larger classes give way first."""
    shuffled = rng.permutation(len(pulses))
    by_class = shuffled[np.argsort(pulses.label[shuffled], kind="stable")]
    labels = pulses.label[by_class]
    place_in_class = np.arange(len(pulses)) - np.searchsorted(labels, labels)
    return pulses[np.sort(by_class[np.argsort(place_in_class, kind="stable")[:most]])]


def split_pulses(data: DataFolder, pulses: PulseSet, overlapping: PulseSet) -> Split:
    """Test on a class's last recordings if it has several, else on its end. Validate on what comes before."""
    train_until, test_from = np.full((2, len(data.recordings)), -np.inf)
    test_recordings, optimistic = [], []
    for label, name in enumerate(data.classes):
        rows = np.flatnonzero(pulses.label == label)
        recordings, starts, counts = np.unique(pulses.recording[rows], return_index=True, return_counts=True)
        held_out = _whole_recordings(counts)
        test_recordings += [int(recording) for recording in recordings[held_out]]
        if not held_out.any():
            optimistic.append(name)
        # Counted over the class, so that recordings of a few pulses each still give their share.
        ends = np.r_[0, np.cumsum(counts[~held_out])]
        tested = np.diff(np.round(ends * (0 if held_out.any() else TEST_SHARE)))
        withheld = np.minimum(tested + np.diff(np.ceil(ends * VALIDATION_SHARE)), counts[~held_out])
        for at, kept in enumerate(np.flatnonzero(~held_out)):
            positions = np.sort(pulses.position[rows[starts[kept] : starts[kept] + counts[kept]]])
            train_until[recordings[kept]] = _boundary(positions, int(withheld[at]))
            test_from[recordings[kept]] = _boundary(positions, int(tested[at]))
    in_train = pulses.position < train_until[pulses.recording]
    in_test = pulses.position >= test_from[pulses.recording]
    return Split(
        pulses[in_train],
        pulses[~in_train & ~in_test],
        pulses[in_test],
        train_until,
        tuple(test_recordings),
        tuple(optimistic),
        overlapping[overlapping.position < test_from[overlapping.recording]],
    )


def _whole_recordings(counts: NDArray[np.intp]) -> NDArray[np.bool_]:
    """The last recordings that make up the test's share, or none if no choice leaves enough on both sides."""
    chosen, total = np.zeros(len(counts), bool), counts.sum()
    for index in reversed(range(len(counts))):
        held = counts[chosen].sum()
        chosen[index] = held < TEST_SHARE * total and held + counts[index] <= _MOST_TEST_SHARE * total
    enough = counts[chosen].sum() >= min(_LEAST_TEST_SHARE * total, _ENOUGH_TEST_PULSES)
    return chosen if enough else np.zeros_like(chosen)


def _boundary(positions: NDArray[np.float64], after: int) -> float:
    """Midway between two pulses, so that a view that moves a pulse's centre leaves it on its side."""
    padded = np.r_[-np.inf, positions, np.inf]
    return float(padded[len(positions) - after : len(positions) - after + 2].mean())
