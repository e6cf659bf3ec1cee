"""Figures of a node's intervals against time: abundances with their bands, flags, and health."""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import StrMethodFormatter
from numpy.typing import NDArray

from edge.contracts.intervals import Abundance, Interval, Qartod
from host.export.columns import QARTOD_TESTS, level_of
from host.store.reliability import has_failed, is_suspect
from host.web.charts import GREY, colours_of, drawing, panels, short

Vector = NDArray[np.float64]
Stretch = tuple[datetime, datetime]

_FLAG_COLOURS = {
    Qartod.PASS: "#8fcaa4",
    Qartod.NOT_EVALUATED: "#e1e5e9",
    Qartod.SUSPECT: "#f0b429",
    Qartod.FAIL: "#b3261e",
    Qartod.MISSING: "#39424c",
}
_ALERT_COLOUR = "#6f2dbd"
_COLUMNS = 2
# For ticks that are years, months, days, hours, minutes and seconds apart.
_TIME_FORMATS = {
    "formats": ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S.%f"],
    "zero_formats": ["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M:%S.%f"],
    "offset_formats": ["", "%Y", "%Y", "%Y-%m-%d", "%Y-%m-%d", "%Y-%m-%d"],
}


def _days(moments: Iterable[datetime]) -> Vector:
    return np.array([moment.timestamp() / 86_400 for moment in moments])


