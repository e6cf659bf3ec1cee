"""Finding the recordings and the node folders in an archive."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import DATABASE_FILE, SETTINGS_FILE
from edge.records.reader import Records
from host.readers.folder import recordings_in
from host.reprocess.inputs import Input, KeptWaveforms, Recording
from host.reprocess.results import Outcome, failure

# A node on a schedule makes a run per cycle, each with a few waveforms: too few for a file of their own.
RUNS_PER_FILE = 100
_HIDDEN = (".", "__MACOSX", "$RECYCLE.BIN", "@eaDir", "#recycle", "#snapshot")


@dataclass
class Archive:
    inputs: list[Input] = field(default_factory=list)
    # Folders and nodes that could not be listed.
    failures: list[Outcome] = field(default_factory=list)
    # Files that are no recordings.
    ignored: list[str] = field(default_factory=list)


def read_archive(path: Path, out: Path) -> Archive:
    """`path` is a recording, a node, or folders of both to any depth. `out` may lie within it."""
    if not path.exists():
        raise PolarpulseError(f"{path}: no such folder or file")
    top, archive = Path(os.path.abspath(path)), Archive()  # noqa: PTH100 (a link keeps its own name)
    root = top.parent if top.is_file() or _is_node(top) else top

    def named(entry: Path) -> str:
        return os.fsencode(entry.relative_to(root).as_posix()).decode(errors="backslashreplace")

    if top.is_file():
        return Archive([Recording(top, named(top))])
    waiting, seen = [top], {out.resolve()}
    while waiting:
        folder = waiting.pop()
        # Links are followed, but a folder is read once however many lead to it.
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        try:
            if _is_node(folder):
                archive.inputs += _waveforms_of(folder, named(folder))
                continue
            found, skipped = recordings_in(folder)
        except (PolarpulseError, OSError) as error:
            archive.failures.append(failure(named(folder), folder, error))
            continue
        archive.inputs += [Recording(entry, named(entry)) for entry in found]
        # A file server's snapshots and bins hold second copies of recordings.
        skipped = [entry for entry in skipped if not entry.name.startswith(_HIDDEN)]
        archive.ignored += [named(entry) for entry in skipped if not entry.is_dir()]
        waiting += filter(Path.is_dir, reversed(skipped))
    if not archive.inputs and not archive.failures:
        raise PolarpulseError(f"{path}: holds no recording, and no node that has kept waveforms")
    return archive


def _is_node(folder: Path) -> bool:
    return (folder / SETTINGS_FILE).is_file() or (folder / DATABASE_FILE).is_file()


def _waveforms_of(node: Path, source: str) -> list[KeptWaveforms]:
    with Records(node) as records:
        runs = {*records.waveform_counts("all"), *records.waveform_counts("unknown")}
    firsts = sorted({run - (run - 1) % RUNS_PER_FILE for run in runs})
    return [KeptWaveforms(node, source, range(first, first + RUNS_PER_FILE)) for first in firsts]
