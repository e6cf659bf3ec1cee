"""Training images for the networks, and random tiles of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host.research.defocus.anchors import Circles
from host.research.defocus.levels import Levels, above_background, compressed, mostly_dark

_VOTING_IMAGES = 9


@dataclass(frozen=True)
class Schedule:
    steps: int
    width: int = 32
    tile_px: int = 128
    seed: int = 0


@dataclass(frozen=True)
class Example:
    inputs: NDArray[np.float16]
    circles: Circles


def examples_of(labelled: Iterable[tuple[NDArray[Any], Circles]]) -> list[Example]:
    """The first images decide the contrast of all, since one that is nearly empty may mislead."""
    rest = iter(labelled)
    first = list(islice(rest, _VOTING_IMAGES))
    dark = mostly_dark(pixels for pixels, _ in first)
    return [
        Example(compressed(above_background(pixels, dark)).astype(np.float16), circles)
        for pixels, circles in chain(first, rest)
    ]


def random_tiles(
    examples: list[Example], count: int, side_px: int, rng: np.random.Generator
) -> tuple[Levels, list[Circles]]:
    """(count, side, side, 1) inputs, turned and mirrored at random, and the circles centred in each."""
    tiles, labels = np.empty((count, side_px, side_px, 1), np.float32), []
    for at, which in enumerate(rng.integers(len(examples), size=count)):
        example = examples[which]
        top, left = (rng.integers(side - side_px + 1) for side in example.inputs.shape)
        tile = example.inputs[top : top + side_px, left : left + side_px]
        circles = example.circles - [left, top, 0]
        circles = circles[(np.abs(circles[:, :2] - (side_px - 1) / 2) <= side_px / 2).all(axis=1)]
        for axis in (0, 1):
            if rng.random() < 0.5:
                tile = np.flip(tile, 1 - axis)
                circles[:, axis] = side_px - 1 - circles[:, axis]
        if rng.random() < 0.5:
            tile, circles = tile.T, circles[:, [1, 0, 2]]
        tiles[at, ..., 0] = tile
        labels.append(circles)
    return tiles, labels
