"""What `host taos` writes: a table of labels, and an evaluation's page."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from host.research import figures
from host.research.taos.classifier import (
    DEFECTIVE,
    UNKNOWN,
    PatternClassifier,
    PatternLabels,
    PatternScores,
    answer_table,
)
from host.research.taos.patterns import Array, Patterns
from host.web import charts, markup

_EXAMPLES, _MAX_GALLERY_ROWS = 8, 12


def label_table(classifier: PatternClassifier, patterns: Patterns, answers: PatternLabels) -> pa.Table:
    refused = answers.label == DEFECTIVE
    return pa.table(
        {
            "file": [name.encode(errors="replace").decode() for name in patterns.files.tolist()],
            "page": patterns.pages,
            "label": answers.label,
            "top_class": pa.array(answers.top_class, mask=refused),
            "score": pa.array(answers.score.astype(np.float32), mask=refused),
            "novelty": pa.array(answers.novelty.astype(np.float32), mask=refused),
            "defect": pa.array(patterns.defects, mask=~refused),
            "model_id": [classifier.bundle.model_id] * len(patterns),
            "origin": [patterns.origin] * len(patterns),
        }
    )


def evaluation_page(
    classifier: PatternClassifier,
    patterns: Patterns,
    answers: PatternLabels,
    result: PatternScores,
    data: Path,
) -> str:
    facts: dict[str, object] = {
        "Method": classifier.manifest.method,
        "Model": classifier.bundle.model_id,
        "Training data": classifier.manifest.origin,
        "These patterns": patterns.origin,
        "Balanced accuracy": f"{result['balanced_accuracy']:.1%}",
    }
    header, *rows = answer_table(result)
    labels, usable = [*result["classes"], UNKNOWN], answers.label != DEFECTIVE
    amounts = [[counts[label] for label in labels] for counts in result["counts"].values()]
    confusion = charts.confusion_chart("Answers", list(result["counts"]), labels, amounts, patterns.origin)
    matrix = [markup.figures([confusion]), markup.table([*map(str, header)], rows)]
    parts = [
        markup.tiles(facts),
        markup.element("p", "For a folder that is not a class of the model, the right answer is unknown."),
        markup.side_by_side(matrix),
        *_pictures(classifier, patterns[usable], answers.label[usable]),
    ]
    return markup.page(f"Scattering patterns in {data.resolve().name}", parts)


def _pictures(classifier: PatternClassifier, patterns: Patterns, labels: Array) -> Iterator[str]:
    classes, folders = classifier.manifest.classes, np.unique(patterns.classes).tolist()
    if (plane := classifier.plane(patterns)) is not None:
        yield markup.element("h2", "The first two principal components")
        chart = _plane_chart(plane, patterns, labels, classes, folders[: figures.MOST_PANELS])
        yield markup.image(chart, "Each folder's patterns on the first two components, coloured by answer")
    yield markup.element("h2", "Examples")
    yield markup.element("p", "A row for each folder, with the answers. Up to half are its mistakes, in red.")
    yield markup.image(_gallery(patterns, labels, classes, folders[:_MAX_GALLERY_ROWS]), "Example patterns")


def _plane_chart(
    plane: Array, patterns: Patterns, labels: Array, classes: Sequence[str], folders: Sequence[str]
) -> bytes:
    colours, keys = {UNKNOWN: charts.UNKNOWN_COLOUR} | charts.colours_of(classes), {}
    with figures.drawing(0.8 + 2.8 * -(-len(folders) // 3), svg := io.BytesIO()) as figure:
        panels = figures.panels(figure, len(folders), 3, sharex=True, sharey=True)
        for axes, folder in zip(panels, folders, strict=True):
            for label, colour in colours.items():
                x, y = plane[(patterns.classes == folder) & (labels == label)].T
                keys[label] = axes.scatter(x, y, s=10, color=colour, linewidths=0, rasterized=True)
            axes.set_title(figures.short(folder))
        figure.legend(
            keys.values(), map(figures.short, keys), loc="outside upper center", ncols=6, markerscale=2
        )
        figure.supxlabel(f"z₁ (standard deviations); origin: {patterns.origin}", fontsize=9)
        figure.supylabel("z₂", fontsize=9)
    return svg.getvalue()


def _gallery(patterns: Patterns, labels: Array, classes: Sequence[str], folders: Sequence[str]) -> bytes:
    with figures.drawing(1.5 * len(folders), svg := io.BytesIO()) as figure:
        for row, folder in zip(figure.subplots(len(folders), _EXAMPLES, squeeze=False), folders, strict=True):
            own, right = patterns.classes == folder, labels == (folder if folder in classes else UNKNOWN)
            shown = [*np.flatnonzero(own & ~right)[: _EXAMPLES // 2], *np.flatnonzero(own & right)]
            for axes in row:
                axes.set(xticks=[], yticks=[], frame_on=False)
            for axes, at in zip(row, shown, strict=False):
                axes.imshow(np.sqrt(patterns.images[at].astype(float).clip(0)), cmap="gray")
                axes.set_title(figures.short(labels[at]), color="k" if right[at] else "#c62d1f")
            row[0].set_ylabel(figures.short(folder))
    return svg.getvalue()
