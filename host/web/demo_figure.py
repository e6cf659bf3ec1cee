"""One picture of a model at work: a pulse of each class, and the confusion matrix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edge.contracts.files import replacing
from edge.contracts.manifest import Manifest
from host.web.charts import draw_confusion, draw_pulses, drawing


def draw_overview(path: Path, title: str, manifest: Manifest, pulses: Mapping[str, NDArray[Any]]) -> None:
    """`pulses` maps a class to (frames, channels) counts of the model's own instrument."""
    instrument, classes, origin = manifest.instrument, manifest.classes, manifest.origin
    signals = {name: counts * instrument.units_per_count for name, counts in pulses.items()}
    quantity = f"detector signal ({instrument.unit})"
    with replacing(path) as scratch, scratch.open("wb") as file, drawing(6.5, file, 13, "png") as figure:
        figure.suptitle(title, fontsize=12)
        left, right = figure.subfigures(1, 2, squeeze=False)[0]
        draw_pulses(left, signals, instrument.channels, 1 / instrument.sample_rate_hz, quantity, origin, 2)
        confusion = manifest.results["confusion"]
        draw_confusion(right.subplots(), "Held-out recordings, int8", classes, classes, confusion, origin)
