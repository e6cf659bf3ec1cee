"""Which of a node's records are wanted, and what is known about those before any is estimated."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import WARNINGS, Interval, Period, QcFlag
from edge.contracts.taxa import Taxon
from edge.records.clock import utc_from_microseconds, utc_in_microseconds
from edge.records.intervals import latest_among, read_intervals, within
from edge.records.reader import Records, Run
from edge.records.summary_intervals import read_summaries
from host.readers.taxa import read_taxa

Moment = datetime | str | None

_HOUR_US = 3_600_000_000
_FAR_US = 2**60


@dataclass(frozen=True)
class RecordFilter:
    """[start, end) of one run or of all. What is None does not limit."""

    start: datetime | None = None
    end: datetime | None = None
    run: int | None = None

    @classmethod
    def of(cls, start: Moment = None, end: Moment = None, run: int | None = None) -> "RecordFilter":
        span = cls(_in_utc(start), _in_utc(end), run)
        if span.start and span.end and span.start >= span.end:
            raise PolarpulseError(f"the start, {iso(span.start)}, is not before the end, {iso(span.end)}")
        return span

    @property
    def limits_us(self) -> tuple[int, int]:
        return (
            utc_in_microseconds(self.start) if self.start else -_FAR_US,
            utc_in_microseconds(self.end) if self.end else _FAR_US,
        )

    def runs(self, records: Records) -> dict[int, Run]:
        runs = records.runs()
        if self.run is None:
            return runs
        if self.run not in runs and within(read_summaries(records).intervals, None, None, self.run):
            return {}
        if self.run not in runs:
            raise PolarpulseError(f"{records.node}: has no run {self.run}; it has had {len(runs)}")
        return {self.run: runs[self.run]}

    def intervals(
        self, records: Records, period: Period | None = None, without: QcFlag | None = None
    ) -> Iterator[Interval]:
        return read_intervals(records, self.start, self.end, period, self.run, without)


ALL_TIME = RecordFilter()


def _in_utc(moment: Moment) -> datetime | None:
    try:
        moment = datetime.fromisoformat(moment.strip()) if isinstance(moment, str) else moment
        return None if moment is None else utc_from_microseconds(utc_in_microseconds(moment))
    except (ValueError, OverflowError):
        raise PolarpulseError(
            f"'{moment}' is not a time; write it as 2026-06-01 or 2026-06-01T14:30, in UTC unless it ends in "
            "an offset such as +02:00"
        ) from None


def iso(moment: datetime) -> str:
    """Of a time in UTC."""
    return f"{moment.replace(tzinfo=None).isoformat(timespec='seconds')}Z"


class Setup(NamedTuple):
    """What a file's layout and heading need to know of a run, or of a summary that came by satellite."""

    instrument: str
    unit: str
    channels: tuple[str, ...]
    origin: str
    calibration_id: str | None
    flow_source: str | None
    has_flow: bool
    segmented: bool

    @classmethod
    def of_run(cls, run: Run) -> "Setup":
        one, flow = run.instrument, run.instrument.flow
        described = one.name, one.unit, one.channels, run.origin, one.calibration_id
        return cls(*described, flow.source if flow else None, flow is not None, run.segmented)

    @classmethod
    def of_summary(cls, one: Interval) -> "Setup":
        described = one.instrument, one.unit, one.channels, one.origin, one.calibration_id
        return cls(*described, one.flow.source if one.flow else None, has_flow(one), not one.duration_s)


def has_flow(interval: Interval) -> bool:
    """A summary whose legend has not come has concentrations, but cannot say from what flow."""
    return bool(interval.flow or interval.total.concentration_per_ml)


class Occurrence(NamedTuple):
    """Of a warning."""

    intervals: int
    first_us: int
    last_us: int


