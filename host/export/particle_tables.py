"""TABLE: a row per particle, built the same way from a recording and from a node's records."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.console import note
from edge.contracts.calibration import transfer_caveat
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.particles import EMPTY, RESERVED_LABELS, Flag, Particles, concatenate, no_particles
from edge.contracts.settings import is_ashore, read_node_instrument
from edge.contracts.sidecar import Origin
from edge.pulses.classifier import Classifier
from edge.pulses.front_end import BATCH_PULSES
from edge.pulses.pipeline import Pipeline
from edge.pulses.stokes import StokesSolver
from edge.records.reader import ModelEntry, Records, Run
from host.store.run_clock import RunClock
from host.store.selection import ALL_TIME, RecordFilter

BATCHES_PER_TABLE = 32
NODE_COLUMNS = {"run": pa.int64(), "time_utc": pa.timestamp("us", "UTC"), "clock": pa.string()}
FLAG_NAMES = [
    "|".join(name.lower() for name, flag in Flag.__members__.items() if bits & flag)
    for bits in range(1 << len(Flag))
]


class TableMaker:
    """Turns particles from one instrument into rows."""

    def __init__(self, instrument: Instrument, cut: bool, origin: Origin) -> None:
        self._instrument, self._segmented, self._origin = instrument, cut, origin
        self._stokes = StokesSolver(instrument)

    def __call__(self, particles: Particles, model: ModelEntry | None) -> pa.Table:
        rows, position = len(particles), particles.position
        columns: dict[str, Any] = (
            {"window": position.astype(np.int64)} if self._segmented else {"time_s": position}
        )
        columns["width_s"] = particles.width_s
        for prefix, values in (("height", particles.heights), ("area", particles.areas)):
            names = (f"{prefix}_{channel}" for channel in self._instrument.channels)
            columns |= zip(names, np.ascontiguousarray(values.T), strict=True)
        columns |= {name: _without_nan(values) for name, values in self._stokes(particles.areas).items()}
        columns["flags"] = _text(FLAG_NAMES, particles.flags)
        if model:
            names_from_empty = [RESERVED_LABELS.get(label) for label in range(EMPTY, 0)] + list(model.classes)
            columns["model_id"] = _repeated(model.model_id, rows)
            columns["top_class"] = _text(names_from_empty, particles.top_class - EMPTY)
            columns["score"] = _without_nan(particles.score)
            columns["label"] = _text(names_from_empty, particles.label - EMPTY)
            columns["model_origin"] = _repeated(model.origin, rows)
        columns["calibration_id"] = _repeated(self._instrument.calibration_id, rows)
        columns["unit"] = _repeated(self._instrument.unit, rows)
        columns["origin"] = _repeated(self._origin, rows)
        return pa.table(columns)

    def empty(self, model: ModelEntry | None) -> pa.Table:
        return self(no_particles(len(self._instrument.channels)), model)


def note_calibration(
    source: Source, classifier: Classifier, on_caveat: Callable[[str], None] | None = None
) -> None:
    trained = classifier.bundle.manifest.instrument
    if not (caveat := transfer_caveat(trained.calibration, source.instrument.calibration)):
        return
    if on_caveat:
        on_caveat(caveat)
    else:
        note(f"{source.name}: {caveat}")


def recording_tables(
    source: Source,
    classifier: Classifier | None,
    on_frames: Callable[[float], None] = lambda _frames: None,
    on_caveat: Callable[[str], None] | None = None,
) -> Iterator[pa.Table]:
    """What a node would record from this source, in pieces. There is always at least one."""
    make_table = TableMaker(source.instrument, source.segmented, source.origin)
    model = None
    if classifier:
        manifest = classifier.bundle.manifest
        model = ModelEntry(classifier.bundle.model_id, manifest.origin, manifest.classes)
        note_calibration(source, classifier, on_caveat)
    batches: list[Particles] = []
    pipeline = Pipeline(source, batches.append)
    pipeline.use(classifier)
    front_end = pipeline.front_end
    for item in source.items(wait_s=1):
        before = front_end.frames_read
        front_end.push(item)
        on_frames(front_end.frames_read - before)
        if len(batches) >= BATCHES_PER_TABLE:
            yield make_table(concatenate(batches), model)
            batches.clear()
    front_end.finish()
    yield make_table(concatenate(batches), model) if batches else make_table.empty(model)


def node_tables(records: Records, span: RecordFilter = ALL_TIME) -> Iterator[pa.Table]:
    """A node's particles, in pieces that all have the columns of every run. The first piece is empty."""
    if is_ashore(records.node):
        raise PolarpulseError(
            f"{records.node}: particles stay on the buoy, and only intervals come ashore; export "
            "those, or --waveforms"
        )
    runs, models = span.runs(records), records.models()
    if dropped := dropped_particles(records, span):
        note(f"{records.node}: {dropped}")
    # A schedule makes thousands of runs, nearly all alike.
    alike_makers: dict[object, TableMaker] = {}

    def maker_for(run: Run) -> TableMaker:
        key = id(run.instrument), run.segmented, run.origin
        if key not in alike_makers:
            alike_makers[key] = TableMaker(run.instrument, run.segmented, run.origin)
        return alike_makers[key]

    makers = {run.id: maker_for(run) for run in runs.values()}
    any_model = next(iter(models.values()), None)
    shapes = alike_makers.values() or [TableMaker(read_node_instrument(records.node), False, "unknown")]
    empty = [maker.empty(any_model) for maker in shapes]
    schema = pa.unify_schemas([pa.schema(NODE_COLUMNS), *(table.schema for table in empty)])
    yield schema.empty_table()

    def pieces(run: Run) -> Iterator[pa.Table]:
        clock = RunClock(records, run)
        found = records.blocks(clock.block_ids(span))
        for model_id, alike in groupby(found, key=lambda block: block[1]):
            for particles in _merged(block[2] for block in alike):
                table = makers[run.id](particles, models[model_id] if model_id else None)
                table = conformed(table, schema, time_columns(run.id, clock, particles.position))
                wanted = clock.is_in(span, particles.position)
                yield table if wanted.all() else table.filter(wanted)

    yield from joined(table for run in runs.values() for table in pieces(run))


