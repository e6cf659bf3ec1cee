"""Size distributions as rows: one for each interval, class and bin of optical diameter."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from edge.quantify.abundance import Bounds
from host.export.arrays import from_codes, from_floats, from_numpy, to_floats
from host.export.columns import ABUNDANCE, BIOMASS, CONCENTRATIONS, DIAMETERS, SIZE_SHARES
from host.export.interval_tables import abundances_of
from host.store.series import Figures

# In a spool, they lie among the other rows, with this after their kind.
SUFFIX = "_size"
_OF_WHOLE_CLASSES = {
    column.name
    for columns in (ABUNDANCE, *(family for _, family in BIOMASS.values()))
    for column in columns
    if column not in CONCENTRATIONS[:3]
}


def with_size_rows(batch: Sequence[Figures], table: pa.Table) -> pa.Table:
    """Each row of the batch's table is preceded by those of its bins."""
    rows = [(one.sizes, kind, name) for one in batch for kind, name, _ in abundances_of(one.interval)]
    parents, parts, kinds, sources = [], [], [], []
    for at, (sizes, kind, name) in enumerate(rows):
        if sizes and (kind, name) in sizes.shares:
            edges = sizes.sizing.edges_um
            parts.append(np.vstack([[0, *edges], [*edges, np.nan], sizes.shares[kind, name]]))
        else:
            parts.append(np.empty((5, 0)))
        parents += [at] * (bins := parts[-1].shape[1]) + [at]
        parts.append(np.full((5, 1), np.nan))
        kinds += [2 * at] * bins + [2 * at + 1]
        sources.append(sizes.sizing.source if sizes else None)
    table, codes = table.take(from_numpy(np.array(parents, int))), np.array(kinds, int)
    low_um, high_um, *shares = np.hstack([np.empty((5, 0)), *parts])
    is_bin, names = codes % 2 == 0, [column.name for column in CONCENTRATIONS[:3]]
    whole = Bounds(*(to_floats(table[name]) for name in names))
    changed = {
        "kind": from_codes((text for _, kind, _ in rows for text in (kind + SUFFIX, kind)), codes),
        **{
            name: from_floats(np.where(is_bin & ~np.isnan(whole.value), part, own))
            for name, part, own in zip(names, Bounds(*shares).times(whole), whole, strict=True)
        },
    }
    for name, column in changed.items():
        table = table.set_column(table.schema.get_field_index(name), name, column)
    added = [
        *map(from_floats, (low_um, high_um)),
        from_numpy((low_um > 0) & (high_um > 0)),
        *map(from_floats, shares),
    ]
    first = table.schema.get_field_index("count")
    for at, (described, column) in enumerate(zip(DIAMETERS + SIZE_SHARES, added, strict=True)):
        table = table.add_column(first + at, described.name, column)
    return table.append_column("size_calibration", from_codes(sources, codes // 2))


def size_rows(table: pa.Table) -> pa.Table:
    """Only those, with plain kinds."""
    table = table.filter(pc.ends_with(table["kind"], SUFFIX))
    kinds = pc.utf8_slice_codeunits(table["kind"], 0, -len(SUFFIX))
    table = table.set_column(table.schema.get_field_index("kind"), "kind", kinds)
    return table.drop_columns([name for name in table.column_names if name in _OF_WHOLE_CLASSES])
