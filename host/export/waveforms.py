"""The raw waveforms that a node kept, as a cut recording that every host command reads."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import Sidecar, claim_sidecar, write_sidecar
from edge.records.commit import Sample
from edge.records.reader import Records, Run
from host.export.files import write_tables
from host.store.run_clock import RunClock
from host.store.selection import ALL_TIME, RecordFilter, nothing_in

# A particle's time_s, and its (frames, channels) counts.
Kept = tuple[float, NDArray[np.float32]]

WAVEFORMS_PER_TABLE = 1000


def export_waveforms(records: Records, path: Path, span: RecordFilter = ALL_TIME) -> int:
    """Write one run's waveforms, by default the span's latest that kept any. Returns how many."""
    counts = records.waveform_counts()
    if path.suffix.lower() != ".csv":
        raise PolarpulseError(f"{path}: waveforms are written as a .csv recording")
    if not counts:
        raise PolarpulseError(f"{records.node}: has kept no waveforms")
    if span.run is not None and span.run not in counts:
        raise PolarpulseError(
            f"{records.node}: run {span.run} kept no waveforms; these did: {', '.join(map(str, counts))}"
        )
    for run in reversed(span.runs(records).values()):
        if run.id in counts and (count := sum(1 for _ in waveforms_in(records, run, span))):
            break
    else:
        raise nothing_in(records, span, "waveforms")
    described = {"sample_rate_hz", "channels", "unit", "units_per_count", "clip_counts", "optics"}
    known = run.instrument.model_dump(include=described)
    sidecar = Sidecar(origin=run.origin, calibration=run.instrument.calibration, **known)
    claim_sidecar(path, sidecar)
    write_tables(_tables(waveforms_in(records, run, span), run), path)
    write_sidecar(path, sidecar)
    return count


def waveforms_in(records: Records, run: Run, span: RecordFilter, sample: Sample = "all") -> Iterator[Kept]:
    clock = RunClock(records, run)
    return (kept for kept in records.waveforms(run, sample) if clock.is_in(span, np.array([kept[0]]))[0])


def _tables(waveforms: Iterator[Kept], run: Run) -> Iterator[pa.Table]:
    while page := list(islice(waveforms, WAVEFORMS_PER_TABLE)):
        # The particle's own time_s is the id, which joins a waveform to its row in the particle table.
        ids = np.repeat([time_s for time_s, _ in page], [len(samples) for _, samples in page])
        samples = np.concatenate([samples for _, samples in page])
        yield pa.table([ids, *np.ascontiguousarray(samples.T)], ["id", *run.instrument.channels])
