"""Satellite (SBD) reports as intervals, chosen so that no signal counts twice however it came ashore.

Among reports that overlap, the choice is made by weighted interval scheduling.
"""

import math
import sqlite3
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from edge.contracts.intervals import Health, Interval
from edge.contracts.satellite import CLASSES_PER_REPORT, SbdMetadata, SbdReport
from edge.contracts.taxa import Taxon
from edge.records.reader import Records
from edge.records.satellite import ShoreRuns, read_messages, read_metadata, shore_runs, utc_of

_NOT_REPORTED = "unknown"
# A report's times are whole seconds, and a later fix of the clock moves a corrected time a little.
_ROUNDING_S, _DRIFT_S = 1.0, 120.0

# The messages that stand for the same intervals, each with other classes.
Parts = list[SbdReport]


@dataclass
class SbdIntervals:
    # In order of time.
    intervals: list[Interval] = field(default_factory=list)
    # Ids of the records' intervals that those replace.
    covered: set[int] = field(default_factory=set)
    # By model id and class.
    taxa: dict[str, dict[str, Taxon]] = field(default_factory=dict)


def read_sbd_intervals(records: Records, latest: bool = False) -> SbdIntervals:
    """A report is left out if the records have all its intervals. If they have some, it replaces those."""
    found = SbdIntervals()
    if not (messages := read_messages(records.node, SbdReport, latest)):
        return found
    runs, metadata_by_tag, models = shore_runs(records), read_metadata(records.node), records.models()
    for parts in _disjoint(messages):
        one = parts[0]
        first_run, rows = _covered_rows(records, one, runs)
        # A backup may have sent only the beginning of an interval.
        if len(rows) >= one.intervals and (not one.closed or all(row["closed"] for row in rows)):
            continue
        metadata = metadata_by_tag.get(one.legend)
        # A tag has only 16 bits.
        is_match = metadata and len(metadata.classes) == one.class_count
        if not (metadata and is_match and _is_model_of(metadata.model_id, one)):
            model = next((model for model in models.values() if _is_model_of(model.model_id, one)), None)
            numbered = tuple(f"class {at + 1} of {one.model}" for at in range(one.class_count))
            model_id, classes = (model.model_id, model.classes) if model else (one.model, numbered)
            metadata = SbdMetadata(_NOT_REPORTED, _NOT_REPORTED, model_id, _NOT_REPORTED, None, classes)
        elif metadata.model_id:
            found.taxa[metadata.model_id] = metadata.taxa
        found.covered.update(row["id"] for row in rows)
        found.intervals.append(_as_interval(parts, metadata, first_run))
    found.intervals.sort(key=lambda interval: interval.start_utc)
    return found


def _is_model_of(model_id: str | None, report: SbdReport) -> bool:
    return (model_id and model_id[:8]) == report.model


def _disjoint(messages: Sequence[SbdReport]) -> Iterator[Parts]:
    """A link that lost its cursor, or was restored, reports the same intervals again between other bounds."""
    by_key: dict[object, Parts] = defaultdict(list)
    for one in messages:
        by_key[
            one.database, one.first, one.last, one.run_tag, one.duration_s, one.total.count, one.start_s
        ].append(one)
    groups: list[list[Parts]] = []
    for parts in sorted(by_key.values(), key=lambda parts: (parts[0].database, parts[0].first)):
        one, joined, others = parts[0], [parts], []
        for group in groups:
            if any(_share_signal(one, other[0]) for other in reversed(group)):
                joined = group + joined
            elif any(_overlap(one, other[0]) for other in group):
                others.append(group)
            else:
                yield from _best_cover(group)
        groups = [*others, joined]
    for group in groups:
        yield from _best_cover(group)


def _overlap(one: SbdReport, other: SbdReport) -> bool:
    return one.database == other.database and one.first <= other.last and other.first <= one.last


def _share_signal(one: SbdReport, other: SbdReport) -> bool:
    """The same keys are the same signal, unless one shows that it is from a restored or cloned node."""
    if not _overlap(one, other):
        return False
    if one.first.run == other.first.run and one.run_tag and other.run_tag:
        return one.run_tag == other.run_tag
    tolerance_s = _tolerance_s(one.clock, other.clock)
    if (one.first, one.last, one.closed, other.closed) == (other.first, other.last, True, True):
        return one.total.count == other.total.count and abs(one.start_s - other.start_s) <= tolerance_s
    return (
        max(one.start_s - other.start_s - other.span_s, other.start_s - one.start_s - one.span_s)
        <= tolerance_s
    )


