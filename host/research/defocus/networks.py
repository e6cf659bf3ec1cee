"""RetinaNet (Lin et al. 2017) and Faster R-CNN (Ren et al. 2015) on one small backbone, and their training.

Particle images are small and crowd each other whatever their size, so the feature pyramid is merged down to
its finest level and all the anchors sit there.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from edge.console import progress
from host.research.defocus.anchors import (
    ANCHOR_OUTPUTS,
    IGNORED,
    OUTPUT_LIMIT,
    REGION_POINTS,
    Circles,
    decode,
    encode_offsets,
    region_points,
    suppress_duplicates,
    targets,
)
from host.research.defocus.dataset import TrainingImage, TrainingPlan, random_tiles
from host.research.defocus.evaluation import match_distances
from host.research.defocus.preprocess import FloatImage
from host.training.fitting import make_train_step
from host.training.networks import Model
from host.training.tf_import import keras, tf

layers = keras.layers
REGION_CHANNELS = 16

_TILES_PER_STEP = 8
_REGIONS_PER_TILE = 32


def anchor_network(width: int, with_features: bool) -> Model:
    """RetinaNet, or Faster R-CNN's proposal network, which also gives the features for regions."""
    image = keras.Input((None, None, 1))
    # The background lies near -0.55, and is moved to the zero with which convolutions pad.
    half = _block(layers.Rescaling(4.0, 2.2)(image), width // 2, stride=2, kernel=4)
    fine = _block(_block(half, width, stride=2), width)
    middle = _block(_block(fine, width * 3 // 2, stride=2), width * 3 // 2)
    coarse = _block(_block(middle, width * 3 // 2, stride=2), width * 3 // 2)
    middle = _block(middle + layers.UpSampling2D()(coarse), width)
    fine = _block(fine + layers.UpSampling2D()(middle), width)
    # Focal loss starts from the belief that hardly any anchor holds a particle.
    prior = keras.initializers.Constant(np.tile([-4.0, 0, 0, 0], ANCHOR_OUTPUTS // 4).tolist())
    outputs = layers.Conv2D(ANCHOR_OUTPUTS, 1, bias_initializer=prior)(_block(fine, width))
    if with_features:
        features = layers.Conv2D(REGION_CHANNELS, 1)(fine)
        return keras.Model(image, [outputs, keras.ops.clip(features, -1.0, 1.0)])
    return keras.Model(image, outputs)


def region_network(width: int) -> Model:
    """Faster R-CNN's second stage: a logit and three offsets for each region."""
    region = keras.Input((REGION_POINTS, REGION_POINTS, REGION_CHANNELS))
    hidden = layers.Conv2D(3 * width, REGION_POINTS, activation="relu")(region)
    hidden = layers.Conv2D(2 * width, 1, activation="relu")(hidden)
    return keras.Model(region, layers.Conv2D(4, 1)(hidden))


def bounded(network: Model) -> Model:
    """The network as it is quantised: its first output is in units of the limit, which no logit may pass.

    The converter folds a clip at 1 into the convolution, whose int8 steps then span no more than that.
    """
    first, *others = network.outputs
    return keras.Model(network.input, [keras.ops.clip(first * (1 / OUTPUT_LIMIT), -1.0, 1.0), *others])


def _block(inputs: Any, channels: int, stride: int = 1, kernel: int = 3) -> Any:
    convolved = layers.Conv2D(channels, kernel, stride, "same", use_bias=False)(inputs)
    return layers.ReLU(6.0)(FusedNormalisation(momentum=0.9)(convolved))


class FusedNormalisation(layers.BatchNormalization):  # type: ignore[misc, name-defined]
    """Keras 3 normalises in many passes, which on a CPU take as long as the rest of training."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not training:
            return super().call(inputs, training=False)
        outputs, *moments = tf.compat.v1.nn.fused_batch_norm(
            inputs, self.gamma.value, self.beta.value, epsilon=self.epsilon
        )
        for moving, moment in zip((self.moving_mean, self.moving_variance), moments, strict=True):
            moving.assign(self.momentum * moving + (1 - self.momentum) * moment)
        return outputs


def fit_retinanet(images: list[TrainingImage], plan: TrainingPlan) -> Model:
    keras.utils.set_random_seed(plan.seed)
    rng, network = np.random.default_rng(plan.seed), anchor_network(plan.width, with_features=False)

    def loss(tiles: Any, target: Any) -> Any:
        return _loss(tf.reshape(network(tiles, training=True), target.shape), target, gamma=2)

    step = make_train_step(loss, [network], _optimiser(plan.steps))
    for tiles, target, _ in _batches(images, plan, rng):
        step(tiles, target)
    return network


def fit_faster_rcnn(images: list[TrainingImage], plan: TrainingPlan) -> tuple[Model, Model]:
    """Both stages at once, the second on what the first proposes at that moment."""
    keras.utils.set_random_seed(plan.seed)
    rng, proposer = np.random.default_rng(plan.seed), anchor_network(plan.width, with_features=True)
    head, labels = region_network(plan.width), list[Circles]()

    def propose(outputs: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
        boxes, target = zip(*(_regions(*one, rng) for one in zip(outputs, labels, strict=True)), strict=True)
        return np.concatenate(boxes, dtype=np.float32), np.concatenate(target, dtype=np.float32)

    def loss(tiles: Any, target: Any) -> Any:
        outputs, features = proposer(tiles, training=True)
        boxes, region_targets = tf.numpy_function(propose, [tf.stop_gradient(outputs)], [tf.float32] * 2)
        tile = np.repeat(np.arange(_TILES_PER_STEP, dtype=np.int32), _REGIONS_PER_TILE)
        regions = tf.image.crop_and_resize(features, tf.reshape(boxes, (-1, 4)), tile, [REGION_POINTS] * 2)
        first = _loss(tf.reshape(outputs, target.shape), target, gamma=0)
        return first + _loss(head(regions)[:, 0, 0], tf.reshape(region_targets, (-1, 4)), gamma=0)

    step = make_train_step(loss, [proposer, head], _optimiser(plan.steps))
    for tiles, target, circles in _batches(images, plan, rng):
        labels[:] = circles
        step(tiles, target)
    return proposer, head


def _batches(
    images: list[TrainingImage], plan: TrainingPlan, rng: np.random.Generator
) -> Iterator[tuple[FloatImage, FloatImage, list[Circles]]]:
    """For each step: tiles, the targets of their anchors, and their circles."""
    with progress("Training", plan.steps) as advance:
        for _ in range(plan.steps):
            tiles, labels = random_tiles(images, _TILES_PER_STEP, plan.tile_px, rng)
            yield tiles, np.stack([targets(circles, plan.tile_px) for circles in labels]), labels
            advance(1)


def _regions(
    outputs: NDArray[np.float32], truth: Circles, rng: np.random.Generator
) -> tuple[Circles, Circles]:
    """One tile's regions, as corners between 0 and 1, and the second stage's target for each."""
    logits = np.sort(outputs[..., ::4], axis=None)
    proposed = suppress_duplicates(decode(outputs, float(expit(logits[-4 * _REGIONS_PER_TILE].clip(-9, 9)))))
    # The truth, jittered, gives the second stage something to learn before the first is any good.
    jittered = rng.permutation(truth)[: _REGIONS_PER_TILE // 4]
    jittered = jittered + rng.normal(0, 0.06, jittered.shape) * jittered[:, 2:]
    circles = np.resize(np.vstack([jittered, proposed[:, :3], [0, 0, 8]]), (_REGIONS_PER_TILE, 3))
    target = np.zeros((_REGIONS_PER_TILE, 4))
    if len(truth):
        distance = match_distances(circles, truth)
        target[:, 0] = np.select([distance.min(axis=1) < 0.8, distance.min(axis=1) < 1.1], [1, IGNORED])
        target[:, 1:] = encode_offsets(circles, truth[distance.argmin(axis=1)])
    points = region_points(circles) / (len(outputs) - 1)
    return np.hstack([points[:, 0, 0], points[:, -1, -1]]), target


def _optimiser(steps: int) -> Any:
    warmup = steps // 20 + 1
    rate = keras.optimizers.schedules.CosineDecay(0.0, steps - warmup, 0.01, "rate", 6e-3, warmup)
    return keras.optimizers.AdamW(rate, weight_decay=0.03, beta_2=0.99)


def _loss(outputs: Any, target: Any, gamma: int) -> Any:
    """Focal loss, which is cross-entropy when `gamma` is 0, and smooth L1 on the offsets."""
    label, logit = target[..., 0], outputs[..., 0]
    positive, counted = tf.cast(label == 1, tf.float32), tf.cast(label != IGNORED, tf.float32)
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(positive, logit)
    if gamma:
        entropy *= tf.abs(positive - tf.sigmoid(logit)) ** gamma
    distance = tf.reduce_sum(tf.sqrt((outputs[..., 1:] - target[..., 1:]) ** 2 + 0.04), axis=-1)
    total = tf.reduce_sum(counted * entropy + 0.2 * tf.cast(label != 0, tf.float32) * distance)
    return total / (tf.reduce_sum(positive) + 10)
