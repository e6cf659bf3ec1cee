"""Background subtraction by morphological opening, and scaling by the noise.

Whatever the camera, every detector then sees bright particles, in standard deviations of the noise.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

FloatImage = NDArray[np.float32]

_BLOCK_PX = 8
# Wider than the largest particle image, which an opening of this size therefore removes.
_BACKGROUND_BLOCKS = 11
# An image with no noise is given this much, as a share of its bright parts.
_MIN_NOISE = 1 / 500
_ROUNDING_COUNTS = 0.3
_MASKED_SHARE = 0.2
# Noise power between neighbours over that two pixels apart: 1 if white, and a third behind a colour mosaic.
_MIN_FINE_SHARE = 0.3


def normalise(pixels: NDArray[Any], dark: bool | None = None) -> FloatImage:
    """`dark` particles are inverted; the image decides unless the caller does. A blank image gives zeros."""
    rows, columns = pixels.shape
    image = _whole_blocks(pixels)
    means, noise = block_means(image), _noise(image)
    if _is_dark(image, means) if dark is None else dark:
        image, means = -image, -means
    floor = ndimage.uniform_filter(ndimage.grey_opening(means, _BACKGROUND_BLOCKS), 5)
    image -= _upsample(floor)
    noise = max(noise, _MIN_NOISE * float(np.quantile(image[::2, ::2], 0.999)))
    if pixels.dtype.kind == "u":
        noise = max(noise, _ROUNDING_COUNTS)
    return image[:rows, :columns] / np.float32(noise or float(image.max()) * _MIN_NOISE or 1)


def mostly_dark(images: Iterable[NDArray[Any]]) -> bool:
    """Whether most of these images show particles that are darker than their background."""
    votes = [_is_dark(image, block_means(image)) for image in map(_whole_blocks, images)]
    return 2 * sum(votes) > len(votes)


def compress(signal: FloatImage) -> FloatImage:
    """The networks' input, from -1 to 1: linear in the noise, and logarithmic for three decades above it."""
    return np.asarray(np.clip((np.arcsinh(signal / 2) - 2.5) / 4.5, -1, 1), np.float32)


def expand(inputs: FloatImage) -> FloatImage:
    return np.asarray(2 * np.sinh(4.5 * inputs + 2.5), np.float32)


def block_means(image: NDArray[Any], side_px: int = _BLOCK_PX) -> FloatImage:
    strips = image.reshape(-1, side_px, image.shape[1]).mean(axis=1, dtype=np.float32)
    return np.asarray(strips.reshape(len(strips), -1, side_px).mean(axis=2))


def _whole_blocks(pixels: NDArray[Any]) -> FloatImage:
    image = np.pad(pixels.astype(np.float32), [(0, -side % _BLOCK_PX) for side in pixels.shape], "symmetric")
    return np.asarray(image - image[0, 0])


def _noise(image: FloatImage) -> float:
    """From second differences two pixels apart: unaffected by slopes, and hardly by a sensor's smoothing."""
    rough = _second_differences(image, 2)
    power, finest = block_means(rough**2), block_means(_second_differences(image, 1) ** 2)
    if (power == 0).mean() > _MASKED_SHARE:
        # Part of the frame is masked, or none of it has noise. Unlike noise, outlines go on in the next rows.
        grainy = np.abs(block_means(rough * np.roll(rough, 2, axis=0))) < 0.2 * power
        grainy &= block_means((rough != 0).astype(np.float32)) > 0.75
        if grainy.sum() > 0.4 * np.count_nonzero(power):
            power, finest = power[grainy], finest[grainy]
    # Noise that was blurred, as by resizing or denoising, has lumps that would pass for particles.
    # Outlines are smooth too, so only the very quietest blocks are used.
    coarse, fine = (float(np.quantile(one, 0.02)) for one in (power, finest))
    lumpiness = np.clip(_MIN_FINE_SHARE * coarse / fine, 1, 2.3) ** 3 if fine else 1
    return float(max(np.sqrt(np.quantile(power, 0.25) / 5), lumpiness * np.sqrt(coarse / 5)))


def _second_differences(image: FloatImage, apart_px: int) -> FloatImage:
    return np.asarray(np.roll(image, apart_px, axis=1) + np.roll(image, -apart_px, axis=1) - 2 * image)


def _is_dark(image: FloatImage, means: FloatImage) -> bool:
    """Particles are the minority, so they skew the image's departures from its local median."""
    median = ndimage.median_filter(means[::2, ::2], 7, mode="nearest")
    typical = median.repeat(2, axis=0).repeat(2, axis=1)[: means.shape[0], : means.shape[1]]
    departure = image - _upsample(typical)
    return bool((departure * np.abs(departure)).sum(dtype=np.float64) < 0)


def _upsample(image: FloatImage) -> FloatImage:
    """Bilinear interpolation from blocks to pixels."""
    for _ in range(2):
        image = ndimage.uniform_filter1d(image.repeat(_BLOCK_PX, axis=0), _BLOCK_PX, axis=0).T
    return image
