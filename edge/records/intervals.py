"""A node's intervals as records, alone or added up to hours or days. Needs neither particles nor bundle."""

import heapq
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain, groupby

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import WARNINGS, Health, Interval, Period, QcFlag
from edge.contracts.manifest import Manifest
from edge.quantify.abundance import Abundances, estimate_abundances
from edge.quantify.interval_sums import EMPTY_ROW, UNLABELLED_ROW, IntervalSums
from edge.quantify.quality import FAILING, QcResult, judge_fit, qartod_flags
from edge.records.averages import CLOCKS_WORST_FIRST, averaged
from edge.records.clock import utc_from_microseconds, utc_in_microseconds
from edge.records.reader import Records, Run
from edge.records.summary_intervals import read_summaries

_PERIOD_US = {"hour": 3_600_000_000, "day": 86_400_000_000}
# An interval under this share of the one before is a stub, cut short by the end of its run or a new model.
STUB_SHARE = 0.25


def read_intervals(
    records: Records,
    start: datetime | None = None,
    end: datetime | None = None,
    period: Period | None = None,
    run: int | None = None,
    without: QcFlag | None = None,
) -> Iterator[Interval]:
    """The intervals whose middles lie in [start, end), in the order recorded. A time with no zone is UTC.

    With a `period`, neighbours whose middles share a UTC hour or day are added up, as long as their model,
    instrument, calibration, flow and origin are the same. The sum has every warning of its parts.
    Those with a fault among `without` are left out first.

    On shore, summaries that came by satellite are among them, by their times.
    """
    if period is not None and period not in _PERIOD_US:
        raise PolarpulseError(f"intervals add up by {' or '.join(_PERIOD_US)}, not by '{period}'")
    runs, manifests, summaries = records.runs(), records.manifests(), read_summaries(records)

    def belonging(row: sqlite3.Row) -> object:
        if period is None:
            return row["id"]
        return (row["start_us"] + row["end_us"]) // 2 // _PERIOD_US[period], setup_of(row, runs)

    start_us, end_us = (None if moment is None else utc_in_microseconds(moment) for moment in (start, end))
    rows = (row for row in records.interval_rows(start_us, end_us, run) if row["id"] not in summaries.covered)
    others = within(summaries.intervals, start_us, end_us, run)
    if without:
        rows = (row for row in rows if not row["faults"] & without)
        others = [one for one in others if not any(QcFlag[name.upper()] & without for name in one.warnings)]
    own = (added_up(records, parts, runs, manifests) for _, parts in groupby(rows, belonging))
    if not others:
        yield from own
        return
    both = heapq.merge(own, others, key=lambda one: one.start_utc)
    yield from both if period is None else by_period(both, _PERIOD_US[period])


def setup_of(row: sqlite3.Row, runs: Mapping[int, Run]) -> object:
    """Rows can be added up if this is equal."""
    run = runs[row["run"]]
    return row["model"], run.instrument, run.origin, run.segmented


def within(
    intervals: Iterable[Interval], start_us: int | None, end_us: int | None, run: int | None
) -> list[Interval]:
    return [
        one
        for one in intervals
        if run in (None, one.run)
        and (start_us is None or middle_us(one) >= start_us)
        and (end_us is None or middle_us(one) < end_us)
    ]


def middle_us(interval: Interval) -> int:
    return (utc_in_microseconds(interval.start_utc) + utc_in_microseconds(interval.end_utc)) // 2


def by_period(intervals: Iterable[Interval], period_us: int) -> Iterator[Interval]:
    """Summaries added to each other, and to the sums of rows, within each period."""

    def belonging(one: Interval) -> object:
        setup = one.model_id, one.instrument, one.calibration_id, one.flow, one.origin, not one.duration_s
        return middle_us(one) // period_us, setup

    for _, alike in groupby(intervals, belonging):
        parts = list(alike)
        yield from [averaged(parts)] if len(parts) > 1 and any(one.summary for one in parts) else parts


def latest_interval(records: Records) -> Interval | None:
    return latest_among(
        records, records.latest_interval_rows(), read_summaries(records, latest=True).intervals
    )


