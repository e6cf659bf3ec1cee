"""What came by satellite, kept beside a buoy's records on shore. A node's own folder has no such file."""

import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter

from edge.contracts.errors import PolarpulseError
from edge.contracts.satellite import (
    SbdAlert,
    SbdHeartbeat,
    SbdMessage,
    SbdMetadata,
    SbdMetadataPart,
    SbdReport,
)
from edge.records.clock import utc_from_microseconds
from edge.records.migrations import version_of
from edge.records.reader import AlertEntry, Records
from edge.records.schema import database_tag, translate_sqlite_errors

SBD_FILE = "summaries.sqlite"

# A file with no version has the same table.
_VERSION = 1
_SCHEMA = f"""
PRAGMA user_version = {_VERSION};
CREATE TABLE IF NOT EXISTS messages (
    payload BLOB NOT NULL UNIQUE,  -- as it arrived
    kind TEXT NOT NULL,            -- a value of _KINDS
    time_s INTEGER,                -- by the buoy's clock; of a report, its end
    received_s INTEGER NOT NULL,   -- by the gateway's clock if it says, else by the collector's
    body TEXT NOT NULL             -- JSON
);
CREATE INDEX IF NOT EXISTS messages_of_kind ON messages (kind, time_s);
CREATE INDEX IF NOT EXISTS messages_received ON messages (received_s, time_s);
"""
# Stored files hold these names, so they never change.
_KINDS = {
    SbdReport: "Summary",
    SbdMetadataPart: "LegendPart",
    SbdAlert: "AlertNews",
    SbdHeartbeat: "Heartbeat",
}
_MAX_METADATA_BYTES = 1 << 20

M = TypeVar("M", SbdReport, SbdMetadataPart, SbdAlert, SbdHeartbeat)


@dataclass(frozen=True)
class SbdContact:
    received_utc: datetime
    # Of the latest report or heartbeat, by the buoy's clock.
    sent_utc: datetime | None = None
    storage_days: int | None = None
    model_id: str | None = None
    # Only a heartbeat has these.
    running: bool | None = None
    has_problem: bool | None = None


# Each takes milliseconds to build, which a node that reads no such messages should not spend.
_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def _time_of(message: SbdMessage) -> int | None:
    return (
        message.start_s + message.span_s
        if isinstance(message, SbdReport)
        else getattr(message, "time_s", None)
    )


def utc_of(time_s: int) -> datetime:
    return utc_from_microseconds(1_000_000 * time_s)


def add_messages(folder: Path, arrivals: Iterable[tuple[bytes, int, SbdMessage]]) -> int:
    """Payload, time received and meaning of each. Returns how many were new."""
    rows = [
        (payload, _KINDS[type(one)], _time_of(one), received_s, _adapter(type(one)).dump_json(one).decode())
        for payload, received_s, one in arrivals
    ]
    path = folder / SBD_FILE
    with translate_sqlite_errors(path), closing(sqlite3.connect(path, timeout=30)) as database, database:
        _require_known(database, path)
        database.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}")
        columns = "payload, kind, time_s, received_s, body"
        return database.executemany(
            f"INSERT OR IGNORE INTO messages ({columns}) VALUES (?, ?, ?, ?, ?)", rows
        ).rowcount


def _require_known(database: sqlite3.Connection, path: Path) -> None:
    if (version := version_of(database)) > _VERSION:
        raise PolarpulseError(f"{path}: has version {version}, not {_VERSION}; upgrade polarpulse")


def _rows(folder: Path, query: str, *parameters: object) -> list[Any]:
    if not (path := folder / SBD_FILE).is_file():
        return []
    with translate_sqlite_errors(path), closing(sqlite3.connect(path, timeout=30)) as database:
        _require_known(database, path)
        # The first message may be on its way in.
        if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            return []
        return database.execute(query, parameters).fetchall()


def read_payloads(folder: Path) -> list[tuple[bytes, int]]:
    """Each with the time that it was received."""
    return _rows(folder, "SELECT payload, received_s FROM messages")


def read_messages(folder: Path, kind: type[M], latest: bool = False) -> list[M]:
    """By the buoy's clock: all, or those of the latest moment."""
    recent = " AND time_s = (SELECT max(time_s) FROM messages WHERE kind = ?1)" * latest
    rows = _rows(folder, f"SELECT body FROM messages WHERE kind = ?1{recent} ORDER BY time_s", _KINDS[kind])
    return [_adapter(kind).validate_json(body) for (body,) in rows]


