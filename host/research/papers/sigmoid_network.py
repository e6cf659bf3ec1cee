"""The seawater paper's network: hidden layers of 5, 6 and 4 sigmoid units.

So narrow a stack of sigmoids crawls under stochastic descent and often loses a class in a poor minimum.
It has few enough weights for full-batch BFGS from several starts, where an iteration is an epoch.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from host.research.papers.trial import Labels, LearningCurve
from host.research.papers.waveforms import Floats
from host.training.metrics import balanced_weights

HIDDEN_UNITS = (5, 6, 4)
EPOCHS = 600
_STARTS, _EPOCHS_PER_START = 4, 100
# Per training row. It keeps the weights finite when classes separate completely.
_WEIGHT_PENALTY = 0.01

Weights = NDArray[np.float64]


class Rows(NamedTuple):
    inputs: Floats
    labels: Labels


class SigmoidNetwork:
    def __init__(
        self, train: Rows, validation: Rows, classes: int, rng: np.random.Generator, epochs: int | None = None
    ) -> None:
        self._shapes = [
            (out, into + 1) for into, out in pairwise([train.inputs.shape[1], *HIDDEN_UNITS, classes])
        ]
        # A row per input, which makes every operation run along contiguous memory.
        self._inputs, self._labels = np.ascontiguousarray(train.inputs.T), train.labels
        self._row_weights = balanced_weights(train.labels).astype(np.float32)
        epochs = epochs or EPOCHS
        count = sum(rows * columns for rows, columns in self._shapes)
        opening = min(epochs, _EPOCHS_PER_START)
        paths = [self._descend(rng.normal(0, 0.7, count), opening) for _ in range(_STARTS)]
        path = min(paths, key=lambda steps: self.loss_and_gradient(steps[-1])[0])
        path += self._descend(path[-1], epochs - opening)[1:]
        self.curve = LearningCurve()
        for weights in path:
            self.weights = weights
            self.curve.add(np.exp(self.log_probabilities(validation.inputs)), validation.labels)
        self.weights = path[int(np.argmin(self.curve.mse))]

    @property
    def details(self) -> dict[str, Any]:
        return {"parameters": len(self.weights), "learning_curve": vars(self.curve)}

    def log_probabilities(self, inputs: Floats) -> Floats:
        return self._forward(self._layers(self.weights), np.ascontiguousarray(inputs.T))[-1].T

    def _descend(self, start: Weights, epochs: int) -> list[Weights]:
        path = [start]
        options = {"maxiter": epochs}
        minimize(
            self.loss_and_gradient, start, jac=True, method="BFGS", callback=path.append, options=options
        )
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

    def loss_and_gradient(self, weights: Weights) -> tuple[float, Weights]:
        """Cross-entropy, with every class weighing the same."""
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
        penalty = _WEIGHT_PENALTY / len(self._labels)
        return float(loss + penalty * weights @ weights / 2), np.concatenate(
            gradients[::-1]
        ) + penalty * weights
