"""Anchor encoding and non-maximum suppression for circles: a score and three offsets for each anchor."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

# A row of x, y and diameter in pixels for each particle. Detections have a fourth column, the score.
Circles = NDArray[np.float64]

STRIDE_PX = 4
ANCHORS_PX = np.array([5.0, 11.0, 22.0, 44.0])
ANCHOR_OUTPUTS = 4 * len(ANCHORS_PX)
# Logits, shifts in pixels and scaled log diameters share one int8 tensor, so they share this range.
OUTPUT_LIMIT = 8.0
_LOG_DIAMETER_GAIN = 8.0
_ANCHOR_REACH = np.log(1.6)
IGNORED = -1.0
# The second stage looks at a square of this many points, which reaches a little beyond the circle.
REGION_POINTS = 5


def encode_offsets(start: Circles, circles: Circles) -> Circles:
    growth = _LOG_DIAMETER_GAIN * np.log(circles[..., 2:3] / start[..., 2:3])
    return np.concatenate([circles[..., :2] - start[..., :2], growth], axis=-1)


def apply_offsets(start: Circles, outputs: NDArray[Any]) -> Circles:
    """Detections from rows of a logit and three offsets."""
    diameter = start[:, 2] * np.exp(outputs[:, 3] / _LOG_DIAMETER_GAIN)
    return np.column_stack([start[:, :2] + outputs[:, 1:3], diameter, 1 / (1 + np.exp(-outputs[:, 0]))])


def targets(circles: Circles, side_px: int) -> NDArray[np.float32]:
    """(rows, columns, anchors, 4): 1, 0 or IGNORED, then the offsets.

    Anchors are assigned by distance between centres. By overlap, as is usual, one anchor would suit both of
    two particles that cover each other.
    """
    cells = side_px // STRIDE_PX
    corner = np.floor((circles[:, :2] - (STRIDE_PX - 1) / 2) / STRIDE_PX).astype(int)
    fits = np.abs(np.log(circles[:, 2:].clip(ANCHORS_PX[0], ANCHORS_PX[-1]) / ANCHORS_PX)) < _ANCHOR_REACH
    which, anchor, down, right = np.nonzero(fits[:, :, None, None] & np.ones((2, 2), bool))
    row, column = corner[which, 1] + down, corner[which, 0] + right
    target = encode_offsets(_anchors(row, column, anchor), circles[which])
    distance = np.hypot(target[:, 0], target[:, 1])
    label = np.where(distance < 3 + circles[which, 2] / 40, 1, IGNORED)
    # The nearest particle is written last, and keeps the anchor.
    order = np.argsort(-distance)
    order = order[((row >= 0) & (row < cells) & (column >= 0) & (column < cells))[order]]
    grid = np.zeros((cells, cells, len(ANCHORS_PX), 4), np.float32)
    grid[row[order], column[order], anchor[order]] = np.column_stack([label, target])[order]
    return grid


def decode(outputs: NDArray[np.float32], least_score: float) -> Circles:
    """Every anchor of one image's (rows, columns, channels) that scores enough."""
    grid = outputs.reshape(*outputs.shape[:2], len(ANCHORS_PX), 4)
    row, column, anchor = np.nonzero(grid[..., 0] > np.log(least_score / (1 - least_score)))
    return apply_offsets(_anchors(row, column, anchor), grid[row, column, anchor])


def rotate_outputs(outputs: NDArray[np.float32]) -> NDArray[np.float32]:
    """The outputs for the same image upside down, in which every shift points the other way."""
    return np.asarray(outputs[::-1, ::-1] * np.tile(np.array([1, -1, -1, 1], np.float32), len(ANCHORS_PX)))


def best_first(found: Circles) -> Circles:
    return np.asarray(found[np.argsort(-found[:, 3], kind="stable")])


def suppress_duplicates(found: Circles, share: float = 0.12, min_px: float = 2.5) -> Circles:
    """Non-maximum suppression. Circles whose outlines nearly coincide become their weighted mean."""
    found = best_first(found)
    outlines = found[:, :3] * [1, 1, 0.5]
    near = KDTree(outlines).query_ball_point(outlines, np.maximum(min_px, share * found[:, 2]))
    leader = np.full(len(found), -1)
    for at, others in enumerate(near):
        if leader[at] < 0:
            leader[[other for other in others if leader[other] < 0]] = at
    kept, weight = np.unique(leader), found[:, 3] ** 2
    sums = np.column_stack([np.bincount(leader, weight * values)[kept] for values in found[:, :3].T])
    return np.column_stack([sums / np.bincount(leader, weight)[kept, None], found[kept, 3]])


def region_points(circles: Circles) -> NDArray[np.float64]:
    """(circles, points, points, 2): where RoIAlign samples the feature map, as its rows and columns."""
    steps = np.linspace(-0.5, 0.5, REGION_POINTS)
    square = np.stack(np.meshgrid(steps, steps, indexing="ij"), axis=-1)
    points = circles[:, None, None, 1::-1] + square * (circles[:, None, None, 2:3] + STRIDE_PX)
    return np.asarray((points - (STRIDE_PX - 1) / 2) / STRIDE_PX)


def _anchors(row: NDArray[np.intp], column: NDArray[np.intp], anchor: NDArray[np.intp]) -> Circles:
    centres = STRIDE_PX * np.column_stack([column, row]) + (STRIDE_PX - 1) / 2
    return np.column_stack([centres, ANCHORS_PX[anchor]])
