"""What a store holds beside its buoys: messages that were set aside, and when the collector last listened."""

import errno
import hashlib
import json
import shutil
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from edge.console import note

# No node's name begins with an underscore.
SET_ASIDE_FOLDER = "_set-aside"
# A payload has room only for a tag of its buoy's name. Until its metadata gives that, the folder is this.
UNNAMED = "iridium-{tag}"
MAX_SET_ASIDE = 1000
SET_ASIDE_BYTES = 100_000
_MIN_FREE_BYTES = 500_000
_MARK_EVERY_S = 1.0
_LOG_LOCK = threading.Lock()

Route = Literal["broker", "files"]


def mark_listening(store: Path, route: Route) -> None:
    """So that the collector's own outage is not blamed on the buoys.

    The time is that of an empty file, which can be renewed on a full disk and outlasts a killed collector.
    """
    path = store / f".listening-{route}"
    with suppress(OSError):
        if not path.exists() or abs(time.time() - path.stat().st_mtime) >= _MARK_EVERY_S:
            path.touch()


def last_listened(store: Path) -> dict[Route, datetime]:
    """Of the routes that a collector has ever marked."""
    moments = {}
    for route in get_args(Route):
        with suppress(OSError):
            moments[route] = datetime.fromtimestamp((store / f".listening-{route}").stat().st_mtime, UTC)
    return moments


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
    if len(kept) > MAX_SET_ASIDE:
        kept.sort(key=lambda path: path.stat().st_mtime_ns)
        for path in kept[: -MAX_SET_ASIDE * 9 // 10]:
            path.with_suffix(".bin").unlink(missing_ok=True)
            path.unlink()


def is_full(store: Path, error: Exception) -> bool:
    """SQLite has several words for it, so the disk is asked too."""
    with suppress(OSError):
        if shutil.disk_usage(store).free < _MIN_FREE_BYTES:
            return True
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "disk is full" in str(error)


def log(text: str) -> None:
    """The log may lie on the full disk too."""
    with suppress(OSError), _LOG_LOCK:
        note(printable(text))


def printable(text: str) -> str:
    """What a node wrote must not drive the terminal, or pass for another line of the log."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
