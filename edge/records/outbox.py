"""The outbox: the records themselves, read from a position on.

Rows that go ashore are never changed or deleted and their ids rise, so a link need only remember how far
it has come. A restored or cloned database gives the same ids to other rows, so a position also holds its
row's mark. Databases that share a position share every row before it.

Nothing here writes to the database, and every query is short.
"""

import hashlib
import math
import sqlite3
from collections.abc import Callable, Iterable

from edge.contracts.intervals import Interval
from edge.contracts.manifest import Manifest
from edge.contracts.messages import Anchor, Position, Stream
from edge.records.intervals import Aggregator, StoredInterval
from edge.records.migrations import LATER_TABLES
from edge.records.reader import Records, Run
from edge.records.schema import DamagedRecords, database_tag

# Most urgent first, but after what they refer to. The last two go only in part.
TABLES: dict[Stream, str] = {
    "run": "runs",
    "alert": "alerts",
    "change": "changes",
    "model": "models",
    "clock_fix": "clock_fixes",
    "interval": "intervals",
    "sample": "samples",
    "waveform": "waveforms",
}
# The layers above these are too large for a broker.
_MOST_LAYERS = 7
# What tells a row from any other of its id. A backup may hold the beginning of an interval that went on.
_IDENTITIES: dict[Stream, str] = {
    "alert": "SELECT run, frame, name FROM alerts WHERE id = ?",
    "change": "SELECT NULL AS run, monotonic_ns, utc_ns, subject FROM changes WHERE id = ?",
    "model": "SELECT NULL AS run, id FROM models WHERE rowid <= ? ORDER BY rowid",
    "clock_fix": "SELECT NULL AS run, boot_id, monotonic_ns FROM clock_fixes WHERE id = ?",
    "interval": "SELECT run, number, end_frame, closed FROM intervals WHERE id = ?",
}
# A run of schema 1 has no token, but the clocks' nanoseconds at its start, or at the last start before it.
_RUN_IDENTITY = """
SELECT coalesce(token, (
    SELECT monotonic_ns || ' ' || utc_ns FROM anchors
    WHERE run = (SELECT max(run) FROM anchors WHERE run <= ?1) ORDER BY frame LIMIT 1
), boot_id, '') FROM runs WHERE id = ?1
"""