def _tolerance_s(*clocks: str) -> float:
    """By how much one moment can differ between times of these qualities."""
    if "corrected" not in clocks:
        return _ROUNDING_S if len(set(clocks)) == 1 else math.inf
    return _DRIFT_S if set(clocks) <= {"corrected", "synchronised"} else math.inf


def _best_cover(group: list[Parts]) -> Iterator[Parts]:
    """Of all choices without overlap, the one that covers most intervals, and then has the finest steps."""
    group = sorted(
        group, key=lambda parts: (parts[0].last, parts[0].first, -len(parts), -parts[0].duration_s)
    )
    ends = [parts[0].last for parts in group]
    before = [bisect_left(ends, parts[0].first) for parts in group]
    # Intervals and reports in the best choice from the first so many. One that was cut off counts half.
    best = [(0.0, 0)]
    for (one, *_), earlier in zip(group, before, strict=True):
        intervals, reports = best[earlier]
        best.append(max(best[-1], (intervals + one.intervals - (not one.closed) / 2, reports + 1)))
    at = len(group)
    while at:
        at -= 1
        if best[at + 1] != best[at]:
            yield group[at]
            at = before[at]


def _covered_rows(
    records: Records, report: SbdReport, runs: ShoreRuns
) -> tuple[int | None, list[sqlite3.Row]]:
    """The id on shore of its first run, and those of its intervals that came by MQTT too."""
    first, last, first_run = report.first, report.last, None
    found: list[sqlite3.Row] = []
    previous: int | None = None
    for own in range(first.run, last.run + 1):
        numbers = first.number if own == first.run else 0, last.number if own == last.run else 1 << 62
        parent, previous = previous, None
        candidates = runs.get((report.database, own), ())
        for run in candidates:
            rows = records.interval_rows_of(run.id, *numbers)
            if run.tag and report.run_tag and own == first.run:
                is_same = run.tag == report.run_tag
            elif run.tag and report.run_tag and run.parent != parent:
                is_same = False
            else:
                is_same = all(_is_within(row, report) for row in rows) and (
                    bool(rows) or len(candidates) == 1
                )
            if is_same:
                found, previous = found + rows, run.id
                first_run = run.id if own == first.run else first_run
                break
    return first_run, found


def _is_within(row: sqlite3.Row, report: SbdReport) -> bool:
    early_s = report.start_s - row["start_us"] / 1e6
    late_s = row["end_us"] / 1e6 - report.start_s - report.span_s
    return bool(max(early_s, late_s if report.closed else 0) <= _tolerance_s(row["clock"], report.clock))


def _as_interval(parts: Parts, metadata: SbdMetadata, shore_run: int | None) -> Interval:
    one = parts[0]
    return Interval(
        start_utc=utc_of(one.start_s),
        # Times are whole seconds, and a stretch of signal must not shrink to none.
        end_utc=utc_of(one.start_s + max(one.span_s, one.duration_s > 0)),
        clock=one.clock,
        run=shore_run or one.first.run,
        start_s=None,
        closed=one.closed,
        instrument=metadata.instrument,
        channels=(),
        unit=metadata.unit,
        origin=one.origin,
        model_id=metadata.model_id,
        model_origin=one.model_origin,
        calibration_id=metadata.calibration_id,
        flow=metadata.flow,
        duration_s=one.duration_s,
        live_s=one.live_s,
        total=one.total,
        classes={
            name: abundance
            for each in sorted(parts, key=lambda each: each.part)
            for name, abundance in zip(
                metadata.classes[each.part * CLASSES_PER_REPORT :], each.classes, strict=False
            )
        },
        unknown=one.unknown,
        shares_corrected=one.shares_corrected,
        lower_bound=one.lower_bound,
        health=Health(
            baseline=None,
            channel_noise=None,
            trigger_noise=one.trigger_noise,
            saturated_share=one.saturated_share,
            coincident_share=one.coincident_share,
            hidden_share=one.hidden_share,
            classified_share=one.classified_share,
            too_long=None,
            dead_channels=(),
        ),
        flags=one.flags,
        warnings=one.warnings,
        summary=True,
        readings={name: value for each in parts for name, value in each.readings.items()},
    )
