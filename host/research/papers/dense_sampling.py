"""The seawater paper's methods: a pulse is averaged in 1, 4, 10 or 100 parts, or taken sample by sample.

Each part is classified alone from its [I, q, u, v, DOP], and the parts of a particle then vote.
"""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from host.research.papers.polarisation import PolarisationInputs
from host.research.papers.sigmoid_network import Rows, SigmoidNetwork
from host.research.papers.svm import SupportVectorMachine
from host.research.papers.trial import Fitted, Labels, Trial
from host.research.papers.waveforms import Floats, Geometry, Observed, spool

# Parts in a pulse. None takes every sample.
DENSITIES: dict[str, int | None] = {"ave": 1, "4": 4, "10": 10, "100": 100, "all": None}
# The paper's data set, and the share of it that is trained on.
SHUFFLED_ROWS, SHUFFLED_TRAIN_SHARE = 11_000, 0.7

# The low-pass filter's deviation, as a share of a pulse.
_SMOOTHING = 1 / 16
# A pulse lasts while it is above this share of its height.
_THRESHOLD = 0.2
# Neighbouring samples of a filtered pulse are nearly equal, so a few from each particle are enough.
_NETWORK_ROWS, _NETWORK_ROWS_PER_PULSE = 30_000, 4
_SVM_ROWS, _SVM_MOST_ROWS = 10_000, 40_000
# For that reason too the SVM, whose every answer costs thousands of kernels, polls only so many parts.
_SVM_VOTERS = 20
_BATCH_PULSES = 256

_envelopes: WeakKeyDictionary[Observed, list[Floats]] = WeakKeyDictionary()


def low_pass(samples: Floats, geometry: Geometry, axis: int = 0) -> Floats:
    return np.asarray(gaussian_filter1d(samples, _SMOOTHING * geometry.pulse_samples, axis, mode="nearest"))


def envelope(waveform: Floats, geometry: Geometry) -> Floats:
    """The pulse alone: less its background, low-pass filtered, and cut where it crosses the threshold."""
    margin, waveform = geometry.margin(waveform), geometry.sign * waveform
    ends = np.array([waveform[:margin], waveform[-margin:]])
    levels, signals = ends.mean(axis=1), geometry.trigger_signal(ends)
    heights = signals.mean(axis=1)
    # An end that stands above the other by more than the noise holds light, of this particle or the next.
    are_level = np.ptp(heights) <= signals.std(axis=1).min()
    smooth = low_pass(waveform - (levels.mean(axis=0) if are_level else levels[heights.argmin()]), geometry)
    signal = geometry.trigger_signal(smooth)
    above = np.flatnonzero(signal >= min(_THRESHOLD * signal.max(), signal.max()))
    return smooth[above[0] : above[-1] + 1]


def envelopes_of(observed: Observed, geometry: Geometry) -> list[Floats]:
    if observed not in _envelopes:
        _envelopes[observed] = spool(envelope(waveform, geometry) for waveform in observed.waveforms)
    return _envelopes[observed]


def average_parts(pulse: Floats, parts: int | None) -> Floats:
    """Means of equal stretches. A pulse has no more parts than samples."""
    if parts is None or parts >= len(pulse):
        return pulse
    edges = np.arange(parts + 1) * len(pulse) // parts
    return np.asarray(np.add.reduceat(pulse, edges[:-1]) / np.diff(edges)[:, None], np.float32)


def fit_network(trial: Trial, parts: int | None) -> Fitted:
    rng = np.random.default_rng(trial.seed)
    rows = max(_NETWORK_ROWS, _NETWORK_ROWS_PER_PULSE * len(trial.train.pulses))
    inputs, train, validation = _training_rows(trial, parts, rows, rng)
    network = SigmoidNetwork(train, validation, len(trial.classes), rng, trial.epochs)
    details = network.details | {"shuffled_by_sample": _shuffled_by_sample(trial, parts, rng)}
    return Fitted(_voting(trial, parts, None, lambda rows: network.log_probabilities(inputs(rows))), details)


def fit_svm(trial: Trial, parts: int | None) -> Fitted:
    rng = np.random.default_rng(trial.seed)
    rows = min(max(_SVM_ROWS, len(trial.train.pulses)), _SVM_MOST_ROWS)
    inputs, train, validation = _training_rows(trial, parts, rows, rng)
    machine = SupportVectorMachine(train, validation, rng)
    return Fitted(
        _voting(trial, parts, _SVM_VOTERS, lambda rows: machine.scores(inputs(rows))), machine.details
    )


