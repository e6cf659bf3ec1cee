"""Writing one buoy's messages into its records, each row once and in the order of the node.

Rows and the position that counts them share a transaction. A message that would leave a hole is not taken:
the next receipt makes the node send it again, after what is missing. A row is known by what it is, not by
its number, so one that comes again changes nothing.
"""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge.contracts.documents import D, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.manifest import Manifest
from edge.contracts.settings import DATABASE_FILE, INSTRUMENT_FILE, NodeSettings
from edge.links.mqtt.messages import unshuffle_waveform
from edge.links.mqtt.ota import MOST_COUNTER
from edge.links.mqtt.receipts import Receipt
from edge.quantify.interval_sums import IntervalSums
from edge.records.clock import utc_in_microseconds
from edge.records.commit import ALERT_MEMORY, REPLACED_MEMORY
from edge.records.schema import open_database
from host.collect.progress import Early, Progress
from host.collect.received import (
    MOST_WHOLE_BYTES,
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
    parse_row,
)
from host.collect.runs import Runs, Setup, run_name
from host.store.folders import write_document, write_settings

# Between a frame and the anchor that times it. More would run off the calendar.
_LONGEST_S = 1e9
_REPORTED = {"site", "intervals", "alerts"}
_ABOUT_THE_LINK = {"version", "token", "sent", "places", "raised", "epoch", "counter"}


class _Run(NamedTuple):
    id: int
    instrument: Instrument
    frames_per_s: float


class Taken(NamedTuple):
    new: int
    # Why each row was refused.
    refusals: list[str]


