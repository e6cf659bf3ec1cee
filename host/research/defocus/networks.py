"""RetinaNet and Faster R-CNN on one small backbone.

Particle images are small and crowd each other whatever their size, so the feature pyramid is merged down to
its finest level and all the anchors sit there.
"""

from typing import Any

import numpy as np

from host.research.defocus.anchors import ANCHOR_OUTPUTS, OUTPUT_LIMIT, REGION_POINTS
from host.training.networks import Model
from host.training.tf_import import keras, tf

layers = keras.layers
REGION_CHANNELS = 16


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
    """Faster R-CNN's second stage: a logit and three corrections for each region."""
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
