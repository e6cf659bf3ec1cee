"""Each node's table of intervals, estimated once and held on disk until the layout of the whole is known.

A store's nodes are estimated in several processes. One that cannot be read is left out, and named.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import pyarrow as pa
from threadpoolctl import threadpool_limits

from edge.console import note, progress
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import Site, read_settings
from edge.records.reader import Records
from host.export import interval_tables
from host.export.arrays import repeated
from host.export.files import batched
from host.export.interval_tables import interval_table, optional_columns, site_columns
from host.export.size_tables import with_size_rows
from host.store.filters import ALL_TIME, RecordFilter
from host.store.folders import printable
from host.store.grid import Grid
from host.store.intervals import IntervalStore
from host.store.series import Declared, Figures, Series, mean_figures

# A process takes a second to start and 130 MB. With two, an export by day stays under 500 MB.
_MOST_PROCESSES, _BYTES_PER_PROCESS = 2, 20_000_000
# From so many intervals on, a store's nodes are read through the dashboard's hourly sums.
_WORTH_CACHING = 30_000
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


@dataclass(frozen=True)
class Request:
    wanted: RecordFilter = ALL_TIME
    # None for intervals as recorded.
    grid: Grid | None = None
    # Takes `cached`, and may set a model or a gate.
    open_store: Callable[..., IntervalStore] = IntervalStore
    # Keys of `[site]` to replace.
    site: Mapping[str, Any] = field(default_factory=dict)
    declared: Declared = field(default_factory=Declared)
    sizes: bool = False
    # One value for each step, whatever its set-ups, and nothing that spans no time.
    as_time_series: bool = False


@dataclass
class Station:
    """A node, and what its table holds."""

    name: str
    site: Site
    # A node heard only by satellite has an empty database here, whose UUID is not its own.
    uuid: str | None = None
    intervals: int = 0
    # Those that have particles but no size distribution, and those that have one.
    unsized: int = 0
    sized: int = 0
    classes: dict[str, None] = field(default_factory=dict)
    channels: dict[str, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Why it has no intervals.
    why_empty: str = ""
    # The offset and size of each piece in the spool.
    pieces: list[tuple[int, int]] = field(default_factory=list)


class Spool:
    def __init__(self, file: IO[bytes], source: Path, is_fleet: bool) -> None:
        self._file, self.source, self.is_fleet = file, source, is_fleet
        # Those with intervals, and by name why each of the others has none or could not be read.
        self.stations: list[Station] = []
        self.empty: dict[str, str] = {}
        self.unreadable: dict[str, str] = {}
        self.fields: dict[str, pa.Field] = {}

    @property
    def intervals(self) -> int:
        return sum(station.intervals for station in self.stations)

    @property
    def why_empty(self) -> str:
        reason = next(iter((self.empty or self.unreadable).values()))
        return (
            f"{self.source}: none of its nodes has intervals to give. {reason}" if self.is_fleet else reason
        )

    def add(self, station: Station, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._add_fields(pa.ipc.open_stream(piece).schema)
            station.pieces.append((self._file.seek(0, 2), self._file.write(piece)))
        for text in station.notes:
            note(printable(text))
        if station.intervals:
            self.stations.append(station)
        else:
            self.empty[station.name] = station.why_empty

    def _add_fields(self, schema: pa.Schema) -> None:
        """A new column goes after the one that it follows in its own table."""
        if not self.fields.keys() >= set(schema.names):
            names, at = [*self.fields], 0
            for name in schema.names:
                if name not in self.fields:
                    names.insert(at, name)
                at = names.index(name) + 1
            self.fields = {name: self.fields.get(name) or schema.field(name) for name in names}

    def pieces(self, station: Station) -> Iterator[pa.Table]:
        """Each has the columns of all."""
        for offset, size in station.pieces:
            self._file.seek(offset)
            table = pa.ipc.open_stream(self._file.read(size)).read_all()
            if len(table):
                yield self._completed(table)

    def tables(self) -> Iterator[pa.Table]:
        """Of which the first is empty."""
        yield self._completed(pa.table({}))
        for station in self.stations:
            yield from self.pieces(station)

    def _completed(self, table: pa.Table) -> pa.Table:
        own = dict(zip(table.column_names, table.columns, strict=True))
        columns = [own.get(name, pa.nulls(len(table), each.type)) for name, each in self.fields.items()]
        return pa.table(columns, schema=pa.schema(self.fields.values()))


@contextmanager
def spooled(source: Path, nodes: Sequence[Path], request: Request, beside: Path | None) -> Iterator[Spool]:
    """`source` is the only node, or the store of all. The spool lies in the folder `beside`, with no name."""
    # The matrices are so small that more threads only spin.
    with TemporaryFile(dir=beside) as file, threadpool_limits(1, "blas"):
        spool, is_store = Spool(file, source, len(nodes) > 1), source != nodes[0]
        if spool.is_fleet:
            _add_fleet(spool, nodes, request)
        else:
            station = _station(nodes[0], request)
            with progress("Estimating intervals", None):
                spool.add(station, _pieces(nodes[0], station, request, is_store))
        yield spool


def _add_fleet(spool: Spool, nodes: Sequence[Path], request: Request) -> None:
    if own := sorted({"name", "latitude", "longitude"}.intersection(request.site)):
        raise PolarpulseError(
            f"{spool.source}: each node has a {own[0]} of its own, in [site] in its node.toml"
        )
    if request.wanted.run is not None:
        raise PolarpulseError(f"{spool.source}: each node numbers its own runs; name one, as in {nodes[0]}")
    validate(Site, request.site, "site")
    size = sum(file.stat().st_size for node in nodes for file in node.glob("*.sqlite"))
    processes = min(len(nodes), 1 + size // _BYTES_PER_PROCESS)
    with progress("Estimating nodes", len(nodes)) as advance, _mapping(processes) as mapped:
        results = mapped(partial(_whole_station, request=request), nodes)
        for node, result in zip(nodes, results, strict=True):
            if isinstance(result, str):
                spool.unreadable[node.name] = result
                note(printable(f"Left out {node.name}: {result}"))
            else:
                spool.add(*result)
            advance(1)
    if len(spool.unreadable) == len(nodes):
        raise PolarpulseError(spool.why_empty)
    if spool.empty and spool.stations:
        note(f"Left out, as they have no intervals to give: {', '.join(spool.empty)}.")


@contextmanager
def _mapping(processes: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Unlike the standard library's, loky's workers need no guard in the script that calls the API."""
    from loky import ProcessPoolExecutor, cpu_count

    if (processes := min(processes, cpu_count(), _MOST_PROCESSES)) == 1:
        yield map
        return
    workers = ProcessPoolExecutor(processes, env={"OPENBLAS_NUM_THREADS": "1"})
    try:
        yield workers.map
    finally:
        workers.shutdown(kill_workers=True)