def _training_rows(
    trial: Trial, parts: int | None, most: int, rng: np.random.Generator
) -> tuple[PolarisationInputs, Rows, Rows]:
    values, labels = _draw(trial.train, trial.geometry, parts, most, rng)
    inputs = PolarisationInputs(trial.geometry.instrument, values)
    checks, their_labels = _draw(trial.validation, trial.geometry, parts, most // 3, rng)
    return inputs, Rows(inputs(values), labels), Rows(inputs(checks), their_labels)


def _draw(
    observed: Observed, geometry: Geometry, parts: int | None, most: int, rng: np.random.Generator
) -> tuple[Floats, Labels]:
    """About `most` parts, as many from each particle. A rare class is not thinned."""
    labels, pulses = observed.pulses.label, envelopes_of(observed, geometry)
    members = np.bincount(labels)
    shares = most / len(members) / members[labels]
    drawn = []
    for pulse, share in zip(pulses, shares.tolist(), strict=True):
        rows = average_parts(pulse, parts)
        drawn.append(rows[rng.permutation(len(rows))[: math.floor(share + rng.random())]])
    return np.concatenate(drawn), np.repeat(labels, [len(rows) for rows in drawn])


def _voting(
    trial: Trial, parts: int | None, most_voters: int | None, score_rows: Callable[[Floats], Floats]
) -> Callable[[Observed], Floats]:
    def voters(pulse: Floats) -> Floats:
        rows = average_parts(pulse, parts)
        step = math.ceil(len(rows) / (most_voters or len(rows)))
        return rows[step // 2 :: step]

    def score(observed: Observed) -> Floats:
        pulses, verdicts = envelopes_of(observed, trial.geometry), []
        for start in range(0, len(pulses), _BATCH_PULSES):
            batch = [voters(pulse) for pulse in pulses[start : start + _BATCH_PULSES]]
            rows = np.concatenate(batch)
            counts = np.array([len(one) for one in batch])
            verdicts.append(vote(score_rows(rows), rows.sum(axis=1), counts))
        return np.concatenate(verdicts)

    return score


def vote(scores: Floats, light: Floats, counts: NDArray[np.intp]) -> Floats:
    """The mean score of each particle's `counts` rows. Each weighs as its light, since dim ones are noisy."""
    starts, weights = np.cumsum(counts) - counts, np.maximum(light, 1e-30, dtype=np.float64)[:, None]
    return np.asarray(
        np.add.reduceat(weights * scores, starts) / np.add.reduceat(weights, starts), np.float32
    )


def _shuffled_by_sample(trial: Trial, parts: int | None, rng: np.random.Generator) -> dict[str, Any]:
    """The paper's protocol as it reads: 11,000 rows are shuffled, and 30% of them are scored one by one.

    With every sample kept, those rows are a few dozen particles, each on both sides of the split.
    """
    pulses, classes = envelopes_of(trial.train, trial.geometry), len(trial.classes)
    taken: list[Floats] = []
    owners: list[int] = []
    for label in range(classes):
        room = SHUFFLED_ROWS // classes
        for pulse in rng.permutation(np.flatnonzero(trial.train.pulses.label == label)):
            taken.append(average_parts(pulses[pulse], parts)[:room])
            owners.append(label)
            room -= len(taken[-1])
            if not room:
                break
    values, labels = np.concatenate(taken), np.repeat(owners, [len(one) for one in taken]).astype(np.int16)
    trained, tested = np.split(rng.permutation(len(labels)), [round(SHUFFLED_TRAIN_SHARE * len(labels))])
    inputs = PolarisationInputs(trial.geometry.instrument, values[trained])
    train = Rows(inputs(values[trained]), labels[trained])
    network = SigmoidNetwork(train, train, classes, rng, trial.epochs)

    def accuracy(rows: Floats, truth: Labels) -> float:
        return float(np.mean(network.log_probabilities(inputs(rows)).argmax(axis=1) == truth))

    return {
        "leaky": True,
        "leaky_accuracy": accuracy(values[tested], labels[tested]),
        "accuracy_on_new_particles": accuracy(*_draw(trial.test, trial.geometry, parts, SHUFFLED_ROWS, rng)),
        "rows": len(labels),
        "particles": len(taken),
    }
