"""Detectors side by side on images with known particles."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from edge.console import progress
from host.research.defocus.detector import Detector
from host.research.defocus.labelled import Labelled, LabelledFolder
from host.research.defocus.scoring import Outcome, score
from host.web import charts, markup

# Curves are followed down to these scores, below which nearly every detection is false.
LEAST_SCORE = {"retinanet": 0.1, "faster-rcnn": 0.05, "hough": 0.18}
_COLUMNS = {
    "average_precision": ("average precision", ".3f"),
    "precision": ("precision", ".1%"),
    "recall": ("recall", ".1%"),
    "overlapping_miss_rate": ("overlapping missed", ".1%"),
    "position_error_px": ("position RMS px", ".2f"),
    "diameter_error_px": ("diameter RMS px", ".2f"),
}


def outcome_of(detector: Detector, images: Iterable[Labelled]) -> Outcome:
    least_score = LEAST_SCORE[detector.manifest.method]
    return score((detector(pixels, least_score), truth) for pixels, truth in images)


def outcomes_of(detectors: Mapping[str, Detector], data: LabelledFolder) -> dict[str, Outcome]:
    with progress("Evaluating", len(detectors) * len(data.truth)) as advance:

        def counted() -> Iterator[Labelled]:
            for image in data.images():
                yield image
                advance(1)

        return {name: outcome_of(detector, counted()) for name, detector in detectors.items()}


def at_equal_precision(outcomes: Mapping[str, Outcome], precision: float) -> dict[str, dict[str, Any]]:
    return {name: outcome.summary(outcome.threshold_for(precision)) for name, outcome in outcomes.items()}


def summary_rows(summaries: Mapping[str, Mapping[str, Any]]) -> list[list[Any]]:
    """A header, and a row for each detector."""
    rows = [["detector", *(title for title, _ in _COLUMNS.values())]]
    for name, one in summaries.items():
        rows.append(
            [
                name,
                *("-" if one[key] is None else format(one[key], form) for key, (_, form) in _COLUMNS.items()),
            ]
        )
    return rows


def evaluation_page(outcomes: Mapping[str, Outcome], precision: float, origin: str) -> str:
    summaries, colours = at_equal_precision(outcomes, precision), charts.colours_of(list(outcomes))
    with charts.drawing(3.8, svg := io.BytesIO()) as figure:
        curves, misses, errors = charts.panels(figure, 3, 3)
        for name, outcome in outcomes.items():
            _, precisions, recalls = outcome.curve()
            curves.plot(recalls, precisions, color=colours[name])
            bins = summaries[name]["by_overlap"]
            for axes, key in ((misses, "miss_rate"), (errors, "diameter_error_px")):
                axes.plot(
                    [one["overlap"] for one in bins], [one[key] for one in bins], "o-", color=colours[name]
                )
        curves.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0.5, 1.01))
        misses.set(xlabel="overlap (IoU)", ylabel="miss rate", ylim=(0, None))
        errors.set(xlabel="overlap (IoU)", ylabel="diameter error, RMS (px)", ylim=(0, None))
        figure.legend(curves.lines, [*map(charts.short, outcomes)], loc="outside upper center", ncols=4)
        figure.supxlabel(f"origin: {origin}", fontsize=9)
    header, *rows = summary_rows(summaries)
    return markup.page(
        "Detection of defocused particles",
        [
            markup.table(
                header, rows, f"Each detector at its lowest threshold with a precision of {precision:.0%}"
            ),
            markup.image(
                svg.getvalue(), "Precision against recall; misses and diameter error against overlap"
            ),
        ],
    )
