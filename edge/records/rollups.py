"""Hourly roll-ups of intervals: a materialised view, kept in a cache file and extended as rows arrive."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby, takewhile
from pathlib import Path

from edge.records.commit import REPLACED_KEY
from edge.records.intervals import HOUR_US, Aggregator, DamagedInterval, StoredInterval
from edge.records.reader import Records

# Also the most rows in one roll-up, and so the most that are added again when the last one grows.
_PAGE_ROWS = 1024
_LOCK_TIMEOUT_S = 600
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS source (identity, last_fix);
CREATE TABLE IF NOT EXISTS rollups (id INTEGER PRIMARY KEY, {", ".join(StoredInterval._fields[1:])});
"""
_INSERT = f"INSERT INTO rollups VALUES ({', '.join('?' for _ in StoredInterval._fields)})"
# On shore, the whole of an interval may replace the beginning that a backup sent.
_SOURCE = """
SELECT uuid || coalesce((SELECT value FROM memory WHERE key = ?), ''),
    (SELECT coalesce(max(id), 0) FROM clock_fixes) FROM node
"""
_FIRST_OF_FIXED_BOOTS = """
SELECT min(id) FROM intervals
WHERE run IN (SELECT id FROM runs WHERE boot_id IN (SELECT boot_id FROM clock_fixes WHERE id > ?))
"""
_FIRST_REDATED = (
    "SELECT min(id) FROM rollups WHERE max(id, last_id) >= ? AND clock IN ('unsynchronised', 'corrected')"
)


def read_rollups(aggregator: Aggregator, cache_file: Path, version: str = "") -> list[StoredInterval]:
    """Up to date, in the order recorded. Each is of neighbouring rows with one hour, set-up and clock.

    Those of another `version` are made again.
    """
    aggregator = replace(aggregator, on_damaged=None)
    try:
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            return _refresh(cache_file, aggregator, version)
        except sqlite3.Error:
            cache_file.unlink(missing_ok=True)
            return _refresh(cache_file, aggregator, version)
    except (OSError, sqlite3.Error):
        # Slow, but right.
        return _refresh(":memory:", aggregator, version)


def _refresh(path: Path | str, aggregator: Aggregator, version: str) -> list[StoredInterval]:
    with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as cache, cache:
        # A second page or dashboard waits for this lock, and then finds the work done.
        cache.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
        cache.executemany(_INSERT, _roll_up(aggregator, _drop_stale(cache, aggregator.records, version)))
        return _known(aggregator, cache.execute("SELECT * FROM rollups").fetchall())


def _known(aggregator: Aggregator, rows: list[sqlite3.Row]) -> list[StoredInterval]:
    """Up to the first row of a run or model that began after the aggregator was made."""
    runs, models = aggregator.runs, {None, *aggregator.manifests}
    stored = (StoredInterval(*row) for row in rows)
    return list(takewhile(lambda row: row.run in runs and row.model in models, stored))


def _drop_stale(cache: sqlite3.Connection, records: Records, version: str) -> int:
    """Returns the id of the last row that is still rolled up."""
    identity, last_fix = records.rows(_SOURCE, REPLACED_KEY)[0]
    identity += version
    cached_identity, cached_fix = cache.execute("SELECT * FROM source").fetchone() or (None, 0)
    last = cache.execute("SELECT * FROM rollups ORDER BY id DESC LIMIT 1").fetchone()
    stale_from, is_redated = 0, cached_fix < last_fix
    is_same_source = last and cached_identity == identity and cached_fix <= last_fix
    if is_same_source and _is_in_records(StoredInterval(*last), records, is_redated):
        # The last row may still be open.
        stale_from = last[0]
        if is_redated:
            (first_redated,) = records.rows(_FIRST_OF_FIXED_BOOTS, cached_fix)[0]
            stale_from = cache.execute(_FIRST_REDATED, (first_redated,)).fetchone()[0] or stale_from
    cache.execute("DELETE FROM rollups WHERE id >= ?", (stale_from,))
    cache.execute("DELETE FROM source")
    cache.execute("INSERT INTO source VALUES (?, ?)", (identity, last_fix))
    return max(stale_from - 1, 0)


def _is_in_records(rollup: StoredInterval, records: Records, is_redated: bool) -> bool:
    """False if the records were restored from an older copy, which gives the same ids to other rows."""
    return any(
        (row["id"], row["run"], row["number"]) == (rollup.id, rollup.run, rollup.number)
        and (is_redated or rollup.start_us <= row["start_us"] <= rollup.end_us)
        for row in records.interval_rows_after(rollup.id - 1, 1)
    )


def _roll_up(aggregator: Aggregator, after: int) -> Iterator[StoredInterval]:
    def key(row: StoredInterval) -> object:
        return row.middle_us // HOUR_US, row.clock, aggregator.setup(row)

    while page := _known(aggregator, aggregator.records.interval_rows_after(after, _PAGE_ROWS)):
        for _, group in groupby(page, key):
            rows = list(group)
            try:
                if total := aggregator.add(rows):
                    yield total[0]._replace(statistics=total[1].pack())
            except DamagedInterval:
                # Kept as they are, so that a reader meets the same damage with the cache as without.
                yield from rows
        after = page[-1].id
