"""Writing one buoy's messages into its records, each row once and in the order of the node.

Rows and the cursor that counts them share a transaction. A message that would leave a hole is not taken:
the next receipt makes the node send it again, after what is missing.
"""

import json
import sqlite3
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge.contracts.documents import D, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.manifest import Manifest
from edge.contracts.settings import DATABASE_FILE, INSTRUMENT_FILE, NodeSettings
from edge.links.messages import unshuffle_waveform
from edge.quantify.statistics import Statistics
from edge.records.clock import utc_in_microseconds
from edge.records.commit import ALERT_MEMORY
from edge.records.schema import open_database
from host.fleet.received import (
    AlertRow,
    Batch,
    ClockFixRow,
    Heartbeat,
    IntervalRow,
    Malformed,
    ModelRow,
    RunRow,
    TimedRow,
    WaveformRow,
    inflate,
)
from host.fleet.store import write_document, write_settings

MOST_UNPACKED_BYTES = 16_000_000
# Between a frame and the anchor that times it. More would run off the calendar.
_LONGEST_S = 1e9
_REPORTED = {"site", "intervals", "alerts"}


class Early(Exception):
    """Something that must come before this message has not."""


class _Run(NamedTuple):
    id: int
    instrument: Instrument
    frames_per_s: float


