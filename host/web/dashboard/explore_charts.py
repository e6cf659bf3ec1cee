"""The density plots of Explore: a sample coloured by label, by density or by growth, under a gate."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from host.explore.clusters import Growth, grown, suggest
from host.explore.gates import Gate
from host.explore.measurements import Mask, evenly
from host.explore.sample import Sample
from host.web.charts import Axis, Grid, axis_of, label_colours
from host.web.vega import INK, Chart, mark

COLOURINGS = ("label", "density", "growth")
_HEIGHT_PX = 420
# A cytometer's pseudocolour, from a single pulse to the fullest cell.
_DENSITY = {"few": "#3b4cc0", "": "#1fb5d6", "more": "#3fbf57", " ": "#f2d02c", "most": "#d7191c"}
_GROWTH = {"a tenth or less": "#2166ac", "no sure change": "#cfd4d9", "tenfold or more": "#c51b1f"}
# Growth is judged over squares of so many cells a side. There are hundreds, so chance goes far.
_WINDOW, _SURE = 9, 4.5

Period = tuple[int, int]


class Plane(NamedTuple):
    """Two columns, each with the limits that it is zoomed to, as they are plotted."""

    x: str
    y: str
    x_limits: tuple[float, float] | None = None
    y_limits: tuple[float, float] | None = None


class Periods(NamedTuple):
    """In microseconds of UTC: the one that is shown, and the one that it is compared with."""

    shown: Period
    before: Period


class SamplePlots:
    """What does not depend on the gate is kept, so that a new gate is answered at once."""

    def __init__(self, sample: Sample, origin: str, damaged: int) -> None:
        self.sample, self.origin, self.damaged = sample, origin, damaged
        named = label_colours([name for name in sample.labels if name not in label_colours(())])
        self.colours = {name: named[name] for name in sample.labels}
        self._key = {name: named[name] for name in compress(sample.labels, np.bincount(sample.label))}
        self.span_us = int(sample.time_us.min()), int(sample.time_us.max()) + 1
        unit = sample.instrument.unit
        self.axis = lru_cache(None)(lambda name: axis_of(name, sample.columns[name], unit))
        self.within = lru_cache(4)(lambda period: sample.between(*period))
        self.grid = lru_cache(4)(self._grid)
        self._image = lru_cache(8)(self._coloured)
        self.populations = lru_cache(8)(self._populations)

    def _grid(self, plane: Plane) -> Grid:
        # Larger cells for fewer pulses, which would be specks.
        cells = round(np.clip(1.2 * math.sqrt(len(self.sample)), 100, 256))
        x, y = (
            replace(self.axis(name), fixed=limits)
            for name, limits in ((plane.x, plane.x_limits), (plane.y, plane.y_limits))
        )
        return Grid(x, y, cells, cells)

    def limits_round(self, rows: NDArray[np.intp], names: Iterable[str]) -> dict[str, list[float]]:
        """Those that zoom to these pulses, with as much room again."""
        some = evenly(rows, 2000)
        limits = {name: Axis(name, self.axis(name).plotted[some]).limits for name in names}
        return {name: [1.5 * a - 0.5 * b, 1.5 * b - 0.5 * a] for name, (a, b) in limits.items()}

    def _populations(self, periods: Periods, by_growth: bool) -> list[Growth]:
        """Suggested clusters, or those that have grown."""
        shown = self.within(periods.shown)
        if by_growth:
            return grown(self.sample, self.within(periods.before), shown)
        gates = suggest(self.sample, shown)
        return [Growth(gate, math.nan, self.share(self.sample.inside(gate), shown)) for gate in gates]

    def share(self, selected: Mask, among: Mask) -> float:
        """Of the particles that the pulses stand for."""
        return float(self.sample.weight @ (selected & among)) / max(float(self.sample.weight @ among), 1)

    def chart(self, plane: Plane, colouring: str, periods: Periods, gate: Gate | None, rows: Any) -> Chart:
        """`rows` are those of the period that lie in the gate."""
        grid, rgba = self.grid(plane), self._image(plane, colouring, periods)
        if gate:
            own = self._of_rows(grid, colouring, rows) if colouring != "growth" else rgba * [0.6, 0.6, 0.6, 1]
            pale = np.dstack([np.full_like(rgba[..., :3], 205), rgba[..., 3] * 0.8])
            rgba = np.where(grid.sums(rows)[..., None] > 0, own, pale)
        spec = grid.plot(rgba, self.origin, _HEIGHT_PX)
        # The page fills `stroke` while a gate is drawn.
        outlines: dict[str, list[object]] = {"stroke": []}
        for at, one in enumerate(gate.polygons if gate else ()):
            if (one.x, one.y) == plane[:2] and one.embedding in (None, self.sample.embedding):
                outlines[f"polygon {at}"] = [{"x": a, "y": b} for a, b in (*one.points, one.points[0])]
        place = {"x": ("x", "x"), "y": ("y", "y")}
        spec["data"] = [{"name": name, "values": points} for name, points in outlines.items()]
        spec["marks"] += [
            mark("line", name, **place, stroke=INK, strokeWidth=1.5) | {"clip": True} for name in outlines
        ]
        spec["marks"].append(mark("symbol", "stroke", **place, fill=INK, size=16))
        key = {"label": self._key, "density": _DENSITY, "growth": _GROWTH}[colouring]
        return Chart(
            f"{plane.y} against {plane.x}", "", spec, {name: key[name] for name in key if name.strip()}
        )

    def _coloured(self, plane: Plane, colouring: str, periods: Periods) -> NDArray[Any]:
        if colouring == "growth":
            return self._growth(self.grid(plane), periods)
        return self._of_rows(self.grid(plane), colouring, self.within(periods.shown))

    def _of_rows(self, grid: Grid, colouring: str, rows: NDArray[Any]) -> NDArray[Any]:
        if colouring == "label":
            return grid.by_label(rows, self.sample.label, [*self.colours.values()])
        counts = grid.sums(rows)
        return _shaded(np.log(np.maximum(counts, 1)) / math.log(max(counts.max(), 2)), _DENSITY, counts > 0)

    def _growth(self, grid: Grid, periods: Periods) -> NDArray[Any]:
        """The ratio of particles per live second around each cell, where it is beyond chance."""
        from scipy.ndimage import uniform_filter

        live_s = np.maximum([self.sample.live_s(*period) for period in periods], 1e-9)
        weights = [self.sample.weight[self.within(period)] for period in periods]
        cells = [grid.sums(self.within(one), weight) for one, weight in zip(periods, weights, strict=True)]
        now, was = (
            np.maximum(_WINDOW**2 * uniform_filter(one, _WINDOW, mode="constant"), 1e-9) for one in cells
        )
        # Were nothing changed, each period's sum would be a Poisson count of pulses of its usual weight.
        usual = np.array([one @ one / max(one.sum(), 1) for one in weights])
        error = np.sqrt((now + was) / live_s.sum() * (usual / live_s).sum())
        now, was = now / live_s[0], was / live_s[1]
        decades = np.where(np.abs(now - was) > _SURE * error, np.log10(now / was), 0)
        return _shaded(0.5 + decades / 2, _GROWTH, cells[0] + cells[1] > 0)


def _shaded(shares: NDArray[Any], ramp: dict[str, str], is_filled: NDArray[np.bool_]) -> NDArray[Any]:
    stops = np.array([[*bytes.fromhex(colour[1:])] for colour in ramp.values()])
    rgb = (np.interp(shares, np.linspace(0, 1, len(stops)), part) for part in stops.T)
    return np.dstack([*rgb, 255 * is_filled])
