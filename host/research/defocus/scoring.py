"""Detections against the truth: precision, recall, and misses and diameter errors by overlap."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from host.research.defocus.anchors import Circles

# Intersection over union. The first bin holds the particles that touch no other.
OVERLAP_EDGES = (0.0, 1e-9, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1.0)


@dataclass(frozen=True)
class Outcome:
    """One detector on a set of images."""

    scores: NDArray[np.float64]  # Of every detection, falling.
    correct: NDArray[np.bool_]
    # For each true particle: its overlap, the score that found it (else 0), and the errors of that circle.
    overlap: NDArray[np.float64]
    found_at: NDArray[np.float64]
    errors_px: NDArray[np.float64]

    def curve(self) -> tuple[NDArray[np.float64], ...]:
        """Threshold, precision and recall at each distinct score."""
        last = np.flatnonzero(np.diff(self.scores, append=-1))
        hits = np.cumsum(self.correct)[last]
        return self.scores[last], hits / (last + 1), hits / max(len(self.overlap), 1)

    def average_precision(self) -> float:
        _, precision, recall = self.curve()
        return float(precision @ np.diff(recall, prepend=0))

    def best_threshold(self) -> float:
        """That of the highest F1 score."""
        threshold, precision, recall = self.curve()
        f1 = precision * recall / (precision + recall).clip(1e-9)
        return float(threshold[f1.argmax()]) if len(f1) else 0.5

    def threshold_for(self, least_precision: float) -> float:
        """The lowest that is as precise. If none is, one that passes nothing."""
        threshold, precision, _ = self.curve()
        return float(threshold[precision >= least_precision].min(initial=2))

    def summary(self, threshold: float) -> dict[str, Any]:
        found = self.found_at >= threshold
        position, diameter = np.hypot(*self.errors_px[:, :2].T), self.errors_px[:, 2]
        bins = [(self.overlap >= low) & (self.overlap < high) for low, high in pairwise(OVERLAP_EDGES)]
        return {
            "average_precision": self.average_precision(),
            "precision": _mean(self.correct[self.scores >= threshold]),
            "recall": _mean(found),
            "overlapping_miss_rate": _mean(~found[self.overlap > 0]),
            "position_error_px": _rms(position[found]),
            "diameter_error_px": _rms(diameter[found]),
            "by_overlap": [
                {
                    "overlap": _mean(self.overlap[among]),
                    "particles": int(among.sum()),
                    "miss_rate": _mean(~found[among]),
                    "diameter_error_px": _rms(diameter[among & found]),
                }
                for among in bins
                if among.any()
            ],
        }


def score(images: Iterable[tuple[Circles, Circles]]) -> Outcome:
    """From the detections and the truth of each image."""
    detections, particles = [], []
    for found, truth in images:
        finder = match(found, truth)
        detections.append(np.column_stack([found[:, 3], np.isin(np.arange(len(found)), finder)]))
        chosen = np.vstack([found, np.zeros(4)])[finder]
        particles.append(np.column_stack([overlaps(truth), chosen[:, 3], chosen[:, :3] - truth]))
    ranked, known = np.concatenate(detections), np.concatenate(particles)
    ranked = ranked[np.argsort(-ranked[:, 0], kind="stable")]
    return Outcome(ranked[:, 0], ranked[:, 1] > 0, known[:, 0], known[:, 1], known[:, 2:])


def misfits(found: Circles, truth: Circles) -> NDArray[np.float64]:
    """(found, true), under 1 where centre and radius both lie within 15% of the diameter, or 2 px."""
    apart = np.maximum(cdist(found[:, :2], truth[:, :2]), np.abs(found[:, 2:3] - truth[:, 2]) / 2)
    return np.asarray(apart / np.maximum(2, 0.15 * truth[:, 2]))


def match(found: Circles, truth: Circles) -> NDArray[np.intp]:
    """For each true particle, the detection that found it, or -1. Higher scores choose first."""
    misfit, finder = misfits(found, truth), np.full(len(truth), -1)
    for at in np.argsort(-found[:, 3], kind="stable"):
        if misfit[at].min(initial=1) < 1:
            nearest = misfit[at].argmin()
            finder[nearest], misfit[:, nearest] = at, np.inf
    return finder


def overlaps(circles: Circles) -> NDArray[np.float64]:
    """Each circle's largest intersection over union with another."""
    apart = cdist(circles[:, :2], circles[:, :2]).clip(1e-9)
    np.fill_diagonal(apart, 1e9)
    radius = circles[:, 2:3] / 2
    # Half the angle of each circle's arc inside the other.
    angle = np.arccos(((apart**2 + radius**2 - radius.T**2) / (2 * apart * radius)).clip(-1, 1))
    segment = radius**2 * (angle - np.sin(2 * angle) / 2)
    shared = segment + segment.T
    return np.asarray((shared / (np.pi * (radius**2 + radius.T**2) - shared)).max(axis=1, initial=0))


def _mean(values: NDArray[Any]) -> float | None:
    return float(values.mean()) if len(values) else None


def _rms(values: NDArray[Any]) -> float | None:
    return float(np.sqrt(np.mean(values**2))) if len(values) else None