class Buoy:
    def __init__(self, folder: Path) -> None:
        self.path = folder / DATABASE_FILE
        self._folder = folder
        self._database = database = open_database(self.path, writable=True)
        self._execute = database.execute
        try:
            # Whatever a power cut undoes is asked for again, as the positions go back with it.
            self._execute("PRAGMA synchronous = NORMAL")
            # Each row's savepoint would otherwise go through a file.
            self._execute("PRAGMA temp_store = MEMORY")
            self._progress = Progress(database)
        except sqlite3.Error:
            database.close()
            raise
        self._runs = Runs(database, self._progress, folder.name)
        self._manifests: dict[str | None, Manifest] = {}
        # The last row's run mark and anchor, and where they led. Most rows share them with the one before.
        self._last: tuple[object, _Run] | None = None
        # What the folder's files were last written from.
        self._shown: Setup | None = None
        # Each says whether the row was new.
        self._takers: dict[str, Callable[[Batch, Any], bool]] = {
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

    def take(self, stream: str, batch: Batch) -> Taken:
        """Every row that can be stored, unless the message is early."""
        if not self._database.in_transaction:
            self._execute("BEGIN IMMEDIATE")
        is_sample, new, refusals = stream == "waveform", 0, []
        if not is_sample:
            self._progress.require_in_order(stream, batch)
        with self._undone_on_error():
            for fields in batch.rows:
                try:
                    with self._undone_on_error():
                        new += self._takers[stream](batch, parse_row(stream, fields))
                except (Early, sqlite3.OperationalError, OSError):
                    raise
                except Exception as error:
                    if type(error) is sqlite3.DatabaseError:
                        raise
                    reason = error if isinstance(error, Malformed) else f"could not be stored: {error!r}"
                    refusals.append(f"{stream} {fields['seq']}: {reason}")
                    self._refuse(stream, batch, fields)
            if not is_sample:
                self._progress.advance(stream, batch, has_news=bool(new), is_whole=not refusals)
        return Taken(new, refusals)

    def hear(self, heartbeat: Heartbeat) -> tuple[dict[str, Any], bool]:
        """The receipt, which is true once this is committed, and whether something must be sent again."""
        before = self._execute("SELECT heartbeat FROM contact").fetchone()
        # One that waited in the broker was not heard just now.
        heard_us = time.time_ns() // 1000
        if heartbeat.clock == "synchronised":
            heard_us = max(min(heard_us, utc_in_microseconds(heartbeat.time_utc)), 0)
        text = heartbeat.model_dump_json(exclude=_ABOUT_THE_LINK)
        self._execute("REPLACE INTO contact VALUES (1, ?, 1, ?)", (heard_us, text))
        if heartbeat.version == 1:
            stored = self._progress.stored_of_version_1(heartbeat, json.loads(before[0]) if before else {})
            return {
                "token": heartbeat.token,
                "sent": heartbeat.sent,
                "stored": stored,
            }, stored != heartbeat.sent
        # A restored node will never clear an alert that it does not know it raised.
        if heartbeat.raised is not None:
            self._set_alerts({name: {"raised": True} for name in heartbeat.raised})
        held = {
            name: {stream: self._progress.holding(sent, stream) for stream in sent.positions}
            for name, sent in heartbeat.places.items()
        }
        receipt = Receipt(token=heartbeat.token, held=held, epoch=heartbeat.epoch)
        if heartbeat.epoch is not None:
            receipt.counter = self.count_updates(heartbeat.epoch, heartbeat.counter)
        return receipt.model_dump(), any(each.lacks for streams in held.values() for each in streams.values())

    def count_updates(self, epoch: str, counter: int) -> int:
        """Returns the highest count that was ever reported."""
        known = self._execute("SELECT max(counter) FROM update_counts WHERE epoch = ?", (epoch,)).fetchone()[
            0
        ]
        if not (known or 0) < counter < MOST_COUNTER:
            return int(known or 0)
        self._execute("REPLACE INTO update_counts VALUES (?, ?)", (epoch, counter))
        return counter

    def set_online(self, online: bool) -> None:
        self._execute("UPDATE contact SET online = ?", (online,))

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        self._execute("SAVEPOINT part")
        try:
            yield
        except Exception:
            self._last = None
            # After an error of the disk SQLite may have undone the whole transaction.
            if self._database.in_transaction:
                self._execute("ROLLBACK TO part")
                self._execute("RELEASE part")
            raise
        self._execute("RELEASE part")

    def _refuse(self, stream: str, batch: Batch, fields: dict[str, Any]) -> None:
        if stream == "run":
            name = run_name(batch.database, fields["seq"], fields.get("mark"))
            self._progress.refuse(name, self._runs.setup(batch, fields))
        elif stream != "waveform":
            self._progress.refuse(f"model {fields.get('model_id')!a:.70}" if stream == "model" else stream)

    def _take_run(self, batch: Batch, row: RunRow) -> bool:
        setup = instrument, settings = self._runs.setup(batch, dict(row))
        if instrument is None or settings is None:
            raise Malformed("it lacks its instrument or settings")
        described = _instrument_of(instrument)
        self._execute("UPDATE node SET uuid = ? WHERE NOT EXISTS (SELECT 1 FROM runs)", (batch.database,))
        if not self._runs.take(batch, row, setup):
            return False
        if batch.aside and (self._folder / INSTRUMENT_FILE).exists():
            return True
        if row.seq == 1:
            # A new database knows nothing of the alerts that the last one raised.
            self._set_alerts({})
        if setup != self._shown:
            write_document(self._folder / INSTRUMENT_FILE, described.model_dump(exclude_none=True))
            write_settings(
                self._folder, _reported(settings).model_dump(exclude_unset=True, exclude_none=True)
            )
            self._shown = setup
        names = {alert.name for alert in _reported(settings).alerts}
        self._set_alerts({name: state for name, state in self._alerts().items() if name in names})
        return True

    def _take_model(self, _: Batch, row: ModelRow) -> bool:
        try:
            text = inflate(row.manifest, MOST_WHOLE_BYTES, "manifest").decode()
            manifest = _manifest_of(text)
        except (ValueError, RecursionError):
            raise Malformed("manifest: is not JSON") from None
        fields = (row.model_id, manifest.name, manifest.origin, json.dumps(manifest.classes), text)
        return bool(self._execute("INSERT OR IGNORE INTO models VALUES (?, ?, ?, ?, ?)", fields).rowcount)

    def _take_clock_fix(self, _: Batch, row: ClockFixRow) -> bool:
        query = (
            "INSERT INTO clock_fixes SELECT NULL, ?1, ?2, ?3 "
            "WHERE NOT EXISTS (SELECT 1 FROM clock_fixes WHERE boot_id = ?1 AND monotonic_ns = ?2)"
        )
        return bool(self._execute(query, (row.boot_id, row.monotonic_ns, row.offset_ns)).rowcount)

    def _take_alert(self, batch: Batch, row: AlertRow) -> bool:
        query = "SELECT 1 FROM alerts WHERE run = ? AND frame = ? AND name = ? AND raised = ?"
        for run in self._runs.that_may_hold(batch.database, row):
            if self._execute(query, (run, row.frame, row.name, row.raised)).fetchone():
                return False
        run, _ = self._anchored(batch, row, row.frame)
        fields = (run, row.frame, row.name, row.raised, row.message)
        self._execute("INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?)", fields)
        # Of its own database, as the runs of one that was set aside may have come since.
        latest = "SELECT max(run) FROM source_runs WHERE uuid = (SELECT uuid FROM source_runs WHERE run = ?)"
        settings = self._execute(f"SELECT settings FROM runs WHERE id = ({latest})", (run,)).fetchone()[0]
        if not batch.aside and any(alert.name == row.name for alert in _reported(settings).alerts):
            self._set_alerts(self._alerts() | {row.name: {"raised": row.raised}})
        return True

    def _take_interval(self, batch: Batch, row: IntervalRow) -> bool:
        query = (
            "SELECT id, run, end_frame, closed FROM intervals WHERE (run, number, first_frame) = (?, ?, ?)"
        )
        found = (
            self._execute(query, (run, row.number, row.first_frame)).fetchone()
            for run in self._runs.that_may_hold(batch.database, row)
        )
        known = next(filter(None, found), None)
        # A backup may hold only the beginning of an interval.
        if known and (known["closed"], known["end_frame"]) >= (row.closed, row.end_frame):
            return False
        run, instrument = self._anchored(
            batch, row, row.first_frame, row.end_frame, run=known and known["run"]
        )
        try:
            IntervalSums(instrument, self._manifest(row.model), row.statistics)
        except ValueError as error:
            raise Malformed(f"statistics: {error}") from None
        if row.end_frame < row.first_frame or max(row.dead_channels, default=0) >= len(instrument.channels):
            raise Malformed("the interval ends before it begins, or names a channel that is not there")
        place = (
            known and known["id"],
            run,
            row.number,
            row.first_frame,
            row.end_frame,
            row.model,
            row.closed,
        )
        findings = (row.faults, row.tested, json.dumps(row.dead_channels), row.statistics)
        try:
            verb = "REPLACE" if known else "INSERT"
            self._execute(f"{verb} INTO intervals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", place + findings)
        except sqlite3.IntegrityError:
            raise Malformed(f"interval {row.number} of run {row.run} is stored under another seq") from None
        if known:
            self._execute("REPLACE INTO memory VALUES (?, ?)", (REPLACED_MEMORY, str(time.time_ns())))
        return not known

    def _take_waveform(self, batch: Batch, row: WaveformRow) -> bool:
        query = (
            "SELECT 1 FROM waveforms INDEXED BY waveforms_by_time WHERE run = ? AND time_s = ? AND sample = ?"
        )
        for run in self._runs.that_may_hold(batch.database, row):
            if self._execute(query, (run, row.time_s, row.sample)).fetchone():
                return False
        run, instrument = self._anchored(batch, row, row.anchor[0])
        planes = inflate(row.data, MOST_WHOLE_BYTES, "data")
        if not planes or len(planes) % (4 * len(instrument.channels)):
            raise Malformed("data: is not a whole number of frames")
        data = unshuffle_waveform(planes)
        if not np.isfinite(np.frombuffer(data, "<f4")).all():
            raise Malformed("data: holds samples that are not finite")
        self._execute(
            "INSERT INTO waveforms (run, sample, time_s, size, data) VALUES (?, ?, ?, ?, ?)",
            (run, row.sample, row.time_s, len(data), data),
        )
        return True

    def _anchored(
        self, batch: Batch, row: TimedRow, *frames: int, run: int | None = None
    ) -> tuple[int, Instrument]:
        """The row's run, having stored the anchor that times these frames."""
        key = row.run_mark, row.anchor, run
        if not row.run_mark or self._last is None or self._last[0] != key:
            run = run or self._runs.of(batch.database, row, frames[0])
            query = "SELECT instrument, sample_rate_hz FROM runs WHERE id = ?"
            text, rate_hz = self._execute(query, (run,)).fetchone()
            self._execute(
                "INSERT INTO anchors SELECT ?1, ?2, ?3, ?4, ?5 "
                "WHERE NOT EXISTS (SELECT 1 FROM anchors WHERE run = ?1 AND frame = ?2)",
                (run, *row.anchor),
            )
            self._last = key, _Run(run, _instrument_of(text), rate_hz)
        run, instrument, frames_per_s = self._last[1]
        if max(abs(frame - row.anchor[0]) for frame in frames) > _LONGEST_S * frames_per_s:
            raise Malformed("its frames lie decades from their anchor")
        return run, instrument

    def _manifest(self, model_id: str | None) -> Manifest | None:
        if model_id is not None and model_id not in self._manifests:
            found = self._execute("SELECT manifest FROM models WHERE id = ?", (model_id,)).fetchone()
            if found is None:
                # A model that the node cannot read has no name.
                if any(self._progress.refused_setup(f"model {each!a:.70}") for each in (model_id, None)):
                    raise Malformed(f"its model, {model_id}, was set aside")
                raise Early
            self._manifests[model_id] = _manifest_of(found[0])
        return self._manifests.get(model_id)

    def _alerts(self) -> dict[str, Any]:
        found = self._execute("SELECT value FROM memory WHERE key = ?", (ALERT_MEMORY,)).fetchone()
        return dict(json.loads(found[0])) if found else {}

    def _set_alerts(self, states: dict[str, Any]) -> None:
        self._execute("REPLACE INTO memory VALUES (?, ?)", (ALERT_MEMORY, json.dumps(states)))


@lru_cache(maxsize=256)
def _reported(settings: str) -> NodeSettings:
    """The tables that reports read, as far as they make sense. A newer node's must not stop collection."""
    shown: dict[str, Any] = {}
    for key, table in json.loads(settings).items():
        if key in _REPORTED:
            with suppress(Malformed):
                _valid(NodeSettings, {key: table}, "settings")
                shown[key] = table
    return _valid(NodeSettings, shown, "settings")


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
