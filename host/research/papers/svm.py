"""The seawater paper's support vector machine. It names no kernel, so this has the usual Gaussian one."""

from itertools import product
from typing import Any

import numpy as np
from sklearn.svm import SVC

from host.research.papers.sigmoid_network import Rows
from host.research.papers.waveforms import Floats
from host.training.metrics import balanced_mean

_COSTS = (3.0, 30.0, 300.0, 3000.0)
# Over the number of inputs, which are standardised.
_GAMMAS = (0.1, 0.3, 1.0, 3.0)
# Fitting takes time as the square of the rows, so the search uses no more than these.
_SEARCH_ROWS = 2500


class SupportVectorMachine:
    def __init__(self, train: Rows, validation: Rows, rng: np.random.Generator) -> None:
        few, judged = (_balanced_draw(rows, rng) for rows in (train, validation))

        def accuracy(machine: SVC) -> float:
            return balanced_mean(machine.fit(*few).predict(judged.inputs) == judged.labels, judged.labels)[0]

        candidates = (
            SVC(C=cost, gamma=gamma / train.inputs.shape[1], class_weight="balanced")
            for cost, gamma in product(_COSTS, _GAMMAS)
        )
        self._machine = max(candidates, key=accuracy).fit(*train)

    @property
    def details(self) -> dict[str, Any]:
        machine = self._machine
        return {"cost": machine.C, "gamma": machine.gamma, "support_vectors": len(machine.support_)}

    def scores(self, inputs: Floats) -> Floats:
        """The duels that each class wins, with ties broken by their margins."""
        scores = np.asarray(self._machine.decision_function(inputs), np.float32)
        return scores if scores.ndim == 2 else np.column_stack([-scores, scores])


def _balanced_draw(rows: Rows, rng: np.random.Generator) -> Rows:
    labels = np.unique(rows.labels)
    each = _SEARCH_ROWS // len(labels)
    chosen = np.concatenate([rng.permutation(np.flatnonzero(rows.labels == one))[:each] for one in labels])
    return Rows(rows.inputs[chosen], rows.labels[chosen])
