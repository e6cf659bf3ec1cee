"""What is published about an interval, named and described once for every format."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from edge.contracts.intervals import Abundance, Interval, QcFlag
from edge.contracts.readings import POSITION, QUANTITIES
from edge.contracts.units import VOLUMES
from edge.quantify.quality import QcResult, qartod_flags

QARTOD_TESTS = tuple(qartod_flags(QcResult(QcFlag(0), QcFlag(0)), has_data=True))
_PER_VOLUME = {
    name: f"{symbol[:-1]}-3" if symbol.endswith("3") else f"{symbol}-1"
    for name, (symbol, _) in VOLUMES.items()
}


@dataclass(frozen=True)
class ExportColumn:
    name: str
    # int, float, bool or str. Any value may be None.
    kind: type
    description: str
    # As UDUNITS spells them.
    units: str | None
    read: Callable[[Any], Any]
    standard_name: str | None = None

    def per(self, volume: str) -> "ExportColumn":
        """For a key of VOLUMES. Only what is per mL changes."""
        units = self.units and self.units.replace("mL-1", _PER_VOLUME[volume])
        name = self.name if units == self.units else self.name.replace("_per_ml", f"_per_{volume}")
        return replace(self, name=name, units=units)


def _column(path: str, kind: type, description: str, units: str | None = None) -> ExportColumn:
    return ExportColumn(path.rpartition(".")[2], kind, description, units, attrgetter(path))


def _with_limits(name: str, description: str, units: str) -> list[ExportColumn]:
    def part(which: str) -> Callable[[Abundance], float | None]:
        return lambda abundance: getattr(getattr(abundance, name), which, None)

    return [
        ExportColumn(name, float, description, units, part("value")),
        ExportColumn(f"{name}_low", float, f"lower 95% limit of the {description}", units, part("low")),
        ExportColumn(f"{name}_high", float, f"upper 95% limit of the {description}", units, part("high")),
    ]


# Read from an Abundance.
COUNT = _column("count", int, "raw count", "1")
SHARES = [
    *_with_limits("share", "share of all particles", "1"),
    _column("detection_limit_share", float, "least share that would be told from absence", "1"),
]
RATES = _with_limits("rate_per_s", "rate of arrival", "s-1")
CONCENTRATIONS = [
    *_with_limits("concentration_per_ml", "number concentration", "mL-1"),
    _column("detection_limit_per_ml", float, "least concentration that would be told from absence", "mL-1"),
    _column("volume_ml", float, "volume searched", "mL"),
    _column("volume_uncertainty", float, "relative standard uncertainty of the volume searched", "1"),
]
ABUNDANCE = [COUNT, *SHARES, *RATES, *CONCENTRATIONS]
# By key of `Factors`: what turns it into the columns' unit, and the columns. They are worked out, not read.
BIOMASS = {
    "biovolume_um3": (
        1e-9,
        _with_limits("biovolume_mm3_per_ml", "biovolume by a declared factor", "mm3 mL-1"),
    ),
    "carbon_pg": (1e-6, _with_limits("carbon_ug_per_ml", "carbon by a declared factor", "ug mL-1")),
    "mass_pg": (1e-6, _with_limits("mass_ug_per_ml", "mass by a declared factor", "ug mL-1")),
}
DIAMETERS = [
    _column(
        "optical_diameter_low_um", float, "lower edge of the bin of bead-equivalent optical diameter", "um"
    ),
    _column(
        "optical_diameter_high_um", float, "upper edge of the bin of bead-equivalent optical diameter", "um"
    ),
    _column("size_is_calibrated", bool, "the bin is within the range that beads calibrate"),
]
SIZE_SHARES = _with_limits("share_of_class", "share of the class that lies in the bin", "1")
PER_VOLUME = [*CONCENTRATIONS[:4], *(column for _, family in BIOMASS.values() for column in family)]

# Read from an Interval.
CONDITIONS = [
    _column("lower_bound", bool, "particles went unseen, so rates and concentrations have no upper limit"),
    _column("shares_corrected", bool, "shares are corrected for the model's confusions"),
    _column("closed", bool, "the interval ran to its end"),
    _column("summary", bool, "came by satellite, so is rounded, and lacks what had no room"),
    _column("duration_s", float, "signal covered, lost samples included", "s"),
    _column("live_s", float, "time in which a pulse could be found", "s"),
    _column("health.saturated_share", float, "share of pulses that were clipped", "1"),
    _column("health.coincident_share", float, "share of pulses seen to overlap another", "1"),
    _column("health.hidden_share", float, "share of particles that others hid", "1"),
    _column("health.classified_share", float, "share of classifiable particles that were classified", "1"),
    _column("health.too_long", int, "pulses too long to be particles, which are in no count", "1"),
    _column(
        "health.trigger_noise", float, "noise of the signal that the trigger watches, in the levels' unit"
    ),
]
PROVENANCE = [
    _column("run", int, "run of the node in which the interval begins"),
    _column("clock", str, "trust in the time: synchronised, corrected, stated, unsynchronised or replayed"),
    _column("instrument", str, "name of the instrument"),
    _column("unit", str, "unit of the detectors' levels"),
    _column("model_id", str, "id of the model that labelled the particles, if any"),
    _column("model_origin", str, "origin of that model's training data"),
    _column("calibration_id", str, "id of the calibration that was applied, if any"),
    ExportColumn(
        "flow_source", str, "where the flow comes from", None, lambda one: one.flow and one.flow.source
    ),
    _column("origin", str, "origin of the signal: measured, simulated or unknown"),
]
# Of other sensors. CF calls a station's own fixes precise, beside its nominal position.
READINGS = [
    ExportColumn(
        f"precise_{name}" if name in POSITION else name,
        float,
        quantity.description,
        quantity.units,
        lambda one, name=name: one.readings.get(name),  # type: ignore[misc]
        name,
    )
    for name, quantity in QUANTITIES.items()
]
# By the name that is published: a value per channel in an interval's health, and what it is.
LEVELS = {
    "baseline": ("baseline", "mean background of the detector"),
    "noise": ("channel_noise", "standard deviation of one sample of the detector"),
}


def level_of(interval: Interval, name: str, channel: str) -> float | None:
    values = getattr(interval.health, LEVELS[name][0])
    return values[interval.channels.index(channel)] if values and channel in interval.channels else None
