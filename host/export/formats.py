"""`host export`: the file's suffix and `--per` choose the writer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timezone, tzinfo
from pathlib import Path
from typing import Any

import pyarrow as pa

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, load_instrument
from edge.contracts.settings import SETTINGS_FILE, is_ashore
from edge.contracts.units import volume_named
from edge.records.reader import Records
from host.deploy.mirror import node_folder, node_folders
from host.export.fcs import write_fcs
from host.export.files import SUFFIXES, write_tables
from host.export.interval_tables import per_volume
from host.export.particle_tables import node_tables
from host.export.size_tables import size_rows
from host.export.spool import Request, Spool, site_of, spooled
from host.readers.taxa import note_unused, read_classes
from host.store.grid import grid_of
from host.store.intervals import IntervalStore
from host.store.series import Declared


@dataclass(frozen=True)
class Export:
    """Of a node or a whole store."""

    source: str | Path
    request: Request
    zone: tzinfo = timezone.utc
    volume: str | None = None
    classes_file: Path | None = None
    # An instrument file with a `[sizing]`.
    sizes_from: Path | None = None

    def write(self, path: Path, per: str | None) -> dict[str, Any]:
        """Returns first how many were written, under the name of what they are."""
        suffix, is_relabelled = path.suffix.lower(), self.request.open_store is not IntervalStore
        if suffix not in (*SUFFIXES, ".fcs", ".nc"):
            raise PolarpulseError(
                f"{path}: the name must end in {', '.join(SUFFIXES)}, .fcs or .nc, which picks the format"
            )
        if is_relabelled and (per == "particle" or suffix == ".fcs"):
            raise PolarpulseError(
                f"{path}: the sample gives intervals, not particles; use --per hour, in .csv or .nc"
            )
        nodes = node_folders(self.source)
        has_particles = len(nodes) == 1 and not (is_ashore(nodes[0]) or is_relabelled or self._has_sizes)
        per = per or ("particle" if suffix == ".fcs" or (suffix != ".nc" and has_particles) else "interval")
        if suffix == (".nc" if per == "particle" else ".fcs"):
            holds = "intervals" if suffix == ".nc" else "particles"
            raise PolarpulseError(f"{path}: a {suffix} file holds {holds}; for a row per {per}, use .csv")
        if per == "particle":
            return {"particles": self._write_particles(nodes, path)}
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._spooled(nodes, per, suffix == ".nc", path.parent) as spool:
                self._write_intervals(spool, per, path)
        except OSError as error:
            raise PolarpulseError(
                f"{path}: could not be written ({error.strerror}); check the free space"
            ) from None
        fleet = {"nodes": len(spool.stations), "unreadable": spool.unreadable} if spool.is_fleet else {}
        return {"intervals": spool.intervals, **fleet}

    def tables(self, per: str) -> Iterator[pa.Table]:
        with self._spooled(node_folders(self.source), per, False, None) as spool:
            yield from self._tables(spool)

    def write_netcdf(self, path: Path, per: str) -> None:
        with self._spooled(node_folders(self.source), per, True, path.parent) as spool:
            self._write_series(spool, per, path)

    @property
    def _volume(self) -> str:
        return volume_named(self.volume or "mL")

    @property
    def _has_sizes(self) -> bool:
        return bool(self.request.sizes or self.sizes_from)

    def _sized_instrument(self, nodes: list[Path]) -> Instrument | None:
        if not self.sizes_from:
            return None
        if len(nodes) > 1:
            raise PolarpulseError(
                f"{self.sizes_from}: beads size only their own unit; name it, as in {nodes[0]}"
            )
        if not (instrument := load_instrument(self.sizes_from)).sizing:
            raise PolarpulseError(f"{self.sizes_from}: has no [sizing]; `host calibrate --sizes` writes it")
        return instrument

    def _tables(self, spool: Spool) -> Iterator[pa.Table]:
        tables = map(size_rows, spool.tables()) if self._has_sizes else spool.tables()
        return (per_volume(table, self._volume) for table in tables)

    @contextmanager
    def _spooled(self, nodes: list[Path], per: str, as_series: bool, beside: Path | None) -> Iterator[Spool]:
        volume_named(self.volume or "mL")
        taxa, factors = read_classes(self.classes_file) if self.classes_file else ({}, {})
        grid, declared = grid_of(per, self.zone), Declared(taxa, factors, self._sized_instrument(nodes))
        request = replace(
            self.request, grid=grid, declared=declared, sizes=self._has_sizes, as_time_series=as_series
        )
        source = nodes[0] if "://" in str(self.source) else Path(self.source)
        with spooled(source, nodes, request, beside) as spool:
            if self.classes_file and spool.stations:
                known = {name for one in spool.stations for name in one.classes}
                note_unused(self.classes_file, [*taxa, *factors], known)
            if self._has_sizes and spool.stations:
                _require_sizes(spool)
            yield spool

    def _write_intervals(self, spool: Spool, per: str, path: Path) -> None:
        if path.suffix.lower() != ".nc":
            write_tables(self._tables(spool), path)
            if not spool.stations:
                note(spool.why_empty)
        elif not self._write_series(spool, per, path):
            note(
                f"{path}: has no position{' for some nodes' * spool.is_fleet}, which archives ask for; "
                f"fill in [site] in {SETTINGS_FILE}{', or --site' * (not spool.is_fleet)}"
            )

    def _write_series(self, spool: Spool, per: str, path: Path) -> bool:
        # Only this format needs the library, which is slow to load.
        from host.export.netcdf import write_netcdf

        return write_netcdf(spool, grid_of(per, self.zone), self._volume, path)

    def _write_particles(self, nodes: list[Path], path: Path) -> int:
        options = {"--classes": self.classes_file, "--per-volume": self.volume, "--sizes": self._has_sizes}
        for option, value in options.items():
            if value:
                raise PolarpulseError(
                    f"{option} goes with intervals, not particles; use --per hour, or drop {option}"
                )
        wanted = self.request.wanted
        # This refuses a store of several.
        with Records(nodes[0] if len(nodes) == 1 else node_folder(self.source)) as records:
            store, site = IntervalStore(records), site_of(records.node, self.request.site)
            if path.suffix.lower() == ".fcs":
                return write_fcs(store, wanted, site, path)
            if not (count := write_tables(node_tables(store, wanted), path)):
                note(str(store.empty_error(wanted, "particles")))
            return count


def _require_sizes(spool: Spool) -> None:
    why = "Sizes need a [sizing] from `host calibrate --sizes`, or --sizes-from, and a stream that passes QC"
    if not any(one.sized for one in spool.stations):
        raise PolarpulseError(f"{spool.source}: has no interval with sizes. {why}")
    if unsized := sum(one.unsized for one in spool.stations):
        note(f"{spool.source}: {unsized:,} of {spool.intervals:,} intervals have no sizes. {why}.")
