"""Writing the change log, by comparing what a node now has with what the log last showed.

So an edit by hand is found like any other change, and an entry that a power cut or a full disk prevented is
made late rather than never. The log never holds up or fails an update.
"""

import json
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from pydantic import ValidationError

from edge.contracts.documents import parse_toml, read_text, validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.messages import Difference
from edge.contracts.settings import DATABASE_FILE, NodeSettings
from edge.records.changes import BEGINNING, model_label, setup_differences
from edge.records.clock import anchor_at, boot_id
from edge.records.schema import open_database
from edge.records.tables import TableWriter
from edge.updates.configuration import FILES
from edge.updates.ledger_file import ON_REQUEST, VersionHistory
from edge.updates.software.store import SOFTWARE_FOLDER
from edge.updates.version_store import Ledger, StoredState, locked_ledger, model_name, read_ledger

# Of the state table.
_LOGGED_KEY = "logged"
_WAIT_S = 5.0

# The subject, route, reason for a rollback, and differences.
_Entry = tuple[str, str, str | None, list[Difference]]


class _Logged(StoredState):
    model_id: str | None
    model_label: str | None
    model_revision: int
    # The text of each file, when both last made sense.
    files: tuple[str, ...] | None
    configuration_revision: int
    software_revision: int = 0


def log_changes(node: Path, ledger: Ledger, route: str | None = None, wait_s: float = _WAIT_S) -> bool:
    """Call it within `locked_ledger`. `route` is that of an update just made. Returns whether it could."""
    try:
        with closing(open_database(node / DATABASE_FILE, writable=True)) as database, database:
            # A running node's next commit takes this to the disk.
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute(f"PRAGMA busy_timeout = {1000 * wait_s:.0f}")
            _write(node, ledger, route, TableWriter(database))
    except (PolarpulseError, sqlite3.Error, OSError, UnicodeDecodeError):
        return False
    return True


def catch_up_log(node: Path) -> bool:
    """For a node that is running, so it waits for nothing. Returns whether it could."""
    with suppress(OSError), locked_ledger(node, wait=False) as ledger:
        return not ledger.switching and log_changes(node, ledger, wait_s=0)
    return False


def _write(node: Path, ledger: Ledger, route: str | None, tables: TableWriter) -> None:
    before = None
    with suppress(TypeError, ValidationError):
        before = _Logged.model_validate_json(
            tables.first("SELECT value FROM memory WHERE key = ?", _LOGGED_KEY)[0]
        )
    software = read_ledger(node / SOFTWARE_FOLDER).software
    now = _present(node, ledger, before)
    now.software_revision = software.revision
    if now == before:
        return
    _, monotonic_ns, utc_ns, quality = anchor_at(0, time.monotonic_ns(), live=True)
    when = {"boot_id": boot_id(), "monotonic_ns": monotonic_ns, "utc_ns": utc_ns, "quality": quality}
    entries = _entries(before, now, ledger, route)
    if software.current and software.revision != (before.software_revision if before else 0):
        entries.append(_software_entry(software))
    for subject, by, rollback, differences in entries:
        tables.insert(
            "changes",
            **when,
            subject=subject,
            route=by,
            rollback=rollback,
            differences=json.dumps(differences),
        )
    tables.set_state(_LOGGED_KEY, now.model_dump())


def _present(node: Path, ledger: Ledger, before: _Logged | None) -> _Logged:
    label = model_id = ledger.model.current_id
    if before and before.model_id == model_id:
        label = before.model_label
    elif model_id:
        label = model_label(model_name(node, model_id), model_id)
    files = before.files if before else None
    with suppress(PolarpulseError):
        if (texts := tuple(read_text(node / name) for name in FILES)) != files and _parsed(texts):
            files = texts
    return _Logged(
        model_id=model_id,
        model_label=label,
        model_revision=ledger.model.revision,
        files=files,
        configuration_revision=ledger.configuration.revision,
    )


def _entries(before: _Logged | None, now: _Logged, ledger: Ledger, route: str | None) -> list[_Entry]:
    if before is None:
        return [(BEGINNING, "unknown", None, [("model", None, now.model_label)] if now.model_id else [])]
    entries: list[_Entry] = []
    if now.model_id != before.model_id:
        reason = ledger.model.reason if now.model_revision != before.model_revision else None
        entries.append(
            ("model", _route(route, reason), reason, [("model", before.model_label, now.model_label)])
        )
    old, new = _parsed(before.files), _parsed(now.files)
    found = setup_differences(old, new) if old and new else {}
    if now.configuration_revision == before.configuration_revision:
        return entries + [(subject, "hand", None, each) for subject, each in found.items()]
    # Putting back a file that was damaged changes no value, and is a rollback all the same.
    if (reason := ledger.configuration.reason) and not found:
        found = {"settings": []}
    return entries + [(subject, _route(route, reason), reason, each) for subject, each in found.items()]


def _software_entry(history: VersionHistory) -> _Entry:
    current, *earlier = history.versions
    old = history.rejected or (earlier[0].id if earlier else None)
    route = current.route if history.reason in (None, ON_REQUEST) else None
    return "software", _route(route, history.reason), history.reason, [("software", old, current.id)]


def _route(route: str | None, reason: str | None) -> str:
    return route or ("node" if reason and reason != ON_REQUEST else "unknown")


def _parsed(files: tuple[str, ...] | None) -> tuple[NodeSettings, Instrument] | None:
    with suppress(PolarpulseError, ValueError):
        settings, instrument = map(parse_toml, files or ())
        return validate(NodeSettings, settings, FILES[0]), validate(Instrument, instrument, FILES[1])
    return None
