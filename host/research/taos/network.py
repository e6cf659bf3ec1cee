"""The convolutional network, from training to int8."""

from typing import Any

import numpy as np

from host.research.camera.bundles import ImageNetwork
from host.research.taos.model import INPUT_SHAPE
from host.research.taos.patterns import Array, in_batches
from host.training.fitting import fit_arrays
from host.training.hyperparameters import choose_recipe
from host.training.metrics import balanced_weights
from host.training.packaging import require_little_cost
from host.training.tf_import import keras

_FILTERS = (8, 16, 32)
_CALIBRATION_PATTERNS = 256
_MOST_RADIAL_SHIFT = 2


def train_network(
    inputs: Array, labels: Array, validation: Array, source: str, rng: np.random.Generator, epochs: int | None
) -> tuple[ImageNetwork, dict[str, int]]:
    """`validation` marks the patterns that only choose which weights to keep."""
    keras.utils.set_random_seed(int(rng.integers(2**31)))
    classes, rows = labels.max() + 1, np.flatnonzero(~validation)
    model, weights = _build(int(classes)), balanced_weights(labels[rows])
    recipe = choose_recipe(labels[rows], epochs)

    def draw(count: int) -> tuple[list[Array], Array]:
        drawn = rng.choice(rows, count, p=weights)
        return [_varied(inputs[drawn], recipe.noise, rng)], np.eye(classes, dtype=np.float32)[labels[drawn]]

    held_out, truth = inputs[validation], labels[validation]
    steps = fit_arrays(model, draw, lambda: [[held_out]], truth, recipe)
    network = ImageNetwork.convert(model, draw(_CALIBRATION_PATTERNS)[0][0], source)
    float_right = in_batches(lambda batch: model([batch]), held_out).argmax(axis=1) == truth
    require_little_cost(float_right, network.run(held_out)[0].argmax(axis=1), truth, source)
    return network, steps | {"parameters": model.count_params()}


def _build(classes: int) -> Any:
    layers = keras.layers
    x = pattern = keras.Input(INPUT_SHAPE, name="pattern")
    for filters in _FILTERS:
        x = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    # Radius is the scattering angle, and matters. Azimuth is chance.
    x = layers.Flatten()(layers.AveragePooling2D((1, x.shape[2]))(x))
    return keras.Model([pattern], layers.Dense(classes)(x))


def _varied(inputs: Array, noise: float, rng: np.random.Generator) -> Array:
    """Each turned about the beam, perhaps mirrored, a little larger or smaller, and noisier."""
    count, radii, azimuths, _ = inputs.shape
    shift = rng.integers(-_MOST_RADIAL_SHIFT, _MOST_RADIAL_SHIFT + 1, (count, 1, 1))
    rows = np.clip(np.arange(radii)[:, None] + shift, 0, radii - 1)
    columns = rng.choice([-1, 1], (count, 1, 1)) * np.arange(azimuths) + rng.integers(
        azimuths, size=(count, 1, 1)
    )
    varied = inputs[np.arange(count)[:, None, None], rows, columns % azimuths]
    return np.asarray(np.clip(varied + noise * rng.standard_normal(varied.shape, np.float32), -1, 1))
