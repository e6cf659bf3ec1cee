"""Replacing a file so that a reader, or a power cut, sees the old one or the new one whole."""

import os
import platform
import re
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from edge.contracts.errors import PolarpulseError

# A scratch file names its writer, so that the next one can tell whether it was killed.
_SCRATCH = re.compile(r"\.polarpulse-(?P<system>[0-9a-f]{8})-(?P<pid>\d{1,9})-[0-9a-f]{8}\.")
# A writer on another machine, or from before a reboot, cannot be asked.
_ABANDONED_S = 86_400
# Enough of the name to keep its suffix, which some libraries go by, and within any file system's limit.
_NAME_CHARACTERS = 50
_PROC = Path("/proc")
# From the root. A flashed board writes here, for the rest of a boot, what befell its records' partition.
STORAGE_FAULT_FILE = "run/polarpulse-storage-fault"
_STORAGE_FAULT = Path("/", STORAGE_FAULT_FILE)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block ends without an error."""
    if path.exists() and not path.is_file():
        raise PolarpulseError(
            f"{path}: is a {'folder' if path.is_dir() else 'device or pipe'}; give a file name"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep(path.parent.absolute())
    writer = f"{_this_system()}-{os.getpid()}-{secrets.token_hex(4)}"
    scratch = path.with_name(f".polarpulse-{writer}.{path.name[-_NAME_CHARACTERS:]}")
    try:
        yield scratch
        _sync(scratch, os.O_RDWR)
        scratch.replace(path)
        if os.name == "posix":
            _sync(path.parent, os.O_RDONLY)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def require_lasting(folder: Path) -> None:
    """Raises if the board's card has failed, or the folder lies under the overlay of a read-only root."""
    if _STORAGE_FAULT.exists():
        raise PolarpulseError(_STORAGE_FAULT.read_text(errors="replace"))
    try:
        arguments, mounts = (
            (_PROC / name).read_text(errors="replace") for name in ("cmdline", "self/mounts")
        )
    except OSError:
        return
    kinds = {Path(row[1]): row[2] for row in map(str.split, mounts.splitlines())}
    kind = next(
        (kinds[each] for each in (folder.resolve(), *folder.resolve().parents) if each in kinds), None
    )
    if kind == "overlay" and re.search(r"\b(overlayroot=tmpfs|boot=overlay)", arguments):
        raise PolarpulseError(
            f"{folder}: lies under an overlay in memory, so its records and updates are lost at every boot; "
            "keep it on a partition of its own, with overlayroot=tmpfs:recurse=0 in cmdline.txt"
        )


@cache
def _sweep(folder: Path) -> None:
    """Delete what killed writers have left. Once in a process, as a folder may hold a great many files."""
    for path in folder.glob(".polarpulse-*"):
        with suppress(OSError):
            if (writer := _SCRATCH.match(path.name)) and _is_abandoned(path, writer):
                path.unlink()


def _is_abandoned(scratch: Path, writer: re.Match[str]) -> bool:
    if writer["system"] != _this_system() or os.name != "posix":
        return time.time() - scratch.stat().st_mtime > _ABANDONED_S
    try:
        os.kill(int(writer["pid"]), 0)
    except ProcessLookupError:
        return True
    return False


@cache
def _this_system() -> str:
    """The same for all processes that can see each other's ids."""
    marks = [platform.node()]
    with suppress(OSError):
        marks += [
            (_PROC / "sys/kernel/random/boot_id").read_text(),
            str((_PROC / "self/ns/pid").readlink()),
        ]
    return f"{zlib.crc32(repr(marks).encode()):08x}"


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
