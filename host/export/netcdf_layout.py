"""Where each interval goes in a NetCDF file, and the dimensions and coordinates that say so.

One node is a single time series. A fleet is a collection (CF 9.3): on a grid, the orthogonal multidimensional
array; by interval, where each node has times of its own, the incomplete one.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from edge.contracts.settings import TOTAL
from edge.records.intervals import HOUR_US
from host.export import columns
from host.export.arrays import is_text, repeated, to_floats, to_integers
from host.export.files import batched
from host.export.spool import Spool
from host.store.grid import Grid, Step

TIME_UNITS = {
    "units": "seconds since 1970-01-01T00:00:00Z",
    "calendar": "standard",
    "units_metadata": "leap_seconds: none",
}
# A clock that was never set dates its records decades early, and the grid is not to fill those years.
_LONGEST_GAP_US = 366 * 24 * HOUR_US
_CELLS_PER_CHUNK = 1024
# The library spends its time by the call, so small nodes are written together.
_CELLS_PER_BLOCK = 2048
_AXES = {
    "latitude": ("latitude", {"units": "degrees_north", "axis": "Y"}),
    "longitude": ("longitude", {"units": "degrees_east", "axis": "X"}),
    "depth": ("depth_m", {"units": "m", "axis": "Z", "positive": "down"}),
    "height": ("height_m", {"units": "m", "axis": "Z", "positive": "up"}),
}


def totals_of(table: pa.Table) -> pa.Table:
    """A row for each interval."""
    return table.filter(is_text(table["kind"], TOTAL))


class Survey:
    """What the spool holds, from which the file takes its shape and its heading."""

    def __init__(self, spool: Spool) -> None:
        self.classes = tuple({name: None for one in spool.stations for name in one.classes})
        self.channels = tuple({name: None for one in spool.stations for name in one.channels})
        # By column: its values.
        self.texts: dict[str, dict[str, None]] = defaultdict(dict)
        self.has_flow = False
        # For each station, by the keys of _AXES. One that declares no position has the median of its fixes.
        self.places: list[dict[str, float]] = []
        taxa: dict[tuple[str, ...], None] = {}
        starts, ends, bins = [], [], set[int]()
        for station in spool.stations:
            fixes = []
            for table in spool.pieces(station):
                totals = totals_of(table)
                starts.append(to_integers(totals["start_utc"]))
                ends.append(int(to_integers(totals["end_utc"]).max()))
                for name in (column.name for column in columns.PROVENANCE if column.kind is str):
                    self.texts[name] |= dict.fromkeys(
                        text or "" for text in totals[name].unique().to_pylist()
                    )
                self.has_flow |= any(totals[name].null_count < len(totals) for name in _OF_A_FLOW)
                taxa |= dict.fromkeys(map(taxon_of_key, filter(None, taxon_keys(table).unique().to_pylist())))
                if "size_calibration" in spool.fields:
                    bins.update(np.unique(size_keys(table)).tolist())
                    self.texts["size_calibration"] |= dict.fromkeys(
                        totals["size_calibration"].drop_null().to_pylist()
                    )
                if "precise_latitude" in spool.fields:
                    fixes.append([to_floats(totals[f"precise_{axis}"]) for axis in ("latitude", "longitude")])
            declared = {axis: getattr(station.site, key) for axis, (key, _) in _AXES.items()}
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


# A satellite report whose metadata has not come has concentrations, but cannot say from what flow.
_OF_A_FLOW = ("flow_source", "concentration_per_ml")
_SEPARATOR = "\x1f"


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


class Block(NamedTuple):
    """Rows of the spool, and the box of the file that they alone fall in."""

    table: pa.Table
    box: tuple[slice, ...]
    # For each row, its index within the box along each dimension.
    cells: tuple[NDArray[np.int64], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(side.stop - side.start for side in self.box)


class Layout:
    def __init__(self, dataset: netCDF4.Dataset, spool: Spool, survey: Survey, grid: Grid | None) -> None:
        self._dataset, self._spool, self.grid = dataset, spool, grid
        steps = _steps(grid, survey.starts_us.tolist()) if grid else []
        self._starts_us = np.array([step.start_us for step in steps], np.int64)
        self.along = "obs" if spool.is_fleet and not grid else "time"
        times, nodes = len(steps) or max(one.intervals for one in spool.stations), len(spool.stations)
        dataset.createDimension(self.along, times if spool.is_fleet else None)
        dataset.createDimension("ends", 2)
        self.dimensions: tuple[str, ...] = (self.along,)
        self.shape: tuple[int, ...] = (times,)
        self.chunks: tuple[int, ...] = (min(times, _CELLS_PER_CHUNK),)
        if spool.is_fleet:
            self.dimensions, self.shape = ("node", *self.dimensions), (nodes, times)
            self.chunks = (min(max(_CELLS_PER_CHUNK // times, 1), nodes), *self.chunks)
        # The names of the auxiliary coordinates that every variable has.
        self.coordinates = self._define_nodes(survey) if spool.is_fleet else self._define_station(survey)
        self.coordinates += self._define_place(survey) + self._define_time(steps)

    def label(self, name: str, dimension: str, texts: Sequence[str], **attributes: str) -> str:
        if dimension not in self._dataset.dimensions:
            self._dataset.createDimension(dimension, len(texts))
        variable = self._dataset.createVariable(name, str, (dimension,))
        variable.setncatts(attributes)
        variable[:] = np.array(texts, object)
        return name

    def _define_time(self, steps: list[Step]) -> list[str]:
        grid, dataset = self.grid, self._dataset
        dimensions, chunks = (("time",), self.chunks[-1:]) if grid else (self.dimensions, self.chunks)
        fill = np.nan if self.along == "obs" else None
        time = dataset.createVariable("time", "f8", dimensions, "zlib", chunksizes=chunks, fill_value=fill)
        time.setncatts({"standard_name": "time", **TIME_UNITS, "axis": "T"})
        time.long_name = f"middle of the {grid.period if grid else 'interval'}"
        bounds = dataset.createVariable(
            "time_bounds", "f8", (*dimensions, "ends"), "zlib", chunksizes=(*chunks, 2), fill_value=fill
        )
        if self.along == "obs":
            # Checkers take the bounds of a coordinate with two dimensions for polygons.
            bounds.setncatts({"long_name": "start and end of the interval", **TIME_UNITS})
        else:
            time.bounds = "time_bounds"
        if not grid:
            return ["time"] * self._spool.is_fleet
        self.write_times((slice(len(steps)),), np.divide(steps, 1e6))
        if grid.period != "day":
            return []
        dates = [grid.date_at(step.start_us).isoformat() for step in steps]
        return [self.label("date", "time", dates, long_name=f"date in the time zone {grid.zone}")]

    def write_times(self, box: tuple[slice, ...], bounds_s: NDArray[np.float64]) -> None:
        self._dataset["time_bounds"][box], self._dataset["time"][box] = bounds_s, bounds_s.mean(axis=-1)

    def _define_station(self, survey: Survey) -> list[str]:
        (own,) = self._spool.stations
        station = self._dataset.createVariable("station", str)
        station[...] = own.site.name or own.uuid or own.name
        station.long_name = "name of the site, or else the node's UUID or name"
        if survey.along("latitude"):
            station.cf_role = "timeseries_id"
        return ["station"]

    def _define_nodes(self, survey: Survey) -> list[str]:
        stations = self._spool.stations
        role = {"cf_role": "timeseries_id"} if survey.along("latitude") else {}
        self.label("node_name", "node", [one.name for one in stations], long_name="name of the node", **role)
        self.label(
            "site_name", "node", [one.site.name or "" for one in stations], long_name="name of the site"
        )
        self.label("node_uuid", "node", [one.uuid or "" for one in stations], long_name="UUID of the node")
        return ["node_name"]

    def _define_place(self, survey: Survey) -> list[str]:
        known = [axis for axis in _AXES if survey.along(axis)]
        for axis in known:
            values = [place.get(axis, np.nan) for place in survey.places]
            fill = np.nan if np.isnan(values).any() else None
            variable = self._dataset.createVariable(
                axis, "f8", ("node",) * self._spool.is_fleet, fill_value=fill
            )
            attributes: dict[str, Any] = {"standard_name": axis, "long_name": axis, **_AXES[axis][1]}
            # A variable may have only one vertical axis.
            if axis == "height" and "depth" in known:
                del attributes["axis"]
            variable.setncatts(attributes)
            variable[...] = values if self._spool.is_fleet else values[0]
        return known

    def blocks(self) -> Iterator[Block]:
        """Several whole nodes at a time if they are small, or else a piece of one."""
        together = _CELLS_PER_BLOCK // self.shape[-1]
        for nodes in batched(range(len(self._spool.stations)), together or 1):
            pieces = (piece for node in nodes for piece in self._placed(node))
            for some in [list(pieces)] if together else batched(pieces, 1):
                tables, places = zip(*some, strict=True)
                indices = np.hstack(places)[-len(self.shape) :]
                box = tuple(slice(int(each.min()), int(each.max()) + 1) for each in indices)
                cells = tuple(each - each.min() for each in indices)
                yield Block(pa.concat_tables(tables).combine_chunks(), box, cells)

    def _placed(self, node: int) -> Iterator[tuple[pa.Table, NDArray[np.int64]]]:
        """Each piece, with the node and the place in time of each of its rows."""
        before = 0
        for table in self._spool.pieces(self._spool.stations[node]):
            if self.grid:
                times = np.searchsorted(self._starts_us, to_integers(table["start_utc"]))
            else:
                # The total is the last of an interval's rows.
                is_last = to_integers(is_text(table["kind"], TOTAL))
                times, before = before + is_last.cumsum() - is_last, before + int(is_last.sum())
            yield table, np.array([np.full(len(times), node), times])

    def sort_by_time(self) -> None:
        """CF wants each series' time to rise. It does not after a clock was set back, or between replays."""
        for node in () if self.grid else np.ndindex(self.shape[:-1]):
            order = np.argsort(
                np.ma.filled(self._dataset["time"][(*node, slice(None))], np.inf), kind="stable"
            )
            if (np.diff(order) == 1).all():
                continue
            for variable in self._dataset.variables.values():
                if self.along in variable.dimensions:
                    variable.set_auto_mask(False)
                    for row in np.ndindex(variable.shape[: variable.dimensions.index(self.dimensions[0])]):
                        series = (*row, *node, slice(None))
                        variable[series] = variable[series][order]


def _steps(grid: Grid, starts_us: list[int]) -> list[Step]:
    """Those that begin at these times, and the empty ones between."""
    steps: list[Step] = []
    for start_us in starts_us:
        while steps and 0 < start_us - steps[-1].end_us <= _LONGEST_GAP_US:
            steps.append(grid.step_at(steps[-1].end_us))
        steps.append(grid.step_at(start_us))
    return steps
