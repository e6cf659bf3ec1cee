"""What a spool holds, from which a file or a page takes its shape and its heading."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from edge.contracts.settings import TOTAL
from host.export import columns
from host.export.arrays import is_text, repeated, to_floats, to_integers
from host.export.spool import Spool

# By CF's name: the key of `[site]`.
_PLACE = {"latitude": "latitude", "longitude": "longitude", "depth": "depth_m", "height": "height_m"}
# A satellite report whose metadata has not come has concentrations, but cannot say from what flow.
_OF_A_FLOW = ("flow_source", "concentration_per_ml")
_SEPARATOR = "\x1f"


def totals_of(table: pa.Table) -> pa.Table:
    """A row for each interval."""
    return table.filter(is_text(table["kind"], TOTAL))


class Survey:
    def __init__(self, spool: Spool) -> None:
        self.classes = tuple({name: None for one in spool.stations for name in one.classes})
        self.channels = tuple({name: None for one in spool.stations for name in one.channels})
        # By column: its values.
        self.texts: dict[str, dict[str, None]] = defaultdict(dict)
        self.has_flow = False
        # For each station, by the keys of _PLACE. One that declares no position has the median of its fixes.
        self.places: list[dict[str, float]] = []
        # Also for each station.
        self.in_air: list[bool] = []
        taxa: dict[tuple[str, ...], None] = {}
        starts, ends, bins = [], [], set[int]()
        for station in spool.stations:
            fixes, instruments = [], set[str]()
            for table in spool.pieces(station):
                totals = totals_of(table)
                starts.append(to_integers(totals["start_utc"]))
                ends.append(int(to_integers(totals["end_utc"]).max()))
                for name in (column.name for column in columns.PROVENANCE if column.kind is str):
                    self.texts[name] |= dict.fromkeys(
                        text or "" for text in totals[name].unique().to_pylist()
                    )
                instruments.update(totals["instrument"].drop_null().unique().to_pylist())
                self.has_flow |= any(totals[name].null_count < len(totals) for name in _OF_A_FLOW)
                taxa |= dict.fromkeys(map(taxon_of_key, filter(None, taxon_keys(table).unique().to_pylist())))
                if "size_calibration" in spool.fields:
                    bins.update(np.unique(size_keys(table)).tolist())
                    self.texts["size_calibration"] |= dict.fromkeys(
                        totals["size_calibration"].drop_null().to_pylist()
                    )
                if "precise_latitude" in spool.fields:
                    fixes.append([to_floats(totals[f"precise_{axis}"]) for axis in ("latitude", "longitude")])
            self.in_air.append(station.site.is_in_air("|".join(instruments)))
            declared = {axis: getattr(station.site, key) for axis, key in _PLACE.items()}
            self.places.append(
                _central(fixes) | {axis: at for axis, at in declared.items() if at is not None}
            )
        self.size_keys = np.array(sorted(bins - {0}), np.int64)
        self.starts_us = np.unique(np.concatenate(starts))
        self.first_us, self.last_us = int(self.starts_us[0]), max(ends)
        # Class, name and LSID. A class appears twice if two models take it for different taxa.
        self.taxa = sorted(taxa, key=lambda taxon: self.classes.index(taxon[0]))

    def along(self, axis: str) -> list[float]:
        return [place[axis] for place in self.places if axis in place]

    def listed(self, column: str) -> str:
        names = (name or "none" for text in self.texts[column] for name in text.split("|"))
        return ", ".join(dict.fromkeys(names))


def taxon_keys(table: pa.Table) -> pa.ChunkedArray:
    """For each row, its class, taxon and LSID as one text; null if it has no taxon."""
    lsid, separator = table["taxon_lsid"].fill_null(repeated("", 1)[0]), repeated(_SEPARATOR, 1)[0]
    return pc.binary_join_element_wise(table["class"], table["taxon"], lsid, separator)


def taxon_of_key(key: str) -> tuple[str, ...]:
    return tuple(key.rsplit(_SEPARATOR, 2))


def key_of_taxon(taxon: Sequence[str]) -> str:
    return _SEPARATOR.join(taxon)


def size_keys(table: pa.Table) -> NDArray[np.int64]:
    """For each row, its bin's edges in nanometres as one number, which sorts by size. 0 if it is no bin."""
    low, high = (np.nan_to_num(1000 * to_floats(table[one.name])).round() for one in columns.DIAMETERS[:2])
    return np.asarray(low.astype(np.int64) << 32 | high.astype(np.int64))


def size_edges_um(keys: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    low, high = np.divmod(keys, 1 << 32)
    return low / 1000, np.where(high, high / 1000, np.nan)


def _central(fixes: list[list[NDArray[np.float64]]]) -> dict[str, float]:
    """The fix of median latitude. A mean would fail at the date line."""
    latitude, longitude = np.hstack(fixes) if fixes else np.empty((2, 0))
    if not (known := np.count_nonzero(~np.isnan(latitude))):
        return {}
    at = np.argsort(latitude)[known // 2]
    return {"latitude": float(latitude[at]), "longitude": float(longitude[at])}
