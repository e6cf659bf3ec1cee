"""`host report`: what a node found and how it fared, on one page."""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from edge import __version__
from edge.console import progress
from edge.contracts.intervals import WARNINGS, Interval, Qartod, QcFlag
from edge.contracts.settings import Site, read_settings
from edge.records.clock import utc_from_microseconds
from edge.records.reader import AlertEntry, Records
from host.store.alerts import alerts_of
from host.store.reliability import without_stubs
from host.store.selection import DatasetInfo, RecordFilter, has_flow
from host.web.charts import GREY, MOST_PANELS, colours_of
from host.web.headlines import BORNE, Headlines, Reader, is_sound, number
from host.web.markup import alarm, element, image, page, saving_page, table, tiles
from host.web.sample_pulses import example_sections, node_examples
from host.web.timelines import Stretch, Timeline

# A panel is a few hundred pixels wide. Longer records are added up to hours, and then to days.
MOST_POINTS = 750
_MOST_ROWS = 40
_QUANTITIES = {"concentration_per_ml": "particles per mL", "rate_per_s": "particles per second"}
_CLOCK_CAVEATS = {
    "replayed": "The node replayed a file with no start_utc in its sidecar, so times tell when it was read.",
    "unsynchronised": "The node's clock was not synchronised, so times may be wrong.",
}


def write_node_report(node: Path, span: RecordFilter, path: Path) -> DatasetInfo:
    with Records(node) as records, saving_page(path) as save:
        survey = DatasetInfo(records, span)
        save(_render(survey, read_settings(node).site))
    return survey


def _render(survey: DatasetInfo, site: Site) -> str:
    survey.require_intervals()
    report = _Report(survey)
    title = f"{site.name or survey.records.node.resolve().name} (origin: {report.origin})"
    parts = [
        *report.heading(site),
        *report.abundances(),
        *report.quality(),
        *report.examples(),
        *report.health(),
        *report.provenance(site),
    ]
    return page(title, parts)