def latest_among(
    records: Records, rows: Sequence[sqlite3.Row], summaries: Sequence[Interval]
) -> Interval | None:
    """Of the last two `rows`, newest first, the one that best stands for now; or a summary that ends later.

    One that is still filling gives way to the one before it in its run, and so does a stub, unless it failed.
    """
    found = list(summaries)
    if rows:
        row, before = rows[0], rows[-1]
        length, usual = (one["end_frame"] - one["first_frame"] for one in (row, before))
        is_stub = length < STUB_SHARE * usual and not row["faults"] & FAILING
        if before["run"] == row["run"] and before["closed"] and (is_stub or not row["closed"]):
            row = before
        found.append(
            added_up(records, iter([row]), records.runs(row["run"]), records.manifests(row["model"]))
        )
    return max(found, key=lambda one: one.end_utc, default=None)


def added_up(
    records: Records, rows: Iterator[sqlite3.Row], runs: Mapping[int, Run], manifests: Mapping[str, Manifest]
) -> Interval:
    first = next(rows)
    run, manifest = runs[first["run"]], manifests.get(first["model"])
    instrument = run.instrument
    statistics, verdict = IntervalSums(instrument, manifest), QcResult(QcFlag(0), QcFlag(0))
    start_us, end_us, clocks, closed = first["start_us"], first["end_us"], set(), True
    for row in chain([first], rows):
        try:
            statistics.add_packed(row["statistics"])
        except (ValueError, zlib.error):
            raise PolarpulseError(
                f"{records.node}: interval {row['number']} of run {row['run']} is damaged; choose a time "
                "range without it"
            ) from None
        dead = frozenset(json.loads(row["dead_channels"]))
        verdict = verdict.joined(QcResult(QcFlag(row["faults"]), QcFlag(row["tested"]), dead))
        start_us, end_us = min(start_us, row["start_us"]), max(end_us, row["end_us"])
        clocks.add(row["clock"])
        closed = closed and bool(row["closed"])

    merged = bool(verdict.faults & QcFlag.MERGED_PULSES)
    abundances = estimate_abundances(statistics, is_stream=not run.segmented, merged=merged)
    shares, rate = abundances.shares, abundances.total.rate_per_s
    # A sum may show a misfit that was too slight for any of its parts.
    verdict = verdict.joined(judge_fit(abundances))
    return Interval(
        start_utc=utc_from_microseconds(start_us),
        end_utc=utc_from_microseconds(end_us),
        clock=min(clocks, key=CLOCKS_WORST_FIRST.index),
        run=run.id,
        start_s=0.0 if run.segmented else first["first_frame"] / instrument.sample_rate_hz,
        closed=closed,
        instrument=instrument.name,
        channels=instrument.channels,
        unit=instrument.unit,
        origin=run.origin,
        model_id=first["model"],
        model_origin=manifest.origin if manifest else None,
        calibration_id=instrument.calibration_id,
        flow=instrument.flow,
        duration_s=0.0 if run.segmented else statistics.duration_s,
        live_s=0.0 if run.segmented else statistics.live_s,
        total=abundances.total,
        classes=abundances.classes,
        unknown=abundances.unknown,
        shares_corrected=bool(shares and shares.corrected),
        lower_bound=merged or bool(rate and rate.high is None),
        health=_health(statistics, abundances, verdict),
        flags=qartod_flags(verdict, has_data=statistics.live_s > 0),
        warnings=tuple(name for name in WARNINGS if QcFlag[name.upper()] & verdict.faults),
    )


def _health(statistics: IntervalSums, abundances: Abundances, verdict: QcResult) -> Health:
    probed, pulses = statistics["probes"] > 0, max(float(statistics["pulses"]), 1)
    counts = statistics["heights"].sum(axis=1)
    classified = counts.sum() - counts[UNLABELLED_ROW] - counts[EMPTY_ROW]
    stood_for = statistics["tally"].sum()
    return Health(
        baseline=tuple(statistics.mean("baseline").tolist()) if probed else None,
        channel_noise=tuple(np.sqrt(statistics.mean("channel_variance")).tolist()) if probed else None,
        trigger_noise=float(statistics.mean("trigger_noise")) if probed else None,
        saturated_share=float(statistics["saturated"] / pulses),
        coincident_share=float(statistics["coincident"] / pulses),
        hidden_share=1 - 1 / abundances.arrivals.factor,
        classified_share=min(float(classified / stood_for), 1.0)
        if stood_for
        else float(statistics.manifest is not None),
        too_long=int(statistics["too_long"]),
        dead_channels=tuple(statistics.instrument.channels[index] for index in sorted(verdict.dead_channels)),
    )
