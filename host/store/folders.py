"""The store on shore: a folder for each buoy, which reads as a node's does but holds no particles."""

import errno
import hashlib
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomli_w

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.settings import ASHORE_FILE, DATABASE_FILE, NODE_NAME, SETTINGS_FILE, is_ashore
from edge.records.clock import utc_from_microseconds
from edge.records.reader import Records
from edge.records.schema import create_database

# No node's name begins with an underscore.
SET_ASIDE_FOLDER = "_set-aside"
MOST_SET_ASIDE = 1000
SET_ASIDE_BYTES = 100_000
_LEAST_FREE_BYTES = 500_000


@dataclass(frozen=True)
class Contact:
    heard_utc: datetime
    online: bool
    heartbeat: dict[str, Any] | None


def buoy_folder(store: Path, name: str) -> Path:
    """Made if the buoy is new."""
    if not re.fullmatch(NODE_NAME, name):
        raise PolarpulseError(f"{name!r:.80} cannot be a node's name")
    folder = store / name
    database, settings = folder / DATABASE_FILE, folder / SETTINGS_FILE
    if is_ashore(folder) and database.exists():
        return folder
    if settings.exists() and not is_ashore(folder) and not settings.read_bytes().startswith(_HEADING):
        raise PolarpulseError(f"{folder}: is a node's own folder; collect into another store")
    if not database.exists():
        create_database(database, ashore=True)
    write_settings(folder, {})
    write_atomically(folder / ASHORE_FILE, b"`host collect` keeps this folder.\n")
    return folder


_HEADING = b"# As the buoy last reported it. `host collect` rewrites this file.\n"


def write_settings(folder: Path, tables: dict[str, Any]) -> None:
    write_document(folder / SETTINGS_FILE, {"name": folder.name} | tables)


def write_document(path: Path, table: dict[str, Any]) -> None:
    content = _HEADING + tomli_w.dumps(table).encode()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)


def read_contact(folder: Path) -> Contact | None:
    """None for a node's own folder, and for a buoy that has not been heard over MQTT."""
    if not is_ashore(folder):
        return None
    with Records(folder) as records:
        for heard_us, online, heartbeat in records.rows("SELECT heard_us, online, heartbeat FROM contact"):
            return Contact(utc_from_microseconds(heard_us), bool(online), json.loads(heartbeat or "null"))
    return None


def set_aside(store: Path, source: str, payload: bytes, reason: str) -> None:
    """Keep the start of a message that cannot be stored, and why. The same one again takes no more room."""
    folder = store / SET_ASIDE_FOLDER
    folder.mkdir(parents=True, exist_ok=True)
    stem = folder / hashlib.sha256(source.encode(errors="replace") + payload).hexdigest()[:16]
    about = {
        "time_utc": datetime.now(UTC).isoformat(timespec="seconds"),
        "source": source[:500],
        "bytes": len(payload),
        "reason": reason,
    }
    stem.with_suffix(".bin").write_bytes(payload[:SET_ASIDE_BYTES])
    stem.with_suffix(".json").write_text(json.dumps(about, indent=2) + "\n")
    kept = list(folder.glob("*.json"))
    if len(kept) > MOST_SET_ASIDE:
        kept.sort(key=lambda path: path.stat().st_mtime_ns)
        for path in kept[: -MOST_SET_ASIDE * 9 // 10]:
            path.with_suffix(".bin").unlink(missing_ok=True)
            path.unlink()


def is_full(store: Path, error: Exception) -> bool:
    """SQLite has several words for it, so the disk is asked too."""
    with suppress(OSError):
        if shutil.disk_usage(store).free < _LEAST_FREE_BYTES:
            return True
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error)


def tell(text: str) -> None:
    """The log may lie on the full disk too."""
    with suppress(OSError):
        note(printable(text))


def printable(text: str) -> str:
    """What a node wrote must not drive the terminal, or pass for another line of the log."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
