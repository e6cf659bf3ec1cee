"""The figures that pages share: pulses, a confusion matrix and polarisation, with their origin."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray

from edge.contracts.files import replacing
from edge.contracts.manifest import Manifest

PAGE_INCHES = 10.5
GREY = "#7b858f"
# Panels in one figure. A model may have 200 classes.
MOST_PANELS = 24

_STYLE: dict[Any, Any] = {
    # A class's name is text, even with dollar signs in it, and the browser has the fonts to draw it.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "polarpulse",
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "timezone": "UTC",
}
_LONGEST_LABEL = 32
_MOST_NUMBERED_CLASSES = 30
# tab20 with its strong shades first, and without its greys, which are for what has no class.
_PALETTE = [colormaps["tab20"](at) for at in (*range(0, 20, 2), *range(1, 20, 2)) if at not in (14, 15)]


@contextmanager
def drawing(
    height_inches: float, file: IO[bytes], width_inches: float = PAGE_INCHES, kind: str = "svg"
) -> Iterator[Figure]:
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield figure
        figure.savefig(file, format=kind, dpi=130, metadata={"Date": None})


def colours_of(names: Sequence[str]) -> dict[str, Any]:
    return {name: _PALETTE[at % len(_PALETTE)] for at, name in enumerate(names)}


def short(name: str) -> str:
    """A long name would leave no room for the axes."""
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def panels(figure: FigureBase, count: int, columns: int, **sharing: Any) -> list[Axes]:
    columns = min(columns, count)
    grid = list(figure.subplots(math.ceil(count / columns), columns, squeeze=False, **sharing).flat)
    for at in range(count, len(grid)):
        grid[at].remove()
        grid[at - columns].xaxis.set_tick_params(labelbottom=True)
    return grid[:count]


def draw_pulses(
    figure: FigureBase,
    pulses: Mapping[str, NDArray[Any]],
    channels: Sequence[str],
    sample_s: float,
    quantity: str,
    origin: str,
    columns: int,
) -> None:
    """`pulses` maps a title to (frames, channels) values of `quantity`."""
    per_s, unit = (1e3, "ms") if max(map(len, pulses.values())) * sample_s >= 1e-3 else (1e6, "µs")
    colours = list(colours_of(channels).values())
    for axes, (title, signal) in zip(panels(figure, len(pulses), columns), pulses.items(), strict=True):
        axes.set_prop_cycle(color=colours)
        lines = axes.plot(per_s * sample_s * np.arange(len(signal)), signal, linewidth=0.8)
        axes.set_title(short(title))
    keys = [Line2D([], [], color=line.get_color(), linewidth=2) for line in lines]
    figure.legend(keys, [*map(short, channels)], loc="outside upper center", ncols=min(len(channels), 9))
    figure.supxlabel(f"time ({unit}); origin: {origin}", fontsize=9)
    figure.supylabel(quantity, fontsize=9)


def pulses_chart(
    pulses: Mapping[str, NDArray[Any]], channels: Sequence[str], sample_s: float, quantity: str, origin: str
) -> bytes:
    pulses = dict(list(pulses.items())[:MOST_PANELS])
    columns = 4 if len(pulses) > 9 or len(pulses) % 4 == 0 else 3
    with drawing(0.8 + 1.8 * math.ceil(len(pulses) / columns), svg := io.BytesIO()) as figure:
        draw_pulses(figure, pulses, channels, sample_s, quantity, origin, columns)
    return svg.getvalue()


def draw_confusion(
    axes: Axes, title: str, rows: Sequence[str], columns: Sequence[str], amounts: ArrayLike, origin: str
) -> None:
    """Each row of `amounts` is a true class, and is shown in percent of its sum."""
    totals = np.sum(amounts, axis=1, keepdims=True)
    percent = 100 * np.divide(amounts, np.where(totals, totals, 1))
    # Above a few thousand cells, an image is far smaller than so many shapes.
    axes.pcolormesh(percent, cmap="Blues", vmin=0, vmax=100, rasterized=percent.size > 2000)
    for (row, column), value in np.ndenumerate(percent):
        if value >= 0.05 and len(columns) <= _MOST_NUMBERED_CLASSES:
            text, colour = "100" if value >= 99.95 else f"{value:.1f}", "w" if value > 55 else "k"
            axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=8)
    size = min(9, 560 / len(columns))
    axes.set_xticks(np.arange(len(columns)) + 0.5, map(short, columns), rotation=40, ha="right", size=size)
    axes.set_yticks(np.arange(len(rows)) + 0.5, map(short, rows), size=size)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.grid(False)
    axes.spines[:].set(visible=True, color="#d5d9de")
    axes.set(title=title, xlabel=f"answer, % of each row (origin: {origin})", ylabel="true class")


def confusion_chart(
    title: str, rows: Sequence[str], columns: Sequence[str], amounts: ArrayLike, origin: str
) -> bytes:
    def inches(cells: Sequence[str], labels: Sequence[str], per_letter: float) -> float:
        longest = max(len(short(label)) for label in labels)
        return min(max(0.4 * len(cells), 2.4) + per_letter * longest + 0.7, PAGE_INCHES)

    with drawing(inches(rows, columns, 0.045), svg := io.BytesIO(), inches(columns, rows, 0.068)) as figure:
        draw_confusion(figure.subplots(), title, rows, columns, amounts, origin)
    return svg.getvalue()


def polarisation_chart(
    columns: Mapping[str, NDArray[Any]],
    names: Sequence[str],
    colours: Mapping[str, Any],
    unit: str,
    origin: str,
) -> bytes:
    """`names` has the class of each row of `columns`. With no analysers, sizes are shown."""

    def is_seen(name: str) -> bool:
        return name in columns and bool(np.isfinite(columns[name]).any())

    heights = [name for name in columns if name.startswith("height_")]
    polarised = [name for name in ("q", "u", "v") if is_seen(name)]
    if polarised:
        pairs = [*pairwise(polarised), ("i", "dop")]
    else:
        pairs = [(heights[0], other) for other in ["width_s", *heights[1:3]]]
    titles = {"i": f"intensity I ({unit} s)", "dop": "degree of polarisation", "width_s": "width (s)"}
    titles |= {name: f"{name} = {name.upper()}/I" for name in polarised}
    titles |= {name: f"height of {short(name.partition('_')[2])} ({unit})" for name in heights}
    # In random order, so that no class is drawn over all the others.
    order = np.random.default_rng(0).permutation(len(names))
    dots = [colours.get(names[at], GREY) for at in order]
    present, size = set(names), np.clip(10_000 / len(names), 4, 16)
    shown = [name for name in dict.fromkeys([*colours, *sorted(present)]) if name in present][:MOST_PANELS]
    with drawing(3.9 + 0.2 * math.ceil(len(shown) / 5), svg := io.BytesIO()) as figure:
        for axes, pair in zip(panels(figure, len(pairs), 3), pairs, strict=True):
            x, y = (
                _placed(axes, which, name, columns[name], titles[name])
                for which, name in zip("xy", pair, strict=True)
            )
            axes.scatter(x[order], y[order], s=size, c=dots, alpha=0.6, linewidths=0, rasterized=True)
        keys = [Line2D([], [], color=colours.get(name, GREY), marker="o", linestyle="") for name in shown]
        figure.legend(keys, [*map(short, shown)], loc="outside upper center", ncols=5)
        figure.supxlabel(f"{len(names):,} particles; origin: {origin}", fontsize=9)
    return svg.getvalue()


def _placed(axes: Axes, which: str, name: str, values: NDArray[Any], title: str) -> NDArray[Any]:
    """Label one axis, and return the values to plot along it."""
    if name in ("q", "u", "v", "dop"):
        # Noise takes a dim particle a little beyond 1.
        axes.set(**{f"{which}label": title, f"{which}lim": (0, 1.2) if name == "dop" else (-1.15, 1.15)})
        return values
    # Sizes span decades. Logarithmic ticks would be typeset as mathematics, which names must not be.
    axes.set(**{f"{which}label": f"log₁₀ {title}"})
    return np.asarray(np.log10(np.where(values > 0, values, np.nan)))


def draw_overview(path: Path, title: str, manifest: Manifest, pulses: Mapping[str, NDArray[Any]]) -> None:
    """A pulse of each class, given as (frames, channels) counts, beside the model's confusion matrix."""
    instrument, classes, origin = manifest.instrument, manifest.outputs, manifest.origin
    signals = {name: counts * instrument.units_per_count for name, counts in pulses.items()}
    quantity = f"detector signal ({instrument.unit})"
    with replacing(path) as scratch, scratch.open("wb") as file, drawing(6.5, file, 13, "png") as figure:
        figure.suptitle(title, fontsize=12)
        left, right = figure.subfigures(1, 2, squeeze=False)[0]
        draw_pulses(left, signals, instrument.channels, 1 / instrument.sample_rate_hz, quantity, origin, 2)
        confusion = manifest.results["confusion"]
        draw_confusion(right.subplots(), "Held-out recordings, int8", classes, classes, confusion, origin)
