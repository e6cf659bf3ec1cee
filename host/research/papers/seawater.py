"""Dense sampling of polarised light pulses: the seawater paper's PLP-Ave to PLP-All, and their SVM versions.

A pulse is averaged in 1, 4, 10 or 100 parts, or taken sample by sample. Each part is classified alone from
its [I, q, u, v, DOP], and the parts of a particle then vote.
"""

import math
from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from sklearn.svm import SVC

from host.research.papers.experiment import Experiment, FittedMethod, Floats, Labels, RawPulses
from host.research.papers.inputs import PolarisationInputs
from host.research.papers.results import LeakResult, LearningCurve, MethodDetails, add_epoch
from host.training.metrics import balanced_mean, balanced_weights

HIDDEN_UNITS = (5, 6, 4)
_EPOCHS = 600
_STARTS, _EPOCHS_PER_START = 4, 100
# Per training row. It keeps the weights finite when classes separate completely.
_WEIGHT_PENALTY = 0.01

Weights = NDArray[np.float64]

_COSTS = (3.0, 30.0, 300.0, 3000.0)
# Over the number of inputs, which are standardised.
_GAMMAS = (0.1, 0.3, 1.0, 3.0)
# Fitting takes time as the square of the rows, so the search uses no more than these.
_SEARCH_ROWS = 2500

# Parts in a pulse. None takes every sample.
DENSITIES: dict[str, int | None] = {"ave": 1, "4": 4, "10": 10, "100": 100, "all": None}
# The paper's data set, and the share of it that is trained on.
SHUFFLED_ROWS, SHUFFLED_TRAIN_SHARE = 11_000, 0.7

# Neighbouring samples of a filtered pulse are nearly equal, so a few from each particle are enough.
_NETWORK_ROWS, _NETWORK_ROWS_PER_PULSE = 30_000, 4
_SVM_ROWS, _SVM_MAX_ROWS = 10_000, 40_000
# For that reason too the SVM, whose every answer costs thousands of kernels, lets only this many parts vote.
_SVM_VOTERS = 20
_BATCH_PULSES = 256


class LabelledRows(NamedTuple):
    inputs: Floats
    labels: Labels


