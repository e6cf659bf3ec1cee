"""`host export`: the file's suffix and `--per` choose the writer."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast, get_args

import pyarrow as pa

from edge.console import note
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import Period
from edge.contracts.settings import SETTINGS_FILE, TOTAL, Site, is_ashore, read_settings
from host.export.fcs import write_fcs
from host.export.files import SUFFIXES, write_tables
from host.export.interval_tables import interval_tables
from host.export.particle_tables import node_tables
from host.store.filters import RecordFilter
from host.store.intervals import DatasetInfo, IntervalStore


def site_of(node: Path, changes: Mapping[str, Any] | None = None) -> Site:
    """The node's `[site]`, with these keys replaced."""
    declared = read_settings(node).site.model_dump(exclude_none=True)
    return validate(Site, declared | dict(changes or {}), "site")


def period_of(per: str) -> Period | None:
    if per != "interval" and per not in get_args(Period):
        raise PolarpulseError(
            f"intervals come per interval, {' or '.join(get_args(Period))}, not per '{per}'"
        )
    return None if per == "interval" else cast(Period, per)


def export_records(
    store: IntervalStore,
    path: Path,
    wanted: RecordFilter,
    per: str | None,
    site: Site,
    classes_file: Path | None,
) -> tuple[int, str]:
    """Returns how many were written, and of what."""
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, ".fcs", ".nc"):
        raise PolarpulseError(
            f"{path}: the name must end in {', '.join(SUFFIXES)}, .fcs or .nc, which picks the format"
        )
    if store.labeller and (per == "particle" or suffix == ".fcs"):
        raise PolarpulseError(
            f"{path}: the sample gives intervals, not particles; use --per hour, in .csv or .nc"
        )
    per = per or (
        "interval"
        if suffix == ".nc" or store.labeller or (suffix != ".fcs" and is_ashore(store.records.node))
        else "particle"
    )
    if suffix == (".nc" if per == "particle" else ".fcs"):
        holds = "intervals" if suffix == ".nc" else "particles"
        raise PolarpulseError(f"{path}: a {suffix} file holds {holds}; for a row per {per}, use .csv")
    if per == "particle":
        if classes_file:
            raise PolarpulseError(
                f"{classes_file}: taxa go with intervals, not particles; use --per hour, or drop --classes"
            )
        if suffix == ".fcs":
            return write_fcs(store, wanted, site, path), "particles"
        count, what = write_tables(node_tables(store, wanted), path), "particles"
    else:
        period, info = period_of(per), DatasetInfo(store, wanted, classes_file)
        if suffix == ".nc":
            return _export_netcdf(info, period, site, path), "intervals"
        count, what = _export_interval_table(info, period, site, path), "intervals"
    if not count:
        note(str(store.empty_error(wanted, what)))
    return count, what


def _export_interval_table(info: DatasetInfo, period: Period | None, site: Site, path: Path) -> int:
    intervals = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal intervals
        for table in interval_tables(info, period, site):
            intervals += table["kind"].to_pylist().count(TOTAL)
            yield table

    write_tables(counted(), path)
    return intervals


def _export_netcdf(info: DatasetInfo, period: Period | None, site: Site, path: Path) -> int:
    # Only this format needs the library, which is slow to load.
    from host.export.netcdf import write_netcdf

    count = write_netcdf(info, period, site, path)
    if site.latitude is None:
        note(f"{path}: has no position, which archives ask for; fill in [site] in {SETTINGS_FILE}, or --site")
    return count
