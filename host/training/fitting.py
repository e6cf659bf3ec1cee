"""Gradient descent with AdamW on a cosine schedule, and early stopping by the one-standard-error rule."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.console import progress
from edge.contracts.manifest import Encoding
from host.training.batches import BATCH, Batches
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
_LEARNING_RATE = 0.01
# Drawn at once, to spread NumPy's cost per call.
_BATCHES_PER_DRAW = 8

# A batch: one array for each of the model's inputs.
Arrays = Sequence[NDArray[Any]]
# Gives so many training examples, and their targets.
Draw = Callable[[int], tuple[Arrays, NDArray[Any]]]


class Descent:
    """Trains `model` in place, each time from its first weights. The step is compiled only once."""

    def __init__(self, model: Model, weight_decay: float) -> None:
        def loss(*batch: NDArray[Any]) -> Any:
            *inputs, targets = batch
            logits = model(inputs, training=True)
            return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))

        self._model, self._optimiser = model, _adamw(model, _LEARNING_RATE, weight_decay)
        self._step = make_train_step(loss, [model], self._optimiser, xla=True)
        self._predict = tf.function(lambda *each: model(list(each)), autograph=False, reduce_retracing=True)
        self._start = [(each, each.numpy()) for each in (*model.weights, *self._optimiser.variables)]

    def fit_pulses(
        self, batches: Batches, validation: PulseSet, encoding: Encoding, steps: int
    ) -> dict[str, int]:
        return self.fit(batches.draw, lambda: _inputs_of(validation, encoding), validation.label, steps)

    def logits_of(self, pulses: PulseSet, encoding: Encoding) -> NDArray[np.float64]:
        return np.concatenate(
            [self._predict(*inputs) for inputs in _inputs_of(pulses, encoding)], dtype=float
        )

    def fit(
        self, draw: Draw, validation: Callable[[], Iterable[Arrays]], labels: NDArray[Any], steps: int
    ) -> dict[str, int]:
        """Returns how many steps were taken, and after which the kept weights were."""
        for variable, value in self._start:
            variable.assign(value)
        round_steps = math.ceil(steps / ROUNDS)
        stopping, kept = EarlyStopping(labels), self._model.get_weights()
        # XLA announces itself when it compiles, which the first call makes it do.
        with silenced():
            self._take_steps(draw, 1, 0)
        with progress("Training", ROUNDS) as advance:
            # Every round is run: while the learning rate is high, poor ones say nothing about the last.
            for number in range(ROUNDS):
                for done in range(0, round_steps, _BATCHES_PER_DRAW):
                    count = min(_BATCHES_PER_DRAW, round_steps - done)
                    self._take_steps(draw, count, (number + done / round_steps) / ROUNDS)
                answers = [tf.nn.softmax(self._predict(*inputs)) for inputs in validation()]
                if stopping.accepts(np.concatenate(answers)):
                    kept = self._model.get_weights()
                advance(1)
        self._model.set_weights(kept)
        return {"steps_taken": stopping.rounds * round_steps, "step_kept": stopping.kept_round * round_steps}

    def _take_steps(self, draw: Draw, count: int, share_done: float) -> None:
        self._optimiser.learning_rate = _LEARNING_RATE * (1 + math.cos(math.pi * share_done)) / 2
        inputs, targets = draw(count * BATCH)
        for batch in zip(*(np.split(values, count) for values in (*inputs, targets)), strict=True):
            self._step(*batch)


def _inputs_of(pulses: PulseSet, encoding: Encoding) -> Iterable[Arrays]:
    return (float_inputs(one.shape, one.summary, encoding) for one in pulses.batches())


def optimiser_for(model: Model, learning_rate: float, weight_decay: float, steps: int) -> Any:
    return _adamw(model, keras.optimizers.schedules.CosineDecay(learning_rate, steps), weight_decay)


def _adamw(model: Model, learning_rate: Any, weight_decay: float) -> Any:
    """Biases and normalisation do not decay."""
    optimiser = keras.optimizers.AdamW(learning_rate, weight_decay=weight_decay)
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
