"""A network that learns fine shape from few pulses: fixed random kernels, and ridge regression on top.

As in MiniRocket (Dempster, Schmidt and Webb, 2021), a feature is the share of a pulse in which a dilated
kernel's response exceeds a threshold. Here a steep ramp stands for the threshold, so that convolution, ReLU6
and average pooling compute it in int8. It is pooled over the whole frame and over each third.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.manifest import INPUT_CODES_PER_UNIT, Encoding
from host.training.encoding import Inputs, float_inputs
from host.training.metrics import balanced_weights
from host.training.networks import Dimensions, Model, Tensor, input_tensors, layers
from host.training.pulses import PulseSet
from host.training.tf_import import keras

Array = NDArray[np.float64]

KERNELS, _TAPS, _STRETCHES = 2048, 9, 3
# The shares of kernels that respond to a pulse's level, are blind to that, and are blind to its slope too.
_ORDERS = (1 / 7, 3 / 7, 3 / 7)
_MOST_CHANNELS = 9
_SUMMARY_FEATURES = 512
# How long a ramp is, in standard deviations of its response. Shape wants steps, and the summary smoothness.
_SHAPE_RAMP, _SUMMARY_RAMP = 0.1, 2.0
# Of the largest integer weight. A shorter ramp would need a multiplier that int8 runtimes refuse.
_LEAST_RAMP = 0.25
_TOP = 6.0
_EXAMPLES, _PULSES_AT_ONCE = 128, 64
# Leave-one-out error chooses the summary's share of the variance and the penalty, on so many pulses.
_SUMMARY_SHARES, _PENALTIES, _TUNING_PULSES = (0.01, 0.1, 0.4, 0.8), np.geomspace(1e-3, 10, 9), 1000
# The pulse's class is 1 and the others 0, which is about this many log-odds.
_LOG_ODDS = 8.0


def scales(bins: int) -> list[tuple[int, int]]:
    """Two to the octave: how many bins are averaged, and the dilation over those averages."""
    every = [(1, 1), *((2**octave, dilation) for octave in range(bins.bit_length()) for dilation in (2, 3))]
    return [(pool, dilation) for pool, dilation in every if pool * dilation * (_TAPS - 1) < max(bins, _TAPS)]


def kernel_macs(size: Dimensions) -> int:
    places = [math.ceil(size.bins / pool) for pool, _ in scales(size.bins)]
    readout = (KERNELS * (1 + _STRETCHES) + _SUMMARY_FEATURES) * size.classes
    return KERNELS // len(places) * sum(places) * _TAPS * size.channels + readout


class KernelFeatures:
    """The fixed part. Each threshold is the response of a random pulse at a random place."""

    def __init__(self, pulses: PulseSet, encoding: Encoding, rng: np.random.Generator) -> None:
        self._encoding = encoding
        drawn = pulses[rng.choice(len(pulses), _EXAMPLES, p=balanced_weights(pulses.label))]
        shapes, summaries = float_inputs(drawn.shape, drawn.summary, encoding)
        _, bins, channels = pulses.shape.shape
        shape, summary = inputs = input_tensors(bins, channels)
        count, pools = KERNELS // len(scales(bins)), {1: (shape, shapes)}
        wholes, stretches = [], []
        for pool, dilation in scales(bins):
            name = f"scale{pool * dilation}"
            if pool not in pools:
                average = layers.AveragePooling2D((1, pool), padding="same", name=f"{name}_average")
                pools[pool] = average(shape), average(shapes)
            layer = layers.Conv2D(count, (1, _TAPS), padding="same", dilation_rate=(1, dilation), name=name)
            above = _ramps(layer, _kernels(count, channels, rng), *pools[pool], _SHAPE_RAMP, rng)
            parts = _pooled(above, _STRETCHES, f"{name}_stretches")
            stretches.append(layers.Flatten(name=f"{name}_flat")(parts))
            wholes.append(layers.Flatten(name=f"{name}_whole_flat")(_pooled(parts, 1, f"{name}_whole")))
        size = summaries.shape[1]
        mixtures = rng.normal(size=(size, _SUMMARY_FEATURES)) * _subsets(size, size, _SUMMARY_FEATURES, rng)
        mixtures /= np.maximum(summaries.std(axis=0), 0.02)[:, None]
        layer = layers.Dense(_SUMMARY_FEATURES, name="dense_summary")
        groups = [
            wholes,
            stretches,
            [_ramps(layer, _whole(mixtures), summary, summaries, _SUMMARY_RAMP, rng)],
        ]
        # Each feature's group: 0 for the whole frame, 1 for a stretch and 2 for the summary.
        self.groups = np.repeat([0, 1, 2], [sum(each.shape[1] for each in group) for group in groups])
        joined = layers.Concatenate(name="features")([each for group in groups for each in group])
        self.model = keras.Model(inputs, joined)

    def __call__(self, pulses: PulseSet) -> NDArray[np.float32]:
        inputs: Inputs = float_inputs(pulses.shape, pulses.summary, self._encoding)
        starts = range(0, len(pulses), _PULSES_AT_ONCE)
        parts = [self.model([values[at : at + _PULSES_AT_ONCE] for values in inputs]) for at in starts]
        return np.concatenate([np.empty((0, len(self.groups)), np.float32), *parts])


def _kernels(count: int, channels: int, rng: np.random.Generator) -> Array:
    """Whole numbers, so that those that add up to zero still do in int8."""
    orders = rng.choice(len(_ORDERS), count, p=_ORDERS)
    kernels = rng.normal(size=(_TAPS, channels, count))
    for order in (1, 2):
        taps = kernels[order - 1 :, :, orders == order]
        taps -= taps.mean(axis=0)
        kernels[..., orders == order] = np.diff(taps, axis=0, prepend=0, append=0) if order == 2 else taps
    kernels *= _subsets(channels, min(channels, _MOST_CHANNELS), count, rng)
    # Rounding the running sums leaves their last one at zero.
    sums = np.round(np.cumsum(kernels * (126 / np.abs(kernels).max(axis=(0, 1))), axis=0))
    kernels = np.diff(sums, axis=0, prepend=0)
    # The converter makes a kernel's largest weight 127. What that adds comes off the weight opposite.
    for kernel in np.moveaxis(kernels, 2, 0):
        tap, channel = np.unravel_index(np.abs(kernel).argmax(), kernel.shape)
        sign = np.sign(kernel[tap, channel])
        short, others = 127 * sign - kernel[tap, channel], np.abs(kernel[:, channel]).argmin()
        kernel[[tap, others], channel] += [short, -short]
    return kernels[None]


def _subsets(size: int, most: int, count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """A column for each of `count`, which picks up to `most` of `size`, and more often few."""
    picked = np.floor((most + 1) ** rng.random(count))
    return np.asarray(rng.random((size, count)).argsort(axis=0) < picked)


def _whole(weights: Array) -> Array:
    return np.asarray(np.round(weights * (127 / np.abs(weights).max(axis=0))))


def _ramps(
    layer: Model, weights: Array, source: Tensor, examples: Tensor, ramp: float, rng: np.random.Generator
) -> Tensor:
    """Give `layer` these weights, so scaled that each output rises from 0 to _TOP about its threshold."""
    output, count = layer(source), weights.shape[-1]
    layer.set_weights([weights, np.zeros(count)])
    responses = np.reshape(layer(examples), (-1, count))
    thresholds = responses[rng.integers(len(responses), size=count), np.arange(count)]
    gains = _TOP / np.maximum(ramp * responses.std(axis=0), _LEAST_RAMP * 127 / INPUT_CODES_PER_UNIT)
    layer.set_weights([weights * gains, _TOP / 2 - thresholds * gains])
    return layers.ReLU(_TOP, name=f"{layer.name}_ramp")(output)


def _pooled(x: Tensor, parts: int, name: str) -> Tensor:
    return layers.AveragePooling2D((1, math.ceil(x.shape[2] / parts)), padding="same", name=name)(x)


class Readout(NamedTuple):
    weights: Array
    bias: Array
    # For each row, the logits from the rows of the other folds alone.
    held_out: Array

    def logits(self, features: NDArray[np.float32]) -> Array:
        return features @ self.weights + self.bias

    def calibrated(self, scale: float, bias: Array) -> "Readout":
        return Readout(scale * self.weights, scale * self.bias + bias, scale * self.held_out + bias)


def fit_readout(
    features: NDArray[np.float32],
    groups: NDArray[np.intp],
    labels: NDArray[np.int16],
    folds: NDArray[np.intp],
    own: int,
) -> Readout:
    """Class-balanced ridge regression in its dual form, in which leaving a fold out has a closed form too.

    The rows after the first `own` are other views of pulses, and have their folds.
    """
    centre, spread = features[:own].mean(axis=0), features[:own].std(axis=0)
    scaling = np.zeros(len(groups), np.float32)
    for group in range(3):
        # A feature that hardly varies is mostly rounding.
        member = groups == group
        scaling[member] = 1 / (spread[member] + 0.05 * spread[member].mean() + 1e-3)
        scaling[member] /= np.linalg.norm((spread * scaling)[member]) or 1
    standard = (features - centre) * scaling
    targets = np.eye(labels.max() + 1)[labels] - 1 / (labels.max() + 1)
    rows = np.arange(0, own, math.ceil(own / _TUNING_PULSES))
    share, penalty = _tune(standard[rows], groups == 2, targets[rows], labels[rows])
    emphasis = np.sqrt(np.where(groups == 2, share, (1 - share) / 2), dtype=np.float32)
    standard *= emphasis
    # The constant is the intercept's.
    inverse = np.linalg.inv(standard @ standard.T + 1 + np.diag(penalty / _row_weights(labels)))
    dual, held_out = inverse @ targets, np.empty_like(targets)
    for fold in np.unique(folds):
        left = folds == fold
        held_out[left] = targets[left] - np.linalg.solve(inverse[np.ix_(left, left)], dual[left])
    weights = (scaling * emphasis)[:, None] * (standard.T @ dual.astype(np.float32))
    # Rounded here, so that the bias can make up for what rounding does to the features' means.
    weights = _whole(weights + 1e-30) * (np.abs(weights).max(axis=0) / 127)
    return Readout(weights, dual.sum(axis=0) - centre @ weights, held_out).calibrated(_LOG_ODDS, np.zeros(1))


def _row_weights(labels: NDArray[np.int16]) -> Array:
    return balanced_weights(labels) * len(labels)


def _tune(
    standard: NDArray[np.float32], is_summary: NDArray[np.bool_], targets: Array, labels: NDArray[np.int16]
) -> tuple[float, float]:
    of_summary, of_shape = (part @ part.T for part in (standard[:, is_summary], standard[:, ~is_summary]))
    root, errors = np.sqrt(_row_weights(labels))[:, None], {}
    for share in _SUMMARY_SHARES:
        values, vectors = np.linalg.eigh(
            root * (share * of_summary + (1 - share) / 2 * of_shape + 1) * root.T
        )
        projected = vectors.T @ (root * targets)
        for penalty in _PENALTIES.tolist():
            shrunk = vectors / (values + penalty)
            residuals = shrunk @ projected / (shrunk * vectors).sum(axis=1, keepdims=True)
            errors[share, penalty] = np.square(residuals).sum()
    return min(errors, key=errors.__getitem__)


def kernel_network(features: KernelFeatures, readout: Readout) -> Model:
    """The converter would give the logits only the range of the training pulses', which fit too well.

    So two more outputs, which are then cut off, stay at the extremes of the held-out logits.
    """
    classes = len(readout.bias)
    anchors = np.zeros((len(features.groups), 2))
    anchors[0] = np.abs(readout.weights).max()
    margin = 0.1 * np.ptp(readout.held_out)
    extremes = readout.held_out.min() - margin, readout.held_out.max() + margin
    dense = layers.Dense(classes + 2, name="readout")
    x = layers.Reshape((classes + 2, 1), name="column")(dense(features.model.output))
    dense.set_weights([np.c_[readout.weights, anchors], np.r_[readout.bias, extremes]])
    logits = layers.Flatten(name="logits")(layers.Cropping1D((0, 2), name="classes")(x))
    return keras.Model(features.model.inputs, logits, name="pulse_classifier")
