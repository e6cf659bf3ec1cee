"""`host report`: what a node found and how it fared, on one page."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from operator import add, attrgetter
from pathlib import Path

from edge import __version__
from edge.console import progress
from edge.contracts.bundle import Bundle
from edge.contracts.intervals import WARNINGS, Interval, Qartod, QcFlag
from edge.contracts.settings import Site, read_settings
from edge.records.changes import read_changes
from edge.records.clock import utc_from_microseconds
from edge.records.reader import AlertEntry, Records
from host.export.columns import QARTOD_TESTS
from host.store.alerts import alert_history
from host.store.filters import RecordFilter
from host.store.intervals import STEPS, DatasetInfo, IntervalStore, has_flow
from host.store.reliability import has_failed, without_stubs
from host.web.headlines import TOLERATED, Headlines, format_duration, is_usable, round_figure
from host.web.markup import alarm, element, figures, page, saving_page, table, tiles
from host.web.sample_pulses import example_sections, node_examples
from host.web.timelines import QUANTITIES, Series, Timeline, reestimated, series_of, stamp

# A panel is a few hundred pixels wide. Longer records are added up to hours, and then to days.
MOST_POINTS = 750
MOST_CLASSES = 30
_MOST_ROWS = 40
# Each is shown if it holds for any interval.
_CAVEATS: dict[str, Callable[[Interval], object]] = {
    "The signal is simulated, not measured.": lambda one: one.origin == "simulated",
    "Nobody declared whether the signal was measured or simulated.": lambda one: one.origin == "unknown",
    "The model was trained on simulated particles, so its labels may not hold for these.": (
        lambda one: one.model_origin == "simulated" and one.origin != "simulated"
    ),
    "No model labelled the pulses, so there are totals but no classes.": lambda one: not one.model_id,
    "The model ships no correction. Its labels, taken as they are, overstate rare classes.": (
        lambda one: one.model_id and not one.shares_corrected
    ),
    "instrument.toml has no [flow], so there are rates but no concentrations.": (
        lambda one: one.duration_s and not has_flow(one) and (one.live_s or not one.summary)
    ),
    "These are summaries by satellite: rounded, with no pulses and no levels of single channels.": (
        lambda one: one.summary
    ),
    "Segmented pulses span no time, so they have counts but no rates.": lambda one: not one.duration_s,
    "Particles went unseen, so the figures marked ≥ or ▲ are lower bounds.": lambda one: one.lower_bound,
    "The node replayed a file with no start_utc in its sidecar, so times tell when it was read.": (
        lambda one: one.clock == "replayed"
    ),
    "The node's clock was not synchronised, so times may be wrong.": lambda one: (
        one.clock == "unsynchronised"
    ),
}


def write_node_report(
    node: Path, wanted: RecordFilter, path: Path, model: Bundle | None = None
) -> DatasetInfo:
    with Records(node) as records, saving_page(path) as save:
        info, site = DatasetInfo(IntervalStore(records, model=model), wanted), read_settings(node).site
        info.require_intervals()
        report = _NodeReport(info)
        parts = [
            *report.heading(site),
            *report.abundances(),
            *report.quality(),
            *report.examples(),
            *report.health(),
            *report.changes(),
            *report.provenance(site),
        ]
        save(page(f"{site.name or node.resolve().name} (origin: {info.origin})", parts))
    return info


class _NodeReport:
    def __init__(self, info: DatasetInfo) -> None:
        self._info, period = info, info.period_for(MOST_POINTS)
        self._step = period or "interval"
        self._intervals: list[Interval] = []
        with progress("Estimating intervals", None) as advance:
            for interval in info.store.intervals(info.wanted, period):
                self._intervals.append(interval)
                advance(1)
        self._intervals.sort(key=attrgetter("start_utc"))
        self._timed = [one for one in self._intervals if one.duration_s]
        info.store.note_damage()
        self._latest = info.latest()
        usable = list(filter(is_usable, self._timed))
        # With nothing usable, the pulses are the best clue to what is wrong.
        self._unusable = [one for one in self._timed if usable and not is_usable(one)]
        if period and len(usable) < len(self._timed):
            # So that one bad minute does not take its hour or day with it.
            steps = info.store.intervals(replace(info.wanted, without=QcFlag(~TOLERATED)), period)
            usable = [one for one in steps if one.duration_s and is_usable(one)]
        self._headlines = Headlines(self._timed, usable, self._latest, bool(period))
        drawn, step_s = without_stubs(self._timed, bool(period)), STEPS[period] / 1e6 if period else 0
        self._timeline = Timeline(drawn, step_s, stamp(info.origin, info.store.model)) if drawn else None
        self._first, self._last = info.first_utc, info.last_utc
        changes, self._active_now = alert_history(info.records)
        self._alerts = [
            entry
            for entry in changes
            # Anchors move by a little between an interval's start and an alert at its end.
            if (entry.time_utc - self._last).total_seconds() < 1
            # By satellite an alert comes before the report of its time.
            or (info.reports and not info.wanted.end and info.wanted.run is None)
        ]

    def heading(self, site: Site) -> Iterator[str]:
        facts = [f"{_when(self._first)} to {_when(self._last)} UTC"]
        if site.latitude is not None:
            facts.append(f"latitude {site.latitude}°, longitude {site.longitude}°")
        facts += [
            f"{metres:g} m {word}"
            for metres, word in ((site.depth_m, "deep"), (site.height_m, "high"))
            if metres is not None
        ]
        yield element("p", " · ".join(facts))
        if model := self._info.store.model:
            yield element("aside", reestimated(model))
        for alert in self._active_alerts():
            yield alarm(f"Alert since {_when(alert.time_utc)}: {alert.message}")
        if damaged := self._info.store.damaged:
            yield alarm(f"Damaged intervals that are left out: {len(damaged):,}.")
        for name in self._latest.warnings if self._latest else ():
            yield alarm(f"In the latest interval, {WARNINGS[name]}.")
        yield from (element("aside", line) for line in self._caveats())
        passed = sum(one.flags["aggregate"] == Qartod.PASS for one in self._intervals)
        yield tiles(
            {
                "Particles counted": f"{sum(one.total.count for one in self._intervals):,}",
                "Live time": format_duration(sum(one.live_s for one in self._intervals)),
                f"{self._step.capitalize()}s flagged as pass": f"{passed:,} of {len(self._intervals):,}",
                "Alerts raised": sum(one.raised and one.time_utc >= self._first for one in self._alerts),
            }
        )

    def _active_alerts(self) -> list[AlertEntry]:
        """At the end of the range. At the end of the records, only those that are still configured."""
        latest = {entry.name: entry for entry in self._alerts}
        if not self._info.wanted.end and self._info.wanted.run is None:
            return self._active_now
        return [entry for entry in latest.values() if entry.raised]

    def _caveats(self) -> Iterator[str]:
        whole = len(self._intervals)
        for text, applies in _CAVEATS.items():
            if count := sum(bool(applies(one)) for one in self._intervals):
                yield text if count == whole else f"{text} ({count:,} of {whole:,} {self._step}s)"

    def abundances(self) -> Iterator[str]:
        quantities = sorted({"concentration" if has_flow(one) else "rate" for one in self._timed})
        series, taxa = series_of(self._info.classes), dict(self._info.taxa())
        yield element("h2", f"{quantities[0].capitalize()}s" if quantities else "Counts")
        counts = [sum(found.count for found in map(one.read, self._intervals) if found) for one in series]
        names = [f"{one.title}\n{taxa[one.title].name}" if one.title in taxa else one.title for one in series]
        rows = [[name, f"{count:,}"] for name, count in zip(names, counts, strict=True)]
        if not self._timeline:
            yield table(["", "raw count"], rows)
            return
        rare = sorted(series[1:-1], key=self._mean_rate, reverse=True)[MOST_CLASSES:]
        for quantity in quantities:
            key, unit, _ = QUANTITIES[quantity]
            header = ["", "raw count", "mean", f"highest {self._step}", "latest interval"]
            cells = (self._headlines.cells(one.read, key, one.is_total) for one in series)
            yield table(header, map(add, rows, cells), f"Particles {unit}, with 95% limits")
            yield element(
                "p",
                f"Each step is one {self._step}. The mean and the highest leave out failed intervals, and "
                "suspect ones unless they are marked. A misfit concerns only the classes. The total uses "
                f"{self._headlines.counted_share:.0%} of the signal."
                + (f" Too rare to be drawn: {', '.join(one.title for one in rare)}." if rare else ""),
            )
            if higher := self._headlines.higher_suspect(key):
                step, total = higher
                causes = ", ".join(step.warnings).replace("_", " ")
                yield element(
                    "aside",
                    f"The suspect {self._step} from {_when(step.start_utc)} ({causes}) had a higher total: "
                    f"at least {round_figure(total.low)} particles {unit}.",
                )
            yield figures(self._timeline.charts((one for one in series if one not in rare), quantity))

    def _mean_rate(self, series: Series) -> float:
        """Raw counts would favour the classes that others are mistaken for."""
        rates = ((one, getattr(series.read(one), "rate_per_s", None)) for one in self._timed)
        return sum(one.duration_s * rate.value for one, rate in rates if rate and not has_failed(one))

    def quality(self) -> Iterator[str]:
        yield element("h2", "Flags and alerts")
        if self._timeline:
            yield element("p", f"QARTOD flags of each {self._step}, which are the worst of any part of it.")
            yield figures([self._timeline.flags(self._alerts, QARTOD_TESTS)])
        rows = list(self._warning_rows())
        header = ["warning", "meaning", "intervals", "first", "last"]
        yield table(header, rows, "Warnings", words=1) if rows else element("p", "There was no warning.")
        changes = [
            [_when(entry.time_utc), "raised" if entry.raised else "cleared", entry.message]
            for entry in self._alerts
            if entry.time_utc >= self._first
        ]
        if changes:
            yield _latest_rows(["time (UTC)", "", "alert"], changes, "Alerts")
        else:
            yield element("p", "No alert was raised or cleared.")

    def _warning_rows(self) -> Iterator[list[str]]:
        for name, meaning in WARNINGS.items():
            if not (hit := [one for one in self._intervals if name in one.warnings]):
                continue
            count, first, last = f"{len(hit):,}", hit[0].start_utc, max(one.end_utc for one in hit)
            if self._step != "interval" and (recorded := self._info.warnings.get(name)):
                count, (first, last) = f"{recorded.intervals:,}", map(utc_from_microseconds, recorded[1:])
            elif self._step != "interval":
                count = f"only in the sums of {count} {self._step}s"
            dead = dict.fromkeys(channel for one in hit for channel in one.health.dead_channels)
            channels = f" ({', '.join(dead)})" if dead and name == "dead_channel" else ""
            yield [name.replace("_", " "), meaning + channels, count, _when(first), _when(last)]

    def examples(self) -> Iterator[str]:
        if self._info.runs:
            examples = node_examples(self._info, self._unusable)
            is_labelled = not examples.pulses.keys().isdisjoint(self._info.classes)
            which = "the one of median height for each label" if is_labelled else "a few from dim to bright"
            picked = f"Of the latest raw waveforms that the node kept, {which}."
            yield from example_sections(examples, self._info.classes, self._info.origin, picked)

    def health(self) -> Iterator[str]:
        if self._timeline:
            yield element("h2", "Health")
            yield figures(self._timeline.health())

    def changes(self) -> Iterator[str]:
        start, end = self._info.wanted.start, self._info.wanted.end
        rows = [
            [
                _when(one.time_utc) + "\nclock not synchronised" * (one.clock == "unsynchronised"),
                "\n".join([one.summary, *one.lines]),
            ]
            for one in read_changes(self._info.records)
            if not (start and one.time_utc < start) and not (end and one.time_utc >= end)
        ]
        if rows:
            yield element("h2", "Changes")
            yield _latest_rows(["when (UTC)", "what, and from which value to which"], rows, "")

    def provenance(self, site: Site) -> Iterator[str]:
        names = self._info.records.model_names()

        def setup(one: Interval) -> list[str]:
            flow = one.flow
            diluted = f", diluted {flow.dilution:g} times" if flow and flow.dilution != 1 else ""
            return [
                one.instrument,
                one.origin,
                f"{one.model_id} ({one.model_origin})\n{names.get(one.model_id, '')}".strip()
                if one.model_id
                else "none",
                one.calibration_id or "none",
                f"{flow.ml_per_min:g} mL/min ± {flow.uncertainty:.0%} ({flow.source}){diluted}"
                if flow
                else "unknown",
            ]

        rows = [[_when(next(alike).start_utc), *same] for same, alike in groupby(self._intervals, setup)]
        yield element("h2", "Provenance")
        yield _latest_rows(
            ["from (UTC)", "instrument", "signal", "model (trained on)", "calibration", "flow"], rows, ""
        )
        creator = site.creator_name, site.creator_email, site.creator_url
        credit = site.project, site.institution, *creator, site.license
        node = self._info.uuid or self._info.records.node.resolve().name
        made = f"Node {node}, polarpulse {__version__}"
        yield element("small", " · ".join([*filter(None, credit), made]))


def _latest_rows(header: list[str], rows: list[list[str]], caption: str) -> str:
    if len(rows) > _MOST_ROWS:
        caption = f"{caption} (the latest {_MOST_ROWS} of {len(rows):,})"
    return table(header, rows[-_MOST_ROWS:], caption, words=len(header))


def _when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
