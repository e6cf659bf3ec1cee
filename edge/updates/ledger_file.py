"""A history of versions, and the pair of files that a ledger is kept in.

They are of fixed size and are overwritten in turn, like U-Boot's redundant environment. A power cut can tear
only one of them, and a full disk cannot refuse the write that rolls an update back.

The launcher uses this too, so it needs only the standard library. A buoy keeps the launcher that it was
flashed with: fields may be added, but the framing and the meaning of those here must stay.
"""

import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path
from typing import TypeVar

from edge.contracts.files import write_atomically

UPDATES_FOLDER = "updates"
COPIES = ("ledger.a", "ledger.b")
# The reason for a rollback that the node did not decide on.
ON_REQUEST = "on request"
# Crashes in a row after which the update is blamed.
MAX_CRASHES = 3
_LEDGER_BYTES = 8192
_REASON_CHARACTERS = 300

T = TypeVar("T")


@dataclass
class StoredVersion:
    id: str
    # Distinguishes two installations of the same id.
    serial: int = 0
    proven: bool = False
    # A model: its CPU time per pulse, relative to the previous model's.
    relative_cost: float = 1.0
    # A model: the fraction of recent pulses to which the previous model gave a class.
    named_before: float = 0.0
    # Settings and software: the last run before them, and the particles that it found in a second.
    run_before: int = 0
    per_s_before: float = 0.0
    # Settings: a fingerprint of each MQTT link by which they can be undone.
    links: list[str] = field(default_factory=list)
    # Software: the route that it came by, the newest schema that it reads, and the time that it has to pass.
    route: str = ""
    records_schema: int = 0
    deadline_s: float = 0.0

    def __post_init__(self) -> None:
        # It becomes part of a path.
        if not re.fullmatch(r"\w+", self.id):
            raise ValueError(f"{self.id!r} is not an id")

    @property
    def key(self) -> str:
        return f"{self.id}/{self.serial}"


@dataclass
class VersionHistory:
    # The one in use comes first.
    versions: list[StoredVersion] = field(default_factory=list)
    # Rises whenever a running node should look again.
    revision: int = 0
    # What was rolled back since the last installation, and why.
    rejected: str | None = None
    reason: str | None = None

    @property
    def current(self) -> StoredVersion | None:
        return self.versions[0] if self.versions else None

    @property
    def current_id(self) -> str | None:
        return self.versions[0].id if self.versions else None

    def push(self, version: StoredVersion) -> None:
        """Keeps the one before, and the latest that passed its probation."""
        others = [each for each in self.versions if each.id != version.id]
        proven = next((each for each in others if each.proven), None)
        self.versions = [version, *(each for each in others if each is others[0] or each is proven)]

    def install(self, version: StoredVersion) -> None:
        self.revision += 1
        self.rejected = self.reason = None
        if version.id != self.current_id:
            self.push(replace(version, serial=self.revision))

    def go_back(self, steps: int, reason: str) -> None:
        self.revision += 1
        self.rejected, self.reason = self.current_id, reason[:_REASON_CHARACTERS]
        del self.versions[:steps]


def read_copies(folder: Path, parse: Callable[[bytes], T]) -> T | None:
    """The later of the copies that are intact. `parse` is given its JSON."""
    # A reader can meet each copy in turn just as it is being written.
    for _ in range(3):
        copies = [_read_copy(folder / name) for name in COPIES]
        for _generation, text in sorted(copies, key=lambda copy: -copy[0]):
            with suppress(ValueError, TypeError, KeyError):
                return parse(text)
    return None


def write_copies(folder: Path, text: str) -> None:
    """`text` is a JSON object whose `generation` is higher than the last one's."""
    padded = text.encode().ljust(_LEDGER_BYTES - 8)
    content = b"%08x" % zlib.crc32(padded) + padded
    # The copy that is damaged or behind goes first, so that the best one outlives a cut.
    first, second = sorted((folder / name for name in COPIES), key=lambda path: _read_copy(path)[0])
    _overwrite(first, content)
    # The change has taken effect by now, and must not be reported as refused.
    with suppress(OSError):
        _overwrite(second, content)


@contextmanager
def locked_copies(folder: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if they are busy."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("a") as lock:
        # No node runs on Windows, where a folder is only prepared for one.
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def raw_copy(path: str) -> bytes:
    try:
        with FileIO(path) as file:
            return file.read(_LEDGER_BYTES)
    except OSError:
        return b""


def _read_copy(path: Path) -> tuple[int, bytes]:
    """Its generation and JSON, or -1 and nothing."""
    content = raw_copy(str(path))
    with suppress(ValueError, TypeError):
        if int(content[:8], 16) == zlib.crc32(content[8:]):
            return int(dict(json.loads(content[8:])).get("generation", 0)), content[8:]
    return -1, b""


def _overwrite(path: Path, content: bytes) -> None:
    if not path.exists():
        write_atomically(path, content)
        return
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())
