"""Detections against the truth, after Dreisbach et al. (ISPIV 2021).

Gives precision against recall, and miss rate and diameter error against overlap.
"""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from edge.console import progress
from host.research import figures
from host.research.defocus.anchors import Circles
from host.research.defocus.dataset import ImageDataset, LabelledImage
from host.research.defocus.detector import Detector
from host.web import charts, markup

# Intersection over union. The first bin holds the particles that touch no other.
OVERLAP_EDGES = (0.0, 1e-9, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1.0)

# Curves are followed down to these scores, below which nearly every detection is false.
CURVE_FLOOR = {"retinanet": 0.1, "faster-rcnn": 0.05, "hough": 0.18}
_COLUMNS = {
    "average_precision": ("average precision", ".3f"),
    "precision": ("precision", ".1%"),
    "recall": ("recall", ".1%"),
    "overlapping_miss_rate": ("overlapping missed", ".1%"),
    "position_error_px": ("position RMS px", ".2f"),
    "diameter_error_px": ("diameter RMS px", ".2f"),
}


class OverlapBin(TypedDict):
    overlap: float | None
    particles: int
    miss_rate: float | None
    diameter_error_px: float | None


class DetectionSummary(TypedDict):
    """At one threshold. A figure is None where there is nothing to average."""

    average_precision: float
    precision: float | None
    recall: float | None
    overlapping_miss_rate: float | None
    position_error_px: float | None
    diameter_error_px: float | None
    by_overlap: list[OverlapBin]


@dataclass(frozen=True)
class DetectionScore:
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

    def threshold_for(self, min_precision: float) -> float:
        """The lowest that is as precise. If none is, one that passes nothing."""
        threshold, precision, _ = self.curve()
        return float(threshold[precision >= min_precision].min(initial=2))

    def summary(self, threshold: float) -> DetectionSummary:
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


def score_detections(images: Iterable[tuple[Circles, Circles]]) -> DetectionScore:
    """From the detections and the truth of each image."""
    detections, particles = [], []
    for found, truth in images:
        matched = match(found, truth)
        detections.append(np.column_stack([found[:, 3], np.isin(np.arange(len(found)), matched)]))
        chosen = np.vstack([found, np.zeros(4)])[matched]
        particles.append(np.column_stack([overlaps(truth), chosen[:, 3], chosen[:, :3] - truth]))
    ranked, known = np.concatenate(detections), np.concatenate(particles)
    ranked = ranked[np.argsort(-ranked[:, 0], kind="stable")]
    return DetectionScore(ranked[:, 0], ranked[:, 1] > 0, known[:, 0], known[:, 1], known[:, 2:])


def match_distances(found: Circles, truth: Circles) -> NDArray[np.float64]:
    """(found, true), under 1 where centre and radius both lie within 15% of the diameter, or 2 px."""
    apart = np.maximum(cdist(found[:, :2], truth[:, :2]), np.abs(found[:, 2:3] - truth[:, 2]) / 2)
    return np.asarray(apart / np.maximum(2, 0.15 * truth[:, 2]))


def match(found: Circles, truth: Circles) -> NDArray[np.intp]:
    """For each true particle, the detection that found it, or -1. Higher scores choose first."""
    distance, matched = match_distances(found, truth), np.full(len(truth), -1)
    for at in np.argsort(-found[:, 3], kind="stable"):
        if distance[at].min(initial=1) < 1:
            nearest = distance[at].argmin()
            matched[nearest], distance[:, nearest] = at, np.inf
    return matched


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


def score_detector(detector: Detector, images: Iterable[LabelledImage]) -> DetectionScore:
    least_score = CURVE_FLOOR[detector.manifest.method]
    return score_detections((detector(pixels, least_score), truth) for pixels, truth in images)


def score_detectors(detectors: Mapping[str, Detector], data: ImageDataset) -> dict[str, DetectionScore]:
    pairs: dict[str, list[tuple[Circles, Circles]]] = {name: [] for name in detectors}
    with progress("Evaluating", len(data.truth)) as advance:
        for pixels, truth in data.images():
            for name, detector in detectors.items():
                pairs[name].append((detector(pixels, CURVE_FLOOR[detector.manifest.method]), truth))
            advance(1)
    return {name: score_detections(own) for name, own in pairs.items()}


def at_equal_precision(
    results: Mapping[str, DetectionScore], precision: float
) -> dict[str, DetectionSummary]:
    return {name: result.summary(result.threshold_for(precision)) for name, result in results.items()}


def summary_rows(summaries: Mapping[str, Mapping[str, Any]]) -> list[list[Any]]:
    """A header, and a row for each detector."""
    rows = [["detector", *(title for title, _ in _COLUMNS.values())]]
    for name, one in summaries.items():
        cells = ("-" if one[key] is None else format(one[key], form) for key, (_, form) in _COLUMNS.items())
        rows.append([name, *cells])
    return rows


def evaluation_page(results: Mapping[str, DetectionScore], precision: float, origin: str) -> str:
    summaries, colours = at_equal_precision(results, precision), charts.colours_of(list(results))
    with figures.drawing(3.8, svg := io.BytesIO()) as figure:
        curves, misses, errors = figures.panels(figure, 3, 3)
        for name, result in results.items():
            _, precisions, recalls = result.curve()
            curves.plot(recalls, precisions, color=colours[name])
            bins = summaries[name]["by_overlap"]
            points = [(one["overlap"], one["miss_rate"], one["diameter_error_px"]) for one in bins]
            overlap, miss_rate, error_px = np.array(points, float).reshape(-1, 3).T
            misses.plot(overlap, miss_rate, "o-", color=colours[name])
            errors.plot(overlap, error_px, "o-", color=colours[name])
        curves.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0.5, 1.01))
        misses.set(xlabel="overlap (IoU)", ylabel="miss rate", ylim=(0, None))
        errors.set(xlabel="overlap (IoU)", ylabel="diameter error, RMS (px)", ylim=(0, None))
        figure.legend(curves.lines, [*map(figures.short, results)], loc="outside upper center", ncols=4)
        figure.supxlabel(f"origin: {origin}", fontsize=9)
    header, *rows = summary_rows(summaries)
    caption = f"Each detector at its lowest threshold with a precision of {precision:.0%}"
    chart = markup.image(
        svg.getvalue(), "Precision against recall; misses and diameter error against overlap"
    )
    return markup.page("Detection of defocused particles", [markup.table(header, rows, caption), chart])
