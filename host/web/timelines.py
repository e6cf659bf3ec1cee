"""Charts of intervals against time, for the dashboard and the report: abundances, flags and health."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import compress, groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from edge.contracts.bundle import Bundle
from edge.contracts.intervals import (
    WARNINGS,
    Abundance,
    Estimate,
    Interval,
    Qartod,
    format_estimate,
    format_number,
)
from edge.records.reader import AlertEntry
from host.export.columns import level_of
from host.store.filters import ALL_TIME, RecordFilter
from host.store.reliability import has_failed, is_suspect
from host.web.charts import UNKNOWN_COLOUR, colours_of
from host.web.headlines import UNDETECTED, AbundanceGetter, format_duration, is_undetected
from host.web.vega import FAINT, INK, SEA, Chart, Spec, mark, numbers, plot, signal, table, value_scale

Columns = Mapping[str, Sequence[Any]]

# By the name in an address: the field of an abundance, its unit, and its factor.
QUANTITIES = {
    "concentration": ("concentration_per_ml", "per mL", 1),
    "rate": ("rate_per_s", "per s", 1),
    "share": ("share", "%", 100),
}
NO_DATA, _FAILED = "no data", "failed a test"
_SHADES = {NO_DATA: "#e3e7ea", "suspect": "#fdf1d2", _FAILED: "#f8d7d3"}
_FLAGS = {"pass": "#7cc096", "not evaluated": "#cfd6dc", "suspect": "#f0b429", "fail": "#c2362c"}
_FLAGS |= {"missing": "#39424c", "alert raised": "#7d3cc8", "noted": "#3d9bd1", "": "#f1f3f5"}
_DOUBTFUL_CLOCKS = ("unsynchronised", "replayed")
# As shares of the axis: a narrower gap would not show, and nor would a shorter line.
_HAIRLINE, _SPECK = 0.0015, 0.015
_MIDDLE = signal("scale('x', (datum.start + datum.end) / 2)")


class Series(NamedTuple):
    title: str
    colour: str
    read: AbundanceGetter
    is_total: bool = False


def flag_name(flag: Qartod) -> str:
    return flag.name.lower().replace("_", " ")


def stamp(origin: str, model: Bundle | None) -> str:
    """What each chart says of its data."""
    return f"{origin}; re-estimated by {model.model_id[:12]}" if model else origin


def reestimated(model: Bundle) -> str:
    return (
        f"Re-estimated from the sample of pulses by model {model.model_id} ({model.manifest.name}). "
        "The raw counts of classes are of sampled pulses. "
        "Alerts, example pulses, and the dashboard's latest total, warnings and model are as recorded."
    )


def milliseconds(moment: datetime) -> int:
    return round(1000 * moment.timestamp())


class Timeline:
    """Steps in order, with None for each gap. One is drawn up to the next if under `step_s` lies between."""

    def __init__(
        self, steps: Sequence[Interval], step_s: float, origin: str, wanted: RecordFilter = ALL_TIME
    ) -> None:
        first, last = steps[0].start_utc, max(one.end_utc for one in steps)
        first, last = min(first, wanted.start or first), max(last, min(wanted.end or last, datetime.now(UTC)))
        self._origin, self._title = origin, f"UTC, from {first:%Y-%m-%d}"
        self.limits = reached, end = milliseconds(first), milliseconds(last)
        hairline = max(_HAIRLINE * (end - reached), 1)
        self.steps: list[Interval | None] = []
        self.spans: list[list[int]] = []
        for step in (*steps, None):
            start = milliseconds(step.start_utc) if step else end
            if start - reached >= max(hairline, 1000 * step_s) or start - reached < -hairline:
                # Runs that overlap, as replayed files do, are parted by a gap of no length.
                self.steps.append(None)
                self.spans.append([min(reached, start), start])
            elif self.spans and step:
                self.spans[-1][1] = max(start, self.spans[-1][0])
            if step:
                self.steps.append(step)
                self.spans.append([start, milliseconds(step.end_utc)])
                reached = max(reached, self.spans[-1][1])
        # A buoy that mostly sleeps has stretches so short that they need dots.
        lines = self._stretches(self._each(lambda _: "line"))
        specks = [(a, b) for a, b, _ in lines if b - a < _SPECK * (end - self.limits[0])]
        self._is_dotted = [any(a <= start < b for a, b in specks) for start, _ in self.spans]

    def _each(self, read: Callable[[Interval], Any], in_gaps: object = None) -> list[Any]:
        return [read(one) if one else in_gaps for one in self.steps]

    def _stretches(self, kinds: Iterable[str | None]) -> Iterator[tuple[int, int, str]]:
        """The start, end and kind of each run of alike steps."""
        for kind, run in groupby(zip(kinds, self.spans, strict=True), lambda pair: pair[0]):
            spans = [span for _, span in run]
            if kind and (kind != NO_DATA or spans[-1][1] > spans[0][0]):
                yield spans[0][0], spans[-1][1], kind

    def _plot(self, y: Spec, marks: Sequence[Spec], *data: Spec, height: int) -> Spec:
        """The page sets `cursor` to the times that the pointer is on."""
        place = {"x": signal("scale('x', cursor[0])"), "x2": signal("scale('x', cursor[1]) + 1")}
        cursor = mark("rect", **place, height=signal("cursor[1] ? height : 0"), fill=SEA, opacity=0.22)
        x = {"type": "utc", "domain": self.limits, "clamp": True}
        spec = plot(x, y, [*marks, cursor], *data, height=height, origin=self._origin, titles=[self._title])
        return spec | {"signals": [{"name": "cursor", "value": [0, 0]}]}

    def _lines(self, y: Spec, columns: Columns, marks: list[Spec], shades: Any, height: int) -> Spec:
        """`columns` and `shades` have a value for each step, and marks are drawn from `steps` or `dots`."""
        start, end = zip(*self.spans, strict=True)
        rows = {"start": start, "end": end} | {name: numbers(values) for name, values in columns.items()}
        ends = {"type": "fold", "fields": ["start", "end"], "as": ["edge", "time"]}
        dots = table("dots", {name: [*compress(values, self._is_dotted)] for name, values in rows.items()})
        # Gaps first, so that they cover no narrow shade.
        stretches = sorted(self._stretches(shades), key=lambda one: one[2] != NO_DATA)
        shaded = [{"start": a, "end": b, "colour": _SHADES[kind]} for a, b, kind in stretches]
        data = table("steps", rows, ends), dots, {"name": "bars", "values": shaded}
        return self._plot(y, [_bars(y=0, height=signal("height")), *marks], *data, height=height)

    def captions(self) -> list[str]:
        def caption(one: Interval | None, span: list[int]) -> str:
            start, end = (datetime.fromtimestamp(at / 1000, UTC) for at in span)
            start, end = (one.start_utc, one.end_utc) if one else (start, end)
            day = "%d %b " * (end.date() != start.date())
            times = f"{start:%d %b %Y %H:%M:%S} to {end:{day}%H:%M:%S} UTC"
            if not one:
                return f"{times} · {NO_DATA}"
            parts = [f"{format_duration(one.live_s)} live", f"quality {flag_name(one.flags['aggregate'])}"]
            parts += [name.replace("_", " ") for name in one.warnings]
            return " · ".join([times, *parts] + ["still filling, or cut short"] * (not one.closed))

        return list(map(caption, self.steps, self.spans))

    def quantities(self) -> list[str]:
        """Those that any interval has."""
        kinds = [kind for one in self.steps if one for kind in (one.total, one.unknown) if kind]
        return [name for name, (key, *_) in QUANTITIES.items() if any(getattr(kind, key) for kind in kinds)]

    def chart(self, series: Series, quantity: str, log: bool = False) -> Chart:
        key, unit, factor = QUANTITIES[quantity]

        def point(one: Interval) -> tuple[Estimate | None, float | None, str, str]:
            """The estimate, the detection limit, the shade, and what the pointer reads."""
            if has_failed(one):
                return None, None, _FAILED, _FAILED
            kind, shade = series.read(one) or Abundance(0), "suspect" * is_suspect(one, series.is_total)
            if (found := getattr(kind, key)) and factor != 1:
                found = Estimate(factor * found.value, factor * found.low, found.high and factor * found.high)
            notes = [shade, UNDETECTED * (not one.lower_bound and is_undetected(kind))] if found else []
            limit = kind.detection_limit_per_ml if quantity == "concentration" else None
            return found, limit, shade, ", ".join(filter(None, [format_estimate(found), *notes]))

        found, limits, shades, readings = zip(*self._each(point, (None, None, NO_DATA, NO_DATA)), strict=True)
        closed = [one if one and one.high is not None else None for one in found]
        columns = {name: [getattr(one, name, None) for one in closed] for name in ("value", "low", "high")}
        # A lower bound is no estimate: it is drawn as a floor.
        columns["floor"] = [(one.low or None) if one and one.high is None else None for one in found]
        marks = [
            _steps("area", "high", y2=("y", "low"), fill=series.colour, opacity=0.25),
            _steps("line", "limit", stroke=FAINT, strokeWidth=1, strokeDash=[1, 3]) | {"clip": True},
            _steps("line", "value", stroke=series.colour, strokeWidth=1.4),
            _dots("rule", "high", y2=("y", "low"), stroke=series.colour, strokeWidth=5, strokeOpacity=0.3),
            _dots("symbol", "value", fill=series.colour, size=30),
            _steps("line", "floor", stroke=INK, strokeWidth=1.4),
            mark("symbol", "floors", x=_MIDDLE, y=("y", "floor"), shape="triangle-up", size=36, fill=INK),
        ]
        legend = {"estimate with 95% limits": "#b9ccd4"} | {k: v for k, v in _SHADES.items() if k in shades}
        symbols = {"··· detection limit": any(limits), "▲ at least this": any(columns["floor"])}
        labelled = (one for one in self.steps if one and one.model_id and not one.summary)
        for start in (b.start_utc for a, b in pairwise(labelled) if a.model_id != b.model_id):
            place = {"x": {"scale": "x", "value": milliseconds(start)}, "y": 0, "y2": signal("height")}
            marks.append(mark("rule", **place, stroke=INK, strokeDash=[4, 3], opacity=0.6))
            symbols["¦ model changed"] = True
        legend |= {name: "" for name, is_drawn in symbols.items() if is_drawn}
        y = value_scale([columns[name] for name in ("value", "high", "floor")], log)
        spec = self._lines(y, columns | {"limit": limits}, marks, shades, 230 if series.is_total else 160)
        only_floors = {"type": "filter", "expr": "isValid(datum.floor) && datum.edge == 'end'"}
        spec["data"] += ({"name": "floors", "source": "steps", "transform": [only_floors]},)
        return Chart(series.title, unit, spec, legend, "wide" if series.is_total else "panel", readings)

    def charts(self, series: Iterable[Series], quantity: str, log: bool = False) -> list[Chart]:
        return [self.chart(one, quantity, log) for one in series]

    def flags(self, alerts: Sequence[AlertEntry], tests: Sequence[str] = ("aggregate",)) -> Chart:
        """A strip for each of these QARTOD tests, and for each warning and alert that there was."""
        rows = {f"QARTOD {k}": [flag_name(one.flags[k]) if one else "" for one in self.steps] for k in tests}
        for name in WARNINGS:
            rows[name] = ["suspect" * bool(one and name in one.warnings) for one in self.steps]
        rows["simulated"] = self._each(lambda one: "noted" * (one.origin == "simulated"))
        rows["by satellite"] = self._each(lambda one: "noted" * one.summary)
        rows["time in doubt"] = self._each(lambda one: "noted" * (one.clock in _DOUBTFUL_CLOCKS))
        strips = {name.replace("_", " "): [*self._stretches(kinds)] for name, kinds in rows.items()}
        since: dict[str, int] = {}
        for alert in alerts:
            if alert.raised:
                since.setdefault(alert.name, milliseconds(alert.time_utc))
            elif alert.name in since:
                stretch = since.pop(alert.name), milliseconds(alert.time_utc), "alert raised"
                strips.setdefault(alert.name, []).append(stretch)
        for name, start in since.items():
            strips.setdefault(name, []).append((start, self.limits[1], "alert raised"))
        # Anchors move by a little between an interval's start and an alert at its end.
        shown = [(name, *one) for name in strips for one in strips[name]]
        shown = [one for one in shown if one[2] > self.limits[0] and one[1] < self.limits[1] + 1000]
        names = [*dict.fromkeys(one[0] for one in shown)]
        shown += [(name, *self.limits, "") for name in names]
        bars = [{"row": row, "start": a, "end": b, "colour": _FLAGS[kind]} for row, a, b, kind in shown[::-1]]
        labels = mark("text", "names", text={"field": "data"}, y=("y", "data"), dy=11, limit=signal("width"))
        marks = [_bars(y={"scale": "y", "field": "row", "offset": 14}, height=8), labels]
        data = {"name": "bars", "values": bars}, {"name": "names", "values": names}
        spec = self._plot({"type": "band", "domain": names}, marks, *data, height=50 + 25 * len(names))
        key = {kind: _FLAGS[kind] for *_, kind in shown if kind not in ("noted", "")}
        return Chart("Flags and alerts", "", spec | {"axes": spec["axes"][:1]}, key, "wide")

    def health(self) -> Iterator[Chart]:
        channels = dict.fromkeys(name for one in self.steps if one for name in one.channels)
        unit = " or ".join(dict.fromkeys(one.unit for one in self.steps if one))

        for title, name in (("Background", "baseline"), ("Noise", "noise")) if channels else ():
            levels = {one: self._each(partial(level_of, name=name, channel=one)) for one in channels}
            yield self._levels(title, unit, levels)
        if not channels:
            yield self._levels("Noise", unit, {"trigger": self._each(attrgetter("health.trigger_noise"))})
        live = self._each(lambda one: 100 * one.live_s / one.duration_s)
        classified = self._each(lambda one: 100 * one.health.classified_share if one.model_id else None)
        yield self._levels("Time and particles in use", "%", {"live time": live, "classified": classified})
        keys = {"overlapping": "coincident_share", "hidden": "hidden_share", "clipped": "saturated_share"}
        crowding = {k: [one and 100 * getattr(one.health, keys[k]) for one in self.steps] for k in keys}
        yield self._levels("Crowding", "% of pulses", crowding)

    def _levels(self, title: str, unit: str, lines: Columns) -> Chart:
        columns, colours = {f"y{at}": lines[name] for at, name in enumerate(lines)}, colours_of([*lines])
        marks = [_steps("line", f"y{at}", stroke=colours[k], strokeWidth=1.2) for at, k in enumerate(lines)]
        marks += [_dots("symbol", f"y{at}", fill=colours[k], size=20) for at, k in enumerate(lines)]
        shades = self._each(lambda _: "", NO_DATA)
        readings = [
            shade or " · ".join("-" if value is None else format_number(value) for value in values)
            for shade, *values in zip(shades, *lines.values(), strict=True)
        ]
        spec = self._lines(value_scale([*lines.values()]), columns, marks, shades, 160)
        return Chart(title, unit, spec, colours, readings=readings)


def _steps(kind: str, column: str, **channels: object) -> Spec:
    defined = signal(f"isValid(datum.{column})")
    return mark(kind, "steps", x=("x", "time"), y=("y", column), defined=defined, **channels)


def _dots(kind: str, column: str, **channels: object) -> Spec:
    opacity = signal(f"isValid(datum.{column}) ? 1 : 0")
    return mark(kind, "dots", x=_MIDDLE, y=("y", column), opacity=opacity, **channels)


def _bars(**channels: object) -> Spec:
    width = signal("max(scale('x', datum.end) - scale('x', datum.start), 3)")
    return mark("rect", "bars", x=("x", "start"), width=width, fill={"field": "colour"}, **channels)


def series_of(classes: Sequence[str]) -> list[Series]:
    """The total, and if there are classes, each of them and the unknown particles."""

    def of_class(name: str) -> AbundanceGetter:
        return lambda one: one.classes.get(name)

    series = [Series(name, colour, of_class(name)) for name, colour in colours_of(classes).items()]
    unknown = [Series("Unknown to the model", UNKNOWN_COLOUR, attrgetter("unknown"))] * bool(classes)
    return [Series("All particles", SEA, attrgetter("total"), True), *series, *unknown]
