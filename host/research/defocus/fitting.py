"""Training the two detectors, in floating point."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from host.research.defocus.anchors import (
    IGNORED,
    REGION_POINTS,
    Circles,
    corrections,
    decode,
    merge_repeats,
    region_points,
    targets,
)
from host.research.defocus.examples import Example, Schedule, random_tiles
from host.research.defocus.networks import anchor_network, region_network
from host.research.defocus.scoring import misfits
from host.training.networks import Model
from host.training.tf_import import keras, tf

_TILES_PER_STEP = 8
_REGIONS_PER_TILE = 32


def fit_retinanet(examples: list[Example], schedule: Schedule, advance: Callable[[float], None]) -> Model:
    keras.utils.set_random_seed(schedule.seed)
    rng, network = np.random.default_rng(schedule.seed), anchor_network(schedule.width, with_features=False)

    def loss(tiles: Any, wanted: Any) -> Any:
        return _loss(tf.reshape(network(tiles, training=True), wanted.shape), wanted, focus=2)

    step = descent(loss, [network], _annealed(schedule.steps))
    for _ in range(schedule.steps):
        tiles, labels = random_tiles(examples, _TILES_PER_STEP, schedule.tile_px, rng)
        step(tiles, np.stack([targets(circles, schedule.tile_px) for circles in labels]))
        advance(1)
    return network


def fit_faster_rcnn(
    examples: list[Example], schedule: Schedule, advance: Callable[[float], None]
) -> tuple[Model, Model]:
    """Both stages at once, the second on what the first proposes at that moment."""
    keras.utils.set_random_seed(schedule.seed)
    rng, proposer = np.random.default_rng(schedule.seed), anchor_network(schedule.width, with_features=True)
    judge, labels = region_network(schedule.width), list[Circles]()

    def propose(outputs: NDArray[np.float32]) -> tuple[NDArray[np.float32], ...]:
        boxes, wanted = zip(*(_regions(*one, rng) for one in zip(outputs, labels, strict=True)), strict=True)
        return np.concatenate(boxes, dtype=np.float32), np.concatenate(wanted, dtype=np.float32)

    def loss(tiles: Any, wanted: Any) -> Any:
        outputs, features = proposer(tiles, training=True)
        boxes, verdicts = tf.numpy_function(propose, [tf.stop_gradient(outputs)], [tf.float32] * 2)
        tile = np.repeat(np.arange(_TILES_PER_STEP, dtype=np.int32), _REGIONS_PER_TILE)
        regions = tf.image.crop_and_resize(features, tf.reshape(boxes, (-1, 4)), tile, [REGION_POINTS] * 2)
        first = _loss(tf.reshape(outputs, wanted.shape), wanted, focus=0)
        return first + _loss(judge(regions)[:, 0, 0], tf.reshape(verdicts, (-1, 4)), focus=0)

    step = descent(loss, [proposer, judge], _annealed(schedule.steps))
    for _ in range(schedule.steps):
        tiles, labels = random_tiles(examples, _TILES_PER_STEP, schedule.tile_px, rng)
        step(tiles, np.stack([targets(circles, schedule.tile_px) for circles in labels]))
        advance(1)
    return proposer, judge


def _regions(
    outputs: NDArray[np.float32], truth: Circles, rng: np.random.Generator
) -> tuple[Circles, Circles]:
    """One tile's regions, as corners between 0 and 1, and what the second stage should say of each."""
    logits = np.sort(outputs[..., ::4], axis=None)
    proposed = merge_repeats(decode(outputs, float(expit(logits[-4 * _REGIONS_PER_TILE].clip(-9, 9)))))
    # The truth, disturbed, gives the second stage something to learn before the first is any good.
    disturbed = rng.permutation(truth)[: _REGIONS_PER_TILE // 4]
    disturbed = disturbed + rng.normal(0, 0.06, disturbed.shape) * disturbed[:, 2:]
    circles = np.resize(np.vstack([disturbed, proposed[:, :3], [0, 0, 8]]), (_REGIONS_PER_TILE, 3))
    wanted = np.zeros((_REGIONS_PER_TILE, 4))
    if len(truth):
        misfit = misfits(circles, truth)
        wanted[:, 0] = np.select([misfit.min(axis=1) < 0.8, misfit.min(axis=1) < 1.1], [1, IGNORED])
        wanted[:, 1:] = corrections(circles, truth[misfit.argmin(axis=1)])
    points = region_points(circles) / (len(outputs) - 1)
    return np.hstack([points[:, 0, 0], points[:, -1, -1]]), wanted


def descent(loss: Callable[..., Any], networks: list[Model], optimiser: Any) -> Callable[..., Any]:
    """A compiled function that takes one step down `loss`."""
    weights = [weight for network in networks for weight in network.trainable_variables]
    optimiser.build(weights)

    def step(*batch: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(*batch)
        optimiser.apply(tape.gradient(value, weights), weights)
        return value

    compiled: Callable[..., Any] = tf.function(step, autograph=False)
    return compiled


def _annealed(steps: int) -> Any:
    warmup = steps // 20 + 1
    rate = keras.optimizers.schedules.CosineDecay(0.0, steps - warmup, 0.01, "rate", 6e-3, warmup)
    return keras.optimizers.AdamW(rate, weight_decay=0.03, beta_2=0.99)


def _loss(outputs: Any, wanted: Any, focus: int) -> Any:
    """Focal loss, which is cross-entropy when `focus` is 0, and smooth L1 on the corrections."""
    label, logit = wanted[..., 0], outputs[..., 0]
    positive, counted = tf.cast(label == 1, tf.float32), tf.cast(label != IGNORED, tf.float32)
    entropy = tf.nn.sigmoid_cross_entropy_with_logits(positive, logit)
    if focus:
        entropy *= tf.abs(positive - tf.sigmoid(logit)) ** focus
    misfit = tf.reduce_sum(tf.sqrt((outputs[..., 1:] - wanted[..., 1:]) ** 2 + 0.04), axis=-1)
    total = tf.reduce_sum(counted * entropy + 0.2 * tf.cast(label != 0, tf.float32) * misfit)
    return total / (tf.reduce_sum(positive) + 10)