class DatasetInfo:
    """The runs, models and times of a span's intervals. `classes_file` replaces the models' own taxa."""

    def __init__(self, records: Records, span: RecordFilter, classes_file: Path | None = None) -> None:
        self.records, self.span = records, span
        runs, manifests, summaries = span.runs(records), records.manifests(), read_summaries(records)
        # Of all models, as a running node's open interval may grow into the span after it was surveyed.
        self._taxa = summaries.taxa | {model_id: one.taxa for model_id, one in manifests.items()}
        self.runs: dict[int, Run] = {}
        # By model id: its classes.
        self.models: dict[str, dict[str, None]] = {}
        self.intervals, self.first_us, self.last_us = 0, _FAR_US, -_FAR_US
        self._hours: set[int] = set()
        # As the node recorded them.
        self.warnings: dict[str, Occurrence] = {}
        self._last_rows: deque[sqlite3.Row] = deque(maxlen=2)
        for row in records.interval_rows(*span.limits_us, span.run):
            if row["id"] not in summaries.covered:
                self._count(row["start_us"], row["end_us"], _warnings_of(row["faults"]))
                self._last_rows.appendleft(row)
                self.runs[row["run"]] = runs[row["run"]]
                if row["model"] and row["model"] not in self.models:
                    self.models[row["model"]] = dict.fromkeys(manifests[row["model"]].classes)
        self.summaries = within(summaries.intervals, *span.limits_us, span.run)
        for one in self.summaries:
            self._count(utc_in_microseconds(one.start_utc), utc_in_microseconds(one.end_utc), one.warnings)
            if one.model_id:
                self.models.setdefault(one.model_id, {}).update(dict.fromkeys(one.classes))
        setups = *map(Setup.of_run, self.runs.values()), *map(Setup.of_summary, self.summaries)
        self.setups = tuple(dict.fromkeys(setups))
        self.classes = tuple(dict.fromkeys(name for classes in self.models.values() for name in classes))
        self.channels = tuple(dict.fromkeys(name for setup in self.setups for name in setup.channels))
        self._given_taxa = read_taxa(classes_file, self.classes) if classes_file else None

    def _count(self, start_us: int, end_us: int, warnings: Iterable[str]) -> None:
        self.intervals += 1
        self.first_us, self.last_us = min(self.first_us, start_us), max(self.last_us, end_us)
        self._hours.add(start_us // _HOUR_US)
        for name in warnings:
            count, first_us, last_us = self.warnings.get(name, (0, start_us, end_us))
            self.warnings[name] = Occurrence(count + 1, min(first_us, start_us), max(last_us, end_us))

    def latest(self) -> Interval | None:
        """The one that `edge status` would show."""
        return latest_among(self.records, self._last_rows, self.summaries)

    def taxon(self, model_id: str | None, name: str) -> Taxon | None:
        if model_id is None or name not in self.models.get(model_id, (name,)):
            return None
        return (self._taxa.get(model_id, {}) if self._given_taxa is None else self._given_taxa).get(name)

    def taxa(self) -> list[tuple[str, Taxon]]:
        """A class appears twice if two models take it for different taxa."""
        pairs = ((name, self.taxon(model_id, name)) for name in self.classes for model_id in self.models)
        return list(dict.fromkeys((name, taxon) for name, taxon in pairs if taxon))

    def origins(self) -> list[str]:
        return sorted({setup.origin for setup in self.setups})

    def uuid(self) -> str | None:
        """A buoy heard only by satellite has an empty database here, whose UUID is not the node's."""
        return self.records.totals()["uuid"] if self.runs else None

    def period_for(self, most: int) -> Period | None:
        """The finest that gives about this many points at most, short of adding up days."""
        if self.intervals <= most:
            return None
        return "hour" if len(self._hours) <= most else "day"

    def require_intervals(self) -> None:
        if not self.intervals:
            raise nothing_in(self.records, self.span, "intervals")


@cache
def _warnings_of(faults: int) -> tuple[str, ...]:
    return tuple(name for name in WARNINGS if QcFlag[name.upper()] & faults)


def nothing_in(records: Records, span: RecordFilter, what: str) -> PolarpulseError:
    whole = DatasetInfo(records, RecordFilter(run=span.run))
    owner = "it" if span.run is None else f"run {span.run}"
    if whole.intervals and (span.start or span.end):
        first, last = (iso(utc_from_microseconds(moment)) for moment in (whole.first_us, whole.last_us))
        return PolarpulseError(
            f"{records.node}: has no {what} in that time; {owner} has records from {first} to {last}"
        )
    return PolarpulseError(f"{records.node}: {owner} has recorded no {what} yet; see `edge status`")
