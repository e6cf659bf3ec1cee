"""MUNIT (Huang et al. 2018), small enough for a CPU: synthetic images in the style of unlabelled ones.

Each domain splits an image into content, which both share, and a style of its own. Three things differ from
the original. Style scales and shifts the features without normalising them, which would lift an empty tile's
noise into particles. A loss on outlines, which keeps the labels true, replaces that on VGG features. And the
finest grain bypasses the content and is only scaled: so small a decoder would draw it as a chequerboard.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge.console import progress
from host.research.defocus.dataset import TrainingImage, TrainingPlan, random_tiles
from host.research.defocus.preprocess import FloatImage
from host.training.fitting import make_train_step
from host.training.networks import Model
from host.training.tf_import import keras, tf

layers = keras.layers
_STYLE_SIZE = 4
_TILES_PER_STEP = 6
_IMAGE_WEIGHT, _OUTLINE_WEIGHT, _CRITIC_WEIGHT = 10.0, 3.0, 6.0
# The networks work on inputs whose background is zero and whose noise is about a half.
_GAIN, _BACKGROUND = 4.0, -0.55


@dataclass(frozen=True)
class _Domain:
    content: Model
    style: Model
    decoder: Model
    critic: Model


def fit_munit(
    synthetic: list[TrainingImage], real: list[TrainingImage], plan: TrainingPlan
) -> Callable[[FloatImage], FloatImage]:
    """A function that restyles one image's inputs, each time in another of the real domain's styles."""
    keras.utils.set_random_seed(plan.seed)
    rng, domains = np.random.default_rng(plan.seed), [_domain(plan.width) for _ in range(2)]

    def generator_loss(images: Any, styles: Any) -> Any:
        total = 0.0
        for at, (own, other) in enumerate((domains, domains[::-1])):
            content = own.content(images[at])
            translated = other.decoder([content, styles[at], images[at]])
            restored = own.decoder([content, own.style(images[at]), images[at]])
            total += _IMAGE_WEIGHT * _l1(restored, images[at])
            latent = _l1(other.content(translated), content)
            total += latent + _l1(other.style(translated), styles[at])
            total += _OUTLINE_WEIGHT * _outline_change(images[at], translated)
            total += _CRITIC_WEIGHT * _lsgan_loss(other.critic(translated), 1)
        return total

    def critic_loss(images: Any, styles: Any) -> Any:
        return sum(
            _lsgan_loss(other.critic(other.decoder([own.content(images[at]), styles[at], images[at]])), 0)
            + _lsgan_loss(other.critic(images[1 - at]), 1)
            for at, (own, other) in enumerate((domains, domains[::-1]))
        )

    def optimiser() -> Any:
        return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, plan.steps), 0.5)

    generators = [network for one in domains for network in (one.content, one.style, one.decoder)]
    critic_step = make_train_step(critic_loss, [one.critic for one in domains], optimiser())
    generator_step = make_train_step(generator_loss, generators, optimiser())
    with progress("Training MUNIT", plan.steps) as advance:
        for _ in range(plan.steps):
            tiles = [random_tiles(one, _TILES_PER_STEP, plan.tile_px, rng)[0] for one in (synthetic, real)]
            images = _GAIN * (np.stack(tiles) - _BACKGROUND)
            styles = rng.standard_normal((2, _TILES_PER_STEP, _STYLE_SIZE), np.float32)
            critic_step(images, styles)
            generator_step(images, styles)
            advance(1)

    translate = tf.function(
        lambda image, style: domains[1].decoder([domains[0].content(image), style, image]),
        autograph=False,
        reduce_retracing=True,
    )

    def restyle(inputs: FloatImage) -> FloatImage:
        even = np.pad(_GAIN * (inputs - _BACKGROUND), [(0, side % 2) for side in inputs.shape], "edge")
        styled = translate(even[None, ..., None], rng.standard_normal((1, _STYLE_SIZE), np.float32)).numpy()
        return np.asarray(styled[0, : inputs.shape[0], : inputs.shape[1], 0] / _GAIN + _BACKGROUND).clip(
            -1, 1
        )

    return restyle


def _domain(width: int) -> _Domain:
    def convolve(inputs: Any, channels: int, kernel: int = 3, stride: int = 1) -> Any:
        return layers.Conv2D(channels, kernel, stride, "same", activation="leaky_relu")(inputs)

    image, content, style = (
        keras.Input(shape) for shape in ((None, None, 1), (None, None, width), (_STYLE_SIZE,))
    )
    encoded = convolve(image, width, 4, 2)
    encoded += layers.Conv2D(width, 3, padding="same")(encoded)
    summary = layers.GlobalAveragePooling2D()(convolve(convolve(image, width, 4, 2), width, 4, 2))
    decoded, mapped = content, layers.Reshape((1, 1, -1))(layers.Dense(2 * width, "relu")(style))
    for _ in range(2):
        scale, shift = (layers.Dense(width, kernel_initializer="zeros")(mapped) for _ in range(2))
        decoded += convolve(decoded, width) * (1 + scale) + shift
    enlarge = layers.UpSampling2D(interpolation="bilinear")
    level, gain = (enlarge(layers.Conv2D(1, 3, padding="same")(decoded)) for _ in range(2))
    grain = image - enlarge(layers.AveragePooling2D(2)(image))
    # The critic works at two scales: grain and edges, then whole particles.
    fine = convolve(convolve(image, width, 4, 2), width, 4, 2)
    coarse = convolve(convolve(fine, 2 * width, 4, 2), 2 * width)
    return _Domain(
        keras.Model(image, encoded),
        keras.Model(image, layers.Dense(_STYLE_SIZE)(summary)),
        keras.Model([content, style, image], level + (1 + 0.3 * gain) * grain),
        keras.Model(image, [layers.Conv2D(1, 1)(one) for one in (fine, coarse)]),
    )


def _l1(one: Any, other: Any) -> Any:
    return tf.reduce_mean(tf.abs(one - other))


def _lsgan_loss(outputs: list[Any], target: float) -> Any:
    return sum(tf.reduce_mean((output - target) ** 2) for output in outputs) / len(outputs)


def _outline_change(before: Any, after: Any) -> Any:
    """One less the correlation of the smoothed gradients, which a change of contrast leaves alone."""

    def gradients(images: Any) -> Any:
        smooth = tf.nn.avg_pool2d(images, 3, 1, "VALID")
        both = [smooth[:, 2:, 1:-1] - smooth[:, :-2, 1:-1], smooth[:, 1:-1, 2:] - smooth[:, 1:-1, :-2]]
        return tf.math.l2_normalize(tf.concat(both, axis=-1), axis=(1, 2, 3))

    return 1 - tf.reduce_mean(tf.reduce_sum(gradients(before) * gradients(after), axis=(1, 2, 3)))
