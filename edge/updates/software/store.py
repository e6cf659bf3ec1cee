"""The builds that a buoy has, and their ledger. Upgrades lie beside the records, not on the root."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any

from edge import __version__
from edge.updates.ledger_file import (
    UPDATES_FOLDER,
    StoredVersion,
    VersionHistory,
    locked_copies,
    read_copies,
    write_copies,
)
from edge.updates.software.builds import build_id, list_files, read_listing

SOFTWARE_FOLDER = "software"
# The id of the software on the root, which no upgrade touches.
FLASHED = "flashed"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# How the launcher tells the software where it is: the node, the flashed environment and the id, as JSON.
_LAUNCHED = "POLARPULSE_LAUNCHED"
_ON_PATH = "import site, sys; site.addsitedir(sys.argv.pop(1)); sys.argv[0] = 'edge'; "
_EDGE = "from edge.cli.main import main; main()"


@dataclass
class SoftwareLedger:
    """The part of a `Ledger` that the launcher knows."""

    generation: int = 0
    software: VersionHistory = field(default_factory=VersionHistory)

    @property
    def current(self) -> StoredVersion:
        return self.software.current or StoredVersion(FLASHED, proven=True)

    @classmethod
    def parse(cls, text: bytes) -> "SoftwareLedger":
        table = json.loads(text)
        history = VersionHistory(**_known(VersionHistory, table["software"]))
        history.versions = [StoredVersion(**_known(StoredVersion, each)) for each in history.versions]
        return cls(table["generation"], history)


def _known(kind: Any, table: Any) -> dict[str, Any]:
    return {each.name: table[each.name] for each in fields(kind) if each.name in table}


@dataclass(frozen=True)
class SoftwareStore:
    node: Path
    # The virtual environment that the installer made.
    flashed: Path

    @classmethod
    def launched(cls, node: Path) -> "SoftwareStore | None":
        """None unless the launcher of this node started this process."""
        launch = _launch()
        return launch[0] if launch and launch[0].node.resolve() == node.resolve() else None

    @property
    def folder(self) -> Path:
        return self.node / SOFTWARE_FOLDER

    def site(self, version_id: str) -> Path:
        if version_id == FLASHED:
            return self.flashed / f"lib/python{PYTHON}/site-packages"
        return self.folder / "builds" / version_id

    def command(self, version_id: str, *words: str, code: str = _EDGE) -> list[str]:
        """Runs `edge`, or other code, with no packages but that build's."""
        python = str(self.flashed / "bin/python")
        return [python, "-I", "-S", "-c", _ON_PATH + code, str(self.site(version_id)), *words]

    def environment(self, version_id: str) -> dict[str, str]:
        return {**os.environ, _LAUNCHED: json.dumps([str(self.node), str(self.flashed), version_id])}

    def is_intact(self, version_id: str) -> bool:
        """Reads every file. The flashed software is the last resort, and so is never judged."""
        return version_id == FLASHED or build_id(list_files(self.site(version_id))) == version_id

    def read(self) -> SoftwareLedger:
        return read_copies(self.folder / UPDATES_FOLDER, SoftwareLedger.parse) or SoftwareLedger()

    def write(self, ledger: SoftwareLedger) -> None:
        """Call it within `locked`."""
        ledger.generation += 1
        write_copies(self.folder / UPDATES_FOLDER, json.dumps(asdict(ledger)))

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[SoftwareLedger]:
        self.folder.mkdir(exist_ok=True)
        with locked_copies(self.folder / UPDATES_FOLDER, wait):
            yield self.read()

    def delete_unlisted(self, ledger: SoftwareLedger) -> None:
        """Call it within `locked`."""
        kept = {self.site(version.id) for version in ledger.software.versions}
        for folder in set(self.folder.glob("builds/*")) - kept:
            shutil.rmtree(folder, ignore_errors=True)

    def forget_upgrades(self) -> None:
        """The ledger goes first, so that a cut leaves no build named that is partly deleted."""
        for folder in (self.folder / UPDATES_FOLDER, self.folder):
            shutil.rmtree(folder, ignore_errors=True)


def _launch() -> tuple[SoftwareStore, str] | None:
    if _LAUNCHED not in os.environ:
        return None
    node, flashed, version_id = json.loads(os.environ[_LAUNCHED])[:3]
    return SoftwareStore(Path(node), Path(flashed)), version_id


def running_id() -> str | None:
    """The ledger's id for the software of this process, if a launcher started it."""
    return launch[1] if (launch := _launch()) else None


def running_build() -> str:
    """Empty unless a launcher started it."""
    launch = _launch()
    return _build_in(launch[0].site(launch[1])) if launch else ""


@cache
def _build_in(site: Path) -> str:
    return build_id(listing) if (listing := read_listing(site)) else ""


def running_version() -> str:
    """With the build, as two of the same release may differ."""
    return f"{__version__}+{build[:8]}" if (build := running_build()) else __version__
