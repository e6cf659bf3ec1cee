"""From labelled patterns to a `taos` bundle, with an int8 CNN or the classifier after Crosta.

The thresholds for `unknown` come from the known classes alone. Only training the CNN imports TensorFlow.
"""

import io
import math
from typing import Any

import numpy as np

from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import MAX_CLASSES
from host.research.camera.bundles import ImageNetwork, pack_model
from host.research.taos import crosta, exemplars
from host.research.taos.classifier import (
    ARRAYS,
    DEFECTIVE,
    INPUT_SHAPE,
    UNKNOWN,
    ClassifierKind,
    PatternClassifier,
    TaosManifest,
    network_inputs,
    score_patterns,
)
from host.research.taos.patterns import Array, Patterns, in_batches
from host.training.batches import choose_recipe
from host.training.metrics import balanced_weights
from host.training.split import TEST_SHARE, VALIDATION_SHARE

MIN_PATTERNS = 8
# With fewer patterns of a class, many of its own must be rejected, and other kinds still pass for it.
MIN_TO_REJECT = 100
# The network's limit leaves at least so many of a class beyond it, up to this share. Few exemplars lie far
# apart, and a limit that took in all their gaps would take in other kinds too.
_EXEMPLARS_BEYOND, _MAX_SHARE_BEYOND = 7, 0.5
_MIN_BEYOND, _MAX_REJECTED_SHARE = 2, 0.05
# Half a kilobyte each, and every pattern is compared with all of its class.
_MAX_EXEMPLARS_OF_CLASS, _MAX_EXEMPLARS = 2000, 40_000

_FILTERS = (8, 16, 32)
_CALIBRATION_PATTERNS = 256
_MAX_RADIAL_SHIFT = 2


