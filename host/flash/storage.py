"""What a buoy does before its services start: repair the records' partition, or count on the root instead.

`mount` runs as root. `copy` runs as the service account, since it works in that account's folders.
"""

import filecmp
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import STORAGE_FAULT_FILE
from edge.contracts.links import LINKS_FOLDER
from edge.contracts.settings import DATABASE_FILE, MODELS_FOLDER, SETTINGS_FILE
from edge.records.clock import is_disciplined
from edge.updates.ledger_file import UPDATES_FOLDER
from host.flash.partition import RECORDS_OPTIONS, has_records_partition, records_device
from host.flash.target_system import ACCOUNT, DATA, NODE, SPARE, TargetSystem, run, write_file

# All that a node needs to count and to reach the shore, without its records.
_SETUP = (
    "*.toml",
    "*.pem",
    "*.pub",
    *(f"{name}/**/*" for name in (LINKS_FOLDER, MODELS_FOLDER, UPDATES_FOLDER)),
)
_REPAIRED = "the records' partition was damaged and has been repaired; records may be missing"
_ADVICE = "Replace the card at the next visit"
# From 4 up, e2fsck has left errors or could not run.
_FSCK_UNCORRECTED = 4


def mount_records(system: TargetSystem) -> None:
    """If systemd could not mount the partition, repair it, or else put the spare folder in its place."""
    data = system.root / DATA
    if not has_records_partition(system):
        return
    if _is_mounted(data):
        # With fsck.repair=yes, as on Pi OS, systemd's own check repairs it and leaves only this sign.
        if any(data.glob("lost+found/*")):
            system.write(STORAGE_FAULT_FILE, f"{_REPAIRED}. {_ADVICE}")
        return
    try:
        device = records_device()
        _repair(device)
        run("mount", "-t", "ext4", "-o", RECORDS_OPTIONS, device, data)
        fault = _REPAIRED
    except PolarpulseError as error:
        run("mount", "--bind", system.root / SPARE, data)
        fault = f"the records' partition cannot be used ({error}), so the node counts in /{SPARE} on the root"
    system.write(STORAGE_FAULT_FILE, f"{fault}. {_ADVICE}")
    # A folder that e2fsck had to make anew belongs to root.
    system.chown(data, ACCOUNT)


def _is_mounted(folder: Path) -> bool:
    # Unlike os.path.ismount, this sees a bind mount within one file system.
    return subprocess.run(["findmnt", "--mountpoint", folder], capture_output=True).returncode == 0


def _repair(device: Path) -> None:
    """It finds a backup of a lost superblock, and writes nothing where it finds no file system."""
    status = subprocess.run(["e2fsck", "-f", "-y", device]).returncode
    if not 0 <= status < _FSCK_UNCORRECTED:
        raise PolarpulseError(f"e2fsck could not repair {device}")


def advance_clock(system: TargetSystem) -> None:
    """With a read-only root and no RTC, every boot would begin at the same time."""
    rtc_s = 0
    with suppress(OSError, ValueError):
        rtc_s = int(system.read("sys/class/rtc/rtc0/since_epoch"))
    # An RTC that has lost its power reads a time before this software was installed.
    if is_disciplined() or rtc_s > Path(__file__).stat().st_mtime:
        return
    written_s = max(
        (path.stat().st_mtime for path in (system.root / NODE).glob(f"{DATABASE_FILE}*")), default=0
    )
    if written_s > time.time():
        time.clock_settime(time.CLOCK_REALTIME, written_s + 1)


def copy_setup(system: TargetSystem) -> None:
    """Give a node back what a repair lost of its setup, and bring the spare's up to date."""
    node, spare = system.root / NODE, system.root / SPARE / Path(NODE).name
    if not has_records_partition(system):
        return
    has_fault, kept = bool(system.read(STORAGE_FAULT_FILE)), _setup_of(spare)
    # A repair may cut a file to nothing.
    lost = {name for name in kept & _setup_of(node) if len(name.parts) == 1 and _is_empty(node / name)}
    if has_fault or not (node / SETTINGS_FILE).exists():
        # Never into a folder that is there, as the spare's may be hours behind it.
        lost |= {name for name in kept if not (node / name.parts[0]).exists()}
    _copy(spare, node, lost)
    if (node / SETTINGS_FILE).exists():
        names = _setup_of(node)
        _copy(node, spare, names)
        for name in () if has_fault else kept - names:
            (spare / name).unlink()


def _is_empty(path: Path) -> bool:
    return not path.stat().st_size


def _setup_of(node: Path) -> set[Path]:
    return {path.relative_to(node) for pattern in _SETUP for path in node.glob(pattern) if path.is_file()}


def _copy(source: Path, target: Path, names: set[Path]) -> None:
    # node.toml goes last, because it is what makes the folder a node.
    for name in sorted(names, key=lambda name: name == Path(SETTINGS_FILE)):
        # A running node may delete a file meanwhile.
        with suppress(FileNotFoundError):
            if not ((target / name).exists() and filecmp.cmp(source / name, target / name, shallow=False)):
                write_file(
                    target / name, (source / name).read_bytes(), (source / name).stat().st_mode & 0o777
                )


def main(task: str) -> None:
    system = TargetSystem(Path("/"))
    try:
        if task == "mount":
            # The services read what this leaves in /run.
            os.umask(0o022)
            mount_records(system)
            advance_clock(system)
        else:
            copy_setup(system)
    except (PolarpulseError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
