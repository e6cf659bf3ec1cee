"""A buoy's intervals added up by the hour, kept between starts and extended as rows arrive.

The sums are a cache in the user's cache folder: nothing is written beside the records.
"""

import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

from edge.contracts.manifest import Manifest
from edge.quantify.interval_sums import IntervalSums
from edge.records.commit import REPLACED_MEMORY
from edge.records.intervals import setup_of
from edge.records.reader import Records, Run

HOUR_US = 3_600_000_000
# Also the most rows in one sum, and so the most that are added again when the last sum grows.
_PAGE_ROWS = 1024
_PATIENCE_S = 600
_SCHEMA = """
CREATE TABLE IF NOT EXISTS source (uuid TEXT, last_fix INTEGER);
CREATE TABLE IF NOT EXISTS sums (
    first_id INTEGER PRIMARY KEY, last_id INTEGER, parts INTEGER, damaged INTEGER, start_us INTEGER,
    end_us INTEGER, run INTEGER, number INTEGER, first_frame INTEGER, model TEXT, clock TEXT, closed INTEGER,
    faults INTEGER, tested INTEGER, dead_channels TEXT, statistics BLOB
);
"""
_FIRST_OF_FIXED_BOOTS = """
SELECT min(id) FROM intervals
WHERE run IN (SELECT id FROM runs WHERE boot_id IN (SELECT boot_id FROM clock_fixes WHERE id > ?))
"""

# One of the records' interval rows, or a sum of them, which has the same columns and a few more.
Row = Any


class Setups:
    """The runs and models that rows refer to."""

    def __init__(self, records: Records) -> None:
        self.runs: Mapping[int, Run] = records.runs()
        self.manifests: Mapping[str, Manifest] = records.manifests()

    def of(self, row: Row) -> object:
        return setup_of(row, self.runs)

    def know(self, row: Row) -> bool:
        """False for a row of a run or model that came after these were read."""
        return row["run"] in self.runs and (row["model"] is None or row["model"] in self.manifests)


def row_middle_us(row: Row) -> int:
    return int(row["start_us"] + row["end_us"]) // 2


def cache_file(node: Path) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "polarpulse" / "dashboard"
    return folder / f"{hashlib.sha256(os.fsencode(node.resolve())).hexdigest()[:16]}-1.sqlite"


def hourly_sums(records: Records, setups: Setups) -> list[Row]:
    """Up to date, in the order recorded. Each is of neighbouring rows with one hour, set-up and clock."""
    path = cache_file(records.node)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return _refreshed(path, records, setups)
        except sqlite3.Error:
            path.unlink(missing_ok=True)
            return _refreshed(path, records, setups)
    except (OSError, sqlite3.Error):
        # Slow, but right.
        return _refreshed(":memory:", records, setups)


def _refreshed(path: Path | str, records: Records, setups: Setups) -> list[Row]:
    with closing(sqlite3.connect(path, timeout=_PATIENCE_S)) as cache:
        cache.row_factory = sqlite3.Row
        cache.executescript(_SCHEMA)
        with cache:
            # A second page or dashboard waits here, and then finds the work done.
            cache.execute("BEGIN IMMEDIATE")
            after = _drop_stale(cache, records)
            for one in _sums_after(after, records, setups):
                cache.execute(f"INSERT INTO sums ({', '.join(one)}) VALUES (:{', :'.join(one)})", one)
            return list(takewhile(setups.know, cache.execute("SELECT * FROM sums")))


def _drop_stale(cache: sqlite3.Connection, records: Records) -> int:
    """Returns the id of the last row that is still summed."""
    # On shore, the whole of an interval may replace the beginning that a backup sent.
    source = "uuid || coalesce((SELECT value FROM memory WHERE key = ?), '')"
    query = f"SELECT {source}, (SELECT coalesce(max(id), 0) FROM clock_fixes) FROM node"
    uuid, last_fix = records.rows(query, REPLACED_MEMORY)[0]
    known = cache.execute("SELECT uuid, last_fix FROM source").fetchone()
    last = cache.execute("SELECT * FROM sums ORDER BY first_id DESC LIMIT 1").fetchone()
    stale_from = 0
    if (
        known
        and last
        and known["uuid"] == uuid
        and known["last_fix"] <= last_fix
        and _stands(last, records, known["last_fix"] < last_fix)
    ):
        # The last row may still be filling.
        stale_from = last["first_id"]
        if known["last_fix"] < last_fix:
            (first_redated,) = records.rows(_FIRST_OF_FIXED_BOOTS, known["last_fix"])[0]
            query = "SELECT min(first_id) FROM sums WHERE last_id >= ? AND clock IN (?, ?)"
            (first_id,) = cache.execute(query, (first_redated, "unsynchronised", "corrected")).fetchone()
            stale_from = first_id or stale_from
    cache.execute("DELETE FROM sums WHERE first_id >= ?", (stale_from,))
    cache.execute("DELETE FROM source")
    cache.execute("INSERT INTO source VALUES (?, ?)", (uuid, last_fix))
    return max(stale_from - 1, 0)


def _stands(last: Row, records: Records, is_redated: bool) -> bool:
    """False if the records were put back from an older copy, which gives the same numbers to other rows."""
    return any(
        (row["id"], row["run"], row["number"]) == (last["first_id"], last["run"], last["number"])
        and (is_redated or last["start_us"] <= row["start_us"] <= last["end_us"])
        for row in records.interval_rows_after(last["first_id"] - 1, 1)
    )


def _sums_after(after: int, records: Records, setups: Setups) -> Iterator[dict[str, Any]]:
    while page := records.interval_rows_after(after, _PAGE_ROWS):
        known = list(takewhile(setups.know, page))
        yield from _sums_of(known, setups)
        if len(known) < len(page):
            return
        after = page[-1]["id"]


def _sums_of(rows: list[Row], setups: Setups) -> Iterator[dict[str, Any]]:
    for _, group in groupby(rows, lambda row: (row_middle_us(row) // HOUR_US, row["clock"], setups.of(row))):
        parts = list(group)
        first = parts[0]
        statistics = IntervalSums(setups.runs[first["run"]].instrument, setups.manifests.get(first["model"]))
        damaged = faults = tested = 0
        for row in parts:
            try:
                statistics.add_packed(row["statistics"])
            except (ValueError, zlib.error):
                damaged += 1
            faults, tested = faults | row["faults"], tested | row["tested"]
        dead = {index for text in {row["dead_channels"] for row in parts} for index in json.loads(text)}
        yield {key: first[key] for key in ("run", "number", "first_frame", "model", "clock")} | {
            "first_id": first["id"],
            "last_id": parts[-1]["id"],
            "parts": len(parts),
            "damaged": damaged,
            "start_us": min(row["start_us"] for row in parts),
            "end_us": max(row["end_us"] for row in parts),
            "closed": all(row["closed"] for row in parts),
            "faults": faults,
            "tested": tested,
            "dead_channels": json.dumps(sorted(dead)),
            "statistics": statistics.pack(),
        }
