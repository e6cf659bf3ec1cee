"""Which round's weights to keep."""

import numpy as np
from numpy.typing import NDArray

from host.training.metrics import balanced_mean


class EarlyStopping:
    """Keeps the latest round whose validation loss is within a standard error of the best.

    The very best of many noisy rounds is often an early, lucky one. The loss is the Brier score, which a few
    wrong labels cannot dominate as they do cross-entropy.
    """

    def __init__(self, labels: NDArray[np.int16]) -> None:
        self.rounds = self.kept_round = 0
        self._labels = labels
        self._best: NDArray[np.float32] | None = None

    def accepts(self, probabilities: NDArray[np.float32]) -> bool:
        """Take a round's answers on the validation pulses, and say whether its weights are to be kept."""
        self.rounds += 1
        losses = (
            np.square(probabilities).sum(axis=1)
            - 2 * probabilities[np.arange(len(self._labels)), self._labels]
        )
        excess, error = balanced_mean(losses - (losses if self._best is None else self._best), self._labels)
        if excess <= 0:
            self._best = losses
        if excess <= error:
            self.kept_round = self.rounds
        return self.kept_round == self.rounds
