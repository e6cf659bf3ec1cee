"""The charts that pages share, but for those against time: pulses, densities and a confusion matrix."""

import colorsys
import io
import math
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from host.explore.sample import NO_LABEL
from host.web.vega import Chart, Spec, mark, numbers, plot, signal, table, value_scale

Rows = NDArray[Any] | slice

UNKNOWN_COLOUR = "#59636e"
# Tableau's, without its grey, which is for what has no class.
_PALETTE = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 bcbd22 17becf"
_TITLES = {"height": "height of {0} ({1})", "width": "width (s)", "i": "intensity I ({1} s)"}
_TITLES |= {"dop": "degree of polarisation", "share": "share of the area in {0}"}
_MOST_POINTS = 400
_MOST_NUMBERED_CLASSES = 30


def colours_of(names: Sequence[str]) -> dict[str, str]:
    """No two alike: beyond the palette, hues advance by the golden angle."""
    colours = _PALETTE.split()
    for at in range(len(colours), len(names)):
        rgb = colorsys.hls_to_rgb(at * 0.381966 % 1, (0.3, 0.68, 0.48)[at % 3], 0.7)
        colours.append(bytes(round(255 * part) for part in rgb).hex())
    return {name: f"#{colour}" for name, colour in zip(names, colours, strict=False)}


def label_colours(classes: Sequence[str]) -> dict[str, str]:
    return colours_of(classes) | {"unknown": UNKNOWN_COLOUR, "empty": "#a9cfe0", NO_LABEL: "#c8bda5"}


def pulse_chart(
    title: str, levels: NDArray[Any], channels: Sequence[str], sample_s: float, unit: str, origin: str
) -> Chart:
    """`levels` has a row for each frame and a column for each channel."""
    per_s, time_unit = (1e3, "ms") if len(levels) * sample_s >= 1e-3 else (1e6, "µs")
    every, colours = 1 + len(levels) // _MOST_POINTS, colours_of(channels)
    times = per_s * sample_s * np.arange(len(levels))[::every]
    columns = {"time": numbers(times)} | {f"y{at}": numbers(one) for at, one in enumerate(levels[::every].T)}
    lines = [
        mark("line", "pulse", x=("x", "time"), y=("y", f"y{at}"), stroke=colour, strokeWidth=1.1)
        for at, colour in enumerate(colours.values())
    ]
    x, y = value_scale(times) | {"nice": False}, value_scale(levels, zero=False)
    spec = plot(x, y, lines, table("pulse", columns), height=160, origin=origin, titles=[time_unit])
    return Chart(title, unit, spec, colours)


def confusion_chart(
    title: str, rows: Sequence[str], columns: Sequence[str], amounts: ArrayLike, origin: str
) -> Chart:
    """Each row of `amounts` is a true class, and is shown in percent of its sum."""
    totals = np.sum(amounts, axis=1, keepdims=True)
    percent = 100 * np.divide(amounts, np.where(totals, totals, 1))
    row, column = np.argwhere(percent >= 0.05).T.tolist()
    cells = {"row": [rows[at] for at in row], "column": [columns[at] for at in column]}
    cell_px = 34 if len(columns) < 20 else 26 if len(columns) <= _MOST_NUMBERED_CLASSES else 12
    place = {"x": ("x", "column"), "y": ("y", "row")}
    marks = [mark("rect", "cells", **place, width=cell_px, height=cell_px, fill=("blue", "percent"))]
    if len(columns) <= _MOST_NUMBERED_CLASSES:
        text = signal("datum.percent >= 99.95 ? '100' : format(datum.percent, '.1f')")
        look = {"fill": signal("datum.percent > 55 ? 'white' : 'black'"), "fontSize": 10, "align": "center"}
        marks.append(mark("text", "cells", **place, **look, text=text, dx=cell_px / 2, dy=cell_px / 2 + 3))
    x, y = ({"type": "band", "domain": [*names]} for names in (columns, rows))
    data = table("cells", cells | {"percent": numbers(percent[row, column])})
    spec = plot(x, y, marks, data, height=cell_px * len(rows), origin=origin, titles=[""])
    spec["scales"].append({"name": "blue", "domain": [0, 100], "range": ["#eef4fa", "#08306b"]})
    axis = {"labelOverlap": False, "grid": True, "tickBand": "extent"}
    slanted = axis | {"labelAngle": -45, "labelAlign": "right"}
    spec["axes"] = [slanted | {"scale": "x", "orient": "bottom", "title": "answer"}]
    spec["axes"] += [axis | {"scale": "y", "orient": "left", "title": "true class"}]
    spec |= {"width": cell_px * len(columns), "autosize": "pad", "padding": 4}
    return Chart(title, "% of each row", spec, shape="own")


