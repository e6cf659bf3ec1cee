"""Sorting pulses into the cells of a field model, by nearest centroid."""

import numpy as np
from numpy.typing import NDArray

from edge.contracts.field_model import FieldModel
from edge.contracts.particles import UNKNOWN

# Beyond any squared distance, and like those a whole number that float64 holds exactly.
_FAR = 2.0**46


class CellFinder:
    def __init__(self, field: FieldModel, outputs: int, margin_bins: int) -> None:
        centres = np.array([cell.centre for cell in field.cells], float)
        output, margin_bin, label = np.transpose([(c.output, c.margin_bin, c.label) for c in field.cells])
        self._axes, self._centres = np.array(field.axes, float).T, -2 * centres.T
        # A margin bin with no cells borrows those of the nearest, and an output with none those of `unknown`.
        wanted = np.arange(outputs)
        wanted[~np.isin(wanted, output)] = outputs - 1
        apart = margin_bins * (wanted[:, None, None] != output) + np.abs(
            np.arange(margin_bins)[:, None] - margin_bin
        )
        self._offsets = (centres**2).sum(axis=1) + _FAR * (apart > apart.min(axis=2, keepdims=True))
        self.labels = np.where(label == outputs - 1, UNKNOWN, label).astype(np.int16)

    def find(
        self, features: NDArray[np.int8], output: NDArray[np.int16], margin_bin: NDArray[np.uint8]
    ) -> NDArray[np.uint8]:
        """`features` are summary codes and then logits. The last output may be given as -1."""
        distances = features @ self._axes @ self._centres + self._offsets[output, margin_bin]
        return np.asarray(distances.argmin(axis=1), np.uint8)
