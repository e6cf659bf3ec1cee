"""A buoy's folder in a store, which reads as a node's does but holds no particles; and the store's lock."""

import json
import re
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import tomli_w

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.settings import ASHORE_FILE, DATABASE_FILE, NODE_NAME, SETTINGS_FILE, is_ashore
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records
from edge.records.schema import create_database

_HEADING = b"# As the node last reported it. `host collect` rewrites this file.\n"
# Its end, which every version has written alike.
_MARK = _HEADING[_HEADING.index(b"last") :]
_SQLITE_BUSY = 5


@dataclass(frozen=True)
class MqttContact:
    heard_utc: datetime
    online: bool
    # The fields of a `NodeHealth`, as JSON holds them.
    heartbeat: dict[str, Any] | None


def buoy_folder(store: Path, name: str) -> Path:
    """Made if the buoy is new."""
    if not re.fullmatch(NODE_NAME, name):
        raise PolarpulseError(f"{name!r:.80} cannot be a node's name")
    folder = store / name
    database, settings = folder / DATABASE_FILE, folder / SETTINGS_FILE
    if is_ashore(folder) and database.exists():
        return folder
    if settings.exists() and not is_ashore(folder) and _MARK not in settings.read_bytes():
        raise PolarpulseError(f"{folder}: is a node's own folder; collect into another store")
    if not database.exists():
        create_database(database, ashore=True)
    write_toml(settings, {"name": name})
    write_atomically(folder / ASHORE_FILE, b"`host collect` keeps this folder.\n")
    return folder


def write_toml(path: Path, table: dict[str, Any]) -> None:
    content = _HEADING + tomli_w.dumps(table).encode()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)


def read_contact(folder: Path) -> MqttContact | None:
    """None for a node's own folder, and for a buoy that has not been heard over MQTT."""
    if not is_ashore(folder):
        return None
    with Records(folder) as records:
        for heard_us, online, heartbeat in records.rows("SELECT heard_us, online, heartbeat FROM contact"):
            return MqttContact(utc_from_microseconds(heard_us), bool(online), json.loads(heartbeat or "null"))
    return None


@contextmanager
def locked_store(store: Path) -> Iterator[str]:
    """Keeps a second collector out, on any system, and yields the store's session at the broker."""
    store.mkdir(parents=True, exist_ok=True)
    path = store / ".collector.sqlite"
    with closing(sqlite3.connect(path, timeout=1)) as database:
        try:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS session AS "
                f"SELECT '{secrets.token_hex(11)}' AS name; COMMIT;"
            )
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == _SQLITE_BUSY:
                raise PolarpulseError(f"{store}: another `host collect` is running; stop it first") from None
            raise PolarpulseError(f"{path}: {error}; it holds no records, and may be deleted") from None
        yield database.execute("SELECT name FROM session").fetchone()[0]
