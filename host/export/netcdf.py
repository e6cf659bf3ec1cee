"""A spool of intervals as CF 1.11 time series with ACDD 1.3 attributes: the table, pivoted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from edge import __version__
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.intervals import Qartod, QcFlag
from edge.contracts.settings import TOTAL
from edge.records.clock import utc_from_microseconds
from host.export import columns
from host.export.arrays import is_text, places_in, to_floats, to_integers
from host.export.columns import ExportColumn
from host.export.interval_tables import UNKNOWN, per_volume
from host.export.netcdf_layout import TIME_UNITS, Block, Layout
from host.export.size_tables import SUFFIX
from host.export.spool import Spool
from host.export.survey import Survey, key_of_taxon, size_edges_um, size_keys, taxon_keys
from host.store.filters import iso
from host.store.grid import Grid

_TYPES = {int: "i4", float: "f4", bool: "i1"}
_FILL = {"i4": -1, "f4": np.nan, "f8": np.nan}
_QUALITY = [*(f"qc_{test}" for test in columns.QARTOD_TESTS), "status_flag"]
_IN_SEA_WATER = "number_concentration_of_biological_taxon_in_sea_water"
_IN_AIR = "number_concentration_of_ambient_aerosol_particles_in_air"
_ATTRIBUTION = ("institution", "project", "creator_name", "creator_email", "creator_url", "license")
_YES_NO: dict[str, Any] = {"flag_values": np.array([0, 1], "i1"), "flag_meanings": "no yes"}
_RESOLUTIONS = {"hour": "PT1H", "day": "P1D"}

# A value for each row of a table.
_Reader = Callable[[pa.Table], NDArray[Any]]


@dataclass(frozen=True)
class _Group:
    """Variables that share a prefix: of each class, each taxon, unknown particles, or all."""

    prefix: str
    subject: str
    # A row's place along the dimensions, flattened; or 0. It is -1 if the row is of another group.
    places: _Reader
    dimension: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    standard_name: str | None = None


def _of_kind(kind: str) -> _Reader:
    return lambda table: to_integers(is_text(table["kind"], kind)) - 1


# What concerns the whole interval is taken from its total's row.
_INTERVAL = _Group("", "", _of_kind(TOTAL))


class _Variable(NamedTuple):
    variable: "netCDF4.Variable[Any]"
    group: _Group
    read: _Reader
    # Of a cell with no interval.
    blank: float | bytes


def write_netcdf(spool: Spool, grid: Grid | None, volume: str, path: Path) -> bool:
    """Returns whether every node has a position."""
    if not spool.stations:
        raise PolarpulseError(spool.why_empty)
    survey = Survey(spool)
    try:
        with replacing(path) as scratch, netCDF4.Dataset(scratch, "w") as dataset:
            layout = Layout(dataset, spool, survey, grid)
            writer = _Writer(dataset, layout, spool, survey, volume)
            dataset.setncatts(_global_attributes(spool, survey, grid))
            for block in layout.blocks():
                writer.write(block._replace(table=per_volume(block.table, volume)))
            layout.sort_by_time()
    except RuntimeError as error:
        raise PolarpulseError(f"{path}: could not be written ({error}); check the free space") from None
    return len(survey.along("latitude")) == len(spool.stations)


class _Writer:
    def __init__(
        self, dataset: netCDF4.Dataset, layout: Layout, spool: Spool, survey: Survey, volume: str
    ) -> None:
        self._dataset, self._layout, self._survey, self._volume = dataset, layout, survey, volume
        self._fields = spool.fields
        self._variables: list[_Variable] = []
        for group in self._groups():
            self._define_group(group)
            if len(survey.size_keys) and group.prefix != "taxon":
                self._define_sizes(group)
        self._define_quality()
        for column in columns.CONDITIONS + columns.PROVENANCE + columns.READINGS:
            if column.name in spool.fields:
                self._define_column(column)
        if layout.grid:
            self._define_coverage()
        if survey.channels:
            self._define_levels()

    def _groups(self) -> Iterable[_Group]:
        survey, classes = self._survey, self._survey.classes
        if classes:
            label = self._layout.label("class_name", "particle_class", classes, long_name="name of the class")

            def places(table: pa.Table) -> NDArray[np.int64]:
                return np.where(_of_kind("class")(table), -1, places_in(table["class"], classes))

            yield _Group("class", "each class", places, ("particle_class",), (label,))
            if survey.taxa:
                # The standard name says sea water, which only a depth or a marine register vouches for.
                has_depths = len(survey.along("depth")) == len(survey.places)
                is_marine = has_depths or all(lsid for *_, lsid in survey.taxa)
                yield self._taxon_group(_IN_SEA_WATER if is_marine and not any(survey.in_air) else None)
            yield _Group(UNKNOWN, "particles of no known class", _of_kind(UNKNOWN))
        yield _Group(TOTAL, "all particles", _of_kind(TOTAL), standard_name=_IN_AIR * all(survey.in_air))

    def _taxon_group(self, standard_name: str | None) -> _Group:
        label, keys = self._layout.label, [*map(key_of_taxon, self._survey.taxa)]
        classes, names, lsids = zip(*self._survey.taxa, strict=True)
        labels = (
            label("taxon_name", "taxon", names, long_name="taxon", standard_name="biological_taxon_name"),
            label("taxon_lsid", "taxon", lsids, long_name="LSID", standard_name="biological_taxon_lsid"),
            label("taxon_class", "taxon", classes, long_name="class of the taxon"),
        )
        return _Group(
            "taxon",
            "each taxon",
            lambda table: places_in(taxon_keys(table), keys),
            ("taxon",),
            labels,
            standard_name,
        )

    def _define_group(self, group: _Group) -> None:
        families = [columns.RATES]
        families += [columns.SHARES] * (group.prefix != TOTAL) + [
            columns.CONCENTRATIONS
        ] * self._survey.has_flow
        if group.dimension:
            families += [family for _, family in columns.BIOMASS.values() if family[0].name in self._fields]
        count = f"{group.prefix}_{columns.COUNT.name}"
        self._define_quantity(group, columns.COUNT, cell_methods="time: sum")
        if self._layout.grid and group.prefix != TOTAL:
            self._define(
                f"{group.prefix}_live_s",
                "f4",
                lambda table: np.fmin(*(_numbers(name)(table) for name in ("known_s", "live_s"))),
                group,
                long_name=f"{group.subject}: live time under a model that gives the figures",
                units="s",
            )
        for main, *others in families:
            self._define_family(group, main, others, count)

    def _define_sizes(self, whole: _Group) -> None:
        keys, kind = self._survey.size_keys, whole.prefix + SUFFIX
        edges = [column.name for column in columns.DIAMETERS]
        if "size_bin" not in self._dataset.dimensions:
            self._dataset.createDimension("size_bin", len(keys))
            low, high = size_edges_um(keys)
            for column, values in zip(columns.DIAMETERS, (low, high, (low > 0) & (high > 0)), strict=True):
                fill = np.nan if column.units else None
                variable = self._dataset.createVariable(
                    column.name, _TYPES[column.kind], "size_bin", fill_value=fill
                )
                variable.setncatts(
                    {"long_name": column.description} | ({"units": column.units} if fill else _YES_NO)
                )
                variable[:] = values

        def places(table: pa.Table) -> NDArray[np.int64]:
            own = places_in(table["class"], self._survey.classes) if whole.dimension else 0
            return np.where(
                _of_kind(kind)(table), -1, own * len(keys) + np.searchsorted(keys, size_keys(table))
            )

        dimensions, labels = (*whole.dimension, "size_bin"), (*whole.labels, *edges)
        group = _Group(kind, f"{whole.subject}, by optical diameter", places, dimensions, labels)
        for main, *limits in [columns.SIZE_SHARES] + [columns.CONCENTRATIONS[:3]] * self._survey.has_flow:
            self._define_family(group, main, limits)

    def _define_family(
        self, group: _Group, main: ExportColumn, others: list[ExportColumn], *more: str
    ) -> None:
        limits = (f"{group.prefix}_{other.per(self._volume).name}" for other in others)
        ancillary = " ".join([*limits, *more, "lower_bound", *_QUALITY])
        self._define_quantity(group, main, cell_methods="time: mean", ancillary_variables=ancillary)
        for other in others:
            self._define_quantity(group, other, coverage_content_type="qualityInformation")

    def _define_quantity(self, group: _Group, column: ExportColumn, **attributes: Any) -> None:
        modifier = {"concentration_per_ml": "", "detection_limit_per_ml": " detection_minimum"}
        if group.standard_name and column.name in modifier:
            attributes["standard_name"] = group.standard_name + modifier[column.name]
        column = column.per(self._volume)
        attributes = {
            "long_name": f"{group.subject}: {column.description}",
            "units": column.units,
            "coverage_content_type": "physicalMeasurement",
        } | attributes
        name = f"{group.prefix}_{column.name}"
        self._define(name, _TYPES[column.kind], _numbers(column.name), group, **attributes)

    def _define_quality(self) -> None:
        for test in columns.QARTOD_TESTS:
            self._define(
                f"qc_{test}",
                "i1",
                _numbers(f"qc_{test}"),
                blank=Qartod.MISSING,
                standard_name=f"{test}{'' if test == 'aggregate' else '_test'}_quality_flag",
                long_name=f"QARTOD {test.replace('_', ' ')} flag",
                flag_values=np.array(list(Qartod), "i1"),
                flag_meanings=" ".join(Qartod.__members__).lower(),
                coverage_content_type="qualityInformation",
            )
        self._define(
            "status_flag",
            "i4",
            _decoded("warnings", lambda text: sum(QcFlag[name.upper()] for name in text.split("|") if name)),
            blank=0,
            standard_name="status_flag",
            long_name="the instrument's warnings",
            flag_masks=np.array(list(QcFlag), "i4"),
            flag_meanings=" ".join(QcFlag.__members__).lower(),
            coverage_content_type="qualityInformation",
        )

    def _define_column(self, column: ExportColumn) -> None:
        if column.kind is str:
            self._define_text(column)
            return
        attributes: dict[str, Any] = {"long_name": column.description, "units": column.units}
        if column.kind is bool:
            attributes |= _YES_NO | {"blank": 0}
        if column.standard_name:
            attributes |= {"standard_name": column.standard_name, "cell_methods": "time: mean"}
            attributes["coverage_content_type"] = "physicalMeasurement"
        if column.units == "degree_C":
            attributes["units_metadata"] = "temperature: on_scale"
        kind = "f8" if column.standard_name in ("latitude", "longitude") else _TYPES[column.kind]
        self._define(column.name, kind, _numbers(column.name), **attributes)

    def _define_text(self, column: ExportColumn) -> None:
        """Characters compress and strings do not."""
        layout, dimension = self._layout, f"{column.name}_length"
        length = max(1, *(len(text.encode()) for text in self._survey.texts[column.name]))
        self._dataset.createDimension(dimension, length)
        variable = self._dataset.createVariable(
            column.name, "S1", (*layout.dimensions, dimension), "zlib", chunksizes=(*layout.chunks, length)
        )
        variable.setncatts({"long_name": column.description, "_Encoding": "utf-8"})
        variable.set_auto_chartostring(False)
        self._variables.append(_Variable(variable, _INTERVAL, _decoded(column.name, str.encode), b""))

    def _define_coverage(self) -> None:
        for name, which in (("first_utc", "start of the first"), ("last_utc", "end of the last")):
            self._define(
                name,
                "f8",
                lambda table, name=name: to_integers(table[name]) / 1e6,  # type: ignore[misc]
                long_name=f"{which} interval that the figures rest on",
                **TIME_UNITS,  # type: ignore[arg-type]
            )
        self._define(
            "setups",
            "i4",
            lambda table: np.fmax(_numbers("setups")(table), 1),
            blank=0,
            long_name="set-ups, such as models, whose figures are averaged over live time",
            units="1",
        )

    def _define_levels(self) -> None:
        channels = self._survey.channels
        label = self._layout.label("channel_name", "channel", channels, long_name="name of the channel")
        for name, (_, description) in columns.LEVELS.items():
            self._define(
                name,
                "f4",
                lambda table, name=name: np.array([_numbers(f"{name}_{each}")(table) for each in channels]),  # type: ignore[misc]
                _Group("", "", _INTERVAL.places, ("channel",), (label,)),
                long_name=description,
                # An instrument's unit is free text, which UDUNITS may not know, and it can change by run.
                comment="In the unit that the variable 'unit' names.",
            )

    def _define(
        self,
        name: str,
        kind: str,
        read: _Reader,
        group: _Group = _INTERVAL,
        blank: int | None = None,
        **attributes: Any,
    ) -> None:
        """One with a `blank` has no fill value, so that readers keep it an integer."""
        layout = self._layout
        chunks = (*(len(self._dataset.dimensions[each]) for each in group.dimension), *layout.chunks)
        variable = self._dataset.createVariable(
            name,
            kind,
            (*group.dimension, *layout.dimensions),
            compression="zlib",
            complevel=1,
            chunksizes=chunks,
            fill_value=_FILL[kind] if blank is None else None,
            # The library would keep megabytes of every variable.
            chunk_cache=8 * int(np.prod(chunks)),
        )
        attributes = {"coverage_content_type": "auxiliaryInformation"} | attributes
        variable.setncatts({key: value for key, value in attributes.items() if value is not None})
        variable.coordinates = " ".join([*group.labels, *layout.coordinates])
        if blank is not None and (layout.grid or len(layout.shape) > 1):
            variable[tuple(map(slice, layout.shape))] = np.broadcast_to(np.array(blank, kind), layout.shape)
        self._variables.append(_Variable(variable, group, read, _FILL[kind] if blank is None else blank))

    def write(self, block: Block) -> None:
        table = block.table
        places = {read: read(table) for read in {one.group.places for one in self._variables}}
        if not self._layout.grid:
            bounds_s = np.full((*block.shape, 2), np.nan)
            ends_us = [to_integers(table[name]) for name in ("start_utc", "end_utc")]
            bounds_s[block.cells] = np.column_stack(ends_us) / 1e6
            self._layout.write_times(block.box, bounds_s)
        for variable, group, read, blank in self._variables:
            rows = np.flatnonzero(places[group.places] >= 0)
            values, cells = read(table)[..., rows], tuple(each[rows] for each in block.cells)
            if isinstance(blank, bytes):
                texts = np.zeros(block.shape, f"S{variable.shape[-1]}")
                texts[cells] = values
                variable[block.box] = texts[..., None].view("S1")
                continue
            slab = np.full((*variable.shape[: len(group.dimension)], *block.shape), blank, variable.dtype)
            # A reader gives either a row's one value, or its values all along the dimension.
            index: Any = (places[group.places][rows] if group.dimension and values.ndim == 1 else ..., *cells)
            slab.reshape(-1, *block.shape)[index] = np.where(np.isnan(values), blank, values)
            variable[(..., *block.box)] = slab


def _numbers(name: str) -> _Reader:
    return lambda table: to_floats(table[name]) if name in table.schema.names else np.full(len(table), np.nan)


def _decoded(name: str, decode: Callable[[str], object]) -> _Reader:
    def read(table: pa.Table) -> NDArray[Any]:
        texts = table[name].unique().to_pylist()
        return np.asarray(np.array([decode(text or "") for text in texts])[places_in(table[name], texts)])

    return read


def _global_attributes(spool: Spool, survey: Survey, grid: Grid | None) -> dict[str, Any]:
    """Whatever nobody declared is left out."""
    origin, software = ", ".join(sorted(survey.texts["origin"])), f"polarpulse {__version__}"
    quantity, now = "concentrations" if survey.has_flow else "rates", iso(datetime.now(timezone.utc))
    stations, models = spool.stations, dict.fromkeys(filter(None, survey.texts["model_id"]))
    where = f"{len(stations)} nodes" if spool.is_fleet else stations[0].site.name
    attributes = {
        "Conventions": "CF-1.11, ACDD-1.3",
        "title": f"Particle {quantity}{f' at {where}' if where else ''} (origin: {origin})",
        "summary": (
            f"Particle {quantity} for each {grid.period if grid else 'reporting interval'}, from pulses of "
            "scattered light, with 95% limits, raw counts and QARTOD flags. Where a model labelled the "
            f"pulses, they are also given by class. Origin of the signal: {origin}."
            + ("" if survey.has_flow else " No flow is known, so there are no concentrations.")
        ),
        "keywords": _listed(
            [f"particle {quantity}", "light scattering", *(name for _, name, _ in survey.taxa)]
        ),
        "comment": (
            "A class has no value where the model in use did not know it. Values that failed a test stay in "
            "the file: select on qc_aggregate. Where lower_bound is set there is no upper limit. The taxon_ "
            "variables repeat those class_ variables whose class is a named taxon."
        ),
        "source": f"{software}, single-particle light scattering (origin: {origin})",
        "history": f"{now} written by {software}",
        "date_created": now,
        "processing_level": "Corrected for lost time and coincidence; automatic quality tests only",
        "standard_name_vocabulary": "CF Standard Name Table v93",
        "instrument": survey.listed("instrument"),
        "data_origin": origin,
        "node_uuid": None if spool.is_fleet else stations[0].uuid,
        "unreadable_nodes": _listed(spool.unreadable),
        "model_ids": _listed(name for text in models for name in text.split("|")) or "none",
        "calibration_ids": survey.listed("calibration_id"),
        "size_calibrations": "; ".join(survey.texts["size_calibration"]),
        "time_coverage_start": iso(utc_from_microseconds(survey.first_us)),
        "time_coverage_end": iso(utc_from_microseconds(survey.last_us)),
        "time_coverage_duration": f"PT{(survey.last_us - survey.first_us) / 1e6:.0f}S",
        "time_coverage_resolution": grid and _RESOLUTIONS[grid.period],
        "time_zone_of_days": str(grid.zone) if grid and grid.period == "day" else None,
        **{key: _listed(getattr(one.site, key) for one in stations) for key in _ATTRIBUTION},
        **_geospatial_attributes(survey, "node_name" if spool.is_fleet else "station"),
    }
    return {key: value for key, value in attributes.items() if value not in (None, "")}


def _listed(texts: Iterable[str | None]) -> str:
    return ", ".join(dict.fromkeys(filter(None, texts)))


def _geospatial_attributes(survey: Survey, identifier: str) -> dict[str, Any]:
    place: dict[str, Any] = {}
    latitudes, longitudes, depths, heights = map(survey.along, ("latitude", "longitude", "depth", "height"))
    extents: dict[str, tuple[Sequence[float], str]] = {
        "lat": (latitudes, "degrees_north"),
        "lon": (longitudes, "degrees_east"),
        "vertical": (depths or heights, "m"),
    }
    for axis, (values, units) in extents.items():
        if values:
            extent = {"min": min(values), "max": max(values), "units": units}
            place |= {f"geospatial_{axis}_{key}": value for key, value in extent.items()}
    if depths or heights:
        place["geospatial_vertical_positive"] = "down" if depths else "up"
    # CF's time series is of a place, so a file with no position claims no feature type.
    if latitudes:
        points = [f"({north} {east})" for north, east in zip(latitudes, longitudes, strict=True)]
        place |= {
            "featureType": "timeSeries",
            "cdm_data_type": "TimeSeries",
            "cdm_timeseries_variables": f"{identifier}, latitude, longitude",
            "geospatial_bounds": f"MULTIPOINT ({', '.join(points)})" if points[1:] else f"POINT {points[0]}",
            "geospatial_bounds_crs": "EPSG:4326",
        }
    return place