class Buoy:
    def __init__(self, folder: Path) -> None:
        self.path = folder / DATABASE_FILE
        self._folder = folder
        self._database = open_database(self.path, writable=True)
        # Whatever a power cut undoes is asked for again, as the cursors go back with it.
        self._database.execute("PRAGMA synchronous = NORMAL")
        self._execute = self._database.execute
        self._run: tuple[object, _Run] | None = None
        # The last that was stored, with its run. Most rows share it with the one before.
        self._anchor: tuple[object, ...] | None = None
        self._manifests: dict[str | None, Manifest] = {}
        self._takers: dict[str, Callable[[str, Any], None]] = {
            "run": self._take_run,
            "alert": self._take_alert,
            "model": self._take_model,
            "clock_fix": self._take_clock_fix,
            "interval": self._take_interval,
            "waveform": self._take_waveform,
        }

    def commit(self) -> None:
        self._database.commit()

    def close(self) -> None:
        """Undoes what was not committed."""
        self._database.close()

    def stored(self, uuid: str | None) -> dict[str, int]:
        return dict(map(tuple, self._execute("SELECT stream, through FROM cursors WHERE uuid = ?", (uuid,))))

    def take(self, stream: str, batch: Batch[Any]) -> int:
        """All of it or nothing. Returns how many rows were new."""
        if not self._database.in_transaction:
            self._execute("BEGIN IMMEDIATE")
        through = self.stored(batch.database).get(stream, 0)
        if batch.through <= through:
            return 0
        if batch.after > through and stream != "waveform":
            raise Early
        rows = [row for row in batch.rows if row.seq > through]
        self._execute("SAVEPOINT message")
        try:
            for row in rows:
                self._takers[stream](batch.database, row)
            self._execute("REPLACE INTO cursors VALUES (?, ?, ?, 0)", (batch.database, stream, batch.through))
        except sqlite3.Error:
            # SQLite may have undone the whole transaction, and the caller closes the database.
            raise
        except Exception:
            self._anchor = None
            self._execute("ROLLBACK TO message")
            self._execute("RELEASE message")
            raise
        self._execute("RELEASE message")
        return len(rows)

    def hear(self, heartbeat: Heartbeat) -> None:
        # One that waited in the broker was not heard just now.
        heard_us = time.time_ns() // 1000
        if heartbeat.clock == "synchronised":
            heard_us = max(min(heard_us, utc_in_microseconds(heartbeat.time_utc)), 0)
        text = heartbeat.model_dump_json(exclude={"version", "token", "sent"})
        self._execute("REPLACE INTO contact VALUES (1, ?, 1, ?)", (heard_us, text))

    def set_online(self, online: bool) -> None:
        self._execute("UPDATE contact SET online = ?", (online,))

    def _take_run(self, uuid: str, row: RunRow) -> None:
        before = self._execute(
            "SELECT instrument, settings FROM source_runs JOIN runs ON id = run WHERE uuid = ? "
            "ORDER BY seq DESC LIMIT 1",
            (uuid,),
        ).fetchone()
        if before is None:
            if row.instrument is None or row.settings is None:
                raise Malformed("the first run of a database lacks its instrument or settings")
            self._execute("UPDATE node SET uuid = ? WHERE NOT EXISTS (SELECT 1 FROM runs)", (uuid,))
            # A new database knows nothing of the alerts that the last one raised.
            self._set_alerts({})
        instrument = before["instrument"] if row.instrument is None else json.dumps(row.instrument)
        settings = before["settings"] if row.settings is None else json.dumps(row.settings)
        if row.instrument is not None:
            described = _valid(Instrument, row.instrument, "instrument")
            write_document(self._folder / INSTRUMENT_FILE, described.model_dump(exclude_none=True))
        if row.settings is not None:
            # Only what reports read, so that a newer node's other settings do not stop collection.
            shown = {key: table for key, table in row.settings.items() if key in _REPORTED}
            checked = _valid(NodeSettings, shown, "settings")
            write_settings(self._folder, checked.model_dump(include=set(shown), exclude_none=True))
            names = {alert.name for alert in checked.alerts}
            self._set_alerts({name: state for name, state in self._alerts().items() if name in names})
        dark = None if row.dark is None else json.dumps(row.dark)
        run = self._execute(
            "INSERT INTO runs (boot_id, software, source, origin, cut, sample_rate_hz, instrument, settings, "
            "dark) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                row.boot_id,
                row.software,
                row.source,
                row.origin,
                row.cut,
                row.sample_rate_hz,
                instrument,
                settings,
                dark,
            ),
        ).lastrowid
        self._execute("INSERT INTO source_runs (uuid, seq, run) VALUES (?, ?, ?)", (uuid, row.seq, run))

    def _take_model(self, _: str, row: ModelRow) -> None:
        try:
            text = inflate(row.manifest, MOST_UNPACKED_BYTES, "manifest").decode()
            manifest = _manifest_of(text)
        except (ValueError, RecursionError):
            raise Malformed("manifest: is not JSON") from None
        self._execute(
            "INSERT OR IGNORE INTO models VALUES (?, ?, ?, ?, ?)",
            (row.model_id, manifest.name, manifest.origin, json.dumps(manifest.classes), text),
        )

    def _take_clock_fix(self, _: str, row: ClockFixRow) -> None:
        self._execute(
            "INSERT INTO clock_fixes VALUES (NULL, ?, ?, ?)", (row.boot_id, row.monotonic_ns, row.offset_ns)
        )

    def _take_alert(self, uuid: str, row: AlertRow) -> None:
        run = self._anchored(uuid, row, row.frame)
        self._execute(
            "INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?)",
            (run.id, row.frame, row.name, row.raised, row.message),
        )
        settings = self._execute("SELECT settings FROM runs ORDER BY id DESC LIMIT 1").fetchone()[0]
        watched = _valid(NodeSettings, {"alerts": json.loads(settings).get("alerts", ())}, "settings").alerts
        if any(alert.name == row.name for alert in watched):
            self._set_alerts(self._alerts() | {row.name: {"raised": row.raised}})

    def _take_interval(self, uuid: str, row: IntervalRow) -> None:
        run = self._anchored(uuid, row, row.first_frame, row.end_frame)
        try:
            Statistics(run.instrument, self._manifest(row.model), row.statistics)
        except ValueError as error:
            raise Malformed(f"statistics: {error}") from None
        if row.end_frame < row.first_frame or max(row.dead_channels, default=0) >= len(
            run.instrument.channels
        ):
            raise Malformed("the interval ends before it begins, or names a channel that is not there")
        place = (run.id, row.number, row.first_frame, row.end_frame, row.model, row.closed)
        findings = (row.faults, row.tested, json.dumps(row.dead_channels), row.statistics)
        try:
            self._execute(
                "INSERT INTO intervals VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", place + findings
            )
        except sqlite3.IntegrityError:
            raise Malformed(f"interval {row.number} of run {row.run} is stored under another seq") from None

    def _take_waveform(self, uuid: str, row: WaveformRow) -> None:
        run = self._anchored(uuid, row, row.anchor[0])
        planes = inflate(row.data, MOST_UNPACKED_BYTES, "data")
        if not planes or len(planes) % (4 * len(run.instrument.channels)):
            raise Malformed("data: is not a whole number of frames")
        data = unshuffle_waveform(planes)
        if not np.isfinite(np.frombuffer(data, "<f4")).all():
            raise Malformed("data: holds samples that are not finite")
        self._execute(
            "INSERT INTO waveforms (run, sample, time_s, size, data) VALUES (?, ?, ?, ?, ?)",
            (run.id, row.sample, row.time_s, len(data), data),
        )

    def _anchored(self, uuid: str, row: TimedRow, *frames: int) -> _Run:
        """The row's run, having stored the anchor that times these frames."""
        if self._run is None or self._run[0] != (uuid, row.run):
            self._run = (uuid, row.run), self._find_run(uuid, row.run)
        run = self._run[1]
        if max(abs(frame - row.anchor[0]) for frame in frames) > _LONGEST_S * run.frames_per_s:
            raise Malformed("its frames lie decades from their anchor")
        if (anchor := (run.id, *row.anchor)) != self._anchor:
            self._execute(
                "INSERT INTO anchors SELECT ?1, ?2, ?3, ?4, ?5 "
                "WHERE NOT EXISTS (SELECT 1 FROM anchors WHERE run = ?1 AND frame = ?2)",
                anchor,
            )
            self._anchor = anchor
        return run

    def _find_run(self, uuid: str, seq: int) -> _Run:
        found = self._execute(
            "SELECT id, instrument, sample_rate_hz FROM source_runs JOIN runs ON id = run "
            "WHERE uuid = ? AND seq = ?",
            (uuid, seq),
        ).fetchone()
        if found is None:
            raise Early
        run, text, rate_hz = found
        return _Run(run, _instrument_of(text), rate_hz)

    def _manifest(self, model_id: str | None) -> Manifest | None:
        if model_id is not None and model_id not in self._manifests:
            found = self._execute("SELECT manifest FROM models WHERE id = ?", (model_id,)).fetchone()
            if found is None:
                raise Early
            self._manifests[model_id] = _manifest_of(found[0])
        return self._manifests.get(model_id)

    def _alerts(self) -> dict[str, Any]:
        found = self._execute("SELECT value FROM memory WHERE key = ?", (ALERT_MEMORY,)).fetchone()
        return dict(json.loads(found[0])) if found else {}

    def _set_alerts(self, states: dict[str, Any]) -> None:
        self._execute("REPLACE INTO memory VALUES (?, ?)", (ALERT_MEMORY, json.dumps(states)))


# A fleet has few of either, and every run and buoy repeats them.
@lru_cache(maxsize=256)
def _instrument_of(text: str) -> Instrument:
    return _valid(Instrument, json.loads(text), "instrument")


@lru_cache(maxsize=8)
def _manifest_of(text: str) -> Manifest:
    return _valid(Manifest, json.loads(text), "manifest")


def _valid(kind: type[D], table: Any, what: str) -> D:
    try:
        return validate(kind, table, what)
    except PolarpulseError as error:
        raise Malformed(str(error)) from None
