"""The gradient step that the papers' networks, the detectors and MUNIT share."""

from collections.abc import Callable, Sequence
from typing import Any

from host.training.networks import Model
from host.training.tf_import import tf


def make_train_step(
    loss: Callable[..., Any], networks: Sequence[Model], optimiser: Any
) -> Callable[..., None]:
    """A compiled function that takes a batch, and one step down `loss`."""
    weights = [weight for network in networks for weight in network.trainable_variables]
    optimiser.build(weights)

    def step(*batch: Any) -> None:
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimiser.apply(tape.gradient(value, weights), weights)

    compiled: Callable[..., None] = tf.function(step, autograph=False)
    return compiled