class ReportTimeline:
    """Intervals that span time, in order. Lines are steps, and break wherever the node was not looking."""

    def __init__(self, intervals: Sequence[Interval], origin: str) -> None:
        self._intervals, self._origin = intervals, origin
        self._starts = _days(one.start_utc for one in intervals)
        self._ends = _days(one.end_utc for one in intervals)
        self._limits = self._starts[0], self._ends.max()
        # Narrower than this, a gap or a flag would not show.
        self._pixel = (self._limits[1] - self._limits[0]) / 1000
        self._is_joined = np.abs(self._starts[1:] - self._ends[:-1]) < self._pixel
        self._kept = np.ones((len(intervals), 3), bool)
        self._kept[:-1, 2] = ~self._is_joined
        self._x = np.column_stack([self._starts, self._ends, self._ends])[self._kept]

    def _steps(self, values: Iterable[float | None]) -> Vector:
        column = np.array(list(values), np.float64)
        return np.column_stack([column, column, np.full(len(column), np.nan)])[self._kept]

    def _stretches(self, chosen: Iterable[bool]) -> list[tuple[float, float]]:
        """Start and length of each run of chosen intervals."""
        marks = np.array(list(chosen), bool)
        continues = marks[1:] & marks[:-1] & self._is_joined
        starts = self._starts[marks & np.r_[True, ~continues]]
        ends = self._ends[marks & np.r_[~continues, True]]
        return list(map(self._visible, starts, ends))

    def _visible(self, start: float, end: float) -> tuple[float, float]:
        start = min(start, self._limits[1] - 3 * self._pixel)
        return start, max(end - start, 3 * self._pixel)

    def _finish(self, figure: Figure, all_axes: Sequence[Axes], keys: Mapping[str, Any]) -> None:
        """The axes share time."""
        locator = dates.AutoDateLocator(minticks=3, maxticks=6)  # type: ignore[no-untyped-call]
        all_axes[0].set_xlim(*self._limits)
        all_axes[0].xaxis.set_major_locator(locator)
        labels = dates.ConciseDateFormatter(locator, **_TIME_FORMATS)  # type: ignore[no-untyped-call]
        all_axes[0].xaxis.set_major_formatter(labels)
        if keys:
            labelled = keys.values(), [*map(short, keys)]
            figure.legend(*labelled, loc="outside upper center", ncols=min(len(keys), 7))
        figure.supxlabel(f"time (UTC); origin: {self._origin}", fontsize=9)

    def abundance_chart(
        self,
        series: Sequence[tuple[str, Any, Callable[[Interval], Abundance | None]]],
        quantity: str,
        label: str,
    ) -> bytes:
        """A panel for each title, colour and reader, the total's first. `quantity` names an estimate."""
        failed = self._stretches(map(has_failed, self._intervals))
        changes = _days(b.start_utc for a, b in pairwise(self._intervals) if a.model_id != b.model_id)
        has_limit = quantity == "concentration_per_ml"
        keys: dict[str, Any] = {
            "estimate": Line2D([], [], color=GREY),
            "95% limits": Patch(color=GREY, alpha=0.3, linewidth=0),
        }
        with drawing(0.9 + 1.45 * math.ceil(len(series) / _COLUMNS), svg := io.BytesIO()) as figure:
            all_axes = panels(figure, len(series), _COLUMNS, sharex=True)
            for axes, (title, colour, read) in zip(all_axes, series, strict=True):
                abundances = [None if has_failed(one) else read(one) for one in self._intervals]
                estimates = [getattr(one, quantity, None) for one in abundances]
                value, low, high = (
                    self._steps(getattr(one, part, None) for one in estimates)
                    for part in ("value", "low", "high")
                )
                axes.fill_between(self._x, low, high, color=colour, alpha=0.28, linewidth=0)
                axes.plot(self._x, value, color=colour, linewidth=1.1)
                if has_limit:
                    limits = self._steps(one.detection_limit_per_ml if one else None for one in abundances)
                    keys["detection limit"] = axes.plot(self._x, limits, "k:", linewidth=0.7)[0]
                if (bounds := ~np.isnan(value) & np.isnan(high)).any():
                    keys["at least this"] = axes.plot(self._x[bounds], value[bounds], "k^", markersize=3)[0]
                whole_height: dict[str, Any] = {"transform": axes.get_xaxis_transform()}
                suspect = self._stretches(is_suspect(one, axes is all_axes[0]) for one in self._intervals)
                marks = ("suspect", Qartod.SUSPECT, suspect), ("failed a test", Qartod.FAIL, failed)
                for key, flag, stretches in marks:
                    if stretches:
                        shade: dict[str, Any] = {"color": _FLAG_COLOURS[flag], "alpha": 0.16, "linewidth": 0}
                        axes.broken_barh(stretches, (0, 1), **shade, **whole_height)
                        keys[key] = Patch(**shade)
                if len(changes):
                    keys["model changed"] = axes.vlines(
                        changes, 0, 1, "k", "--", linewidth=0.7, **whole_height
                    )
                axes.set_title(short(title), loc="left")
                axes.set_ylim(0, 1.08 * np.nanmax([*value, *high, 0]) or 1)
                axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
            figure.supylabel(label, fontsize=9)
            self._finish(figure, all_axes, keys)
        return svg.getvalue()

    def flag_chart(self, alerts: Mapping[str, Sequence[Stretch]]) -> bytes:
        rows = [*(test.replace("_", " ") for test in QARTOD_TESTS), *map(short, alerts)]
        with drawing(1.1 + 0.22 * len(rows), svg := io.BytesIO()) as figure:
            axes = figure.subplots()
            for row, test in enumerate(QARTOD_TESTS):
                for flag, colour in _FLAG_COLOURS.items():
                    stretches = self._stretches(one.flags[test] == flag for one in self._intervals)
                    axes.broken_barh(stretches, (row - 0.4, 0.8), color=colour, linewidth=0)
            for row, raised in enumerate(alerts.values(), start=len(QARTOD_TESTS)):
                bars = [self._visible(*_days(stretch)) for stretch in raised]
                axes.broken_barh(bars, (row - 0.4, 0.8), color=_ALERT_COLOUR, linewidth=0)
            axes.set_yticks(range(len(rows)), rows)
            axes.set_ylim(len(rows) - 0.5, -0.5)
            axes.grid(False)
            keys = {
                flag.name.lower().replace("_", " "): Patch(color=colour)
                for flag, colour in _FLAG_COLOURS.items()
            }
            self._finish(
                figure, [axes], keys | ({"alert raised": Patch(color=_ALERT_COLOUR)} if alerts else {})
            )
        return svg.getvalue()

    def health_chart(self, channels: Sequence[str]) -> bytes:
        units = " or ".join(dict.fromkeys(one.unit for one in self._intervals))
        colours = colours_of(channels)
        shares: dict[str, dict[str, Callable[[Interval], float]]] = {
            "Time and particles put to use (%)": {
                "live time": lambda one: one.live_s / one.duration_s,
                "classified": lambda one: one.health.classified_share if one.model_id else math.nan,
            },
            "Crowding and clipping (% of pulses)": {
                "overlapping": lambda one: one.health.coincident_share,
                "hidden": lambda one: one.health.hidden_share,
                "saturated": lambda one: one.health.saturated_share,
            },
        }
        with drawing(4.6, svg := io.BytesIO()) as figure:
            all_axes = panels(figure, 4 if channels else 3, _COLUMNS, sharex=True)
            if not channels:
                noise = self._steps(one.health.trigger_noise for one in self._intervals)
                all_axes[0].plot(self._x, noise, "k", linewidth=1)
                all_axes[0].set_title(f"Noise at the trigger ({short(units)})", loc="left")
                all_axes[0].update_datalim([(self._limits[0], 0)])
            for axes, name in zip(all_axes[:2], ("baseline", "noise") if channels else (), strict=False):
                for channel, colour in colours.items():
                    levels = self._steps(map(partial(level_of, name=name, channel=channel), self._intervals))
                    axes.plot(self._x, levels, color=colour, linewidth=1)
                axes.set_title(f"{name.capitalize()} of each channel ({short(units)})", loc="left")
                axes.update_datalim([(self._limits[0], 0)])
            for axes, (title, lines) in zip(all_axes[-2:], shares.items(), strict=True):
                for (name, read), style in zip(lines.items(), ("-", "--", ":"), strict=False):
                    percent = 100 * self._steps(map(read, self._intervals))
                    axes.plot(self._x, percent, "k", linestyle=style, linewidth=1, label=name)
                axes.set_title(title, loc="left")
                axes.set_ylim(0, 1.25 * max(axes.get_ylim()[1], 1))
                axes.legend(ncols=3, loc="upper left", fontsize=8, borderaxespad=0)
            all_axes[-2].set_yticks(range(0, 101, 25))
            keys = {channel: Line2D([], [], color=colour, linewidth=2) for channel, colour in colours.items()}
            self._finish(figure, all_axes, keys)
        return svg.getvalue()
