"""Intervals as a table: a row per interval and class, so that a new model adds rows, not columns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edge.contracts.intervals import Abundance, Interval
from edge.contracts.settings import TOTAL, Site
from edge.contracts.units import VOLUMES
from edge.quantify.abundance import Bounds
from host.export.arrays import UTC_TIME, from_floats, from_numpy, from_values, repeated, to_floats
from host.export.columns import (
    ABUNDANCE,
    BIOMASS,
    CONCENTRATIONS,
    CONDITIONS,
    LEVELS,
    PER_VOLUME,
    PROVENANCE,
    QARTOD_TESTS,
    READINGS,
    ExportColumn,
    level_of,
)
from host.store.grid import Grid
from host.store.series import Figures

INTERVALS_PER_BATCH = 256
UNKNOWN = "unknown"

_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}


def abundances_of(interval: Interval) -> Iterator[tuple[str, str, Abundance]]:
    """Kind, name and abundance. The kind tells the total from a class that is called 'total'."""
    for name, abundance in interval.classes.items():
        yield "class", name, abundance
    if interval.unknown:
        yield UNKNOWN, UNKNOWN, interval.unknown
    yield TOTAL, TOTAL, interval.total


def _owners(batch: Sequence[Figures]) -> pa.Array:
    """For each row, its place in the batch."""
    rows = [len(one.interval.classes) + bool(one.interval.unknown) + 1 for one in batch]
    return from_numpy(np.repeat(np.arange(len(batch)), np.array(rows, int)))


def interval_table(batch: Sequence[Figures], channels: Sequence[str], grid: Grid | None = None) -> pa.Table:
    """The columns that every table has."""
    intervals, owners = [one.interval for one in batch], _owners(batch)
    rows = [(one, *each) for one in batch for each in abundances_of(one.interval)]
    taxa = [one.taxa.get(name) if kind == "class" else None for one, kind, name, _ in rows]

    def spread(values: Iterable[Any], kind: pa.DataType) -> pa.Array:
        return from_values(values, kind).take(owners)

    def shared(columns: list[ExportColumn]) -> dict[str, pa.Array]:
        return {column.name: spread(map(column.read, intervals), _TYPES[column.kind]) for column in columns}

    table = {
        "start_utc": spread((one.start_utc for one in intervals), UTC_TIME),
        "end_utc": spread((one.end_utc for one in intervals), UTC_TIME),
        "kind": from_values([row[1] for row in rows], pa.string()),
        "class": from_values([row[2] for row in rows], pa.string()),
        "taxon": from_values([taxon and taxon.name for taxon in taxa], pa.string()),
        "taxon_lsid": from_values([taxon and taxon.lsid for taxon in taxa], pa.string()),
    }
    abundances = [row[3] for row in rows]
    for column in ABUNDANCE:
        table[column.name] = from_values(map(column.read, abundances), _TYPES[column.kind])
    for test in QARTOD_TESTS:
        table[f"qc_{test}"] = spread((int(one.flags[test]) for one in intervals), pa.int64())
    table["warnings"] = spread(("|".join(one.warnings) for one in intervals), pa.string())
    table["dead_channels"] = spread(("|".join(one.health.dead_channels) for one in intervals), pa.string())
    table |= shared(CONDITIONS)
    for name in LEVELS:
        for channel in channels:
            levels = (level_of(one, name, channel) for one in intervals)
            table[f"{name}_{channel}"] = spread(levels, pa.float64())
    table |= shared(PROVENANCE)
    if grid:
        steps = [one.step for one in batch if one.step]
        for end, covered, at in (("start_utc", "first_utc", 0), ("end_utc", "last_utc", 1)):
            table[covered] = table[end]
            table[end] = spread((step[at] for step in steps), pa.int64()).view(UTC_TIME)
        if grid.period == "day":
            table["date"] = spread((grid.date_at(step.start_us).isoformat() for step in steps), pa.string())
            table["time_zone"] = repeated(str(grid.zone), len(rows))
    return pa.table(table)


def optional_columns(batch: Sequence[Figures], table: pa.Table) -> dict[str, pa.Array]:
    """Those for which the batch has something. `table` is its `interval_table`."""
    columns, owners = _biomass(batch, table), _owners(batch)
    for column in READINGS:
        values = [column.read(one.interval) for one in batch]
        if values.count(None) < len(values):
            columns[column.name] = from_values(values, pa.float64()).take(owners)
    # Only a time series has means of several set-ups.
    if any(one.parts for one in batch):
        columns["setups"] = from_values((len(one.parts) for one in batch), pa.int64()).take(owners)
        known_s = (one.live_s(kind, name) for one in batch for kind, name, _ in abundances_of(one.interval))
        columns["known_s"] = from_values(known_s, pa.float64())
    return columns


def _biomass(batch: Sequence[Figures], table: pa.Table) -> dict[str, pa.Array]:
    """A class's concentration times its factor, with the errors of both."""
    if not any(one.factors for one in batch):
        return {}
    factors = [
        one.factors.get(name) if kind == "class" else None
        for one in batch
        for kind, name, _ in abundances_of(one.interval)
    ]
    per_ml = Bounds(*(to_floats(table[column.name]) for column in CONCENTRATIONS[:3]))
    uncertainty, columns = np.array([one and one.uncertainty for one in factors], float), {}
    for key, (scale, family) in BIOMASS.items():
        each = scale * np.array([getattr(one, key, None) for one in factors], float)
        if not np.isnan(each).all():
            found = per_ml.times(Bounds.lognormal(each, uncertainty))
            for column, values in zip(family, found, strict=True):
                columns[column.name] = from_floats(np.where(np.isnan(found.value), np.nan, values))
    return columns


def site_columns(site: Site, rows: int) -> dict[str, pa.Array]:
    return {
        "site" if key == "name" else key: repeated(value, rows, _TYPES[type(value)])
        for key, value in site.model_dump(exclude_none=True).items()
    }


def per_volume(table: pa.Table, volume: str) -> pa.Table:
    """With what is per mL turned into another of VOLUMES, and named so."""
    factor = from_values([VOLUMES[volume][1]], pa.float64())[0]
    for column in PER_VOLUME if volume != "ml" else ():
        if (at := table.schema.get_field_index(column.name)) >= 0:
            table = table.set_column(at, column.per(volume).name, pc.multiply(table[at], factor))
    return table
