"""Reading a node's records, also while it runs."""

import json
import math
import sqlite3
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.documents import validate
from edge.contracts.instrument import Instrument
from edge.contracts.manifest import Manifest
from edge.contracts.particles import Particles
from edge.contracts.settings import DATABASE_FILE, require_node
from edge.contracts.sidecar import Origin
from edge.records.clock import TimeAnchor, utc_from_microseconds
from edge.records.commit import ALERT_MEMORY, Sample
from edge.records.schema import explained, open_database, unpack_block

# Gives an unsynchronised anchor `a` of the run `r` the next fix of the clock in its boot, or else the last.
_FIXED = """
LEFT JOIN clock_fixes f ON f.id = CASE a.quality WHEN 'unsynchronised' THEN coalesce(
    (SELECT id FROM clock_fixes WHERE boot_id = r.boot_id AND monotonic_ns >= a.monotonic_ns
        ORDER BY monotonic_ns LIMIT 1),
    (SELECT id FROM clock_fixes WHERE boot_id = r.boot_id ORDER BY monotonic_ns DESC LIMIT 1)
) END
"""
_UTC_NS = "coalesce(a.monotonic_ns + f.offset_ns, a.utc_ns)"
_QUALITY = "CASE WHEN f.id IS NULL THEN a.quality ELSE 'corrected' END"
# Rows of a table with the UTC of frames {first} and {end}, from the last anchor before the first of them or
# else the run's earliest. Cut windows have no time, and are all at their run's start.
_TIMED = f"""
SELECT t.*, {_QUALITY} AS clock,
    {_UTC_NS} / 1000 + CAST(round((t.{{first}} - a.frame) * r.frame_us) AS INTEGER) AS start_us,
    {_UTC_NS} / 1000 + CAST(round((t.{{end}} - a.frame) * r.frame_us) AS INTEGER) AS end_us
FROM {{table}} t
CROSS JOIN (SELECT id, boot_id, (1 - cut) * 1e6 / sample_rate_hz AS frame_us FROM runs) r ON r.id = t.run
CROSS JOIN anchors a ON a.rowid = coalesce(
    (SELECT rowid FROM anchors WHERE run = t.run AND frame <= t.{{first}} ORDER BY frame DESC LIMIT 1),
    (SELECT rowid FROM anchors WHERE run = t.run ORDER BY frame LIMIT 1)
)
{_FIXED}
"""
_INTERVALS = _TIMED.format(table="intervals", first="first_frame", end="end_frame")
_ALERTS = _TIMED.format(table="alerts", first="frame", end="frame")
_INTERVALS_PER_PAGE = 512
_BLOCKS_PER_PAGE = 16
_WAVEFORMS_PER_PAGE = 256


@dataclass(frozen=True)
class ModelEntry:
    model_id: str
    origin: Origin
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    id: int
    origin: Origin
    segmented: bool
    instrument: Instrument


@dataclass(frozen=True)
class AlertEntry:
    time_utc: datetime
    name: str
    raised: bool
    message: str


