"""How long to train and how hard to regularise, from nothing but the number of pulses in each class."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BATCH = 128
EPOCHS = 50
_LEAST_STEPS, _MOST_STEPS = 400, 12_000
# Batch normalisation needs this many steps to learn its averages, however few epochs are asked for.
_SETTLING_STEPS = 80
# Regularisation is at its strongest up to this many pulses in a typical class, and fades beyond.
_SCARCE_PULSES = 300
_AMPLE_PULSES = 2000


@dataclass(frozen=True)
class Hyperparameters:
    steps: int
    learning_rate: float
    weight_decay: float
    # The parameter of the beta distribution by which two pulses and their labels are blended.
    mixup: float
    # The standard deviation of noise on inputs that span -1 to 1.
    noise: float
    # Scales how far a pulse is shifted and stretched in its frame.
    warp: float
    # Of a class's draws, those that go to other views of its pulses.
    view_share: float
    # Whether the default network gets its third dense layer.
    ample: bool


def choose_recipe(labels: NDArray[np.int16], epochs: int | None = None) -> Hyperparameters:
    counts = np.bincount(labels)
    # Classes are drawn equally often, so an epoch of all pulses would wear out those of a rare class.
    epoch_steps = len(counts) * math.exp(np.log(counts).mean()) / BATCH
    if epochs is None:
        steps = min(max(EPOCHS * epoch_steps, _LEAST_STEPS), _MOST_STEPS)
    else:
        steps = max(epochs * epoch_steps, _SETTLING_STEPS)
    typical = float(np.quantile(counts, 0.5, method="lower"))
    scarcity = min(1.0, _SCARCE_PULSES / typical) ** 2
    return Hyperparameters(
        steps=round(steps),
        learning_rate=0.01,
        weight_decay=0.1 + 0.9 * scarcity,
        mixup=0.4 * scarcity,
        noise=0.07 * scarcity,
        warp=0.5 + 0.5 * scarcity,
        view_share=0.15 + 0.15 * scarcity,
        ample=typical >= _AMPLE_PULSES,
    )
