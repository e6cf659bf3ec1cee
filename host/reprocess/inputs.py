"""The parts of an archive, each of which becomes one file of results: a recording, or runs of a node."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from edge.acquire.source import Item, Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import sidecar_path
from edge.pulses.classifier import Classifier
from edge.records.commit import Sample
from edge.records.reader import Records, Run
from host.export.particle_tables import recording_tables, time_columns
from host.export.waveforms import WAVEFORMS_PER_TABLE, Kept
from host.readers.recordings import open_lab_recording
from host.reprocess.recipe import Recipe
from host.store.run_clock import RunClock

OnCaveat = Callable[[str], None]


@dataclass(frozen=True)
class Recording:
    path: Path
    # Its path within the archive, with forward slashes.
    source: str

    @property
    def name(self) -> str:
        return self.source

    @property
    def result_name(self) -> str:
        return _file_name(self.source)

    def content(self) -> str:
        """Sizes and times survive an edit too often, on cards and through copies, to be trusted."""
        sidecar = sidecar_path(self.path)
        return " ".join(map(_hash_of, [self.path, sidecar] if sidecar.is_file() else [self.path]))

    def state(self) -> object:
        """What is cheap to look at, and changes if the input is written to while it is read."""
        found = [path.stat() for path in (self.path, sidecar_path(self.path)) if path.exists()]
        return [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found]

    def tables(self, recipe: Recipe, classifier: Classifier, on_caveat: OnCaveat) -> Iterator[pa.Table]:
        with closing(open_lab_recording(self.path, recipe.instrument, recipe.reading)) as source:
            source.instrument = recipe.calibrated(source.instrument, source.name)
            yield from recording_tables(source, classifier, on_caveat=on_caveat)


@dataclass(frozen=True)
class KeptWaveforms:
    """Those of some runs of the node at `path`."""

    path: Path
    source: str
    runs: range

    @property
    def name(self) -> str:
        return f"{self.source}, runs {self.runs[0]} to {self.runs[-1]}"

    @property
    def result_name(self) -> str:
        return _file_name(self.source, f"-runs-{self.runs[0]:06}")

    def content(self) -> str:
        """Taken before the rows are made, so a running node's newer waveforms only cause a second pass."""
        digest = hashlib.sha256()
        for records, run in self._each_run():
            digest.update(repr((run.id, run.origin, records.anchors(run.id))).encode())
            digest.update(run.instrument.model_dump_json().encode())
            for sample in get_args(Sample):
                for time_s, counts in records.waveforms(run, sample):
                    digest.update(repr((sample, time_s, len(counts))).encode() + counts.tobytes())
        return digest.hexdigest()

    def state(self) -> object:
        return None

    def tables(self, recipe: Recipe, classifier: Classifier, on_caveat: OnCaveat) -> Iterator[pa.Table]:
        for records, run in self._each_run():
            name, clock = f"{self.path}, run {run.id}", RunClock(records, run)
            for sample in get_args(Sample):
                waveforms = records.waveforms(run, sample)
                while page := list(islice(waveforms, WAVEFORMS_PER_TABLE)):
                    source = _Page(page, recipe.calibrated(run.instrument, name), run, name)
                    table = pa.concat_tables(recording_tables(source, classifier, on_caveat=on_caveat))
                    time_s = np.array([kept[0] for kept in page])[table["window"].to_numpy()]
                    columns = table.drop_columns("window")
                    yield pa.table(
                        dict(zip(columns.column_names, columns.columns, strict=True))
                        | {"time_s": time_s, "sample": pa.repeat(sample, len(table))}
                        | time_columns(run.id, clock, time_s)
                    )

    def _each_run(self) -> Iterator[tuple[Records, Run]]:
        with Records(self.path) as records:
            for number in self.runs:
                yield from ((records, run) for run in records.runs(number).values())


Input = Recording | KeptWaveforms


class _Page:
    """Some waveforms of one run, as a source of cut windows."""

    live = False
    segmented = True
    frames: int | None = None

    def __init__(self, page: list[Kept], instrument: Instrument, run: Run, name: str) -> None:
        self.instrument, self.origin, self.name = instrument, run.origin, name
        self._waveforms = [counts for _, counts in page]

    def items(self, wait_s: float) -> Iterator[Item | None]:
        yield Windows(np.concatenate(self._waveforms), np.cumsum([0, *map(len, self._waveforms)]))

    def stop(self) -> None: ...

    def health(self) -> dict[str, Any]:
        return {}

    def close(self) -> None: ...


def _hash_of(path: Path) -> str:
    if not path.is_file():
        raise PolarpulseError(f"{path}: is not a file here; a worker must see the archive at this same path")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_name(source: str, part: str = "") -> str:
    """Legal on every system, never one that readers skip as hidden, and different for every source."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", source)[-80:].strip("-") or "recording"
    return f"{readable}{part}-{hashlib.sha256(source.encode()).hexdigest()[:16]}.parquet"
