"""The ledger of which versions a node runs and can go back to, and the stored bundles."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from edge.contracts.bundle import SUFFIX, Bundle, read_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import MODELS_FOLDER
from edge.updates.ledger_file import (
    COPIES,
    UPDATES_FOLDER,
    StoredVersion,
    VersionHistory,
    locked_copies,
    raw_copy,
    read_copies,
    write_copies,
)

# How the installer names a bundle. Other files in the folder are the user's.
STORED_NAME = re.compile(rf"[0-9a-f]{{16}}\{SUFFIX}$")
_LAYOUT = 2

Subject = Literal["model", "configuration", "software"]


class StoredState(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class Ledger(StoredState):
    layout: int = 1
    generation: int = 0
    model: VersionHistory = Field(default_factory=VersionHistory)
    configuration: VersionHistory = Field(default_factory=VersionHistory)
    # Only in the ledger of the software's folder, which older software does not know and so cannot spoil.
    software: VersionHistory = Field(default_factory=VersionHistory)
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
    if ledger := read_copies(node / UPDATES_FOLDER, Ledger.model_validate_json):
        return _migrated(ledger)
    # A bundle that is rolled back is deleted, so the newest is the one in use.
    bundles = [path for path in (node / MODELS_FOLDER).glob(f"*{SUFFIX}") if STORED_NAME.match(path.name)]
    bundles.sort(key=lambda path: -path.stat().st_mtime_ns)
    return Ledger(model=VersionHistory(versions=[StoredVersion(id=path.stem) for path in bundles]))


def peek_ledger(node: Path) -> Ledger:
    """For polling: it is parsed only when it has changed. The result is shared, so do not alter it."""
    return _ledger_holding(node, *(raw_copy(f"{node}/{UPDATES_FOLDER}/{name}") for name in COPIES))


@lru_cache(maxsize=2)
def _ledger_holding(node: Path, *contents: bytes) -> Ledger:
    return read_ledger(node)


def write_ledger(node: Path, ledger: Ledger) -> None:
    """Call it within `locked_ledger`."""
    ledger.layout, ledger.generation = _LAYOUT, ledger.generation + 1
    write_copies(node / UPDATES_FOLDER, ledger.model_dump_json(exclude_defaults=True))


@contextmanager
def locked_ledger(node: Path, wait: bool = True) -> Iterator[Ledger]:
    """The ledger, while nothing else can change it. Without `wait`, raises BlockingIOError if it is busy."""
    with locked_copies(node / UPDATES_FOLDER, wait):
        yield read_ledger(node)


def _migrated(ledger: Ledger) -> Ledger:
    """Layout 1 names no fallback, but its history shows whether a link is awaited."""
    current, reached = ledger.configuration.current, set(ledger.reached)
    if ledger.layout == 1 and current and current.links and not current.proven:
        working = next((each for each in ledger.configuration.versions if reached & set(each.links)), None)
        ledger.fallback = None if working is current else working
    return ledger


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
