"""Charts of intervals against time, for the dashboard and the report: abundances, flags and health."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from edge.contracts.bundle import Bundle
from edge.contracts.intervals import WARNINGS, Abundance, Estimate, Interval, Qartod, format_number
from edge.records.reader import AlertEntry
from host.export.columns import level_of
from host.store.filters import ALL_TIME, RecordFilter
from host.store.reliability import has_failed, is_suspect
from host.web.charts import UNKNOWN_COLOUR, colours_of
from host.web.headlines import AbundanceGetter, format_duration, format_estimate, is_undetected
from host.web.vega import FAINT, INK, SEA, Chart, Spec, mark, numbers, plot, signal, table, value_scale

# By the name in an address: the field of an abundance, its unit, and its factor.
QUANTITIES = {
    "concentration": ("concentration_per_ml", "per mL", 1),
    "rate": ("rate_per_s", "per s", 1),
    "share": ("share", "%", 100),
}
NO_DATA = "no data"
_SHADES = {NO_DATA: "#e3e7ea", "suspect": "#fdf1d2", "failed a test": "#f8d7d3"}
_FLAGS = {"pass": "#7cc096", "not evaluated": "#cfd6dc", "suspect": "#f0b429", "fail": "#c2362c"}
_FLAGS |= {"missing": "#39424c", "alert raised": "#7d3cc8", "noted": "#3d9bd1", "": "#f1f3f5"}
# As a share of the axis. A narrower gap would not show.
_HAIRLINE = 0.0015


class Series(NamedTuple):
    title: str
    colour: str
    read: AbundanceGetter
    is_total: bool = False


class Point(NamedTuple):
    """A step of an abundance chart. One that failed has no estimate."""

    estimate: Estimate | None
    reading: str
    shade: str | None = None
    detection_limit: float | None = None


def flag_name(flag: Qartod) -> str:
    return flag.name.lower().replace("_", " ")


def stamp(origin: str, model: Bundle | None) -> str:
    """What each chart says of its data."""
    return f"{origin}; re-estimated by {model.model_id[:12]}" if model else origin


def reestimated(model: Bundle) -> str:
    return (
        f"Re-estimated from the sample of pulses by model {model.model_id} ({model.manifest.name}). "
        "Alerts, the dashboard's latest total and model, and a report's example pulses are as recorded."
    )


def milliseconds(moment: datetime) -> int:
    return round(1000 * moment.timestamp())


class TimeAxis:
    """Steps in order, with None for each gap. One is drawn up to the next if under `step_s` lies between."""

    def __init__(
        self, steps: Sequence[Interval], step_s: float, origin: str, wanted: RecordFilter = ALL_TIME
    ) -> None:
        first, last = steps[0].start_utc, max(one.end_utc for one in steps)
        first, last = min(first, wanted.start or first), max(last, min(wanted.end or last, datetime.now(UTC)))
        self.origin, self._title = origin, f"UTC, from {first:%Y-%m-%d}"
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

    def each(self, read: Callable[[Interval], Any], in_gaps: object = None) -> list[Any]:
        return [read(one) if one else in_gaps for one in self.steps]

    def stretches(self, kinds: Iterable[str | None]) -> Iterator[tuple[int, int, str]]:
        """The start, end and kind of each run of alike steps."""
        for kind, run in groupby(zip(kinds, self.spans, strict=True), lambda pair: pair[0]):
            spans = [span for _, span in run]
            if kind and (kind != NO_DATA or spans[-1][1] > spans[0][0]):
                yield spans[0][0], spans[-1][1], kind

    def plot(self, y: Spec, marks: Sequence[Spec], *data: Spec, height: int) -> Spec:
        """The page sets `cursor` to the times that the pointer is on."""
        place = {"x": signal("scale('x', cursor[0])"), "x2": signal("scale('x', cursor[1]) + 1")}
        cursor = mark("rect", **place, height=signal("cursor[1] ? height : 0"), fill=SEA, opacity=0.22)
        x = {"type": "utc", "domain": self.limits, "clamp": True}
        spec = plot(x, y, [*marks, cursor], *data, height=height, origin=self.origin, titles=[self._title])
        return spec | {"signals": [{"name": "cursor", "value": [0, 0]}]}

    def lines(
        self, y: Spec, columns: Mapping[str, Any], marks: Sequence[Spec], shades: Any, height: int = 160
    ) -> Spec:
        """`columns` and `shades` have a value for each step, and the marks are drawn from `steps`."""
        start, end = zip(*self.spans, strict=True)
        rows = {"start": start, "end": end} | {name: numbers(values) for name, values in columns.items()}
        ends = {"type": "fold", "fields": ["start", "end"], "as": ["edge", "time"]}
        shaded = [{"start": a, "end": b, "colour": _SHADES[kind]} for a, b, kind in self.stretches(shades)]
        data = table("steps", rows, ends), {"name": "bars", "values": shaded}
        spec = self.plot(y, marks, *data, height=height)
        # Beneath the grid.
        spec["marks"].insert(0, _bars(y=0, height=signal("height")))
        return spec

    def abundance(self, points: Sequence[Point | None], colour: str, log: bool, height: int = 160) -> Spec:
        found = [one.estimate if one else None for one in points]
        closed = [one if one and one.high is not None else None for one in found]
        columns = {name: [getattr(one, name, None) for one in closed] for name in ("value", "low", "high")}
        # A lower bound is no estimate: it is drawn as a floor.
        columns["floor"] = [(one.low or None) if one and one.high is None else None for one in found]
        y = value_scale([*columns["high"], *columns["floor"], *columns["value"]], log)
        columns["limit"] = [one.detection_limit if one else None for one in points]
        above = {"x": signal("scale('x', (datum.start + datum.end) / 2)"), "y": ("y", "floor")}
        marks = [
            _steps("area", "high", y2=("y", "low"), fill=colour, opacity=0.25),
            _steps("line", "limit", stroke=FAINT, strokeWidth=1, strokeDash=[1, 3]) | {"clip": True},
            _steps("line", "value", stroke=colour, strokeWidth=1.4),
            _steps("line", "floor", stroke=INK, strokeWidth=1.4),
            mark("symbol", "floors", **above, shape="triangle-up", size=36, fill=INK),
        ]
        spec = self.lines(y, columns, marks, [one.shade if one else NO_DATA for one in points], height)
        floors = {"name": "floors", "source": "steps"}
        floors_only = {"type": "filter", "expr": "isValid(datum.floor) && datum.edge == 'end'"}
        return spec | {"data": [*spec["data"], floors | {"transform": [floors_only]}]}


def _steps(kind: str, column: str, **channels: object) -> Spec:
    defined = signal(f"isValid(datum.{column})")
    return mark(kind, "steps", x=("x", "time"), y=("y", column), defined=defined, **channels)


def _bars(**channels: object) -> Spec:
    width = signal("max(scale('x', datum.end) - scale('x', datum.start), 1.5)")
    return mark("rect", "bars", x=("x", "start"), width=width, fill={"field": "colour"}, **channels)


def abundance_key(points: Sequence[Point | None]) -> dict[str, str]:
    """Of the marks that these points need."""
    shades = {one.shade if one else NO_DATA for one in points}
    key = {"estimate with 95% limits": "#b9ccd4"} | {k: v for k, v in _SHADES.items() if k in shades}
    if any(one and one.detection_limit for one in points):
        key["··· detection limit"] = ""
    if any(one and one.estimate and one.estimate.high is None for one in points):
        key["▲ at least this"] = ""
    return key


class Timeline(TimeAxis):
    def captions(self) -> list[str]:
        def caption(one: Interval | None, span: list[int]) -> str:
            start, end = (datetime.fromtimestamp(at / 1000, UTC) for at in span)
            start, end = (one.start_utc, one.end_utc) if one else (start, end)
            times = (
                f"{start:%d %b %Y %H:%M:%S} to {end:{'%d %b ' * (end.date() != start.date())}%H:%M:%S} UTC"
            )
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

        def point(one: Interval) -> Point:
            if has_failed(one):
                return Point(None, "failed a test", "failed a test")
            kind, shade = series.read(one) or Abundance(0), "suspect" * is_suspect(one, series.is_total)
            if (found := getattr(kind, key)) and factor != 1:
                found = Estimate(factor * found.value, factor * found.low, found.high and factor * found.high)
            notes = (
                [shade, "under the detection limit" * (not one.lower_bound and is_undetected(kind))]
                if found
                else []
            )
            limit = kind.detection_limit_per_ml if quantity == "concentration" else None
            return Point(found, ", ".join(filter(None, [format_estimate(found), *notes])), shade, limit)

        points = self.each(point)
        spec = self.abundance(points, series.colour, log, 230 if series.is_total else 160)
        legend, whole = abundance_key(points), (one for one in self.steps if one and not one.summary)
        for start in (b.start_utc for a, b in pairwise(whole) if a.model_id != b.model_id):
            place = {"x": {"scale": "x", "value": milliseconds(start)}, "y": 0, "y2": signal("height")}
            spec["marks"].append(mark("rule", **place, stroke=INK, strokeDash=[4, 3], opacity=0.6))
            legend["¦ model changed"] = ""
        readings = [one.reading if one else NO_DATA for one in points]
        return Chart(series.title, unit, spec, legend, "wide" if series.is_total else "panel", readings)

    def charts(self, series: Iterable[Series], quantity: str, log: bool = False) -> list[Chart]:
        return [self.chart(one, quantity, log) for one in series]

    def flags(self, alerts: Sequence[AlertEntry], tests: Sequence[str] = ("aggregate",)) -> Chart:
        """A strip for each of these QARTOD tests, and for each warning and alert that there was."""
        rows = {test: self.each(attrgetter("flags")) for test in tests}
        rows = {f"QARTOD {test}": [one and flag_name(one[test]) for one in rows[test]] for test in rows}
        for name in WARNINGS:
            rows[name] = [one and "suspect" * (name in one.warnings) for one in self.steps]
        rows["simulated"] = self.each(lambda one: "noted" * (one.origin == "simulated"))
        rows["by satellite"] = self.each(lambda one: "noted" * one.summary)
        rows["time in doubt"] = self.each(lambda one: "noted" * (one.clock in ("unsynchronised", "replayed")))
        strips = {name.replace("_", " "): [*self.stretches(kinds)] for name, kinds in rows.items()}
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
        spec = self.plot({"type": "band", "domain": names}, marks, *data, height=50 + 25 * len(names))
        key = {kind: _FLAGS[kind] for *_, kind in shown if kind not in ("noted", "")}
        return Chart("Flags and alerts", "", spec | {"axes": spec["axes"][:1]}, key, "wide")

    def health(self) -> Iterator[Chart]:
        channels = dict.fromkeys(name for one in self.steps if one for name in one.channels)
        unit = " or ".join(dict.fromkeys(one.unit for one in self.steps if one))

        def percent(key: str) -> Callable[[Interval], float | None]:
            return lambda one: 100 * getattr(one.health, key)

        for title, name in (("Background", "baseline"), ("Noise", "noise")) if channels else ():
            yield self._levels(
                title, unit, {one: partial(level_of, name=name, channel=one) for one in channels}
            )
        if not channels:
            yield self._levels("Noise", unit, {"at the trigger": attrgetter("health.trigger_noise")})
        uses = {
            "live time": lambda one: 100 * one.live_s / one.duration_s,
            "classified": lambda one: 100 * one.health.classified_share if one.model_id else None,
        }
        yield self._levels("Time and particles put to use", "%", uses)
        crowding = {"overlapping": "coincident_share", "hidden": "hidden_share", "clipped": "saturated_share"}
        yield self._levels("Crowding", "% of pulses", {name: percent(key) for name, key in crowding.items()})

    def _levels(
        self, title: str, unit: str, lines: Mapping[str, Callable[[Interval], float | None]]
    ) -> Chart:
        columns, colours = (
            {f"y{at}": self.each(read) for at, read in enumerate(lines.values())},
            colours_of([*lines]),
        )
        marks = [
            _steps("line", name, stroke=colour, strokeWidth=1.2)
            for name, colour in zip(columns, colours.values(), strict=True)
        ]
        spec = self.lines(
            value_scale([*columns.values()]), columns, marks, self.each(lambda _: None, NO_DATA)
        )
        readings = [
            " · ".join("-" if value is None else format_number(value) for value in values)
            if step
            else NO_DATA
            for step, *values in zip(self.steps, *columns.values(), strict=True)
        ]
        return Chart(title, unit, spec, colours, readings=readings)


def series_of(classes: Sequence[str]) -> list[Series]:
    """The total, and if there are classes, each of them and the unknown particles."""

    def of_class(name: str) -> AbundanceGetter:
        return lambda one: one.classes.get(name)

    series = [Series(name, colour, of_class(name)) for name, colour in colours_of(classes).items()]
    unknown = [Series("Unknown to the model", UNKNOWN_COLOUR, attrgetter("unknown"))] * bool(classes)
    return [Series("All particles", SEA, attrgetter("total"), True), *series, *unknown]