class _Report:
    def __init__(self, survey: DatasetInfo) -> None:
        self._survey, period = survey, survey.period_for(MOST_POINTS)
        self._step = period or "interval"
        self.origin = ", ".join(survey.origins())
        self._intervals: list[Interval] = []
        with progress("Estimating intervals", None) as advance:
            for interval in survey.span.intervals(survey.records, period):
                self._intervals.append(interval)
                advance(1)
        self._intervals.sort(key=attrgetter("start_utc"))
        self._timed = [one for one in self._intervals if one.duration_s]
        self._latest = survey.latest()
        sound = list(filter(is_sound, self._timed))
        # With nothing sound, the pulses are the best clue to what is wrong.
        self._unsound = [one for one in self._timed if sound and not is_sound(one)]
        if period and len(sound) < len(self._timed):
            # So that one bad minute does not take its hour or day with it.
            steps = survey.span.intervals(survey.records, period, without=QcFlag(~BORNE))
            sound = [one for one in steps if one.duration_s and is_sound(one)]
        self._headlines = Headlines(self._timed, sound, self._latest, bool(period))
        self._drawn = without_stubs(self._timed, bool(period))
        self._timeline = Timeline(self._timed, self.origin) if self._timed else None
        self._first, self._last = map(utc_from_microseconds, (survey.first_us, survey.last_us))
        changes, self._standing_now = alerts_of(survey.records)
        self._alerts = [
            entry
            for entry in changes
            # Anchors move by a little between an interval's start and an alert at its end.
            if (entry.time_utc - self._last).total_seconds() < 1
            # By satellite an alert comes before the summary of its time.
            or (survey.summaries and not survey.span.end and survey.span.run is None)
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
        yield from (alarm(f"Alert since {_when(one.time_utc)}: {one.message}") for one in self._standing())
        for name in self._latest.warnings if self._latest else ():
            yield alarm(f"In the latest interval, {WARNINGS[name]}.")
        yield from (element("aside", line) for line in self._caveats())
        passed = sum(one.flags["aggregate"] == Qartod.PASS for one in self._intervals)
        yield tiles(
            {
                "Particles counted": f"{sum(one.total.count for one in self._intervals):,}",
                "Live time": spelt_duration(sum(one.live_s for one in self._intervals)),
                f"{self._step.capitalize()}s flagged as pass": f"{passed:,} of {len(self._intervals):,}",
                "Alerts raised": sum(one.raised and one.time_utc >= self._first for one in self._alerts),
            }
        )

    def _standing(self) -> list[AlertEntry]:
        """Raised at the end of the span. At the end of the records, less those that are no longer set."""
        latest = {entry.name: entry for entry in self._alerts}
        if not self._survey.span.end and self._survey.span.run is None:
            return self._standing_now
        return [entry for entry in latest.values() if entry.raised]

    def _caveats(self) -> Iterator[str]:
        def amount(test: Callable[[Interval], object]) -> str | None:
            count, whole = sum(bool(test(one)) for one in self._intervals), len(self._intervals)
            return None if not count else "" if count == whole else f" ({count:,} of {whole:,} {self._step}s)"

        tests: dict[str, Callable[[Interval], object]] = {
            "The signal is simulated, not measured.": lambda one: one.origin == "simulated",
            "Nobody declared whether the signal was measured or simulated.": lambda one: (
                one.origin == "unknown"
            ),
            "The model was trained on simulated particles, so its labels may not hold for these.": (
                lambda one: one.model_origin == "simulated" and one.origin != "simulated"
            ),
            "No model was labelling, so there are totals but no classes.": lambda one: not one.model_id,
            "The model ships no correction. Its labels, taken as they are, overstate rare classes.": (
                lambda one: one.model_id and not one.shares_corrected
            ),
            "instrument.toml has no [flow], so there are rates but no concentrations.": (
                lambda one: one.duration_s and not has_flow(one) and (one.live_s or not one.summary)
            ),
            "These are summaries by satellite: rounded, with no pulses and no levels of single channels.": (
                lambda one: one.summary
            ),
            "Cut windows span no time, so they have counts but no rates.": lambda one: not one.duration_s,
            "Particles went unseen, so the figures marked ≥ or ▲ are lower bounds.": lambda one: (
                one.lower_bound
            ),
        }
        for clock, text in _CLOCK_CAVEATS.items():
            tests[text] = lambda one, clock=clock: one.clock == clock  # type: ignore[misc]
        for text, test in tests.items():
            if (part := amount(test)) is not None:
                yield f"{text}{part}"

    def _series(self) -> list[tuple[str, object, Reader]]:
        def of_class(name: str) -> Reader:
            return lambda one: one.classes.get(name)

        series: list[tuple[str, object, Reader]] = [("All particles", "#1c2530", attrgetter("total"))]
        if classes := self._survey.classes:
            series.append(("Unknown to the model", GREY, attrgetter("unknown")))
        return series + [(name, colour, of_class(name)) for name, colour in colours_of(classes).items()]

    def abundances(self) -> Iterator[str]:
        quantities = [
            name
            for name, is_wanted in zip(
                _QUANTITIES,
                (any(map(has_flow, self._timed)), not all(map(has_flow, self._timed))),
                strict=True,
            )
            if is_wanted
        ]
        series, taxa = self._series(), dict(self._survey.taxa())
        counts = [sum(found.count for found in map(read, self._intervals) if found) for *_, read in series]
        yield element(
            "h2",
            "Concentrations" if "concentration_per_ml" in quantities else "Rates" if quantities else "Counts",
        )
        names = [[title, taxa[title].name if title in taxa else ""][: 1 + bool(taxa)] for title, *_ in series]
        header = ["", "taxon", "raw count"] if taxa else ["", "raw count"]
        rows = [[*name, f"{count:,}"] for name, count in zip(names, counts, strict=True)]
        if not quantities or not self._timeline:
            yield table(header, rows, words=bool(taxa))
            return
        common = sorted(range(2, len(series)), key=lambda at: -counts[at])[: MOST_PANELS - 2]
        drawn = [one for at, one in enumerate(series) if at < 2 or at in common]
        for quantity in quantities:
            label = _QUANTITIES[quantity]
            figures = [
                self._headlines.cells(read, quantity, of_total=not at) for at, (*_, read) in enumerate(series)
            ]
            yield table(
                [*header, "mean", f"highest {self._step}", "latest interval", "its 95% limits"],
                ([*row, *more] for row, more in zip(rows, figures, strict=True)),
                label[0].upper() + label[1:],
                words=bool(taxa),
            )
            yield element(
                "p",
                f"Each step is one {self._step}. The mean and the highest leave out failed intervals, and "
                "suspect ones unless they are marked. A misfit concerns only the classes. The total uses "
                f"{self._headlines.counted_share:.0%} of the signal."
                + (f" The {len(common)} commonest classes are drawn." if len(drawn) < len(series) else ""),
            )
            if higher := self._headlines.higher_suspect(quantity):
                step, total = higher
                causes = ", ".join(step.warnings).replace("_", " ")
                yield element(
                    "aside",
                    f"The suspect {self._step} from {_when(step.start_utc)} ({causes}) had a higher total: "
                    f"at least {number(total.low)} {label}.",
                )
            chart = Timeline(self._drawn, self.origin).abundance_chart(drawn, quantity, label)
            yield image(chart, f"{label} against time")

    def quality(self) -> Iterator[str]:
        yield element("h2", "Flags and alerts")
        if self._timeline:
            yield element("p", f"QARTOD flags of each {self._step}, which are the worst of any part of it.")
            yield image(self._timeline.flag_chart(self._raised_stretches()), "Quality flags against time")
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
            if self._step != "interval" and (recorded := self._survey.warnings.get(name)):
                count, (first, last) = f"{recorded.intervals:,}", map(utc_from_microseconds, recorded[1:])
            elif self._step != "interval":
                count = f"only in the sums of {count} {self._step}s"
            channels = _dead_channels(hit) * (name == "dead_channel")
            yield [name.replace("_", " "), meaning + channels, count, _when(first), _when(last)]

    def _raised_stretches(self) -> dict[str, list[Stretch]]:
        stretches: dict[str, list[Stretch]] = {}
        since: dict[str, datetime] = {}
        for entry in self._alerts:
            if entry.raised:
                since.setdefault(entry.name, entry.time_utc)
            elif (start := since.pop(entry.name, None)) and entry.time_utc >= self._first:
                stretches.setdefault(entry.name, []).append((start, entry.time_utc))
        for entry in self._standing():
            stretches.setdefault(entry.name, []).append((since.get(entry.name, entry.time_utc), self._last))
        return stretches

    def examples(self) -> Iterator[str]:
        if self._survey.runs:
            examples = node_examples(self._survey, self._unsound)
            is_labelled = not examples.pulses.keys().isdisjoint(self._survey.classes)
            which = "the one of median height for each label" if is_labelled else "a few from dim to bright"
            picked = f"Of the latest raw waveforms that the node kept, {which}."
            yield from example_sections(examples, self._survey.classes, self.origin, picked)

    def health(self) -> Iterator[str]:
        if self._timeline:
            yield element("h2", "Health")
            chart = self._timeline.health_chart(self._survey.channels)
            yield image(chart, "Baseline, noise, live time and crowding against time")

    def provenance(self, site: Site) -> Iterator[str]:
        def setup(one: Interval) -> list[str]:
            flow = one.flow
            return [
                one.instrument,
                one.origin,
                f"{one.model_id} ({one.model_origin})" if one.model_id else "none",
                one.calibration_id or "none",
                f"{flow.ml_per_min:g} mL/min ± {flow.uncertainty:.0%} ({flow.source})" if flow else "unknown",
            ]

        rows = [[_when(next(alike).start_utc), *same] for same, alike in groupby(self._intervals, setup)]
        yield element("h2", "Provenance")
        yield _latest_rows(
            ["from (UTC)", "instrument", "signal", "model (trained on)", "calibration", "flow"], rows, ""
        )
        credit = [
            site.project,
            site.institution,
            site.creator_name,
            site.creator_email,
            site.creator_url,
            site.license,
        ]
        node = self._survey.uuid() or self._survey.records.node.resolve().name
        made = f"Node {node}, polarpulse {__version__}"
        yield element("small", " · ".join([*filter(None, credit), made]))


def _latest_rows(header: list[str], rows: list[list[str]], caption: str) -> str:
    if len(rows) > _MOST_ROWS:
        caption = f"{caption} (the latest {_MOST_ROWS} of {len(rows):,})"
    return table(header, rows[-_MOST_ROWS:], caption, words=len(header))


def _dead_channels(intervals: list[Interval]) -> str:
    names = dict.fromkeys(name for one in intervals for name in one.health.dead_channels)
    return f" ({', '.join(names)})" if names else ""


def _when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"


def spelt_duration(seconds: float) -> str:
    units = (("days", 86_400), ("hours", 3600), ("min", 60))
    unit, length_s = next((pair for pair in units if seconds >= 2 * pair[1]), ("s", 1))
    return f"{number(seconds / length_s)} {unit}"
