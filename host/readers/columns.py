"""Inferring each column's role (time, pulse id or signal), and matching the signals to channels.

Signals are matched by name, or by position if they have only default names such as CH1.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge.contracts.instrument import MAX_CHANNELS
from host.readers.headers import (
    SECONDS,
    bare_name,
    columns_named,
    natural_sort_key,
    normalise_name,
    split_unit,
)
from host.readers.table import USUAL_CHANNELS, Column, RawTable, ReadOptions, SampleRate, format_list
from host.readers.timebase import MIN_TIMEBASE_ROWS, Timebase, TimebaseError, rises_evenly
from host.readers.units import unit_of

_ID = re.compile(r"id|particle|(particle|pulse|event|window)(id|no|nr|number)")
_TIME = re.compile(
    r"(elapsed|relative|rel|sample)?(times?|zeit|temps|tiempo|tempo|tijd|czas)(stamps?|axis|vec(tor)?|track)?"
    r"|datetime|elapsed|seconds?|xvalue|xaxis|tvec|timeplot\d+"
)
_INDEX = re.compile(
    r"index|idx|sequence|(sample|row|frame|scan)(no|nr|number|index)|unnamed0|indexlevel0|axis1"
)
# These may name a signal or its axis, so the values decide.
_AMBIGUOUS = re.compile(r"t|ts|x|n|i|k|no|nr|samples?|row|frame|scan|point")
# What cards, oscilloscopes and programs call an input by default.
_INPUT = r"(ch|chan|channel|kanal|canal|canale|voie|kanaal|input|trace|col|column)"
_DEFAULT_NAME = re.compile(
    rf"{_INPUT}?[a-h]|(c?dev\d+|cdaq\d+mod\d+|pxi\d+slot\d+)?ai\d+|channel\d+data"
    rf"|({_INPUT}|c|v|y|f|in|ain|adc|arr|var|untitled|unbenannt|unnamed|voltage|spannung|volts?|values?|data"
    r"|signal|ampl|amplitude(plot)?|analog)?\d*|(first|second|third|fourth|fifth|sixth|seventh|eighth)cha(n|nnel)?"
)


@dataclass
class ColumnRoles:
    signals: list[int]
    ids: int | None
    # Whether the rows are segmented pulses rather than a stream. Everything downstream takes it from here.
    segmented: bool
    # The time column in which to look for missing rows. Only an evenly spaced stream has one.
    time: int | None = None
    rate: SampleRate | None = None
    # The time column has no unit, so `rate` assumes seconds.
    unit_is_assumed: bool = False
    # Why the time column gives no rate, as words for a message.
    uneven: str | None = None


def is_id_name(name: str) -> bool:
    return bool(_ID.fullmatch(normalise_name(name)))


def is_time_name(heading: str) -> bool:
    name, unit = bare_name(heading), split_unit(heading)[1]
    return bool(_TIME.fullmatch(name)) or (unit in SECONDS and name in ("", "t", "x"))


def is_axis(column: Column) -> bool:
    """Whether the column is time or a row index. Its values decide where its name is ambiguous."""
    name = bare_name(column.name)
    if is_time_name(column.name) or _INDEX.fullmatch(name):
        return True
    values = column.head
    if len(values) < 2 or values.dtype.kind not in "iuf":
        return False
    may_be_axis = bool(_AMBIGUOUS.fullmatch(name)) or _unit(column) in SECONDS
    return may_be_axis and (rises_evenly(values) or bool((values[1:] > values[:-1]).all()))


def assign_roles(table: RawTable, options: ReadOptions, is_capture: bool) -> ColumnRoles:
    """A capture is one segmented pulse, unless the file itself divides it."""
    columns, wanted = table.columns, {name.casefold() for name in options.wanted}
    free = [k for k, column in enumerate(columns) if column.name.casefold() not in wanted]
    ids = [k for k in free if is_id_name(columns[k].name)]
    axes = [k for k in free if table.may_hold_time and k not in ids and is_axis(columns[k])]
    if ids and _is_row_index(columns[ids[0]]):
        axes.append(ids.pop(0))
    if len(ids) > 1:
        raise options.error(
            f"has more than one column of ids, '{columns[ids[0]].name}' and '{columns[ids[1]].name}'; "
            "rename the one that does not name the pulses"
        )
    signals = [k for k in range(len(columns)) if k not in ids and k not in axes]
    if table.may_hold_time and len(options.sidecar.channels or ()) != len(signals):
        ramps = [k for k in signals if k in free and rises_evenly(columns[k].head)]
        if len(ramps) < len(signals):
            axes += [k for k in ramps if k < 2 or k == len(columns) - 1]
            signals = [k for k in signals if k not in axes]
    if not signals:
        raise options.no_signal("holds times or ids, but no column of samples; export it again")
    if options.sidecar.axes == ("pulses", "samples") and len(signals) > USUAL_CHANNELS:
        raise options.error(
            f"has {len(signals):,} columns, but a table needs a row per sample; save pulses that are rows as "
            ".npy, or name the channels' axis too"
        )
    segmented = is_capture or bool(ids) or table.windows is not None
    roles = ColumnRoles(signals, ids[0] if ids else None, segmented)
    if axes:
        # A column of times is preferred to a row index.
        time = min(axes, key=lambda k: (_unit(columns[k]) not in SECONDS, _is_row_index(columns[k])))
        _measure_time(roles, table, time)
    return roles


def _unit(column: Column) -> str | None:
    return unit_of(column) or ("s" if bare_name(column.name) in ("second", "seconds", "xvalue") else None)


def _is_row_index(column: Column) -> bool:
    try:
        values = column.head.astype(np.float64)
    except (TypeError, ValueError):
        return False
    return len(values) >= MIN_TIMEBASE_ROWS and bool((values[1:] == values[:-1] + 1).all())


def _measure_time(roles: ColumnRoles, table: RawTable, time: int) -> None:
    column = table.columns[time]
    label = f"its column '{column.name}'" if column.name else f"its column {time + 1}"
    # Time may restart with each segmented pulse, so only the first one is measured.
    values = column.head
    if roles.ids is not None:
        ids = table.columns[roles.ids].head
        values = values[: int(np.r_[ids != ids[0], True].argmax())]
    elif table.windows is not None:
        values = values[: table.windows if isinstance(table.windows, int) else table.windows[1]]
    if len(values) < 2:
        return
    try:
        timebase = Timebase(values)
    except TimebaseError as error:
        # Beside segmented pulses, the column may hold their arrival times.
        if not roles.segmented:
            roles.uneven = f"{label} {error.cause} at row {error.row + 1:,} of the samples"
        return
    seconds = SECONDS.get(_unit(column) or "")
    is_index = _INDEX.fullmatch(normalise_name(column.name)) or not is_time_name(column.name)
    counts_rows = timebase.step == 1 or (is_index and timebase.step.is_integer())
    if seconds or not counts_rows:
        roles.rate = timebase.rate(seconds or 1, label)
    roles.time, roles.unit_is_assumed = None if roles.segmented else time, not seconds


def signal_names(table: RawTable, signals: list[int], options: ReadOptions) -> list[str]:
    """The file's own headings, unless the sidecar gives other names."""
    headings, given = [table.columns[k].name for k in signals], options.sidecar.channels
    if given is None or all(columns_named(name, headings) for name in given):
        return headings
    if len(given) != len(headings):
        raise options.error(
            f"has {_channel_count(len(headings))} but its sidecar has {len(given)}; list every channel "
            'of the file in "channels"'
        )
    return list(given)


