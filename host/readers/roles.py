"""Which columns of a sheet are time, which names the pulses, and which are signals."""

import re
from dataclasses import dataclass

import numpy as np

from host.readers.clock import FEWEST_TELLING_ROWS, Clock, UnevenError, rises_evenly
from host.readers.headings import SECONDS, split_unit, squeezed
from host.readers.sheet import Column, NoSignalError, Rate, Request, Sheet

_ID = re.compile(r"id|particle|(particle|pulse|event|window)(id|no|nr|number)")
_TIME = re.compile(
    r"(elapsed|relative|rel|sample)?(times?|zeit|temps|tiempo|tempo|tijd|czas)(stamps?|axis|vec(tor)?|track)?"
    r"|datetime|elapsed|seconds?|xvalue|xaxis|tvec|timeplot\d+"
)
_INDEX = re.compile(
    r"index|idx|sequence|(sample|row|frame|scan)(no|nr|number|index)|unnamed0|indexlevel0|axis1"
)
# These name a signal as readily as its axis, so the values decide.
_PERHAPS_AXIS = re.compile(r"t|ts|x|n|i|k|no|nr|samples?|row|frame|scan|point")


@dataclass(frozen=True)
class Roles:
    signals: list[int]
    ids: int | None
    # The column that shows missing rows, unless it is uneven from the start.
    time: int | None
    rate: Rate | None
    # The time column has no unit, so that its rate is right only if that is seconds.
    unit_is_assumed: bool
    # What is wrong with the time column.
    uneven: str | None


def names_pulses(name: str) -> bool:
    return bool(_ID.fullmatch(squeezed(name)))


def names_time(heading: str) -> bool:
    name, unit = split_unit(heading)
    return bool(_TIME.fullmatch(squeezed(name))) or (unit in SECONDS and squeezed(name) in ("", "t", "x"))


def is_axis(column: Column) -> bool:
    """Whether its name, with its values where that is not enough, makes it time or an index."""
    name = squeezed(split_unit(column.name)[0])
    if names_time(column.name) or _INDEX.fullmatch(name):
        return True
    values = column.opening
    if len(values) < 2 or values.dtype.kind not in "iuf":
        return False
    return bool(_PERHAPS_AXIS.fullmatch(name) or _unit(column) in SECONDS) and (
        rises_evenly(values) or bool((values[1:] > values[:-1]).all())
    )


def assign_roles(sheet: Sheet, request: Request) -> Roles:
    columns, claimed = sheet.columns, {name.casefold() for name in request.wanted}
    free = [k for k, column in enumerate(columns) if column.name.casefold() not in claimed]
    ids = [k for k in free if names_pulses(columns[k].name)]
    axes = [k for k in free if sheet.may_hold_time and k not in ids and is_axis(columns[k])]
    if ids and _numbers_rows(columns[ids[0]]):
        axes.append(ids.pop(0))
    if len(ids) > 1:
        raise request.refusal(
            f"has more than one column of ids, '{columns[ids[0]].name}' and '{columns[ids[1]].name}'; "
            "rename the one that does not name the pulses"
        )
    signals = [k for k in range(len(columns)) if k not in ids and k not in axes]
    if sheet.may_hold_time and len(request.stated.channels or ()) != len(signals):
        ramps = [k for k in signals if k in free and rises_evenly(columns[k].opening)]
        if len(ramps) < len(signals):
            axes += [k for k in ramps if k < 2 or k == len(columns) - 1]
            signals = [k for k in signals if k not in axes]
    if not signals:
        raise NoSignalError(f"{request.path}: holds times or ids, but no column of samples; export it again")
    if not axes:
        return Roles(signals, ids[0] if ids else None, None, None, False, None)
    # A true time is worth more than a count of rows.
    time = min(axes, key=lambda k: (_unit(columns[k]) not in SECONDS, _numbers_rows(columns[k])))
    return _timed(sheet, signals, ids[0] if ids else None, time)


def _unit(column: Column) -> str | None:
    name, unit = split_unit(column.name)
    return column.unit or unit or ("s" if squeezed(name) in ("second", "seconds", "xvalue") else None)


def _numbers_rows(column: Column) -> bool:
    try:
        values = column.opening.astype(np.float64)
    except (TypeError, ValueError):
        return False
    return len(values) >= FEWEST_TELLING_ROWS and bool((values[1:] == values[:-1] + 1).all())


def _timed(sheet: Sheet, signals: list[int], ids: int | None, time: int) -> Roles:
    column = sheet.columns[time]
    values, is_cut = column.opening, ids is not None or sheet.windows is not None
    label = f"its column '{column.name}'" if column.name else f"its column {time + 1}"
    if ids is not None:
        names = sheet.columns[ids].opening
        values = values[: int(np.r_[names != names[0], True].argmax())]
    elif sheet.windows is not None:
        values = values[: sheet.windows if isinstance(sheet.windows, int) else sheet.windows[1]]
    if len(values) < 2:
        return Roles(signals, ids, None, None, False, None)
    try:
        clock = Clock(values)
    except UnevenError as error:
        # Beside cut pulses it may be the time of each one's arrival.
        uneven = None if is_cut else f"{label} {error.cause} at row {error.row + 1:,} of the samples"
        return Roles(signals, ids, None, None, False, uneven)
    seconds, rate = SECONDS.get(_unit(column) or ""), None
    counts_rows = _INDEX.fullmatch(squeezed(column.name)) or not names_time(column.name) or clock.step == 1
    if seconds or not (counts_rows and clock.step.is_integer()):
        hz = 1 / (clock.step * (seconds or 1))
        # The shortest number that the rounding allows, so that 499,999.97 Hz reads 500,000.
        shortest = (float(f"{hz:.{digits}g}") for digits in range(1, 11))
        rounded = next((each for each in shortest if abs(each / hz - 1) <= clock.stray_share), hz)
        rate = Rate(rounded, label, max(2 * clock.stray_share, 1e-4))
    return Roles(signals, ids, None if is_cut else time, rate, not seconds, None)