class Records:
    """The runs that existed when this was opened. Every query is short, so no reader holds the log back."""

    def __init__(self, node: Path) -> None:
        require_node(node)
        self.node = node
        self._path = node / DATABASE_FILE
        self._database = open_database(self._path, writable=False)
        self._last = {
            table: self.rows(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0]
            for table in ("blocks", "waveforms", "intervals")
        }

    def __enter__(self) -> "Records":
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._database.close()

    def rows(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        with explained(self._path):
            return self._database.execute(query, parameters).fetchall()

    def runs(self, only: int | None = None) -> dict[int, Run]:
        # A schedule makes thousands of runs, all with the same instrument.
        parse = cache(lambda text: validate(Instrument, json.loads(text), self._path))
        query = "SELECT id, origin, cut, instrument FROM runs WHERE id BETWEEN ? AND ?"
        return {
            run: Run(run, origin, bool(cut), parse(instrument))
            for run, origin, cut, instrument in self.rows(query, *((only, only) if only else (0, math.inf)))
        }

    def models(self) -> dict[str, ModelEntry]:
        return {
            row["id"]: ModelEntry(row["id"], row["origin"], tuple(json.loads(row["classes"])))
            for row in self.rows("SELECT id, origin, classes FROM models")
        }

    def manifests(self, only: str | None = None) -> dict[str, Manifest]:
        rows = self.rows("SELECT id, manifest FROM models WHERE id = coalesce(?, id)", only)
        return {row["id"]: validate(Manifest, json.loads(row["manifest"]), self._path) for row in rows}

    def interval_rows(
        self, start_us: int | None, end_us: int | None, run: int | None
    ) -> Iterator[sqlite3.Row]:
        """For `edge.records.intervals`, which is how to read them."""
        query = (
            f"{_INTERVALS} WHERE t.id > ?1 AND t.id <= ?2 AND t.run = coalesce(?3, t.run) "
            "AND (?4 IS NULL OR start_us + end_us >= 2 * ?4) AND (?5 IS NULL OR start_us + end_us < 2 * ?5)"
        )
        # By ranges of ids rather than of results, so that a query stays short even if it finds nothing.
        for after in range(0, last := self._last["intervals"], _INTERVALS_PER_PAGE):
            until = min(after + _INTERVALS_PER_PAGE, last)
            yield from self.rows(f"{query} ORDER BY t.id", after, until, run, start_us, end_us)

    def interval_rows_after(self, after_id: int, limit: int) -> list[sqlite3.Row]:
        return self.rows(f"{_INTERVALS} WHERE t.id >= ? ORDER BY t.id LIMIT ?", after_id + 1, limit)

    def interval_rows_of(self, run: int, first_number: int, last_number: int) -> list[sqlite3.Row]:
        query = f"{_INTERVALS} WHERE t.run = ? AND t.number BETWEEN ? AND ?"
        return self.rows(
            f"SELECT id, closed, clock, start_us, end_us FROM ({query})", run, first_number, last_number
        )

    def alert_rows_after(self, after_id: int, limit: int) -> list[sqlite3.Row]:
        return self.rows(f"{_ALERTS} WHERE t.id >= ? ORDER BY t.id LIMIT ?", after_id + 1, limit)

    def latest_interval_rows(self) -> list[sqlite3.Row]:
        return self.rows(f"{_INTERVALS} WHERE t.id <= ? ORDER BY t.id DESC LIMIT 2", self._last["intervals"])

    def alerts(self) -> list[AlertEntry]:
        """Each time that an alert was raised or cleared, oldest first."""
        return [
            AlertEntry(
                utc_from_microseconds(row["start_us"]), row["name"], bool(row["raised"]), row["message"]
            )
            for row in self.rows(f"{_ALERTS} ORDER BY t.id")
        ]

    def raised_alerts(self) -> list[AlertEntry]:
        """Those of the latest run's alerts that stand raised, and how each came to be."""
        rows = self.rows("SELECT value FROM memory WHERE key = ?", ALERT_MEMORY)
        states = json.loads(rows[0][0]) if rows else {}
        latest = {entry.name: entry for entry in self.alerts() if entry.raised}
        return [latest[name] for name, state in states.items() if state["raised"] and name in latest]

    def block_ids(self, run: int, first: float = -math.inf, last: float = math.inf) -> range:
        """Of the run's blocks that reach between these positions. Ids rise with run and position."""

        def first_at(column: str, position: float) -> int:
            query = f"SELECT run, {column} FROM blocks WHERE id >= ? ORDER BY id LIMIT 1"

            def place(block: int) -> tuple[float, float]:
                rows = self.rows(query, block)
                return (rows[0][0], rows[0][1]) if rows else (math.inf, math.inf)

            return bisect_left(range(self._last["blocks"] + 1), (float(run), position), key=place)

        return range(
            first_at("last_position", first), first_at("first_position", math.nextafter(last, math.inf))
        )

    def blocks(self, ids: range | None = None) -> Iterator[tuple[int, str | None, Particles]]:
        """Run, model id and particles of these blocks, or of all, oldest first."""
        ids = range(self._last["blocks"] + 1) if ids is None else ids
        query = (
            "SELECT run, model, columns, particles, data FROM blocks JOIN layouts ON layouts.id = layout "
            "WHERE blocks.id >= ? AND blocks.id < ? ORDER BY blocks.id"
        )
        for first in ids[::_BLOCKS_PER_PAGE]:
            for run, model, *packed in self.rows(query, first, min(first + _BLOCKS_PER_PAGE, ids.stop)):
                yield run, model, unpack_block(*packed)

    def waveform_counts(self, sample: Sample = "all") -> dict[int, int]:
        """By run: the size of the random sample of all particles, or of that of unknown ones."""
        query = "SELECT run, count(*) FROM waveforms WHERE sample = ? AND id <= ? GROUP BY run"
        return {row[0]: row[1] for row in self.rows(query, sample, self._last["waveforms"])}

    def waveforms(self, run: Run, sample: Sample = "all") -> Iterator[tuple[float, NDArray[np.float32]]]:
        """The `time_s` and the (frames, channels) counts of each waveform kept, oldest first."""
        query = (
            "SELECT id, time_s, data FROM waveforms WHERE sample = ? AND run = ? AND id > ? AND id <= ? "
            f"ORDER BY id LIMIT {_WAVEFORMS_PER_PAGE}"
        )
        after = 0
        while page := self.rows(query, sample, run.id, after, self._last["waveforms"]):
            after = page[-1]["id"]
            for _, time_s, data in page:
                yield time_s, np.frombuffer(data, "<f4").reshape(-1, len(run.instrument.channels))

    def anchors(self, run: int) -> list[TimeAnchor]:
        query = (
            f"SELECT frame, a.monotonic_ns, {_UTC_NS}, {_QUALITY} FROM anchors a "
            f"JOIN runs r ON r.id = a.run {_FIXED} WHERE a.run = ? ORDER BY frame"
        )
        return [TimeAnchor(*row) for row in self.rows(query, run)]

    def gaps(self, run: int) -> NDArray[np.int64]:
        """A row per gap: its first frame and its length."""
        rows = self.rows("SELECT data FROM gaps WHERE run = ? ORDER BY rowid", run)
        return np.frombuffer(b"".join(row["data"] for row in rows), "<i8").reshape(-1, 2)

    def totals(self) -> dict[str, Any]:
        """Counters over all runs, and how the latest run stands."""
        counters = ("particles", "particles_dropped", "samples_read", "samples_lost", "samples_blind")
        sums = ", ".join(f"coalesce(sum({name}), 0) AS {name}" for name in counters)
        totals = dict(self.rows(f"SELECT count(*) AS runs, {sums} FROM runs")[0])
        columns = ", ".join(("id", "source", "origin", *counters, "dark", "health", "ending"))
        latest = self.rows(f"SELECT {columns} FROM runs ORDER BY id DESC LIMIT 1")
        last_run = {**latest[0], "dark": json.loads(latest[0]["dark"] or "null")} if latest else {}
        return totals | {
            "uuid": self.rows("SELECT uuid FROM node")[0][0],
            "labels": {row["label"]: row["particles"] for row in self.rows("SELECT * FROM label_counts")},
            "waveforms": sum(self.waveform_counts().values()),
            "unknown_waveforms": sum(self.waveform_counts("unknown").values()),
            "health": json.loads(last_run.pop("health", "{}")),
            "last_run": last_run or None,
        }

    def events(self, latest: int) -> list[dict[str, Any]]:
        """Newest first, and timed by the clock as it stood."""
        query = "SELECT utc_ns, run, kind, message, repeats FROM events ORDER BY id DESC LIMIT ?"
        rows = [dict(row) for row in self.rows(query, latest)]
        return [
            {"time_utc": utc_from_microseconds(row.pop("utc_ns") // 1000).isoformat(timespec="seconds")} | row
            for row in rows
        ]
