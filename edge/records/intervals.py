"""The aggregator: stored intervals are added up over any step, and abundances are estimated from the sums.

It needs neither particles nor bundle. The satellite link, `edge status` and `host.store` all use it.
"""

import heapq
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, reduce
from itertools import groupby
from operator import or_
from types import ModuleType
from typing import NamedTuple

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import WARNINGS, Health, Interval, QcFlag
from edge.contracts.manifest import Manifest
from edge.quantify.abundance import Abundances, estimate_abundances
from edge.quantify.interval_sums import EMPTY_ROW, UNLABELLED_ROW, IntervalSums
from edge.quantify.quality import FAILING, QcResult, check_fit, qartod_flags
from edge.quantify.readings import readings_of
from edge.records.clock import utc_from_microseconds, utc_in_microseconds
from edge.records.means import CLOCKS_WORST_FIRST, mean_interval
from edge.records.reader import Records, Run
from edge.records.sbd_intervals import read_sbd_intervals

HOUR_US = 3_600_000_000
# An interval under this share of the one before is a stub, cut short by the end of its run or a new model.
STUB_SHARE = 0.25
_flags = lru_cache(maxsize=256)(qartod_flags)


class DamagedInterval(PolarpulseError):
    """Its sums cannot be unpacked."""


class StoredInterval(NamedTuple):
    """A row of `intervals` as the reader returns it, or the sum of `parts` rows from `id` to `last_id`."""

    id: int
    run: int
    number: int
    first_frame: int
    end_frame: int
    model: str | None
    closed: int
    faults: int
    tested: int
    dead_channels: str
    statistics: bytes
    clock: str
    start_us: int
    end_us: int
    parts: int = 1
    last_id: int = 0

    @property
    def middle_us(self) -> int:
        return (self.start_us + self.end_us) // 2


def middle_us(interval: Interval) -> int:
    return (utc_in_microseconds(interval.start_utc) + utc_in_microseconds(interval.end_utc)) // 2


def setup_of(one: Interval) -> object:
    """A satellite report joins the intervals for which this is equal."""
    return one.model_id, one.instrument, one.calibration_id, one.flow, one.origin, not one.duration_s


def joined(rows: Sequence[StoredInterval]) -> StoredInterval:
    """The first row, with the span and the warnings of all. Its `statistics` stay its own."""
    each = dict(zip(StoredInterval._fields, zip(*rows, strict=True), strict=True))
    dead = {index for text in set(each["dead_channels"]) for index in json.loads(text)}
    return rows[0]._replace(
        closed=all(each["closed"]),
        faults=reduce(or_, each["faults"]),
        tested=reduce(or_, each["tested"]),
        dead_channels=json.dumps(sorted(dead)),
        clock=min(set(each["clock"]), key=CLOCKS_WORST_FIRST.index),
        start_us=min(each["start_us"]),
        end_us=max(each["end_us"]),
        parts=sum(each["parts"]),
        last_id=rows[-1].id,
    )


@cache
def warning_names(faults: int) -> tuple[str, ...]:
    return tuple(name for name in WARNINGS if QcFlag[name.upper()] & faults)


