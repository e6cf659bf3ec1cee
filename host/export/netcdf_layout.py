"""Where each interval goes in a NetCDF file, and the dimensions and coordinates that say so.

One node is a single time series. A fleet is a collection (CF 9.3): on a grid, the orthogonal multidimensional
array; by interval, where each node has times of its own, the incomplete one.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from edge.contracts.settings import TOTAL
from edge.records.intervals import HOUR_US
from host.export.arrays import is_text, to_integers
from host.export.files import batched
from host.export.spool import Spool
from host.export.survey import Survey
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
    "latitude": {"units": "degrees_north", "axis": "Y"},
    "longitude": {"units": "degrees_east", "axis": "X"},
    "depth": {"units": "m", "axis": "Z", "positive": "down"},
    "height": {"units": "m", "axis": "Z", "positive": "up"},
}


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
            attributes: dict[str, Any] = {"standard_name": axis, "long_name": axis, **_AXES[axis]}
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