def channel_names(headings: Sequence[str]) -> list[str]:
    """Names for an instrument file: without units, not empty, and unique."""
    names = [split_unit(heading)[0][:100] or f"ch{k}" for k, heading in enumerate(headings)]
    return names if len(set(names)) == len(names) else [f"ch{k}" for k in range(len(names))]


def choose_channels(headings: list[str], options: ReadOptions) -> tuple[list[int], str | None]:
    """Indices into `headings`, in the instrument's order, and how they were matched."""
    wanted, picked = options.wanted, options.sidecar.columns
    if picked is not None:
        chosen, how = [_find_column(str(name), headings, options) for name in picked], "as stated"
        if len(set(chosen)) < len(chosen):
            raise options.error(f"{format_list(picked)} names one channel twice; give each once")
        if wanted and len(chosen) != len(wanted):
            raise options.error(
                f"{_channel_count(len(chosen))} chosen for {format_list(wanted)}; choose one for each"
            )
    elif wanted:
        chosen, how = _match_channels(headings, options)
    else:
        chosen, how = list(range(len(headings))), ""
    if len(chosen) > MAX_CHANNELS:
        raise options.error(
            f"has {_channel_count(len(chosen))}, and the limit is {MAX_CHANNELS}; choose some, as with "
            f"{options.hint('--channels', '1,2', columns=[1, 2])}"
        )
    return chosen, how or None


def _find_column(name: str, headings: list[str], options: ReadOptions) -> int:
    found = columns_named(name, headings) or columns_named(name, channel_names(headings))
    if len(found) == 1:
        return found[0]
    if re.fullmatch(r"[0-9]{1,6}", name) and 1 <= int(name) <= len(headings):
        return int(name) - 1
    raise options.error(
        f"has {'more than one' if found else 'no'} channel {name!r}; choose among "
        f"{format_list(channel_names(headings))}, or by number from 1 to {len(headings)}"
    )


def _match_channels(headings: list[str], options: ReadOptions) -> tuple[list[int], str]:
    wanted, names = options.wanted, channel_names(headings)
    found = {name: columns_named(name, headings) for name in wanted}
    first_matches = [columns[0] for columns in found.values() if columns]
    bare = [bare_name(heading) for heading in headings]
    stems = {re.sub(r"\d+$|[a-h]$", "", name) for name in bare}
    if repeated := [name for name, columns in found.items() if len(columns) > 1]:
        cause = f"has more than one column '{repeated[0]}'"
    elif len(set(first_matches)) == len(wanted):
        return first_matches, "by name"
    elif first_matches or not all(map(_DEFAULT_NAME.fullmatch, bare)):
        missing = next((name for name, columns in found.items() if not columns), wanted[-1])
        cause = f"has no column for channel '{missing}': its channels are {format_list(names)}"
    elif len(headings) != len(wanted):
        own = f" ({format_list(names)})" if any(headings) else ""
        cause = f"has {_channel_count(len(headings))}{own} but the instrument has {len(wanted)}"
    elif len(stems) == 1 and bare != sorted(bare, key=natural_sort_key):
        cause = f"its channels {format_list(names)} are out of order"
    else:
        return list(range(len(wanted))), "by position"
    if len(names) < len(wanted):
        raise options.error(f"{cause}; use the instrument that made this recording")
    example = [str(k + 1) if "," in name else name for k, name in enumerate(names[: len(wanted)])]
    hint = options.hint("--channels", ",".join(example), columns=example)
    raise options.error(f"{cause}; say which are {format_list(wanted)}, in that order, as with {hint}")


def _channel_count(channels: int) -> str:
    return f"{channels:,} channel{'s' * (channels != 1)}"