def dropped_particles(records: Records, span: RecordFilter) -> str | None:
    """What to tell someone who takes the span's particles for all that there were."""
    dropped = dict(map(tuple, records.rows("SELECT id, particles_dropped FROM runs WHERE particles_dropped")))
    if dropped and (span.start or span.end):
        met = {row["run"] for row in records.interval_rows(*span.limits_us, span.run)}
        dropped = {run: count for run, count in dropped.items() if run in met}
    if not (dropped := {run: count for run, count in dropped.items() if span.run in (None, run)}):
        return None
    which = f"run {min(dropped)}" if len(dropped) == 1 else f"runs {min(dropped):,} to {max(dropped):,}"
    return (
        f"{sum(dropped.values()):,} particles of {which} were dropped to save space, and have no row; the "
        "intervals still count them"
    )


def joined(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Tables of one schema in fewer pieces, as each becomes a row group of a Parquet file."""
    waiting, rows = [], 0
    for table in tables:
        waiting.append(table)
        if (rows := rows + len(table)) >= BATCHES_PER_TABLE * BATCH_PULSES:
            yield pa.concat_tables(waiting)
            waiting, rows = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def time_columns(run: int, clock: RunClock, position: NDArray[np.float64]) -> dict[str, Any]:
    columns: dict[str, Any] = {"run": np.full(len(position), run)}
    if clock.qualities:
        utc_us, anchor = clock.locate(position)
        columns["time_utc"] = pa.array(utc_us, NODE_COLUMNS["time_utc"])
        columns["clock"] = _text(clock.qualities, anchor)
    return columns


def conformed(table: pa.Table, schema: pa.Schema, more: Mapping[str, Any]) -> pa.Table:
    """The table and `more` as the schema's columns. Those that neither has are null."""
    columns = dict(zip(table.column_names, table.columns, strict=True)) | dict(more)
    return pa.table(
        [columns[one.name] if one.name in columns else pa.nulls(len(table), one.type) for one in schema],
        schema=schema,
    )


def _merged(blocks: Iterator[Particles]) -> Iterator[Particles]:
    """A live node writes many small blocks, which are far cheaper to convert together."""
    waiting, rows = [], 0
    for block in blocks:
        waiting.append(block)
        rows += len(block)
        if rows >= BATCHES_PER_TABLE * BATCH_PULSES:
            yield concatenate(waiting)
            waiting, rows = [], 0
    if waiting:
        yield concatenate(waiting)


def _text(names: Sequence[str | None], indices: NDArray[Any]) -> pa.Array:
    return pa.array(names, pa.string()).take(indices)


def _repeated(text: str | None, rows: int) -> pa.Array:
    return pa.repeat(pa.scalar(text, pa.string()), rows)


def _without_nan(values: NDArray[np.float32]) -> pa.Array:
    return pa.array(values, from_pandas=True)
