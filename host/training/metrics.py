"""How well a model's answers match the labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.manifest import Encoding
from edge.pulses.classifier import summary_codes
from edge.pulses.network import Network
from host.training.encoding import float_inputs
from host.training.pulses import PulseSet

Counts = NDArray[np.int64]


def logits_of(network: Network, pulses: PulseSet, encoding: Encoding) -> NDArray[Any]:
    """From a float network or, as codes, from an int8 one. There must be a pulse."""
    if network.output["dtype"] == np.int8:
        parts = [network(one.shape, summary_codes(one.summary, encoding)) for one in pulses.batches()]
    else:
        parts = [network(*float_inputs(one.shape, one.summary, encoding)) for one in pulses.batches()]
    return np.concatenate(parts)


def answers_of(network: Network, pulses: PulseSet, encoding: Encoding) -> NDArray[np.intp]:
    return np.asarray(logits_of(network, pulses, encoding).argmax(axis=1))


def confusion_of(labels: NDArray[Any], answers: NDArray[Any], classes: int) -> Counts:
    """Rows are true classes, columns answers."""
    return np.bincount(labels.astype(int) * classes + answers, minlength=classes**2).reshape(classes, classes)


def scores_of(confusion: Counts, classes: Sequence[str]) -> dict[str, Any]:
    """Balanced accuracy is the mean recall of the classes that have pulses."""
    totals = confusion.sum(axis=1)
    recall = {
        name: confusion[at, at].item() / totals[at].item() for at, name in enumerate(classes) if totals[at]
    }
    return {
        "accuracy": float(confusion.trace() / totals.sum()),
        "balanced_accuracy": float(np.mean(list(recall.values()))),
        "recall": recall,
        "confusion": confusion.tolist(),
    }


def balanced_mean(values: NDArray[Any], labels: NDArray[np.int16]) -> tuple[float, float]:
    """The mean over classes of each class's mean, and its standard error."""
    groups = [values[labels == label].astype(float) for label in np.unique(labels)]
    variance = sum(group.var() / max(len(group) - 1, 1) for group in groups)
    return float(np.mean([group.mean() for group in groups])), float(np.sqrt(variance) / len(groups))


def balanced_weights(labels: NDArray[np.int16]) -> NDArray[np.float64]:
    """Weights that add up to one, and equally for each class that is present."""
    weights = 1 / np.bincount(labels)[labels]
    return np.asarray(weights / weights.sum())