def train(
    patterns: Patterns, source: str, method: ClassifierKind = "cnn", seed: int = 0, epochs: int | None = None
) -> PatternClassifier:
    """The last patterns of each class are the test, and decide nothing."""
    classes, usable, rng = _classes(patterns, source), patterns.usable, np.random.default_rng(seed)
    tested = _last_of_each_class(usable.classes, TEST_SHARE)
    known = usable[~tested]
    labels = np.searchsorted(classes, known.classes)
    training = {"patterns": len(known), "defective": len(patterns) - len(usable), "seed": seed}
    fields: dict[str, Any] = {"name": "taos", "method": method, "classes": classes, "origin": patterns.origin}
    networks, arrays, limits = {}, {}, []
    if method == "crosta":
        fields["spectra"] = crosta.SpectrumSettings()
        features = crosta.spectral_features(known.images, fields["spectra"])
        fusion, novelty = crosta.fit_fusion(features, labels, crosta.COMPONENTS, rng)
        arrays = fusion._asdict()
        limits = [novelty_limit(novelty[labels == at], crosta.REJECTED_SHARE) for at in range(len(classes))]
    else:
        inputs = in_batches(network_inputs, known.images)
        validation = _last_of_each_class(known.classes, VALIDATION_SHARE)
        network, history = _train_network(inputs, labels, validation, source, rng, epochs)
        networks["model"], training = (network, inputs), training | history
        per_class = min(_MAX_EXEMPLARS_OF_CLASS, _MAX_EXEMPLARS // len(classes))
        for at in range(len(classes)):
            rows = rng.permutation(np.flatnonzero(labels == at))[:per_class]
            own, novelty = exemplars.fit_exemplars(known.images[rows])
            arrays |= {f"{name}.{at}": values for name, values in own._asdict().items()}
            share = max(exemplars.REJECTED_SHARE, min(_EXEMPLARS_BEYOND / len(novelty), _MAX_SHARE_BEYOND))
            limits.append(novelty_limit(novelty, share))
    np.savez(packed := io.BytesIO(), **arrays)
    fields |= {"novelty_limits": limits, "training": training}

    def pack(**results: Any) -> PatternClassifier:
        manifest = validate(TaosManifest, fields | {"results": results}, source)
        return PatternClassifier(pack_model(manifest, networks, {ARRAYS: packed.getvalue()}))

    test = usable[tested]
    return pack(**score_patterns(classes, test.classes, pack().classify(test)))


def novelty_limit(held_out: Array, rejected_share: float) -> float:
    """The novelty that this share of a class's new patterns will exceed, or more of a small class's.

    A limit beyond all of a few dozen patterns is set by the oddest of them, and lets every other kind in.
    """
    rejected_share = max(rejected_share, min(_MIN_BEYOND / (len(held_out) + 1), _MAX_REJECTED_SHARE))
    beyond = rejected_share * (len(held_out) + 1)
    if beyond >= 1:
        return float(np.quantile(held_out, 1 - rejected_share, method="weibull"))
    # Too few patterns reach that far, so go on from the farthest as if the tail were exponential.
    decay = 2 * np.maximum(held_out - np.median(held_out), 0).mean()
    return float(held_out.max() - decay * math.log(beyond))


def _classes(patterns: Patterns, source: str) -> list[str]:
    classes: list[str] = np.unique(patterns.classes).tolist()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise PolarpulseError(f"{source}: needs 2 to {MAX_CLASSES} class folders, not {len(classes)}")
    for name in classes:
        if name in (UNKNOWN, DEFECTIVE):
            raise PolarpulseError(f"{source}: '{name}' is the label of rejected patterns; rename that folder")
        defects = patterns.defects[patterns.classes == name]
        if (usable := np.sum(defects == "")) < MIN_PATTERNS:
            reasons = ", ".join(sorted(set(defects) - {""}))
            raise PolarpulseError(
                f"{source}: '{name}' has {usable} usable patterns, and needs {MIN_PATTERNS} or more"
                + (reasons and f"; {len(defects) - usable} more are {reasons}")
            )
    return classes


def _last_of_each_class(classes: Array, share: float) -> Array:
    """Not at random: frames that follow each other may show the same particle."""
    last = np.zeros(len(classes), bool)
    for name in np.unique(classes):
        rows = np.flatnonzero(classes == name)
        last[rows[-max(1, round(share * len(rows))) :]] = True
    return last


def _train_network(
    inputs: Array, labels: Array, validation: Array, source: str, rng: np.random.Generator, epochs: int | None
) -> tuple[ImageNetwork, dict[str, int]]:
    """`validation` marks the patterns that only choose which weights to keep."""
    from host.training.fitting import Descent
    from host.training.packaging import require_little_cost
    from host.training.tf_import import keras

    keras.utils.set_random_seed(int(rng.integers(2**31)))
    classes, rows = labels.max() + 1, np.flatnonzero(~validation)
    model, weights = _build_network(int(classes)), balanced_weights(labels[rows])
    recipe = choose_recipe(labels[rows], epochs)

    def draw(count: int) -> tuple[list[Array], Array]:
        drawn = rng.choice(rows, count, p=weights)
        return [_augment(inputs[drawn], recipe.noise, rng)], np.eye(classes, dtype=np.float32)[labels[drawn]]

    held_out, truth = inputs[validation], labels[validation]
    steps = Descent(model, recipe.weight_decay).fit(draw, lambda: [[held_out]], truth, recipe.steps)
    network = ImageNetwork.convert(model, draw(_CALIBRATION_PATTERNS)[0][0], source)
    float_right = in_batches(lambda batch: model([batch]), held_out).argmax(axis=1) == truth
    require_little_cost(float_right, network.run(held_out)[0].argmax(axis=1), truth, source)
    return network, steps | {"parameters": model.count_params()}


def _build_network(classes: int) -> Any:
    from host.training.tf_import import keras

    layers = keras.layers
    x = pattern = keras.Input(INPUT_SHAPE, name="pattern")
    for filters in _FILTERS:
        x = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    # Radius is the scattering angle, and matters. Azimuth is chance.
    x = layers.Flatten()(layers.AveragePooling2D((1, x.shape[2]))(x))
    return keras.Model([pattern], layers.Dense(classes)(x))


def _augment(inputs: Array, noise: float, rng: np.random.Generator) -> Array:
    """Each rotated about the beam, perhaps mirrored, a little larger or smaller, and noisier."""
    count, radii, azimuths, _ = inputs.shape
    shift = rng.integers(-_MAX_RADIAL_SHIFT, _MAX_RADIAL_SHIFT + 1, (count, 1, 1))
    rows = np.clip(np.arange(radii)[:, None] + shift, 0, radii - 1)
    direction = rng.choice([-1, 1], (count, 1, 1))
    columns = direction * np.arange(azimuths) + rng.integers(azimuths, size=(count, 1, 1))
    augmented = inputs[np.arange(count)[:, None, None], rows, columns % azimuths]
    return np.asarray(np.clip(augmented + noise * rng.standard_normal(augmented.shape, np.float32), -1, 1))