@dataclass(frozen=True)
class Aggregator:
    """A damaged row raises, unless there is an `on_damaged`: then it is left out whole, and leaves a gap."""

    records: Records
    runs: Mapping[int, Run]
    manifests: Mapping[str, Manifest]
    on_damaged: Callable[[DamagedInterval], None] | None = None
    # A host has a faster one, which a node need not install.
    codec: ModuleType = zlib

    def setup(self, row: StoredInterval) -> object:
        """Rows can be added up if this is equal."""
        run = self.runs[row.run]
        return self.model_of(row), run.instrument, run.origin, run.segmented

    def model_of(self, row: StoredInterval) -> str | None:
        return row.model

    def resample(
        self, rows: Iterable[StoredInterval], reports: Sequence[Interval], step_us: int = 0
    ) -> Iterator[Interval]:
        """Rows and satellite reports as one series. Neighbours with one set-up and step become one interval.

        Steps count from 1970, and an interval belongs to that of its middle. With no step nothing is added.
        """

        def row_key(row: StoredInterval) -> object:
            return (row.middle_us // step_us, self.setup(row)) if step_us else row.id

        def interval_key(one: Interval) -> object:
            return middle_us(one) // step_us, setup_of(one)

        estimated = filter(None, (self.estimate(parts) for _, parts in groupby(rows, row_key)))
        merged = heapq.merge(estimated, reports, key=lambda one: one.start_utc)
        if not (reports and step_us):
            yield from merged
            return
        for _, group in groupby(merged, interval_key):
            parts = list(group)
            needs_average = len(parts) > 1 and any(one.summary for one in parts)
            yield from [mean_interval(parts)] if needs_average else parts

    def estimate(self, rows: Iterable[StoredInterval]) -> Interval | None:
        """One interval from rows with one set-up. It has every warning of its parts."""
        total = self.add(rows)
        return estimate_interval(*total, self.runs[total[0].run]) if total else None

    def add(self, rows: Iterable[StoredInterval]) -> tuple[StoredInterval, IntervalSums] | None:
        """The rows as one, and its sums, which are not packed into it. None if no row is intact."""
        sums, intact = None, []
        for row in rows:
            sums = sums or IntervalSums(self.runs[row.run].instrument, self.manifests.get(row.model or ""))
            try:
                sums.add_packed(row.statistics, self.codec)
                intact.append(row)
            except ValueError as reason:
                name = f"{self.records.node}: interval {row.number} of run {row.run}"
                error = DamagedInterval(f"{name} is damaged (statistics: {reason})")
                if not self.on_damaged:
                    raise error from None
                self.on_damaged(error)
        return (joined(intact), sums) if sums and intact else None

    def latest(self, rows: Sequence[StoredInterval], reports: Sequence[Interval]) -> Interval | None:
        """Of the last two `rows`, newest first, the one that best shows the present; or a later report.

        An open interval gives way to the one before it in its run, and so does a stub, unless it failed QC.
        """
        if len(rows) > 1:
            row, before = rows
            length, usual = (one.end_frame - one.first_frame for one in rows)
            is_stub = length < STUB_SHARE * usual and not row.faults & FAILING
            if before.run == row.run and before.closed and (is_stub or not row.closed):
                rows = [before]
        candidates = filter(None, [*reports, self.estimate(rows[:1])])
        return max(candidates, key=lambda one: one.end_utc, default=None)


def latest_interval(records: Records) -> Interval | None:
    """Reads only the runs and models that it needs."""
    rows = [StoredInterval(*row) for row in records.latest_interval_rows()]
    runs = {row.run: records.runs(row.run)[row.run] for row in rows}
    manifests = {
        model: one for used in {row.model for row in rows} for model, one in records.manifests(used).items()
    }
    return Aggregator(records, runs, manifests).latest(
        rows, read_sbd_intervals(records, latest=True).intervals
    )


def estimate_interval(row: StoredInterval, sums: IntervalSums, run: Run) -> Interval:
    instrument, manifest = run.instrument, sums.manifest
    qc = QcResult(QcFlag(row.faults), QcFlag(row.tested), frozenset(json.loads(row.dead_channels)))
    merged = bool(qc.flags & QcFlag.MERGED_PULSES)
    abundances = estimate_abundances(sums, is_stream=not run.segmented, merged=merged)
    shares, rate = abundances.shares, abundances.total.rate_per_s
    # A sum may show a misfit that was too slight for any of its parts.
    qc = qc.joined(check_fit(abundances))
    return Interval(
        start_utc=utc_from_microseconds(row.start_us),
        end_utc=utc_from_microseconds(row.end_us),
        clock=row.clock,
        run=run.id,
        start_s=0.0 if run.segmented else row.first_frame / instrument.sample_rate_hz,
        closed=bool(row.closed),
        instrument=instrument.name,
        channels=instrument.channels,
        unit=instrument.unit,
        origin=run.origin,
        model_id=row.model,
        model_origin=manifest.origin if manifest else None,
        calibration_id=instrument.calibration_id,
        flow=instrument.flow,
        duration_s=0.0 if run.segmented else sums.duration_s,
        live_s=0.0 if run.segmented else sums.live_s,
        total=abundances.total,
        classes=abundances.classes,
        unknown=abundances.unknown,
        shares_corrected=bool(shares and shares.corrected),
        lower_bound=merged or bool(rate and rate.high is None),
        health=_health(sums, abundances, qc),
        flags=dict(_flags(qc, sums.live_s > 0)),
        warnings=warning_names(qc.flags),
        readings=readings_of(sums),
    )


def _health(sums: IntervalSums, abundances: Abundances, qc: QcResult) -> Health:
    probed, pulses = sums["probes"] > 0, max(float(sums["pulses"]), 1)
    counts = sums["heights"].sum(axis=1)
    classified = counts.sum() - counts[UNLABELLED_ROW] - counts[EMPTY_ROW]
    represented = sums["label_histogram"].sum()
    return Health(
        baseline=tuple(sums.mean("baseline").tolist()) if probed else None,
        channel_noise=tuple(np.sqrt(sums.mean("channel_variance")).tolist()) if probed else None,
        trigger_noise=float(sums.mean("trigger_noise")) if probed else None,
        saturated_share=float(sums["saturated"] / pulses),
        coincident_share=float(sums["coincident"] / pulses),
        hidden_share=1 - 1 / abundances.arrivals.factor,
        classified_share=min(float(classified / represented), 1.0)
        if represented
        else float(sums.manifest is not None),
        too_long=int(sums["too_long"]),
        dead_channels=tuple(sums.instrument.channels[index] for index in sorted(qc.dead_channels)),
    )
