"""A stretch of a buoy's records as a few hundred intervals, however long the stretch is."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby

from edge.contracts.intervals import Interval
from edge.records.clock import utc_in_microseconds
from edge.records.intervals import added_up, by_period, middle_us, within
from edge.records.reader import Records
from edge.records.summary_intervals import read_summaries
from host.store.rollup_cache import HOUR_US, Row, Setups, hourly_sums, row_middle_us
from host.store.selection import ALL_TIME, RecordFilter

MOST_POINTS = 300
# By name, in microseconds. Each divides a day or is whole days.
_WIDTHS = {
    "10 seconds": HOUR_US // 360,
    "minute": HOUR_US // 60,
    "5 minutes": HOUR_US // 12,
    "15 minutes": HOUR_US // 4,
    "hour": HOUR_US,
    "3 hours": 3 * HOUR_US,
    "6 hours": 6 * HOUR_US,
    "day": 24 * HOUR_US,
    "7 days": 168 * HOUR_US,
}
# With more rows than this in view, they are not read one by one.
_MOST_ROWS = 10_000


@dataclass(frozen=True)
class History:
    # In order of time.
    intervals: list[Interval]
    # What they were added up by, and its length. None and 0 if they are as recorded.
    step: str | None
    step_s: float
    # Rows that could not be read, and are left out.
    damaged: int


def read_history(records: Records, span: RecordFilter = ALL_TIME, last: timedelta | None = None) -> History:
    """Of `span`, or of the `last` stretch up to the latest record."""
    setups, summaries = Setups(records), read_summaries(records)
    # Cut windows have no time.
    sums = [one for one in hourly_sums(records, setups) if one["end_us"] > one["start_us"]]
    start_us, end_us = span.limits_us
    if last:
        ends_us = [one["end_us"] for one in sums]
        ends_us += [utc_in_microseconds(one.end_utc) for one in summaries.intervals]
        start_us = max(ends_us, default=0) - last // timedelta(microseconds=1)
    sums = [one for one in sums if one["end_us"] > start_us and one["start_us"] < end_us]
    damaged = sum(one["damaged"] for one in sums)
    is_fine = not damaged and sum(one["parts"] for one in sums) <= _MOST_ROWS
    rows = [
        row
        for row in _rows_or_sums(records, sums, is_fine, summaries.covered)
        if start_us <= row_middle_us(row) < end_us
    ]
    others = within(summaries.intervals, start_us, end_us, None)
    step, width_us = _step([*map(row_middle_us, rows), *map(middle_us, others)], is_fine)

    # By time, so that a late message joins the hour or day that it belongs to.
    rows.sort(key=row_middle_us)
    bins = groupby(rows, lambda row: (row_middle_us(row) // width_us, setups.of(row)) if step else row["id"])
    intervals = [added_up(records, parts, setups.runs, setups.manifests) for _, parts in bins]
    intervals = sorted(intervals + others, key=lambda one: one.start_utc)
    return History(list(by_period(intervals, width_us)) if step else intervals, step, width_us / 1e6, damaged)


def _rows_or_sums(records: Records, sums: list[Row], is_fine: bool, covered: set[int]) -> Iterator[Row]:
    """Without the `covered` rows, for which a satellite summary stands."""
    for one in sums:
        ids = range(one["first_id"], one["last_id"] + 1)
        if is_fine or (covered and not covered.isdisjoint(ids)):
            parts = records.interval_rows_after(ids.start - 1, one["parts"])
            yield from (row for row in parts if row["id"] not in covered)
        else:
            yield one


def _step(middles_us: list[int], is_fine: bool) -> tuple[str | None, int]:
    """The finest that leaves few enough points."""
    if is_fine and len(middles_us) <= MOST_POINTS:
        return None, 0
    for step, width_us in _WIDTHS.items():
        if (is_fine or width_us >= HOUR_US) and len({at // width_us for at in middles_us}) <= MOST_POINTS:
            return step, width_us
    return step, width_us
