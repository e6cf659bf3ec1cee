"""`host report` of a store: its nodes side by side, on one grid of hours or days."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, tzinfo
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from edge import __version__
from edge.contracts.bundle import Bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import WARNINGS, Qartod
from edge.contracts.settings import TOTAL
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records
from host.export.arrays import is_text, to_floats, to_integers
from host.export.interval_tables import UNKNOWN
from host.export.spool import Request, Spool, Station, spooled
from host.export.survey import Survey, totals_of
from host.store.alerts import alert_history
from host.store.filters import RecordFilter
from host.store.grid import Grid
from host.web.headlines import format_duration, round_figure
from host.web.markup import alarm, element, figures, page, saving_page, table, tiles
from host.web.timelines import reestimated, stamp
from host.web.vega import Chart, mark, plot, signal
from host.web.vega import table as data_table

# Up to so many days are shown by the hour.
_MOST_DAYS_BY_HOUR = 7
# In all the charts together. The most abundant classes are drawn, as far as this allows.
_MOST_CELLS, _MOST_CLASSES = 40_000, 30
_SHADES = ("#eef5f9", "#c9e0ee", "#9cc7e0", "#68a6cd", "#3a80b4", "#1c5a92", "#0b3059")
_FAILED, _SUSPECT = "#c2362c", "#f0b429"
# Columns of the export, and their unit.
_CONCENTRATION, _RATE = ("concentration_per_ml", "per mL"), ("rate_per_s", "per s")

_Array = NDArray[Any]


def write_fleet_report(
    store: Path, nodes: list[Path], request: Request, zone: tzinfo, path: Path, model: Bundle | None
) -> dict[str, Any]:
    request = replace(request, as_time_series=True)
    with saving_page(path) as save:
        for grid in (Grid("day", zone), Grid("hour")):
            with spooled(store, nodes, replace(request, grid=grid), path.parent) as spool:
                if not spool.stations:
                    raise PolarpulseError(spool.why_empty)
                survey = Survey(spool)
                if grid.period == "hour" or len(survey.starts_us) > _MOST_DAYS_BY_HOUR:
                    report = _FleetReport(spool, survey, grid, model)
                    break
        parts = [*report.heading(request.wanted), *report.abundances(), *report.nodes()]
        save(page(f"{store.resolve().name}: {len(nodes):,} nodes (origin: {report.origin})", parts))
    return {"nodes": len(spool.stations), "unreadable": spool.unreadable, "origin": report.origin}


class _Cells:
    """One node's steps of one class, of unknown particles or of all."""

    def __init__(self, rows: pa.Table, column: str, is_total: bool) -> None:
        self.start_ms, self.end_ms = (to_integers(rows[end]) // 1000 for end in ("start_utc", "end_utc"))
        value, self.low, self.high = (to_floats(rows[column + end]) for end in ("", "_low", "_high"))
        # A lower bound is no estimate.
        self.value = np.where(np.isnan(self.high), self.low, value)
        flags, self.weights = to_integers(rows["qc_aggregate"]), to_floats(rows["duration_s"])
        self.has_failed = np.isin(flags, (Qartod.FAIL, Qartod.MISSING))
        self.is_known = ~self.has_failed & ~np.isnan(self.value)
        is_exempt = is_total & (to_integers(is_text(rows["warnings"], "misfit")) == 1)
        self.is_suspect = (flags == Qartod.SUSPECT) & ~is_exempt

    def mean(self) -> float:
        return self._mean(self.value) if self.is_known.any() else 0.0

    def _mean(self, values: _Array) -> float:
        return float(np.average(values[self.is_known], weights=self.weights[self.is_known]))

    def mean_text(self) -> str:
        """Steps share their errors of flow and of labelling, so the limits are averaged too."""
        if not self.is_known.any():
            return "failed" if self.has_failed.any() else "-"
        suspect = self._mean(self.is_suspect)
        note = f"\n{max(suspect, 0.01):.0%} suspect" if suspect else ""
        return _figure(*map(self._mean, (self.value, self.low, self.high))) + note

    def highest_text(self, grid: Grid) -> str:
        if not self.is_known.any():
            return "-"
        at = np.where(self.is_known, self.value, -1).argmax()
        when = _when(1000 * int(self.start_ms[at]), grid) + ", suspect" * bool(self.is_suspect[at])
        return f"{_figure(self.value[at], self.low[at], self.high[at])}\n{when}"


def _figure(value: float, low: float, high: float) -> str:
    if math.isnan(high):
        return f"≥ {round_figure(low)}" if low else "not known"
    return f"{round_figure(value)}\n{round_figure(low)} to {round_figure(high)}"


def _when(moment_us: int, grid: Grid) -> str:
    moment = utc_from_microseconds(moment_us)
    return grid.date_at(moment_us).isoformat() if grid.period == "day" else f"{moment:%F %H:%M}"


class _FleetReport:
    def __init__(self, spool: Spool, survey: Survey, grid: Grid, model: Bundle | None) -> None:
        self._spool, self._survey, self._grid, self._model = spool, survey, grid, model
        self.origin = ", ".join(sorted(survey.texts["origin"]))
        self._titles = {(TOTAL, TOTAL): "All particles"} | {("class", name): name for name in survey.classes}
        self._titles |= {(UNKNOWN, UNKNOWN): "Unknown"} if survey.classes else {}
        # By unit, series and node. A node with no flow has only rates.
        self._cells: dict[str, dict[tuple[str, str], dict[str, _Cells]]] = {}
        self._rows: list[list[str]] = []
        self._warned: dict[str, list[str]] = {name: [] for name in WARNINGS}
        for station, place in zip(spool.stations, survey.places, strict=True):
            own = pa.concat_tables(spool.pieces(station))
            column, unit = _CONCENTRATION if own[_CONCENTRATION[0]].null_count < len(own) else _RATE
            needed = "kind", "class", "start_utc", "end_utc", "duration_s", "qc_aggregate", "warnings"
            slim = own.select([*needed, column, f"{column}_low", f"{column}_high"])
            for kind, name in self._titles:
                rows = slim.filter(is_text(slim["class"], name))
                if len(rows := rows.filter(is_text(rows["kind"], kind))):
                    by_node = self._cells.setdefault(unit, {}).setdefault((kind, name), {})
                    by_node[station.name] = _Cells(rows, column, kind == TOTAL)
            self._describe(station, place, totals_of(own))

    def _describe(self, station: Station, place: dict[str, float], steps: pa.Table) -> None:
        def distinct(column: str) -> list[str]:
            texts = filter(None, steps[column].unique().to_pylist())
            return [*dict.fromkeys(name for text in texts for name in text.split("|"))]

        for name in distinct("warnings"):
            self._warned[name].append(station.name)
        position = f"{place['latitude']:.5g}°, {place['longitude']:.5g}°" if "latitude" in place else None
        first_us, last_us = to_integers(steps["start_utc"])[[0, -1]].tolist()
        doubtful = [f"clock {name}" for name in distinct("clock") if name in ("unsynchronised", "replayed")]
        passed = np.count_nonzero(to_integers(steps["qc_aggregate"]) == Qartod.PASS)
        self._rows.append(
            [
                "\n".join(filter(None, [station.name, station.site.name, position])),
                "\n".join([f"{_when(first_us, self._grid)} to {_when(last_us, self._grid)}", *doubtful]),
                ", ".join(name[:12] for name in distinct("model_id")) or "none",
                ", ".join(distinct("origin")),
                format_duration(to_floats(steps["live_s"]).sum()),
                f"{passed:,} of {len(steps):,}",
            ]
        )

    def heading(self, wanted: RecordFilter) -> Iterator[str]:
        spool, survey, grid = self._spool, self._survey, self._grid
        span = " to ".join(_when(at, grid) for at in (survey.first_us, survey.last_us - 1))
        yield element("p", f"{span} · {grid.period}s in {grid.zone if grid.period == 'day' else UTC}")
        if self._model:
            yield element("aside", reestimated(self._model))
        for name in sorted([*(station.name for station in spool.stations), *spool.empty]):
            yield from map(alarm, _active_alerts(spool.source / name, wanted))
        yield from (element("aside", text) for station in spool.stations for text in station.notes)
        for name, reason in spool.unreadable.items():
            yield alarm(f"{name} is left out: {reason}")
        if spool.empty:
            yield element("aside", f"No intervals in this time: {', '.join(spool.empty)}.")
        if "simulated" in survey.texts["origin"]:
            yield element("aside", "The signal of the nodes marked so is simulated, not measured.")
        if "simulated" in survey.texts["model_origin"] and self.origin != "simulated":
            yield element("aside", "A model was trained on simulated particles, so its labels may not hold.")
        warned = {node for nodes in self._warned.values() for node in nodes}
        yield tiles({"Nodes with intervals": len(spool.stations), "Nodes with a warning": len(warned)})

    def abundances(self) -> Iterator[str]:
        period, left = self._grid.period, _MOST_CELLS
        for unit, series in sorted(self._cells.items()):
            totals = series.pop((TOTAL, TOTAL))
            yield element(
                "h2", "Concentrations" if unit == _CONCENTRATION[1] else "Rates, where no flow is known"
            )
            rows = [[name, one.mean_text(), one.highest_text(self._grid)] for name, one in totals.items()]
            yield table(["", "mean", f"highest {period}"], rows, f"All particles {unit}, with 95% limits")
            ranked = sorted(series, key=lambda key: -max(one.mean() for one in series[key].values()))
            if shown := [key for key in self._titles if key in ranked[:_MOST_CLASSES]]:
                rows = [
                    [name, *(series[key][name].mean_text() if name in series[key] else "-" for key in shown)]
                    for name in totals
                ]
                means = table(["", *map(self._titles.__getitem__, shown)], rows, f"Mean {unit} by class")
                yield f'<figure class="wide">{means}</figure>'
            charts = [self._chart(self._titles[TOTAL, TOTAL], unit, totals)]
            left -= sum(len(one.value) for one in totals.values())
            for key in ranked[:_MOST_CLASSES]:
                if (left := left - sum(len(one.value) for one in series[key].values())) > 0:
                    charts.append(self._chart(self._titles[key], unit, series[key]))
            undrawn = len(ranked) + 1 - len(charts)
            yield element(
                "p",
                f"Means leave out {period}s that failed a test, and say how much of the rest is suspect. A "
                f"class has no figure where the model did not know it. Each cell is one {period}."
                + f" Too many cells to draw {undrawn} rarer classes: narrow the range."
                * bool(undrawn),
            )
            yield from (figures([chart]) for chart in charts)

    def _chart(self, title: str, unit: str, by_node: dict[str, _Cells]) -> Chart:
        """A row for each node, shaded by half decades down from the highest."""
        highest = max(one.value[one.is_known].max(initial=0) for one in by_node.values()) or 1
        top = math.floor(2 * math.log10(highest))
        edges = [(1, 3)[at % 2] * 10.0 ** (at // 2) for at in range(top - len(_SHADES) + 2, top + 1)]
        bars: list[tuple[int, int, int, str, bool]] = []
        for row, one in enumerate(by_node.values()):
            shades = np.where(one.is_known, np.array(_SHADES)[np.searchsorted(edges, one.value, "right")], "")
            layers = np.where(one.has_failed, _FAILED, shades), np.where(one.is_suspect, _SUSPECT, "")
            for is_rule, colours in zip((False, True), layers, strict=True):
                bars += [(row, *bar, is_rule) for bar in _stretches(one, colours.tolist())]
        row_px, drawn = 22 if len(by_node) <= 20 else 12, {bar[3] for bar in bars}
        columns = dict(
            zip(("row", "start", "end", "colour", "is_rule"), zip(*bars, strict=True), strict=False)
        )
        cells = mark(
            "rect",
            "bars",
            x=("x", "start"),
            width=signal("max(scale('x', datum.end) - scale('x', datum.start), 1)"),
            y=signal(f"{row_px} * datum.row + (datum.is_rule ? {row_px - 5} : 0)"),
            height=signal(f"datum.is_rule ? 3 : {row_px - 2}"),
            fill={"field": "colour"},
        )
        x = {"type": "utc", "domain": [self._survey.first_us // 1000, self._survey.last_us // 1000]}
        spec = plot(
            x,
            {"type": "band", "domain": [*by_node]},
            [cells],
            data_table("bars", columns or {"row": ()}),
            height=50 + row_px * len(by_node),
            origin=stamp(self.origin, self._model),
            titles=["UTC"],
        )
        names = {"scale": "y", "orient": "left", "labelLimit": 95, "labelOverlap": False}
        spec |= {"axes": [spec["axes"][0], names | {"title": ""}], "padding": spec["padding"] | {"left": 102}}
        labels = [f"under {round_figure(edges[0])}", *(f"from {round_figure(edge)}" for edge in edges)]
        key = dict(zip(labels, _SHADES, strict=True))
        key |= {name: each for name, each in (("suspect", _SUSPECT), ("failed", _FAILED)) if each in drawn}
        return Chart(title, unit, spec, key, "wide")

    def nodes(self) -> Iterator[str]:
        yield element("h2", "Nodes")
        header = ["", "from and to", "models", "signal", "live time", f"{self._grid.period}s flagged as pass"]
        yield table(header, self._rows, words=3)
        rows = [
            [name.replace("_", " "), WARNINGS[name], ", ".join(nodes)]
            for name, nodes in self._warned.items()
            if nodes
        ]
        header = ["warning", "meaning", "nodes"]
        yield table(header, rows, "Warnings", words=2) if rows else element("p", "There was no warning.")
        yield element("small", f"`host report` of one node has its details · polarpulse {__version__}")


def _stretches(cells: _Cells, colours: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Neighbours of one colour as one."""
    gaps = np.append(0, cells.start_ms[1:] > cells.end_ms[:-1]).cumsum().tolist()
    for (colour, _), run in groupby(range(len(colours)), lambda at: (colours[at], gaps[at])):
        if colour and (places := list(run)):
            yield int(cells.start_ms[places[0]]), int(cells.end_ms[places[-1]]), colour


def _active_alerts(node: Path, wanted: RecordFilter) -> list[str]:
    """At the end of the range."""
    try:
        with Records(node) as records:
            changes, active = alert_history(records)
    except PolarpulseError as error:
        return [f"{node.name}: its alerts cannot be read: {error}"]
    if wanted.end:
        latest = {entry.name: entry for entry in changes if entry.time_utc < wanted.end}
        active = [entry for entry in latest.values() if entry.raised]
    return [f"{node.name}: alert since {one.time_utc:%F %T} UTC: {one.message}" for one in active]