class SigmoidNetwork:
    """A multilayer perceptron, fitted by full-batch BFGS from several starts. An iteration is an epoch.

    So narrow a stack of sigmoids crawls under stochastic descent and often loses a class in a poor minimum.
    scikit-learn's MLPClassifier hides the weights of each L-BFGS iteration, which validation needs.
    """

    def __init__(
        self,
        train: LabelledRows,
        validation: LabelledRows,
        classes: int,
        rng: np.random.Generator,
        epochs: int | None = None,
    ) -> None:
        sizes = [train.inputs.shape[1], *HIDDEN_UNITS, classes]
        self._shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(sizes)]
        # A row per input, which makes every operation run along contiguous memory.
        self._inputs, self._labels = np.ascontiguousarray(train.inputs.T), train.labels
        self._row_weights = balanced_weights(train.labels).astype(np.float32)
        epochs = epochs or _EPOCHS
        count = sum(rows * columns for rows, columns in self._shapes)
        first_epochs = min(epochs, _EPOCHS_PER_START)
        paths = [self._descend(rng.normal(0, 0.7, count), first_epochs) for _ in range(_STARTS)]
        path = min(paths, key=lambda steps: self.objective(steps[-1])[0])
        path += self._descend(path[-1], epochs - first_epochs)[1:]
        self.curve = LearningCurve(accuracy=[], mse=[])
        for weights in path:
            self.weights = weights
            add_epoch(self.curve, np.exp(self.log_probabilities(validation.inputs)), validation.labels)
        self.weights = path[int(np.argmin(self.curve["mse"]))]

    @property
    def details(self) -> MethodDetails:
        return {"parameters": len(self.weights), "learning_curve": self.curve}

    def log_probabilities(self, inputs: Floats) -> Floats:
        return self._forward(self._layers(self.weights), np.ascontiguousarray(inputs.T))[-1].T

    def _descend(self, start: Weights, epochs: int) -> list[Weights]:
        path, options = [start], {"maxiter": epochs}
        minimize(self.objective, start, jac=True, method="BFGS", callback=path.append, options=options)
        return path

    def _layers(self, weights: Weights) -> list[Floats]:
        """Each layer's matrix, with its biases as the last column."""
        ends = np.cumsum([rows * columns for rows, columns in self._shapes])
        parts = np.split(weights.astype(np.float32), ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    @staticmethod
    def _forward(layers: list[Floats], inputs: Floats) -> list[Floats]:
        """The input of each layer, and last the log probabilities."""
        values = [inputs]
        for layer in layers:
            sums = layer[:, :-1] @ values[-1] + layer[:, -1:]
            if layer is layers[-1]:
                sums -= sums.max(axis=0)
                values.append(sums - np.log(np.exp(sums).sum(axis=0)))
            else:
                # The logistic sigmoid, centred on zero: the same networks, and better conditioned.
                values.append(np.tanh(sums))
        return values

    def objective(self, weights: Weights) -> tuple[float, Weights]:
        """Cross-entropy, with every class weighing the same, and its gradient by backpropagation."""
        layers, truth = self._layers(weights), (self._labels, np.arange(len(self._labels)))
        *inputs, log_probabilities = self._forward(layers, self._inputs)
        loss = -np.sum(log_probabilities[truth] * self._row_weights, dtype=np.float64)
        # Probabilities small enough to be subnormal would slow every product that follows.
        error = np.exp(np.maximum(log_probabilities, -30))
        error[truth] -= 1
        error *= self._row_weights
        gradients = []
        for layer, below in zip(reversed(layers), reversed(inputs), strict=True):
            gradients.append(np.column_stack([error @ below.T, error.sum(axis=1)]).ravel())
            if below is not self._inputs:
                error = layer[:, :-1].T @ error * (1 - below * below)
        penalty, gradient = _WEIGHT_PENALTY / len(self._labels), np.concatenate(gradients[::-1])
        return float(loss + penalty * weights @ weights / 2), gradient + penalty * weights


class SupportVectorMachine:
    """The paper names no kernel, so this has the usual Gaussian one, tuned by a grid search."""

    def __init__(self, train: LabelledRows, validation: LabelledRows, rng: np.random.Generator) -> None:
        subset, held_out = (_balanced_draw(rows, rng) for rows in (train, validation))

        def accuracy(machine: SVC) -> float:
            return balanced_mean(
                machine.fit(*subset).predict(held_out.inputs) == held_out.labels, held_out.labels
            )[0]

        candidates = (
            SVC(C=cost, gamma=gamma / train.inputs.shape[1], class_weight="balanced")
            for cost, gamma in product(_COSTS, _GAMMAS)
        )
        self._machine = max(candidates, key=accuracy).fit(*train)

    @property
    def details(self) -> MethodDetails:
        machine = self._machine
        return {"cost": machine.C, "gamma": machine.gamma, "support_vectors": len(machine.support_)}

    def scores(self, inputs: Floats) -> Floats:
        """One-against-one votes for each class, with ties broken by their margins."""
        scores = np.asarray(self._machine.decision_function(inputs), np.float32)
        return scores if scores.ndim == 2 else np.column_stack([-scores, scores])


def _balanced_draw(rows: LabelledRows, rng: np.random.Generator) -> LabelledRows:
    labels = np.unique(rows.labels)
    each = _SEARCH_ROWS // len(labels)
    chosen = np.concatenate([rng.permutation(np.flatnonzero(rows.labels == one))[:each] for one in labels])
    return LabelledRows(rows.inputs[chosen], rows.labels[chosen])


def average_parts(pulse: Floats, parts: int | None) -> Floats:
    """Means of equal stretches. A pulse has no more parts than samples."""
    if parts is None or parts >= len(pulse):
        return pulse
    edges = np.arange(parts + 1) * len(pulse) // parts
    return np.asarray(np.add.reduceat(pulse, edges[:-1]) / np.diff(edges)[:, None], np.float32)


def fit_network(experiment: Experiment, parts: int | None) -> FittedMethod:
    rng = np.random.default_rng(experiment.seed)
    rows = max(_NETWORK_ROWS, _NETWORK_ROWS_PER_PULSE * len(experiment.train.pulses))
    inputs, train, validation = _training_rows(experiment, parts, rows, rng)
    network = SigmoidNetwork(train, validation, len(experiment.classes), rng, experiment.epochs)
    details: MethodDetails = {
        **network.details,
        "shuffled_by_sample": _shuffled_by_sample(experiment, parts, rng),
    }
    return FittedMethod(_voting(parts, None, lambda rows: network.log_probabilities(inputs(rows))), details)


def fit_svm(experiment: Experiment, parts: int | None) -> FittedMethod:
    rng = np.random.default_rng(experiment.seed)
    rows = min(max(_SVM_ROWS, len(experiment.train.pulses)), _SVM_MAX_ROWS)
    inputs, train, validation = _training_rows(experiment, parts, rows, rng)
    machine = SupportVectorMachine(train, validation, rng)
    return FittedMethod(
        _voting(parts, _SVM_VOTERS, lambda rows: machine.scores(inputs(rows))), machine.details
    )


def _training_rows(
    experiment: Experiment, parts: int | None, limit: int, rng: np.random.Generator
) -> tuple[PolarisationInputs, LabelledRows, LabelledRows]:
    values, labels = _draw(experiment.train, parts, limit, rng)
    inputs = PolarisationInputs(experiment.layout.instrument, values)
    held_out, held_out_labels = _draw(experiment.validation, parts, limit // 3, rng)
    return inputs, LabelledRows(inputs(values), labels), LabelledRows(inputs(held_out), held_out_labels)


def _draw(raw: RawPulses, parts: int | None, limit: int, rng: np.random.Generator) -> tuple[Floats, Labels]:
    """About `limit` parts, as many from each particle. A rare class is not thinned."""
    labels, pulses = raw.pulses.label, raw.envelopes
    members = np.bincount(labels)
    shares = limit / len(members) / members[labels]
    drawn = []
    for pulse, share in zip(pulses, shares.tolist(), strict=True):
        rows = average_parts(pulse, parts)
        drawn.append(rows[rng.permutation(len(rows))[: math.floor(share + rng.random())]])
    return np.concatenate(drawn), np.repeat(labels, [len(rows) for rows in drawn])


def _voting(
    parts: int | None, max_voters: int | None, score_rows: Callable[[Floats], Floats]
) -> Callable[[RawPulses], Floats]:
    def voters(pulse: Floats) -> Floats:
        rows = average_parts(pulse, parts)
        step = math.ceil(len(rows) / (max_voters or len(rows)))
        return rows[step // 2 :: step]

    def score(raw: RawPulses) -> Floats:
        pulses, scores = raw.envelopes, []
        for start in range(0, len(pulses), _BATCH_PULSES):
            batch = [voters(pulse) for pulse in pulses[start : start + _BATCH_PULSES]]
            rows = np.concatenate(batch)
            counts = np.array([len(one) for one in batch])
            scores.append(vote(score_rows(rows), rows.sum(axis=1), counts))
        return np.concatenate(scores)

    return score


def vote(scores: Floats, light: Floats, counts: NDArray[np.intp]) -> Floats:
    """The mean score of each particle's `counts` rows. Each weighs as its light, since dim ones are noisy."""
    starts, weights = np.cumsum(counts) - counts, np.maximum(light, 1e-30, dtype=np.float64)[:, None]
    means = np.add.reduceat(weights * scores, starts) / np.add.reduceat(weights, starts)
    return np.asarray(means, np.float32)


def _shuffled_by_sample(experiment: Experiment, parts: int | None, rng: np.random.Generator) -> LeakResult:
    """The paper's protocol as it reads: 11,000 rows are shuffled, and 30% of them are scored one by one.

    With every sample kept, those rows are a few dozen particles, each on both sides of the split.
    """
    pulses, classes = experiment.train.envelopes, len(experiment.classes)
    taken: list[Floats] = []
    taken_labels: list[int] = []
    for label in range(classes):
        room = SHUFFLED_ROWS // classes
        for pulse in rng.permutation(np.flatnonzero(experiment.train.pulses.label == label)):
            taken.append(average_parts(pulses[pulse], parts)[:room])
            taken_labels.append(label)
            room -= len(taken[-1])
            if not room:
                break
    values = np.concatenate(taken)
    labels = np.repeat(taken_labels, [len(one) for one in taken]).astype(np.int16)
    trained, tested = np.split(rng.permutation(len(labels)), [round(SHUFFLED_TRAIN_SHARE * len(labels))])
    inputs = PolarisationInputs(experiment.layout.instrument, values[trained])
    train = LabelledRows(inputs(values[trained]), labels[trained])
    network = SigmoidNetwork(train, train, classes, rng, experiment.epochs)

    def accuracy(rows: Floats, truth: Labels) -> float:
        return float(np.mean(network.log_probabilities(inputs(rows)).argmax(axis=1) == truth))

    return {
        "leaky": True,
        "leaky_accuracy": accuracy(values[tested], labels[tested]),
        "accuracy_on_new_particles": accuracy(*_draw(experiment.test, parts, SHUFFLED_ROWS, rng)),
        "rows": len(labels),
        "particles": len(taken),
    }