def read_metadata(folder: Path) -> dict[int, SbdMetadata]:
    """By tag: those of which every part has come."""
    pieces: dict[int, dict[int, str]] = defaultdict(dict)
    for one in read_messages(folder, SbdMetadataPart):
        pieces[one.legend][one.part] = one.piece
    found = {}
    for tag, parts in pieces.items():
        deflated = bytes.fromhex("".join(parts[part] for part in sorted(parts)))
        try:
            text = zlib.decompressobj().decompress(deflated, _MAX_METADATA_BYTES)
            found[tag] = _adapter(SbdMetadata).validate_json(text)
        except (ValueError, zlib.error):
            continue
    return found


class ShoreRun(NamedTuple):
    """A run that came by MQTT. What messages of version 1 do not give is None."""

    id: int
    tag: str | None
    parent: int | None


# By the database's tag and the run's number on the buoy, which restored and cloned nodes use again.
ShoreRuns = Mapping[tuple[str, int], Sequence[ShoreRun]]


def shore_runs(records: Records) -> ShoreRuns:
    runs = defaultdict(list)
    query = "SELECT uuid, folder_stamp, seq, run, mark, parent FROM source_runs JOIN runs ON id = run"
    for uuid, stamp, own, run, mark, parent in records.rows(query):
        runs[database_tag(uuid, stamp), own].append(ShoreRun(run, mark and mark[:2], parent))
    return runs


def may_be_same(tag: str | None, other: str | None) -> bool:
    return tag is None or other is None or tag == other


def _alerts_only_by_satellite(records: Records) -> list[AlertEntry]:
    if not (alerts := read_messages(records.node, SbdAlert)):
        return []
    runs = shore_runs(records)
    query = "SELECT run, frame, name, message FROM alerts"
    known = {(run, frame, name): message for run, frame, name, message in records.rows(query)}

    def is_known(one: SbdAlert) -> bool:
        alike = (run.id for run in runs.get((one.database, one.run), ()) if may_be_same(run.tag, one.run_tag))
        messages = (known.get((run, one.frame, one.name)) for run in alike)
        # A long message is cut short.
        return any(message is not None and message.startswith(one.message) for message in messages)

    # One that went again after the buoy's clock was corrected has other bytes.
    alike = defaultdict(list)
    for one in alerts:
        alike[one.database, one.run, one.frame, one.name, one.message].append(one)
    once = (
        one
        for each in alike.values()
        for at, one in enumerate(each, start=1)
        if not any(may_be_same(one.run_tag, later.run_tag) for later in each[at:])
    )
    return [
        AlertEntry(utc_of(one.time_s), one.name, one.raised, one.message, one.frame)
        for one in sorted(once, key=lambda one: (one.time_s, one.run, one.frame))
        if not is_known(one)
    ]


def read_alerts(records: Records) -> list[AlertEntry]:
    """Each time that an alert was raised or cleared, oldest first, by whichever link it came."""
    own, others = records.alerts(), _alerts_only_by_satellite(records)
    return sorted([*own, *others], key=lambda entry: entry.time_utc) if others else own


def standing_alerts(records: Records) -> list[AlertEntry]:
    standing = {entry.name: entry for entry in records.raised_alerts()}
    if others := _alerts_only_by_satellite(records):
        latest = {entry.name: entry for entry in read_alerts(records)}
        standing |= {name: entry for name, entry in latest.items() if entry in others}
    return [entry for entry in standing.values() if entry.raised]


def read_sbd_contact(folder: Path) -> SbdContact | None:
    """None if nothing has come by satellite."""
    rows = _rows(folder, "SELECT received_s FROM messages ORDER BY received_s DESC LIMIT 1")
    if not rows:
        return None
    received = utc_of(rows[0][0])
    report = next(iter(read_messages(folder, SbdReport, latest=True)), None)
    beat = next(iter(read_messages(folder, SbdHeartbeat, latest=True)), None)
    contact = SbdContact(received)
    if report:
        metadata, end = read_metadata(folder).get(report.legend), utc_of(report.start_s + report.span_s)
        contact = SbdContact(
            received, end, report.storage_days, metadata.model_id if metadata else report.model
        )
    if beat and (contact.sent_utc is None or contact.sent_utc <= utc_of(beat.time_s)):
        fields = beat.storage_days, contact.model_id, beat.running, beat.has_problem
        return SbdContact(received, utc_of(beat.time_s), *fields)
    return contact
