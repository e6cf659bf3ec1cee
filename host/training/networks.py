"""The networks. Each takes `shape` and `summary`, scaled to -1..1, and gives logits."""

import math
from dataclasses import dataclass
from typing import Any

from edge.contracts.manifest import feature_count
from host.training.batches import choose_recipe
from host.training.dataset import Dataset
from host.training.tf_import import keras

layers = keras.layers
Model = Any
Tensor = Any

# How many times as long as the others a network trains.
PATIENCE = {"wide": 2}


@dataclass(frozen=True)
class Dimensions:
    bins: int
    channels: int
    classes: int
    # Whether there are pulses enough for more depth to do more good than harm.
    ample: bool = False

    @classmethod
    def of(cls, dataset: Dataset, bins: int) -> "Dimensions":
        folder, is_ample = dataset.folder, choose_recipe(dataset.split.train.label).ample
        return cls(bins, len(folder.instrument.channels), len(folder.classes), is_ample)


def macs_of(model: Model) -> int:
    weighted = (layer for layer in model.layers if hasattr(layer, "kernel"))
    return sum(math.prod((*layer.kernel.shape, *layer.output.shape[1:-1])) for layer in weighted)


def input_tensors(bins: int, channels: int) -> list[Tensor]:
    return [
        keras.Input((1, bins, channels), name="shape"),
        keras.Input((feature_count(channels),), name="summary"),
    ]


def compact(size: Dimensions, filters: int = 16, widths: tuple[int, ...] = ()) -> Model:
    """Filters over eight stretches of the pulse, then two or three small dense layers."""
    shape, summary = input_tensors(size.bins, size.channels)
    patch = math.gcd(size.bins, max(1, size.bins // 8))
    # A strided convolution, written as a reshape and a 1 x 1 one because XNNPACK runs that faster.
    patches = layers.Reshape((1, size.bins // patch, patch * size.channels), name="patches")(shape)
    features = _convolve(patches, filters, 1, "conv")
    widths = widths or ((64, 64, 48) if size.ample else (64, 48))
    return _head([shape, summary], features, size.classes, [max(n, size.classes) for n in widths])


def wide(size: Dimensions) -> Model:
    return compact(size, 32, (192, 128, 96))


def lenet(size: Dimensions) -> Model:
    """LeNet-5's own sizes, with its tanh and average pooling in the convolutional part."""
    shape, summary = input_tensors(size.bins, size.channels)
    x = shape
    for block, filters in enumerate((6, 16), start=1):
        x = layers.Conv2D(filters, (1, 5), padding="same", activation="tanh", name=f"conv{block}")(x)
        x = layers.AveragePooling2D((1, 2), name=f"pool{block}")(x)
    return _head([shape, summary], x, size.classes, [120, 84])


def alexnet(size: Dimensions) -> Model:
    """AlexNet with a quarter of its filters. Batch normalisation stands for its local response one."""
    shape, summary = input_tensors(size.bins, size.channels)
    x = _overlapping_pool(_convolve(shape, 24, 11, "conv1", stride=2), "pool1")
    x = _overlapping_pool(_convolve(x, 64, 5, "conv2"), "pool2")
    for number, filters in enumerate((96, 96, 64), start=3):
        x = _convolve(x, filters, 3, f"conv{number}")
    return _head([shape, summary], _overlapping_pool(x, "pool5"), size.classes, [128, 128])


def vgg(size: Dimensions) -> Model:
    """The aerosol paper's network, with the summary joining at its dense layer. The paper has 64 bins."""
    shape, summary = input_tensors(size.bins, size.channels)
    x = shape
    for block, filters in enumerate((32, 64), start=1):
        x = _convolve(x, filters, 3, f"conv{block}a")
        x = _convolve(x, filters, 3, f"conv{block}b")
        x = layers.MaxPool2D((1, 2), name=f"pool{block}")(x)
    return _head([shape, summary], x, size.classes, [64])


def inception(size: Dimensions) -> Model:
    """GoogLeNet's stem and two of its modules, each of which looks at the pulse on four scales at once."""
    shape, summary = input_tensors(size.bins, size.channels)
    x = _convolve(shape, 32, 7, "stem", stride=2)
    for block, unit in enumerate((8, 12), start=1):
        name = f"module{block}"
        x = _overlapping_pool(x, f"pool{block}")
        pooled = layers.MaxPool2D((1, 3), strides=1, padding="same", name=f"{name}_pool")(x)
        branches = [
            _convolve(x, 2 * unit, 1, f"{name}_1"),
            _convolve(_convolve(x, 3 * unit, 1, f"{name}_3_reduce"), 4 * unit, 3, f"{name}_3"),
            _convolve(_convolve(x, unit, 1, f"{name}_5_reduce"), unit, 5, f"{name}_5"),
            _convolve(pooled, unit, 1, f"{name}_pool_project"),
        ]
        x = layers.Concatenate(name=name)(branches)
    return _head([shape, summary], _average_over_time(x), size.classes, [64])


def resnet(size: Dimensions) -> Model:
    """A stem and three residual blocks. A block that halves the length projects its shortcut to match."""
    shape, summary = input_tensors(size.bins, size.channels)
    x = _convolve(shape, 16, 7, "stem", stride=2)
    for block, (filters, stride) in enumerate(((16, 1), (32, 2), (64, 2)), start=1):
        name = f"block{block}"
        residual = _filter(_convolve(x, filters, 3, f"{name}a", stride), filters, 3, f"{name}b")
        shortcut = x if stride == 1 else _filter(x, filters, 1, f"{name}_shortcut", stride)
        x = layers.ReLU(name=f"{name}_relu")(layers.Add(name=name)([shortcut, residual]))
    return _head([shape, summary], _average_over_time(x), size.classes, [64])


def _convolve(x: Tensor, filters: int, kernel: int, name: str, stride: int = 1) -> Tensor:
    return layers.ReLU(name=f"{name}_relu")(_filter(x, filters, kernel, name, stride))


def _filter(x: Tensor, filters: int, kernel: int, name: str, stride: int = 1) -> Tensor:
    return _normalise(layers.Conv2D(filters, (1, kernel), (1, stride), "same", name=name)(x), name)


def _dense(x: Tensor, width: int, name: str) -> Tensor:
    return _normalise(layers.Dense(width, name=name)(x), name)


def _normalise(x: Tensor, name: str) -> Tensor:
    """The converter folds this into the layer before it, so it costs the node nothing."""
    return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)


def _overlapping_pool(x: Tensor, name: str) -> Tensor:
    return layers.MaxPool2D((1, 3), (1, 2), "same", name=name)(x)


def _average_over_time(x: Tensor) -> Tensor:
    return layers.AveragePooling2D((1, x.shape[2]), name="average")(x)


def _head(inputs: list[Tensor], features: Tensor, classes: int, widths: list[int]) -> Model:
    """A sum of two dense layers equals one over both inputs, and in int8 lets each keep its own scale."""
    flat = layers.Reshape((features.shape[2] * features.shape[3],), name="flat")(features)
    terms = [_dense(flat, widths[0], "dense_shape"), _dense(inputs[1], widths[0], "dense_summary")]
    x = layers.ReLU(name="join_relu")(layers.Add(name="join")(terms))
    for number, width in enumerate(widths[1:], start=2):
        x = layers.ReLU(name=f"dense{number}_relu")(_dense(x, width, f"dense{number}"))
    return keras.Model(inputs, layers.Dense(classes, name="logits")(x), name="pulse_classifier")