@dataclass(eq=False)
class Axis:
    """One measurement of many particles. `plotted` and `limits` are logarithms if it is `log`."""

    title: str
    plotted: NDArray[Any]
    log: bool = False
    fixed: tuple[float, float] | None = None

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Unless they are fixed, all but strays, which pile up on the edges as in a cytometer's plots."""
        some = self.plotted[:: 1 + len(self.plotted) // 50_000]
        if self.fixed or not (some := some[np.isfinite(some)]).size:
            return self.fixed or (0, 1)
        low, high = np.quantile(some, [0.0005, 0.9995]).tolist()
        return low - (margin := 0.05 * (high - low) or 0.5), high + margin

    def cells(self, count: int) -> NDArray[Any]:
        low, high = self.limits
        cells = np.floor((self.plotted - low) * (count / (high - low)))
        is_outside = (cells < 0) | (cells >= count)
        return np.where(is_outside, np.nan, cells) if self.fixed else cells.clip(0, count - 1)

    def scale(self) -> Spec:
        domain = [10**limit if self.log else limit for limit in self.limits]
        return {"type": "log" if self.log else "linear", "domain": domain, "zero": False}


def axis_of(name: str, values: NDArray[Any], unit: str) -> Axis:
    """Of a column of the table of particles."""
    kind, _, channel = name.partition("_")
    if kind in ("q", "u", "v", "dop"):
        # Noise takes a dim particle beyond 1.
        return Axis(_TITLES.get(kind, f"{kind} = {kind.upper()}/I"), np.clip(values, -1.2, 1.2))
    title = _TITLES.get(kind, kind + " {0}").format(channel or "all channels", unit)
    if kind in ("height", "width", "i"):
        return Axis(title, np.log10(np.where(values > 0, values, np.nan)), log=True)
    return Axis(title, values)


class Grid:
    """The cell in which each particle is drawn. An image of the cells costs the same for any number."""

    def __init__(self, x: Axis, y: Axis, columns: int, rows: int) -> None:
        self.x, self.y, self.shape = x, y, (rows, columns)
        column, row = x.cells(columns), y.cells(rows)
        # One cell more, for the particles that lack a measurement.
        self._cell = np.nan_to_num(row * columns + column, nan=rows * columns).astype(np.intp)

    def sums(self, rows: Rows, weights: NDArray[Any] | None = None) -> NDArray[Any]:
        size = math.prod(self.shape)
        return np.bincount(self._cell[rows], weights, size + 1)[:size].reshape(self.shape)

    def by_label(self, rows: Rows, labels: NDArray[Any], colours: Sequence[str]) -> NDArray[Any]:
        """RGBA: the mean of the labels' colours, the stronger the more particles."""
        size, kinds = math.prod(self.shape), len(colours)
        each = np.bincount(self._cell[rows] * kinds + labels[rows], minlength=(size + 1) * kinds)
        rgb = np.array([[*bytes.fromhex(colour[1:]), 1] for colour in colours], float)
        *sums, counts = (each.reshape(-1, kinds)[:size] @ rgb).T.reshape(4, *self.shape)
        strength = np.log(np.maximum(counts, 1)) / math.log(max(counts.max(), 2))
        return np.dstack([*(sums / np.maximum(counts, 1)), (counts > 0) * (140 + 115 * strength)])

    def plot(self, rgba: NDArray[Any], origin: str, height: int = 310) -> Spec:
        Image.fromarray(rgba[::-1].astype(np.uint8)).save(png := io.BytesIO(), "png", compress_level=1)
        whole = {"width": signal("width"), "height": signal("height")}
        url = f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"
        marks = [mark("image", url=url, **whole, aspect=False, smooth=False)]
        marks.append(mark("rect", **whole, stroke="#aab4bd", strokeWidth=1))
        titles = self.x.title, self.y.title
        return plot(self.x.scale(), self.y.scale(), marks, height=height, origin=origin, titles=titles)


def labelled_chart(
    title: str, grid: Grid, names: Sequence[str], classes: Sequence[str], origin: str
) -> Chart:
    """`names` has the label of each particle."""
    present = set(names)
    colours = label_colours([*classes, *sorted(present - {*label_colours(classes)})])
    codes = {name: at for at, name in enumerate(colours)}
    rgba = grid.by_label(slice(None), np.array([codes[name] for name in names], int), [*colours.values()])
    key = {name: colour for name, colour in colours.items() if name in present}
    return Chart(title, f"{len(names):,} particles", grid.plot(rgba, origin), key)


def polarisation_charts(
    columns: Mapping[str, NDArray[Any]], names: Sequence[str], classes: Sequence[str], unit: str, origin: str
) -> list[Chart]:
    """`names` has the label of each row of `columns`. With no analysers, sizes are shown."""
    axes = {name: axis_of(name, values, unit) for name, values in columns.items()}
    first, *others = (name for name in columns if name.startswith("height_"))
    polarised = [name for name in "quv" if name in columns and np.isfinite(columns[name]).any()]
    sizes = [(first, other) for other in ["width_s", *others[:2]]]
    return [
        labelled_chart(f"{y} against {x}", Grid(axes[x], axes[y], 90, 90), names, classes, origin)
        for x, y in ([*pairwise(polarised), ("i", "dop")] if polarised else sizes)
    ]
