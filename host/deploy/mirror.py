"""A NODE that is an ssh:// address is read from a mirror on this machine, brought up to date first."""

import hashlib
import os
import re
import secrets
from pathlib import Path

from edge.console import note, progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import write_atomically
from edge.contracts.settings import DATABASE_FILE, SETTINGS_FILE
from edge.updates.configuration import FILES


def node_folder(node: str | Path) -> Path:
    """The folder to read for a NODE argument."""
    if str(node).startswith("ssh://"):
        return _updated_mirror(str(node))
    if "://" in str(node):
        raise PolarpulseError(f"{node}: records are read from a node folder or an ssh:// address")
    first, *others = node_folders(node)
    if others:
        raise PolarpulseError(
            f"{node}: is a store of {1 + len(others)} nodes, and this needs one; name it, as in {first}"
        )
    return first


def node_folders(source: str | Path) -> list[Path]:
    """Those in a store, or in any folder of nodes; or else the one that `source` names."""
    if "://" in str(source):
        return [node_folder(source)]
    if (folder := Path(source)).is_dir() and not (folder / SETTINGS_FILE).exists():
        return sorted(path.parent for path in folder.glob(f"[!.]*/{SETTINGS_FILE}")) or [folder]
    return [folder]


def _updated_mirror(text: str) -> Path:
    from edge.records.replica import DivergedError, update_copy
    from host.deploy.ssh import SshAddress, SshSession

    address = SshAddress.parse(text)
    # Not a cache: it keeps what the node has since dropped.
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    # Cards cloned from one another share a database's UUID, so the place is part of the name.
    place = hashlib.sha256(f"{address.host} {address.port} {address.node}".encode(errors="replace"))
    copies = data / "polarpulse" / "nodes" / place.hexdigest()[:12]
    with SshSession(address) as session:
        identity = session.ask("identity")[0]
        folder = copies / _plain(identity["uuid"]) / _plain(address.host)
        if not folder.exists() and (earlier := sorted(copies.glob("*/*"))):
            note(f"{text} has begun a new database. Its earlier records: {', '.join(map(str, earlier))}")
        with progress(f"Copying from {address.host}", 1) as advance:
            try:
                update_copy(folder / DATABASE_FILE, identity, session.ask, advance)
            except DivergedError:
                aside = folder.rename(folder.with_name(f"{folder.name}-{secrets.token_hex(3)}"))
                note(f"{text} no longer continues the earlier copy, which is kept as {aside}")
                update_copy(folder / DATABASE_FILE, identity, session.ask, advance)
        # Last, because these make the folder a node.
        for name, content in zip(FILES, session.configuration(), strict=True):
            write_atomically(folder / name, content)
    return folder


def _plain(name: str) -> str:
    return re.sub(r"[^\w-]", "-", name)