def _whole_station(node: Path, request: Request) -> tuple[Station, list[bytes]] | str:
    try:
        station = _station(node, request)
        return station, list(_pieces(node, station, request, is_in_store=True))
    except (PolarpulseError, OSError) as error:
        return str(error)


def site_of(node: Path, changes: Mapping[str, Any] | None = None) -> Site:
    """The node's `[site]`, with these keys replaced."""
    declared = read_settings(node).site.model_dump(exclude_none=True)
    return validate(Site, declared | dict(changes or {}), "site")


def _station(node: Path, request: Request) -> Station:
    return Station(node.name or node.resolve().name, site_of(node, request.site))


def _pieces(node: Path, station: Station, request: Request, is_in_store: bool) -> Iterator[bytes]:
    """Fills in the station as it goes."""
    with Records(node) as records:
        is_long = (
            records.rows("SELECT max(id) > ? FROM intervals", _WORTH_CACHING)[0][0] and not request.sizes
        )
        store = request.open_store(records, cached=bool(is_in_store and request.grid and is_long))
        station.uuid = records.uuid() if store.runs(request.wanted) else None
        figures = _figures(store, station, request)
        for batch in batched(figures, interval_tables.INTERVALS_PER_BATCH):
            station.intervals += len(batch)
            for one in batch:
                station.sized += bool(one.sizes)
                station.unsized += bool(one.interval.total.count and not one.sizes)
                station.classes |= dict.fromkeys(one.interval.classes)
                station.channels |= dict.fromkeys(one.interval.channels)
            yield _packed(batch, station, request, is_in_store)
        station.notes += store.damage_notes()
        if not station.intervals:
            station.why_empty = station.why_empty or str(store.empty_error(request.wanted, "intervals"))
            yield _packed([], station, request, is_in_store)


def _figures(store: IntervalStore, station: Station, request: Request) -> Iterator[Figures]:
    series, segmented = Series(store, request.wanted, request.declared, request.sizes), set()
    for parts in series.steps(request.grid) if request.grid else ([one] for one in series.intervals()):
        if not request.as_time_series:
            yield from parts
            continue
        if timed := [one for one in parts if one.interval.duration_s]:
            yield mean_figures(timed)
        segmented |= {one.interval.run for one in parts if not one.interval.duration_s}
    if segmented:
        node, runs = store.records.node, ", ".join(map(str, sorted(segmented)))
        station.notes.append(f"{node}: left out, as segmented pulses span no time: run {runs}.")
        station.why_empty = (
            f"{node}: has only segmented pulses here, which span no time; "
            "take their counts and shares as a table"
        )


def _packed(batch: list[Figures], station: Station, request: Request, is_in_store: bool) -> bytes:
    table = interval_table(batch, tuple(station.channels), request.grid)
    for name, column in (optional_columns(batch, table) | site_columns(station.site, len(table))).items():
        table = table.append_column(name, column)
    if request.sizes:
        table = with_size_rows(batch, table)
    if is_in_store:
        table = table.add_column(0, "node", repeated(station.name, len(table)))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_COMPRESSED) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())
