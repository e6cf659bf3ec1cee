"""A node's intervals as a table: a row per interval and class, so that a new model adds rows, not columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from edge.contracts.intervals import Abundance, Interval, Period
from edge.contracts.settings import TOTAL, Site
from edge.contracts.taxa import Taxon
from host.export.arrays import UTC_TIME, from_values, repeated
from host.export.columns import (
    ABUNDANCE,
    CONDITIONS,
    LEVELS,
    PROVENANCE,
    QARTOD_TESTS,
    ExportColumn,
    level_of,
)
from host.export.files import batched
from host.store.intervals import DatasetInfo

INTERVALS_PER_BATCH = 256
UNKNOWN = "unknown"

_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}


def interval_batches(info: DatasetInfo, period: Period | None) -> Iterator[list[Interval]]:
    yield from batched(info.store.intervals(info.wanted, period), INTERVALS_PER_BATCH)
    info.store.note_damage()


def abundances_of(interval: Interval) -> Iterator[tuple[str, str, Abundance]]:
    """Kind, name and abundance. The kind tells the total from a class that is called 'total'."""
    for name, abundance in interval.classes.items():
        yield "class", name, abundance
    if interval.unknown:
        yield UNKNOWN, UNKNOWN, interval.unknown
    yield TOTAL, TOTAL, interval.total


def interval_tables(info: DatasetInfo, period: Period | None, site: Site) -> Iterator[pa.Table]:
    """In pieces, of which the first is empty."""
    yield interval_table([], info.channels, info.taxon, site)
    for batch in interval_batches(info, period):
        yield interval_table(batch, info.channels, info.taxon, site)


def interval_table(
    intervals: list[Interval],
    channels: Sequence[str],
    taxon_of: Callable[[str | None, str], Taxon | None],
    site: Site,
) -> pa.Table:
    rows = [(at, *each) for at, interval in enumerate(intervals) for each in abundances_of(interval)]
    owners = from_values([row[0] for row in rows], pa.int64())
    taxa = [taxon_of(intervals[at].model_id, name) if kind == "class" else None for at, kind, name, _ in rows]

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
    for column in ABUNDANCE:
        table[column.name] = from_values([column.read(row[3]) for row in rows], _TYPES[column.kind])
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
    for key, value in site.model_dump(exclude_none=True).items():
        table["site" if key == "name" else key] = repeated(value, len(rows), _TYPES[type(value)])
    return pa.table(table)
