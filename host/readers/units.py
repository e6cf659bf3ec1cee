"""The unit and scale of a file's samples, so that volts are never taken for counts, nor counts for volts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.acquire.samples import MOST_VOLTS, are_like_volts, takes_counts_for_volts
from edge.contracts.instrument import Instrument, unit_factor
from host.readers.headers import parse_unit, split_unit
from host.readers.table import Column, ReadOptions

COUNT = "count"


@dataclass(frozen=True)
class SampleScale:
    # None leaves it to the instrument.
    unit: str | None
    units_per_count: float | None = None
    # A gain for each channel, applied first, if the channels differ in scale.
    factors: NDArray[np.float64] | None = None


def unit_of(column: Column) -> str | None:
    return column.unit or split_unit(column.name)[1]


def looks_like_volts(columns: list[Column]) -> bool:
    return are_like_volts(_finite(columns))


def looks_like_counts(columns: list[Column]) -> bool:
    values = _finite(columns)
    return bool(len(values) and (values == np.rint(values)).all() and np.abs(values).max() >= MOST_VOLTS)


def _finite(columns: list[Column]) -> NDArray[np.float64]:
    with np.errstate(invalid="ignore"):
        values = np.concatenate([column.head.astype(np.float64) for column in columns])
    return np.asarray(values[np.isfinite(values)])


def find_scale(columns: list[Column], options: ReadOptions, instrument: Instrument | None) -> SampleScale:
    stated, units = options.sidecar, [unit_of(column) for column in columns]
    given = parse_unit(stated.unit or "")
    gains = [column.gain or 1.0 for column in columns]
    if given and (stated.units_per_count or not _convertible(units, given)):
        return SampleScale(given, stated.units_per_count)
    if not any(units):
        if instrument:
            _require_plausible(columns, options, instrument)
        return SampleScale(None)
    is_unscaled = all(column.head.dtype.kind in "iu" and not column.gain for column in columns)
    if instrument and not given and is_unscaled and set(units) == {"V"} and looks_like_counts(columns):
        raise options.error(
            "says that it is in V, but holds large integers and no scale; say what one step is, as with "
            f"{options.hint('--unit', '0.3mV', unit='mV', units_per_count=0.3)}"
        )
    targets = (given, instrument and instrument.unit, units[0] if len(set(units)) == 1 else "V")
    if unit := next((each for each in targets if each and _convertible(units, each)), None):
        gains = [gain * (unit_factor(own or "", unit) or 1) for gain, own in zip(gains, units, strict=True)]
    else:
        # Different quantities keep their values, under a unit that no other recording or model will match.
        unit = ", ".join(own or "unstated" for own in units)[:100]
    if len(set(gains)) == 1 and gains[0] > 0:
        return SampleScale(unit, None if gains[0] == 1 else gains[0])
    return SampleScale(unit, None, np.array(gains))


def _convertible(units: list[str | None], wanted: str) -> bool:
    return all(unit and unit_factor(unit, wanted) for unit in units)


def _require_plausible(columns: list[Column], options: ReadOptions, instrument: Instrument) -> None:
    unit, per_count = instrument.unit, instrument.units_per_count
    is_integer = all(column.head.dtype.kind in "iu" for column in columns)
    if takes_counts_for_volts(instrument) and (is_integer or (unit == "V" and looks_like_counts(columns))):
        raise options.error(
            f"holds whole numbers and no unit, and instrument '{instrument.name}' would take each for 1 "
            f"{unit}; say what one step is, as with "
            f"{options.hint('--unit', '0.3mV', unit='mV', units_per_count=0.3)}; if it is so, "
            f"give the unit as {unit}"
        )
    if per_count != 1 and looks_like_volts(columns):
        raise options.error(
            f"holds small fractions and no unit, and instrument '{instrument.name}' would take them for "
            f"counts of {per_count:g} {unit}; if they are volts give "
            f"{options.hint('--unit', 'V', unit='V')}; if not, give the unit as count"
        )


def with_clip_in(instrument: Instrument, unit: str, units_per_count: float) -> Instrument:
    """The instrument's clipping levels are in its own counts, which a file in volts does not hold."""
    if instrument.clip_counts is None:
        return instrument
    factor = unit_factor(instrument.unit, unit)
    ratio = instrument.units_per_count * (factor or 0) / units_per_count
    clip = tuple(level * ratio for level in instrument.clip_counts) if factor else None
    return instrument.model_copy(
        update={"unit": unit, "units_per_count": units_per_count, "clip_counts": clip}
    )
