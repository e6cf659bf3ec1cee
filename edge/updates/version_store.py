"""The ledger of which model and settings a node runs and can go back to, and the stored bundles.

The ledger is two files of fixed size that are overwritten in turn, like U-Boot's redundant environment.
A power cut can tear only one of them, and a full disk cannot refuse the write that rolls an update back.
"""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from io import FileIO
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from edge.contracts.bundle import SUFFIX, Bundle, read_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.settings import MODELS_FOLDER

UPDATES_FOLDER = "updates"
COPIES = ("ledger.a", "ledger.b")
# How the installer names a bundle. Other files in the folder are the user's.
STORED_NAME = re.compile(rf"[0-9a-f]{{16}}\{SUFFIX}$")
# The reason for a rollback that the node did not decide on.
ON_REQUEST = "on request"
_LAYOUT = 2
_LEDGER_BYTES = 8192
_REASON_CHARACTERS = 300

Subject = Literal["model", "configuration"]


class StoredState(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class StoredVersion(StoredState):
    id: str = Field(pattern=r"^\w+$")
    # Distinguishes two installations of the same id.
    serial: int = 0
    proven: bool = False
    # A model: its CPU time per pulse, relative to the previous model's.
    relative_cost: float = 1.0
    # A model: the fraction of recent pulses to which the previous model gave a class.
    named_before: float = 0.0
    # Settings: the last run before them, and the particles that it found in a second.
    run_before: int = 0
    per_s_before: float = 0.0
    # Settings: a fingerprint of each MQTT link by which they can be undone.
    links: list[str] = Field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{self.id}/{self.serial}"


class VersionHistory(StoredState):
    # The one in use comes first.
    versions: list[StoredVersion] = Field(default_factory=list)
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
            self.push(version.model_copy(update={"serial": self.revision}))

    def go_back(self, steps: int, reason: str) -> None:
        self.revision += 1
        self.rejected, self.reason = self.current_id, reason[:_REASON_CHARACTERS]
        del self.versions[:steps]


class Ledger(StoredState):
    layout: int = 1
    generation: int = 0
    model: VersionHistory = Field(default_factory=VersionHistory)
    configuration: VersionHistory = Field(default_factory=VersionHistory)
    # node.toml and instrument.toml may not both be the current configuration's yet.
    switching: bool = False
    # Fingerprints of the MQTT links that have reached their broker, the latest first.
    reached: list[str] = Field(default_factory=list)
    # The settings to try next, for as long as the current ones have yet to reach a broker.
    fallback: StoredVersion | None = None
    link_waited_s: float = 0.0

    @property
    def awaits_link(self) -> bool:
        return self.fallback is not None

    def awaits(self, link: str) -> bool:
        """Whether the wait would end if the link of this fingerprint connected."""
        current = self.configuration.current
        return self.awaits_link and current is not None and link in current.links


def read_ledger(node: Path) -> Ledger:
    # A reader can meet each copy in turn just as it is being written.
    for _ in range(3):
        if intact := [ledger for name in COPIES if (ledger := _read_copy(node / UPDATES_FOLDER / name))]:
            return max(intact, key=lambda ledger: ledger.generation)
    # A bundle that is rolled back is deleted, so the newest is the one in use.
    bundles = [path for path in (node / MODELS_FOLDER).glob(f"*{SUFFIX}") if STORED_NAME.match(path.name)]
    bundles.sort(key=lambda path: -path.stat().st_mtime_ns)
    return Ledger(model=VersionHistory(versions=[StoredVersion(id=path.stem) for path in bundles]))


def peek_ledger(node: Path) -> Ledger:
    """For polling: it is parsed only when it has changed. The result is shared, so do not alter it."""
    return _ledger_holding(node, *(_content(f"{node}/{UPDATES_FOLDER}/{name}") for name in COPIES))


@lru_cache(maxsize=1)
def _ledger_holding(node: Path, *contents: bytes) -> Ledger:
    return read_ledger(node)


def _content(path: str) -> bytes:
    try:
        with FileIO(path) as file:
            return file.read(_LEDGER_BYTES)
    except OSError:
        return b""


def write_ledger(node: Path, ledger: Ledger) -> None:
    """Call it within `locked_ledger`."""
    ledger.layout, ledger.generation = _LAYOUT, ledger.generation + 1
    text = ledger.model_dump_json(exclude_defaults=True).encode().ljust(_LEDGER_BYTES - 8)
    content = b"%08x" % zlib.crc32(text) + text
    # The copy that is damaged or behind goes first, so that the best one outlives a cut.
    first, second = sorted((node / UPDATES_FOLDER / name for name in COPIES), key=_generation)
    _overwrite(first, content)
    # The change has taken effect by now, and must not be reported as refused.
    with suppress(OSError):
        _overwrite(second, content)


@contextmanager
def locked_ledger(node: Path, wait: bool = True) -> Iterator[Ledger]:
    """The ledger, while nothing else can change it. Without `wait`, raises BlockingIOError if it is busy."""
    (node / UPDATES_FOLDER).mkdir(exist_ok=True)
    with (node / UPDATES_FOLDER / "lock").open("a") as lock:
        # No node runs on Windows, where a folder is only prepared for one.
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield read_ledger(node)


def _overwrite(path: Path, content: bytes) -> None:
    if not path.exists():
        write_atomically(path, content)
        return
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())


def _read_copy(path: Path) -> Ledger | None:
    content = _content(str(path))
    with suppress(ValueError):
        if int(content[:8], 16) == zlib.crc32(content[8:]):
            return _migrated(Ledger.model_validate_json(content[8:]))
    return None


def _migrated(ledger: Ledger) -> Ledger:
    """Layout 1 names no fallback, but its history shows whether a link is awaited."""
    current, reached = ledger.configuration.current, set(ledger.reached)
    if ledger.layout == 1 and current and current.links and not current.proven:
        working = next((each for each in ledger.configuration.versions if reached & set(each.links)), None)
        ledger.fallback = None if working is current else working
    return ledger


def _generation(path: Path) -> int:
    ledger = _read_copy(path)
    return ledger.generation if ledger else -1


def model_path(node: Path, model_id: str) -> Path:
    return node / MODELS_FOLDER / f"{model_id}{SUFFIX}"


def installed_model_id(node: Path) -> str | None:
    return read_ledger(node).model.current_id


def read_installed_model(node: Path, model_id: str) -> Bundle:
    bundle = read_bundle(model_path(node, model_id))
    if bundle.model_id != model_id:
        raise PolarpulseError(
            f"{bundle.source}: holds model {bundle.model_id}, not this one; deploy it again"
        )
    return bundle


def model_name(node: Path, model_id: str | None) -> str | None:
    """None if its bundle cannot be read."""
    with suppress(PolarpulseError):
        return read_installed_model(node, model_id).manifest.name if model_id else None
    return None


def commit_models(node: Path, ledger: Ledger) -> None:
    """Write the ledger, then delete the bundles that it does not name, and any half-written ones."""
    write_ledger(node, ledger)
    kept = {model_path(node, version.id) for version in ledger.model.versions}
    for path in set((node / MODELS_FOLDER).glob(f"*{SUFFIX}")) - kept:
        if STORED_NAME.match(path.name) or (path.name.startswith(".") and STORED_NAME.search(path.name)):
            path.unlink(missing_ok=True)
