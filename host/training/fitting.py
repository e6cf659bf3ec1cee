"""Gradient descent with AdamW, and early stopping by the one-standard-error rule."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.console import progress
from edge.contracts.manifest import Encoding
from host.training.batches import BATCH, Batches, Hyperparameters
from host.training.encoding import float_inputs
from host.training.metrics import balanced_mean
from host.training.networks import Model
from host.training.pulses import PulseSet
from host.training.tf_import import keras, silenced, tf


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


ROUNDS = 20
# Drawn at once, to spread NumPy's cost per call.
_BATCHES_PER_DRAW = 8

# A batch: one array for each of the model's inputs.
Arrays = Sequence[NDArray[Any]]
# Gives so many training examples, and their targets.
Draw = Callable[[int], tuple[Arrays, NDArray[Any]]]


def fit(
    model: Model, batches: Batches, validation: PulseSet, encoding: Encoding, recipe: Hyperparameters
) -> dict[str, int]:
    def held_out() -> Iterable[Arrays]:
        return (float_inputs(one.shape, one.summary, encoding) for one in validation.batches())

    return fit_arrays(model, batches.draw, held_out, validation.label, recipe)


def fit_arrays(
    model: Model,
    draw: Draw,
    validation: Callable[[], Iterable[Arrays]],
    labels: NDArray[Any],
    recipe: Hyperparameters,
) -> dict[str, int]:
    """Train in place. Returns how many steps were taken, and after which the kept weights were."""
    round_steps = math.ceil(recipe.steps / ROUNDS)
    stopping, kept = EarlyStopping(labels), model.get_weights()
    with silenced():
        step = _classifier_step(model, recipe, ROUNDS * round_steps, draw)
        predict = tf.function(
            lambda *inputs: tf.nn.softmax(model(list(inputs))), autograph=False, reduce_retracing=True
        )
    with progress("Training", ROUNDS) as advance:
        # Every round is run: while the learning rate is high, a run of poor ones says nothing about the last.
        for _ in range(ROUNDS):
            for done in range(0, round_steps, _BATCHES_PER_DRAW):
                count = min(_BATCHES_PER_DRAW, round_steps - done)
                inputs, targets = draw(count * BATCH)
                for batch in zip(*(np.split(values, count) for values in (*inputs, targets)), strict=True):
                    step(*batch)
            answers = [predict(*inputs) for inputs in validation()]
            if stopping.accepts(np.concatenate(answers)):
                kept = model.get_weights()
            advance(1)
    model.set_weights(kept)
    return {"steps_taken": stopping.rounds * round_steps, "step_kept": stopping.kept_round * round_steps}


def optimiser_for(model: Model, learning_rate: float, weight_decay: float, steps: int) -> Any:
    """AdamW on a cosine schedule. Biases and normalisation do not decay."""
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    optimiser = keras.optimizers.AdamW(schedule, weight_decay=weight_decay)
    optimiser.exclude_from_weight_decay(var_list=[one for one in model.trainable_variables if one.ndim == 1])
    return optimiser


def make_train_step(
    loss: Callable[..., Any], networks: Sequence[Model], optimiser: Any, xla: bool = False
) -> Callable[..., Any]:
    """A compiled function that takes a batch, and one step down `loss`."""
    weights = [weight for network in networks for weight in network.trainable_variables]
    optimiser.build(weights)

    def step(*batch: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimiser.apply(tape.gradient(value, weights), weights)
        # The outputs decide how the graph is optimised, and so the rounding that a seed must reproduce.
        return None if xla else value

    compiled: Callable[..., Any] = tf.function(step, jit_compile=xla or None, autograph=False)
    return compiled


def _classifier_step(model: Model, recipe: Hyperparameters, steps: int, draw: Draw) -> Callable[..., None]:
    def loss(*batch: NDArray[Any]) -> Any:
        *inputs, targets = batch
        logits = model(inputs, training=True)
        return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))

    optimiser = optimiser_for(model, recipe.learning_rate, recipe.weight_decay, steps)
    compiled = make_train_step(loss, [model], optimiser, xla=True)
    # XLA announces itself when it compiles, which the first call makes it do.
    inputs, targets = draw(BATCH)
    compiled(*inputs, targets)
    return compiled
