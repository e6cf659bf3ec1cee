"""The outbox: the records themselves, read from a cursor on.

Rows that go ashore are never changed or deleted and their ids rise, so a link need only remember how far
it has come. Nothing here writes to the database, and every query is short.
"""

import sqlite3
from collections.abc import Iterator
from typing import Literal

from edge.contracts.intervals import Interval
from edge.contracts.manifest import Manifest
from edge.records.intervals import added_up
from edge.records.reader import Records, Run

Stream = Literal["run", "alert", "model", "clock_fix", "interval", "waveform"]

# Most urgent first, but after what they refer to. Waveforms are only sampled, and come last.
TABLES: dict[Stream, str] = {
    "run": "runs",
    "alert": "alerts",
    "model": "models",
    "clock_fix": "clock_fixes",
    "interval": "intervals",
    "waveform": "waveforms",
}


class Outbox:
    """The rows that were final when this was made. `abandoned` is an open interval that no run will close."""

    def __init__(self, records: Records, abandoned: int | None = None) -> None:
        self._records = records
        self._runs: dict[int, Run] = {}
        self._manifests: dict[str, Manifest] = {}
        # One query, so that whatever an interval refers to lies within the other ends.
        ends = ", ".join(f"(SELECT coalesce(max(rowid), 0) FROM main.{table})" for table in TABLES.values())
        filling = (
            "SELECT id FROM intervals WHERE id = (SELECT max(id) FROM intervals) "
            "AND NOT closed AND run = (SELECT max(id) FROM runs)"
        )
        self.database, self.filling, *last = records.rows(f"SELECT uuid, ({filling}), {ends} FROM node")[0]
        self.ends: dict[Stream, int] = dict(zip(TABLES, last, strict=True))
        if self.filling not in (None, abandoned):
            self.ends["interval"] -= 1

    def rows(self, stream: Stream, after: int, limit: int) -> Iterator[sqlite3.Row]:
        """Each has an `id`. Intervals and alerts have their times too."""
        if stream == "interval":
            rows = self._records.interval_rows_after(after, limit)
        elif stream == "alert":
            rows = self._records.alert_rows_after(after, limit)
        else:
            columns = "rowid AS id, id AS model_id, manifest" if stream == "model" else "*"
            query = f"SELECT {columns} FROM main.{TABLES[stream]} WHERE rowid > ? ORDER BY rowid LIMIT ?"
            rows = self._records.rows(query, after, limit)
        return (row for row in rows if row["id"] <= self.ends[stream])

    def first_waveform(self) -> int:
        """The oldest make room for new ones."""
        return int(self._records.rows("SELECT coalesce(min(id), 1) FROM waveforms")[0][0])

    def run_before(self, run: int) -> sqlite3.Row | None:
        rows = self._records.rows("SELECT * FROM runs WHERE id < ? ORDER BY id DESC LIMIT 1", run)
        return rows[0] if rows else None

    def run(self, run: int) -> Run:
        if run not in self._runs:
            self._runs |= self._records.runs(run)
        return self._runs[run]

    def anchor(self, run: int, frame: int) -> sqlite3.Row | None:
        """The one by which this frame is timed, as it was recorded: clock fixes travel on their own."""
        query = "SELECT frame, monotonic_ns, utc_ns, quality FROM anchors WHERE run = ?"
        rows = self._records.rows(f"{query} AND frame <= ? ORDER BY frame DESC LIMIT 1", run, frame)
        rows = rows or self._records.rows(f"{query} ORDER BY frame LIMIT 1", run)
        return rows[0] if rows else None

    def figures(self, row: sqlite3.Row) -> Interval:
        if row["model"] and row["model"] not in self._manifests:
            self._manifests |= self._records.manifests(row["model"])
        return added_up(self._records, iter([row]), {row["run"]: self.run(row["run"])}, self._manifests)
