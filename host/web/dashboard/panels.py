"""What a buoy's page draws against time: abundances with their bands, flags, and health."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from matplotlib.colors import to_hex

from edge.contracts.intervals import WARNINGS, Abundance, Estimate, Interval, Qartod, format_number
from edge.records.reader import AlertEntry
from host.export.columns import level_of
from host.store.intervals import History
from host.store.reliability import has_failed, is_suspect, without_stubs
from host.web.charts import colours_of
from host.web.dashboard.axes import Tick, TimeAxis, ValueAxis, columns
from host.web.node_report import format_duration

# By the name in an address: the field of an abundance, its unit, and its factor.
QUANTITIES = {
    "concentration": ("concentration_per_ml", "per mL", 1),
    "rate": ("rate_per_s", "per s", 1),
    "share": ("share", "%", 100),
}
_TOTAL_COLOUR, _UNKNOWN_COLOUR = "#12506b", "#6b7580"


@dataclass
class Panel:
    title: str
    unit: str
    ticks: list[Tick]
    # What the pointer shows for each interval.
    readings: list[str]
    # SVG paths: the class of the style sheet, the colour if it has its own, and the outline.
    paths: list[tuple[str, str | None, str]] = field(default_factory=list)
    key: dict[str, str] = field(default_factory=dict)


def palette(names: Sequence[str]) -> dict[str, str]:
    return {name: to_hex(colour) for name, colour in colours_of(names).items()}


def flag_name(flag: Qartod) -> str:
    return flag.name.lower().replace("_", " ")


def format_estimate(estimate: Estimate | None, factor: float = 1) -> str:
    if estimate is None or (estimate.high is None and not estimate.low):
        return "not known"
    if estimate.high is None:
        return f"at least {format_number(factor * estimate.low)}"
    # A fit leaves a trace for a zero.
    shown = (each * (each > 1e-6 * estimate.high) for each in (estimate.value, estimate.low, estimate.high))
    value, low, high = (format_number(factor * each) for each in shown)
    return f"{value} ({low} to {high})"


def reading(interval: Interval, estimate: Estimate | None, of_total: bool, factor: float = 1) -> str:
    if has_failed(interval):
        return "failed a test"
    return format_estimate(estimate, factor) + ", suspect" * bool(estimate and is_suspect(interval, of_total))


class Timeline:
    """The panels of a history that has at least one interval."""

    def __init__(self, history: History) -> None:
        self._intervals = intervals = without_stubs(history.intervals, bool(history.step))
        self.axis = axis = TimeAxis(intervals, history.step_s)
        self.gaps = columns(axis.gaps)
        self.failed = axis.where(map(has_failed, intervals))
        self.model_changes = "".join(
            f"M{axis.place(after.start_utc)} 0V100"
            for before, after in pairwise(one for one in intervals if not one.summary)
            if before.model_id != after.model_id
        )
        self.captions = [_caption(one) for one in intervals]

    def quantities(self) -> list[str]:
        """Those that any interval has."""
        kinds = [kind for one in self._intervals for kind in (one.total, one.unknown) if kind]
        return [name for name, (key, *_) in QUANTITIES.items() if any(getattr(kind, key) for kind in kinds)]

    def total(self, quantity: str, log: bool) -> Panel:
        totals = [one.total for one in self._intervals]
        return self._abundance("All particles", _TOTAL_COLOUR, totals, quantity, log, of_total=True)

    def classes(self, quantity: str, log: bool) -> Iterator[Panel]:
        names = list(dict.fromkeys(name for one in self._intervals for name in one.classes))
        for name, colour in palette(names).items():
            yield self._abundance(
                name, colour, [one.classes.get(name) for one in self._intervals], quantity, log
            )
        if names:
            unknown = [one.unknown for one in self._intervals]
            yield self._abundance("unknown", _UNKNOWN_COLOUR, unknown, quantity, log)

    def _abundance(
        self,
        title: str,
        colour: str,
        kinds: Sequence[Abundance | None],
        quantity: str,
        log: bool,
        of_total: bool = False,
    ) -> Panel:
        key, unit, factor = QUANTITIES[quantity]
        kinds = [None if has_failed(one) else kind for one, kind in zip(self._intervals, kinds, strict=True)]
        estimates: list[Estimate | None] = [getattr(kind, key, None) for kind in kinds]
        lows = [None if one is None else factor * one.low for one in estimates]
        highs = [None if one is None or one.high is None else factor * one.high for one in estimates]
        values = [None if one is None or one.high is None else factor * one.value for one in estimates]
        # A lower bound is no estimate: it is drawn as a floor, open to the top.
        floors = [low if high is None else None for low, high in zip(lows, highs, strict=True)]
        scale = ValueAxis([*values, *highs, *floors], log)
        paths: list[tuple[str, str | None, str]] = [
            ("doubted", None, self.axis.where(is_suspect(one, of_total) for one in self._intervals)),
            ("band", colour, self.axis.band(lows, highs, scale)),
            ("line", colour, self.axis.steps(values, scale)),
            ("bound", None, self.axis.band(floors, [math.inf] * len(floors), scale)),
            ("floor", None, self.axis.steps(floors, scale)),
        ]
        if quantity == "concentration":
            limits = [kind.detection_limit_per_ml if kind else None for kind in kinds]
            paths.insert(0, ("limit", None, self.axis.steps(limits, scale)))
        readings = [reading(*pair, of_total, factor) for pair in zip(self._intervals, estimates, strict=True)]
        return Panel(title, unit, scale.ticks, readings, paths)

    def strips(self, alerts: Sequence[AlertEntry]) -> list[tuple[str, str, dict[str, str]]]:
        """A title, its explanation, and by class of the style sheet the stretches to fill."""
        intervals, where = self._intervals, self.axis.where
        quality = {
            flag.name.lower(): where(one.flags["aggregate"] == flag for one in intervals) for flag in Qartod
        }
        strips = [("quality", "the aggregate QARTOD flag", quality)]
        for name, meaning in WARNINGS.items():
            flagged = where(name in one.warnings for one in intervals)
            strips.append((name.replace("_", " "), meaning, {"suspect": flagged}))
        for name, spans in self._raised(alerts).items():
            strips.append((name, "while this alert was raised", {"raised": columns(spans)}))
        simulated = where(one.origin == "simulated" for one in intervals)
        doubtful = where(one.clock in ("unsynchronised", "replayed") for one in intervals)
        strips += [
            ("simulated", "not measured", {"simulated": simulated}),
            ("by satellite", "known only from a summary", {"noted": where(one.summary for one in intervals)}),
            ("time in doubt", "the clock was not set, or a file was replayed", {"noted": doubtful}),
        ]
        return [strip for strip in strips if any(strip[2].values())]

    def _raised(self, alerts: Sequence[AlertEntry]) -> dict[str, list[tuple[float, float]]]:
        spans: dict[str, list[tuple[float, float]]] = {}
        since: dict[str, float] = {}
        for alert in alerts:
            place = self.axis.place(alert.time_utc)
            if alert.raised and alert.time_utc.timestamp() <= self.axis.end_s:
                since.setdefault(alert.name, place)
            elif (start := since.pop(alert.name, None)) is not None and place > 0:
                spans.setdefault(alert.name, []).append((start, place))
        for name, start in since.items():
            spans.setdefault(name, []).append((start, 100))
        return spans

    def health(self) -> Iterator[Panel]:
        whole = [one for one in self._intervals if one.channels]
        channels = dict.fromkeys(name for one in whole for name in one.channels)
        unit = " or ".join(dict.fromkeys(one.unit for one in whole))

        def level(name: str, channel: str) -> Callable[[Interval], float | None]:
            return lambda one: level_of(one, name, channel)

        def percent(key: str) -> Callable[[Interval], float | None]:
            return lambda one: 100 * getattr(one.health, key)

        if channels:
            yield self._lines("Background", unit, {name: level("baseline", name) for name in channels})
            yield self._lines("Noise", unit, {name: level("noise", name) for name in channels})
        uses = {
            "live time": lambda one: 100 * one.live_s / one.duration_s if one.duration_s else None,
            "classified": percent("classified_share"),
        }
        yield self._lines("Time and particles put to use", "%", uses)
        crowding = {"overlapping": "coincident_share", "hidden": "hidden_share", "clipped": "saturated_share"}
        yield self._lines("Crowding", "% of pulses", {name: percent(key) for name, key in crowding.items()})

    def _lines(self, title: str, unit: str, lines: Mapping[str, Callable[[Interval], float | None]]) -> Panel:
        series = [[read(one) for one in self._intervals] for read in lines.values()]
        scale, colours = ValueAxis(value for values in series for value in values), palette(list(lines))
        readings = [
            " · ".join("-" if value is None else format_number(value) for value in values)
            for values in zip(*series, strict=True)
        ]
        panel = Panel(title, unit, scale.ticks, readings, key=colours)
        for colour, values in zip(colours.values(), series, strict=True):
            panel.paths.append(("line", colour, self.axis.steps(values, scale)))
        return panel


def _caption(one: Interval) -> str:
    until = "%H:%M:%S" if one.end_utc.date() == one.start_utc.date() else "%d %b %H:%M:%S"
    parts = [
        f"{one.start_utc:%d %b %Y %H:%M:%S} to {one.end_utc.strftime(until)} UTC",
        f"{format_duration(one.live_s)} live",
        f"quality {flag_name(one.flags['aggregate'])}",
        *(name.replace("_", " ") for name in one.warnings),
    ]
    return " · ".join(parts + ["still filling, or cut short"] * (not one.closed))
