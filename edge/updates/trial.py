"""How far a model or a configuration has come in its probation, kept across runs and restarts."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from edge.records.clock import boot_id
from edge.updates.version_store import UPDATES_FOLDER, State, Subject, Version

# Seconds of signal that an update must get through.
PROBATION_S = 600.0
# Deaths in a row that are put down to it.
MOST_CRASHES = 3
_TRIAL_BYTES = 512
_EXPOSED, _SAFE = b"!", b" "
# Process ids come round again.
_THIS_PROCESS = secrets.token_hex(8)


class Progress(State):
    version: str = ""
    boot_id: str | None = None
    process: str = ""
    # Processes in a row that died while exposed to it.
    crashes: int = 0
    signal_s: float = 0.0
    # The time that the node has been up, sampling or not.
    awake_s: float = 0.0
    # Signal that a model had to thin, and the one before it would not have.
    strained_s: float = 0.0
    pulses: int = 0
    named: int = 0


class Trial:
    """A small file that is never synced, so that writing it holds nothing up.

    A crash leaves it whole in the kernel's cache. A power cut may cost some progress, and comes with a new
    boot id, which is how the two are told apart. Its first byte says whether the update would be to blame if
    the process died now.
    """

    def __init__(self, node: Path, subject: Subject, version: Version) -> None:
        self.version = version
        self._path = _path(node, subject)
        self.progress = progress = read_progress(node, subject, version)
        if progress.process != _THIS_PROCESS and progress.boot_id == boot_id():
            progress.crashes = progress.crashes + 1 if died_exposed(node, subject) else 0
        progress.process, progress.boot_id = _THIS_PROCESS, boot_id()
        self._write(0, _SAFE + self._text())

    def expose(self, exposed: bool) -> None:
        self._write(0, _EXPOSED if exposed else _SAFE)

    def save(self) -> None:
        self._write(1, self._text())

    def _text(self) -> bytes:
        return self.progress.model_dump_json().encode().ljust(_TRIAL_BYTES - 1)

    def _write(self, offset: int, content: bytes) -> None:
        # Without the file the trial still goes on, until this run ends.
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.pwrite(descriptor, content, offset)
            finally:
                os.close(descriptor)


def reserve_trial(node: Path, subject: Subject) -> None:
    """Claim the file's block while the disk has room."""
    if not _path(node, subject).exists():
        _path(node, subject).write_bytes(_SAFE * _TRIAL_BYTES)


def read_progress(node: Path, subject: Subject, version: Version) -> Progress:
    name = f"{version.id}/{version.serial}"
    with suppress(OSError, ValueError):
        progress = Progress.model_validate_json(_path(node, subject).read_bytes()[1:_TRIAL_BYTES])
        if progress.version == name:
            return progress
    return Progress(version=name)


def died_exposed(node: Path, subject: Subject) -> bool:
    try:
        return _path(node, subject).read_bytes().startswith(_EXPOSED)
    except OSError:
        return False


def _path(node: Path, subject: Subject) -> Path:
    return node / UPDATES_FOLDER / f"{subject}.trial"
