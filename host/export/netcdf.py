"""A node's intervals as a CF 1.11 time series with ACDD 1.3 attributes, written a batch at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from edge import __version__
from edge.console import note, progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.intervals import Abundance, Interval, Period, Qartod, QcFlag
from edge.contracts.settings import Site
from edge.contracts.taxa import Taxon
from host.export import columns
from host.export.columns import ExportColumn
from host.export.interval_tables import INTERVALS_PER_BATCH, interval_batches
from host.store.filters import iso
from host.store.intervals import DatasetInfo, flags_of, has_flow

_TIMES_PER_CHUNK = 4 * INTERVALS_PER_BATCH
_TYPES = {int: "i4", float: "f4", bool: "i1"}
_FILL = {"i4": -1, "f4": np.nan}
_QUALITY = [*(f"qc_{test}" for test in columns.QARTOD_TESTS), "status_flag"]
_IN_SEA_WATER = "number_concentration_of_biological_taxon_in_sea_water"
_IN_AIR = "number_concentration_of_ambient_aerosol_particles_in_air"

# For one interval: a value, or a list with one for each place along the variable's first dimension.
_Getter = Callable[[Interval], Any]
_ATTRIBUTION = {"institution", "project", "creator_name", "creator_email", "creator_url", "license"}
_RESOLUTIONS = {"hour": "PT1H", "day": "P1D"}


@dataclass(frozen=True)
class _Group:
    """Variables that share a prefix: of each class, each taxon, unknown particles, or all."""

    prefix: str
    subject: str
    dimension: tuple[str, ...]
    labels: tuple[str, ...]
    abundances: Callable[[Interval], Sequence[Abundance | None]]
    standard_name: str | None = None


def write_netcdf(info: DatasetInfo, period: Period | None, site: Site, path: Path) -> int:
    """Returns the number of times in the file."""
    info.require_intervals()
    segmented = [str(run.id) for run in info.runs.values() if run.segmented]
    if not any(one.duration_s for one in info.setups):
        raise PolarpulseError(
            f"{info.records.node}: has only segmented pulses here, which span no time; "
            "take their counts and shares as a table"
        )
    if segmented:
        note(f"Left out, as segmented pulses span no time: run {', '.join(segmented)}.")
    try:
        with replacing(path) as scratch, netCDF4.Dataset(scratch, "w") as dataset:
            series = _SeriesWriter(dataset, info, site)
            dataset.setncatts(_global_attributes(info, period, site, series.has_flow))
            with progress("Estimating intervals", None if period else info.count) as advance:
                for batch in interval_batches(info, period):
                    if timed := [one for one in batch if one.duration_s]:
                        series.append(timed)
                    advance(len(batch))
            series.sort_by_time()
            return len(dataset["time"])
    except RuntimeError as error:
        raise PolarpulseError(f"{path}: could not be written ({error}); check the free space") from None


class _SeriesWriter:
    def __init__(self, dataset: netCDF4.Dataset, info: DatasetInfo, site: Site) -> None:
        self._dataset, self._info = dataset, info
        self._readers: dict[str, _Getter] = {}
        self.has_flow = any(has_flow(one) for one in info.setups if one.duration_s)
        self._define_time()
        self._place = self._define_place(site)
        for group in self._groups(site):
            self._define_group(group)
        self._define_quality()
        for column in columns.CONDITIONS + columns.PROVENANCE:
            self._define_column(column)
        if info.channels:
            self._define_levels()

    def _define_time(self) -> None:
        self._dataset.createDimension("time", None)
        self._dataset.createDimension("ends", 2)
        self._dataset.createVariable("time", "f8", ("time",), chunksizes=(_TIMES_PER_CHUNK,)).setncatts(
            {
                "standard_name": "time",
                "long_name": "middle of the interval",
                "units": "seconds since 1970-01-01T00:00:00Z",
                "calendar": "standard",
                "units_metadata": "leap_seconds: none",
                "axis": "T",
                "bounds": "time_bounds",
            }
        )
        self._dataset.createVariable("time_bounds", "f8", ("time", "ends"), chunksizes=(_TIMES_PER_CHUNK, 2))
        self._readers["time"] = lambda one: (one.start_utc.timestamp() + one.end_utc.timestamp()) / 2
        self._readers["time_bounds"] = lambda one: [one.start_utc.timestamp(), one.end_utc.timestamp()]

    def _define_place(self, site: Site) -> list[str]:
        station = self._dataset.createVariable("station", str)
        station[...] = site.name or self._info.uuid or self._info.records.node.resolve().name
        station.long_name = "name of the site, or else the node's UUID or name"
        if site.latitude is not None:
            station.cf_role = "timeseries_id"
        axes = {
            "latitude": (site.latitude, {"units": "degrees_north", "axis": "Y"}),
            "longitude": (site.longitude, {"units": "degrees_east", "axis": "X"}),
            "depth": (site.depth_m, {"units": "m", "axis": "Z", "positive": "down"}),
            "height": (site.height_m, {"units": "m", "axis": "Z", "positive": "up"}),
        }
        known = {name: axis for name, axis in axes.items() if axis[0] is not None}
        for name, (value, attributes) in known.items():
            variable = self._dataset.createVariable(name, "f8")
            variable.setncatts({"standard_name": name, "long_name": name, **attributes})
            variable.assignValue(value)
        return ["station", *known]

    def _label(self, name: str, dimension: str, texts: Sequence[str], **attributes: str) -> str:
        if dimension not in self._dataset.dimensions:
            self._dataset.createDimension(dimension, len(texts))
        variable = self._dataset.createVariable(name, str, (dimension,))
        variable.setncatts(attributes)
        variable[:] = np.array(texts, object)
        return name

    def _groups(self, site: Site) -> Iterable[_Group]:
        classes, in_air = self._info.classes, site.height_m is not None
        if classes:
            label = self._label("class_name", "particle_class", classes, long_name="name of the class")
            yield _Group(
                "class",
                "each class",
                ("particle_class",),
                (label,),
                lambda one: [*map(one.classes.get, classes)],
            )
            if taxa := self._info.taxa():
                # The standard name says sea water, which only a depth or a marine register vouches for.
                is_marine = site.depth_m is not None or all(taxon.aphia_id for _, taxon in taxa)
                yield self._taxon_group(taxa, _IN_SEA_WATER if is_marine and not in_air else None)
            yield _Group("unknown", "particles of no known class", (), (), lambda one: [one.unknown])
        yield _Group("total", "all particles", (), (), lambda one: [one.total], _IN_AIR if in_air else None)

    def _taxon_group(self, taxa: list[tuple[str, Taxon]], standard_name: str | None) -> _Group:
        def abundances(one: Interval) -> list[Abundance | None]:
            return [
                one.classes.get(name) if self._info.taxon(one.model_id, name) == taxon else None
                for name, taxon in taxa
            ]

        names, lsids = [taxon.name for _, taxon in taxa], [taxon.lsid or "" for _, taxon in taxa]
        labels = (
            self._label(
                "taxon_name", "taxon", names, long_name="taxon", standard_name="biological_taxon_name"
            ),
            self._label(
                "taxon_lsid", "taxon", lsids, long_name="LSID", standard_name="biological_taxon_lsid"
            ),
            self._label("taxon_class", "taxon", [name for name, _ in taxa], long_name="class of the taxon"),
        )
        return _Group("taxon", "each taxon", ("taxon",), labels, abundances, standard_name)

    def _define_group(self, group: _Group) -> None:
        families = [columns.RATES]
        families += [columns.SHARES] * (group.prefix != "total") + [columns.CONCENTRATIONS] * self.has_flow
        count = f"{group.prefix}_{columns.COUNT.name}"
        self._define_quantity(group, columns.COUNT, cell_methods="time: sum")
        for main, *others in families:
            limits = (f"{group.prefix}_{other.name}" for other in others)
            ancillary = " ".join([*limits, count, "lower_bound", *_QUALITY])
            self._define_quantity(group, main, cell_methods="time: mean", ancillary_variables=ancillary)
            for other in others:
                self._define_quantity(group, other, coverage_content_type="qualityInformation")

    def _define_quantity(self, group: _Group, column: ExportColumn, **attributes: Any) -> None:
        def read(one: Interval) -> Any:
            values = [abundance and column.read(abundance) for abundance in group.abundances(one)]
            return values if group.dimension else values[0]

        modifier = {"concentration_per_ml": "", "detection_limit_per_ml": " detection_minimum"}
        if group.standard_name and column.name in modifier:
            attributes["standard_name"] = group.standard_name + modifier[column.name]
        attributes = {
            "long_name": f"{group.subject}: {column.description}",
            "units": column.units,
            "coverage_content_type": "physicalMeasurement",
        } | attributes
        name = f"{group.prefix}_{column.name}"
        self._define(name, _TYPES[column.kind], read, group.dimension, group.labels, **attributes)

    def _define_quality(self) -> None:
        for test in columns.QARTOD_TESTS:
            self._define(
                f"qc_{test}",
                "i1",
                lambda one, test=test: int(one.flags[test]),  # type: ignore[misc]
                standard_name=f"{test}{'' if test == 'aggregate' else '_test'}_quality_flag",
                long_name=f"QARTOD {test.replace('_', ' ')} flag",
                flag_values=np.array(list(Qartod), "i1"),
                flag_meanings=" ".join(Qartod.__members__).lower(),
                coverage_content_type="qualityInformation",
            )
        self._define(
            "status_flag",
            "i4",
            flags_of,
            standard_name="status_flag",
            long_name="the instrument's warnings",
            flag_masks=np.array(list(QcFlag), "i4"),
            flag_meanings=" ".join(QcFlag.__members__).lower(),
            coverage_content_type="qualityInformation",
        )

    def _define_column(self, column: ExportColumn) -> None:
        attributes: dict[str, Any] = {"long_name": column.description, "units": column.units}
        if column.kind is bool:
            attributes |= {"flag_values": np.array([0, 1], "i1"), "flag_meanings": "no yes"}
        if column.kind is not str:
            self._define(column.name, _TYPES[column.kind], column.read, **attributes)
            return
        # Characters compress and strings do not.
        length = f"{column.name}_length"
        # The clock can change within a set-up, so there is room for its longest name.
        texts = {"unsynchronised", *(column.read(one) or "" for one in self._info.setups)}
        self._dataset.createDimension(length, max(len(text.encode()) for text in texts))
        variable = self._dataset.createVariable(
            column.name,
            "S1",
            ("time", length),
            compression="zlib",
            chunksizes=(_TIMES_PER_CHUNK, len(self._dataset.dimensions[length])),
        )
        variable.setncatts({"long_name": column.description, "_Encoding": "utf-8"})
        self._readers[column.name] = lambda one: column.read(one) or ""

    def _define_levels(self) -> None:
        channels = self._info.channels
        label = self._label("channel_name", "channel", channels, long_name="name of the detector's channel")
        for name, (_, description) in columns.LEVELS.items():
            self._define(
                name,
                "f4",
                lambda one, name=name: [columns.level_of(one, name, each) for each in channels],  # type: ignore[misc]
                ("channel",),
                (label,),
                long_name=description,
                # An instrument's unit is free text, which UDUNITS may not know, and it can change by run.
                comment="In the unit that the variable 'unit' names.",
            )

    def _define(
        self,
        name: str,
        kind: str,
        read: _Getter,
        dimension: tuple[str, ...] = (),
        labels: tuple[str, ...] = (),
        **attributes: Any,
    ) -> None:
        variable = self._dataset.createVariable(
            name,
            kind,
            (*dimension, "time"),
            compression="zlib",
            complevel=1,
            chunksizes=(*(len(self._dataset.dimensions[each]) for each in dimension), _TIMES_PER_CHUNK),
            fill_value=None if "flag_meanings" in attributes else _FILL.get(kind),
        )
        attributes = {"coverage_content_type": "auxiliaryInformation"} | attributes
        variable.setncatts({key: value for key, value in attributes.items() if value is not None})
        variable.coordinates = " ".join([*labels, *self._place])
        self._readers[name] = read

    def append(self, intervals: list[Interval]) -> None:
        first = len(self._dataset["time"])
        times = slice(first, first + len(intervals))
        for name, read in self._readers.items():
            variable, values = self._dataset[name], [read(one) for one in intervals]
            if not first:
                # The library would keep megabytes of every variable.
                variable.set_var_chunk_cache(8 * int(np.prod(variable.chunking())))
            if variable.dtype == "S1":
                variable.set_auto_chartostring(False)
                texts = np.array([text.encode() for text in values], f"S{variable.shape[1]}")
                variable[times] = texts[:, None].view("S1")
            elif variable.dimensions[0] == "time" and variable.dtype == "f8":
                variable[times] = values
            else:
                numbers = np.array(values, np.float64).T
                variable[..., times] = np.where(
                    np.isnan(numbers), getattr(variable, "_FillValue", 0), numbers
                )

    def sort_by_time(self) -> None:
        """CF wants time to rise. It does not after a clock was set back, or between replays."""
        time_s = self._dataset["time"][:]
        if (np.diff(time_s) > 0).all():
            return
        order = np.argsort(time_s, kind="stable")
        for name in self._readers:
            variable = self._dataset[name]
            variable.set_auto_mask(False)
            if variable.dimensions[0] == "time":
                variable[:] = variable[:][order]
            else:
                for row in range(len(variable)):
                    variable[row] = variable[row][order]


def _global_attributes(info: DatasetInfo, period: Period | None, site: Site, flow: bool) -> dict[str, Any]:
    """Whatever nobody declared is left out."""
    origin, software = info.origin, f"polarpulse {__version__}"
    quantity, now = "concentrations" if flow else "rates", iso(datetime.now(timezone.utc))
    instruments = ", ".join(dict.fromkeys(setup.instrument for setup in info.setups))
    calibrations = dict.fromkeys(setup.calibration_id or "none" for setup in info.setups)
    taxa = dict.fromkeys(taxon.name for _, taxon in info.taxa())
    attributes = {
        "Conventions": "CF-1.11, ACDD-1.3",
        "title": f"Particle {quantity}{f' at {site.name}' if site.name else ''} (origin: {origin})",
        "summary": (
            f"Particle {quantity} for each {period or 'reporting interval'}, from pulses of scattered light, "
            "with 95% limits, raw counts and QARTOD flags. Where a model labelled the pulses, they are also "
            f"given by class. Origin of the signal: {origin}."
            + ("" if flow else " No flow is known, so there are no concentrations.")
        ),
        "keywords": ", ".join([f"particle {quantity}", "light scattering", *taxa]),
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
        "instrument": instruments,
        "data_origin": origin,
        "node_uuid": info.uuid,
        "model_ids": ", ".join(info.models) or "none",
        "calibration_ids": ", ".join(calibrations),
        "time_coverage_start": iso(info.first_utc),
        "time_coverage_end": iso(info.last_utc),
        "time_coverage_duration": f"PT{(info.last_utc - info.first_utc).total_seconds():.0f}S",
        "time_coverage_resolution": period and _RESOLUTIONS[period],
        **site.model_dump(include=_ATTRIBUTION),
        **_geospatial_attributes(site),
    }
    return {key: value for key, value in attributes.items() if value not in (None, "")}


def _geospatial_attributes(site: Site) -> dict[str, Any]:
    place: dict[str, Any] = {}
    vertical_m = site.height_m if site.depth_m is None else site.depth_m
    extents = {
        "lat": (site.latitude, "degrees_north"),
        "lon": (site.longitude, "degrees_east"),
        "vertical": (vertical_m, "m"),
    }
    for axis, (value, units) in extents.items():
        if value is not None:
            place |= {f"geospatial_{axis}_{end}": value for end in ("min", "max")}
            place[f"geospatial_{axis}_units"] = units
    if vertical_m is not None:
        place["geospatial_vertical_positive"] = "up" if site.depth_m is None else "down"
    # CF's time series is of a place, so a file with no position claims no feature type.
    if site.latitude is not None:
        place |= {
            "featureType": "timeSeries",
            "cdm_data_type": "TimeSeries",
            "cdm_timeseries_variables": "station, latitude, longitude",
            "geospatial_bounds": f"POINT ({site.latitude} {site.longitude})",
            "geospatial_bounds_crs": "EPSG:4326",
        }
    return place
