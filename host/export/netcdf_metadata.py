"""A NetCDF file's global attributes, after ACDD 1.3. Whatever nobody declared is left out."""

from datetime import datetime, timezone
from typing import Any

from edge import __version__
from edge.contracts.intervals import Period
from edge.contracts.settings import Site
from edge.records.clock import utc_from_microseconds
from host.store.selection import DatasetInfo, iso

_ATTRIBUTION = {"institution", "project", "creator_name", "creator_email", "creator_url", "license"}
_RESOLUTIONS = {"hour": "PT1H", "day": "P1D"}


def global_attributes(
    survey: DatasetInfo, period: Period | None, site: Site, has_flow: bool
) -> dict[str, Any]:
    origin, software = ", ".join(survey.origins()), f"polarpulse {__version__}"
    quantity, now = "concentrations" if has_flow else "rates", iso(datetime.now(timezone.utc))
    instruments = ", ".join(dict.fromkeys(setup.instrument for setup in survey.setups))
    calibrations = dict.fromkeys(setup.calibration_id or "none" for setup in survey.setups)
    taxa = dict.fromkeys(taxon.name for _, taxon in survey.taxa())
    attributes = {
        "Conventions": "CF-1.11, ACDD-1.3",
        "title": f"Particle {quantity}{f' at {site.name}' if site.name else ''} (origin: {origin})",
        "summary": (
            f"Particle {quantity} for each {period or 'reporting interval'}, from pulses of scattered light, "
            "with 95% limits, raw counts and QARTOD flags. Where a model labelled the pulses, they are also "
            f"given by class. Origin of the signal: {origin}."
            + ("" if has_flow else " No flow is known, so there are no concentrations.")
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
        "node_uuid": survey.uuid(),
        "model_ids": ", ".join(survey.models) or "none",
        "calibration_ids": ", ".join(calibrations),
        "time_coverage_start": iso(utc_from_microseconds(survey.first_us)),
        "time_coverage_end": iso(utc_from_microseconds(survey.last_us)),
        "time_coverage_duration": f"PT{(survey.last_us - survey.first_us) / 1e6:.0f}S",
        "time_coverage_resolution": period and _RESOLUTIONS[period],
        **site.model_dump(include=_ATTRIBUTION),
        **_place(site),
    }
    return {key: value for key, value in attributes.items() if value not in (None, "")}


def _place(site: Site) -> dict[str, Any]:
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