class Outbox:
    """The rows that were final when this was made. An open interval is, if no run holds the folder."""

    def __init__(self, records: Records, is_running: Callable[[], bool] = lambda: True) -> None:
        self.records = records
        self._runs: dict[int, Run] = {}
        self._run_marks: dict[int, str] = {}
        self._manifests: dict[str, Manifest] = {}
        self._aggregator = Aggregator(records, self._runs, self._manifests)
        # One query, so that whatever an interval refers to lies within the other ends.
        ends = ", ".join(
            f"(SELECT coalesce(max(rowid), 0) FROM {_stored(table)})" for table in TABLES.values()
        )
        filling = (
            "SELECT id FROM intervals WHERE id = (SELECT max(id) FROM intervals) "
            "AND NOT closed AND run = (SELECT max(id) FROM runs)"
        )
        # Asked on both sides of the query, as a run may end or begin meanwhile.
        was_running = is_running()
        self.database, is_open, *last = records.rows(f"SELECT uuid, ({filling}), {ends} FROM node")[0]
        self.ends: dict[Stream, int] = dict(zip(TABLES, last, strict=True))
        if is_open and (was_running or is_running()):
            self.ends["interval"] -= 1

    def rows(self, stream: Stream, after: int, limit: int) -> list[sqlite3.Row]:
        """Each has an `id`, and intervals and alerts their times. Raises if the very next is unreadable."""
        try:
            if stream == "interval":
                rows = self.records.interval_rows_after(after, limit)
            elif stream == "alert":
                rows = self.records.alert_rows_after(after, limit)
            else:
                key, columns = (
                    ("rowid", "rowid AS id, id AS model_id, manifest") if stream == "model" else ("id", "*")
                )
                query = f"SELECT {columns} FROM {TABLES[stream]} WHERE {key} >= ? ORDER BY {key} LIMIT ?"
                rows = self.records.rows(query, after + 1, limit)
        except DamagedRecords:
            if limit == 1:
                raise
            return self.rows(stream, after, limit // 2)
        return [row for row in rows if row["id"] <= self.ends[stream]]

    def position(self, stream: Stream, through: int) -> Position:
        if not through:
            return Position()
        try:
            if stream == "run":
                return Position(through, self.run_mark(through))
            rows = self.records.rows(_IDENTITIES[stream], through)
            identity = [(run and self.run_mark(run), *rest) for run, *rest in rows]
        except DamagedRecords:
            identity = []
        return Position(through, _digest(through, identity or self.database))

    def furthest(self, stream: Stream, positions: Iterable[Position]) -> Position:
        """Of those that are in this database, or else its beginning."""
        known = sorted(set(positions), reverse=True)
        return next((each for each in known if each == self.position(stream, each.through)), Position())

    def run_mark(self, run: int) -> str:
        if run not in self._run_marks:
            self._run_marks[run] = _digest(run, [row[0] for row in self.records.rows(_RUN_IDENTITY, run)])
        return self._run_marks[run]

    def run_tags(self, run: int) -> tuple[str, str]:
        """The short forms of its database and of its mark."""
        stamp = self.records.rows("SELECT max(folder_stamp) FROM runs WHERE id = ?", run)[0][0]
        return database_tag(self.database, stamp), self.run_mark(run)[:2]

    def rebooted_between(self, run: int, other: int) -> bool:
        query = "SELECT count(DISTINCT boot_id) > 1 FROM runs WHERE id IN (?, ?)"
        return bool(self.records.rows(query, run, other)[0][0])

    def next_layer(self, after: int, credit_bytes: float) -> int | None:
        """The id of the sample's next row to send: as many layers as fit, or else some of the first."""
        query = "SELECT min(id), count(*), total(size) FROM samples WHERE layer = ? AND id > ? AND id <= ?"
        chosen, size = [], 0.0
        for layer in range(_MOST_LAYERS):
            first, count, own_size = self.records.rows(query, layer, after, self.ends["sample"])[0]
            if (size := size + own_size) > credit_bytes:
                break
            chosen += [first] if count else []
        if layer:
            return min(chosen, default=None)
        stride = math.ceil(count / math.ceil(count * credit_bytes / size))
        query = "SELECT id FROM samples WHERE layer = 0 AND id > ? ORDER BY id LIMIT 1 OFFSET ?"
        return next((row[0] for row in self.records.rows(query, after, stride - 1)), None)

    def first_waveform(self) -> int:
        """The oldest make room for new ones."""
        return int(self.records.rows("SELECT coalesce(min(id), 1) FROM waveforms")[0][0])

    def run(self, run: int) -> Run:
        if run not in self._runs:
            self._runs |= self.records.runs(run)
        return self._runs[run]

    def anchor(self, run: int, frame: int) -> Anchor | None:
        """The one by which this frame is timed, as it was recorded: clock fixes travel on their own."""
        query = "SELECT frame, monotonic_ns, utc_ns, quality FROM anchors WHERE run = ?"
        rows = self.records.rows(f"{query} AND frame <= ? ORDER BY frame DESC LIMIT 1", run, frame)
        rows = rows or self.records.rows(f"{query} ORDER BY frame LIMIT 1", run)
        return tuple(rows[0]) if rows else None

    def manifest(self, model: str | None) -> Manifest | None:
        if model and model not in self._manifests:
            self._manifests |= self.records.manifests(model)
        return self._manifests[model] if model else None

    def interval(self, *rows: sqlite3.Row) -> Interval:
        """The sum of rows that share a setup."""
        self.run(rows[0]["run"])
        self.manifest(rows[0]["model"])
        interval = self._aggregator.estimate(StoredInterval(*row) for row in rows)
        assert interval
        return interval

    def setup(self, row: sqlite3.Row) -> object:
        self.run(row["run"])
        return self._aggregator.setup(StoredInterval(*row))


def _stored(table: str) -> str:
    """The view over an older schema's table has no rowid. One that it lacks stands in whole."""
    return table if table in LATER_TABLES else f"main.{table}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
