"""Stored configurations, and changing node.toml and instrument.toml together by write-ahead logging.

Both files are stored under `updates/` first. The ledger then names them and records that a switch is under
way, so that after a power cut the next process finishes it.
"""

import hashlib
import re
import shutil
from pathlib import Path

from edge.contracts.files import write_atomically
from edge.contracts.links import LinkSettings, MqttLink
from edge.contracts.settings import NODE_NAME, NodeSettings
from edge.updates.configuration import FILES, Configuration
from edge.updates.ledger_file import UPDATES_FOLDER, StoredVersion
from edge.updates.version_store import Ledger, locked_ledger, read_ledger, write_ledger

# The ledger has a fixed size, and names the links of every version.
MAX_LINKS = 16


def fingerprint(link: LinkSettings, name: str) -> str:
    """The node's name is its user name and picks its topics, so a wrong one cuts it off too."""
    return hashlib.sha256(f"{name!a} {link.model_dump_json()}".encode()).hexdigest()[:8]


def update_links(node: Path, settings: NodeSettings, to: str | None = None) -> list[MqttLink]:
    """The MQTT links that take updates or, if none does, all of them. `to` is that of `edge link --to`."""
    if not re.fullmatch(NODE_NAME, settings.name_in(node)):
        return []
    links = [link for link in settings.links_for(to) if isinstance(link, MqttLink)]
    return [link for link in links if link.updates_mb_per_day] or links


def link_fingerprints(node: Path, settings: NodeSettings, to: str | None = None) -> list[str]:
    return [
        fingerprint(link, settings.name_in(node)) for link in update_links(node, settings, to)[:MAX_LINKS]
    ]


def store(node: Path, configuration: Configuration, settings: NodeSettings) -> StoredVersion:
    for name, content in zip(FILES, configuration, strict=True):
        write_atomically(_store_folder(node) / configuration.id / name, content)
    return StoredVersion(id=configuration.id, links=link_fingerprints(node, settings))


def read_stored(node: Path, version: StoredVersion) -> Configuration | None:
    """None if it is damaged."""
    # On a full disk a stored file is moved into place rather than copied.
    paths = [
        path if (path := _store_folder(node) / version.id / name).exists() else node / name for name in FILES
    ]
    try:
        stored = Configuration(*(path.read_bytes() for path in paths))
    except OSError:
        return None
    return stored if stored.id == version.id else None


def steps_to_intact(node: Path, ledger: Ledger, first: int) -> int | None:
    """How far back the nearest undamaged configuration lies, from `first` on."""
    versions = ledger.configuration.versions
    return next((at for at in range(first, len(versions)) if read_stored(node, versions[at])), None)


def switch(node: Path, ledger: Ledger) -> None:
    """Make the files those of the ledger's current configuration."""
    ledger.switching = True
    write_ledger(node, ledger)
    finish_switch(node, ledger)


def recover_switch(node: Path) -> None:
    """Finish a switch that a power cut interrupted, or wait for one that is under way."""
    if read_ledger(node).switching:
        with locked_ledger(node) as ledger:
            finish_switch(node, ledger)


def finish_switch(node: Path, ledger: Ledger) -> None:
    if not ledger.switching:
        return
    history = ledger.configuration
    if (steps := steps_to_intact(node, ledger, 0)) is not None:
        if steps:
            history.go_back(steps, "its stored files were damaged")
        _put_in_place(node, history.versions[0])
    ledger.switching = False
    commit_configurations(node, ledger)


def commit_configurations(node: Path, ledger: Ledger) -> None:
    """Write the ledger, then delete the stored configurations that it does not name."""
    write_ledger(node, ledger)
    history = ledger.configuration
    kept = {history.rejected, *(version.id for version in (*history.versions, ledger.fallback) if version)}
    for folder in _store_folder(node).glob("*"):
        if folder.name not in kept:
            shutil.rmtree(folder, ignore_errors=True)


def _put_in_place(node: Path, version: StoredVersion) -> None:
    for name in FILES:
        if (stored := _store_folder(node) / version.id / name).exists():
            try:
                write_atomically(node / name, stored.read_bytes())
            except OSError:
                stored.replace(node / name)


def _store_folder(node: Path) -> Path:
    return node / UPDATES_FOLDER / "configurations"
