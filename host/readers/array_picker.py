"""Picking the signal from among the arrays of an HDF5, MATLAB, .npz or TDMS file."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import MAX_CHANNELS, MIN_PULSE_SAMPLES, unit_factor
from host.readers.arrays import (
    Convention,
    LazyArray,
    column_of,
    find_axes,
    matrix_table,
    stack_channels,
    stacked_axes,
    vector_column,
    vector_table,
)
from host.readers.columns import is_axis
from host.readers.headers import (
    SECONDS,
    columns_named,
    has_columns,
    natural_sort_key,
    normalise_name,
    parse_unit,
    rate_from_settings,
    scale_from_settings,
    split_unit,
)
from host.readers.table import MAX_COLUMNS, USUAL_CHANNELS, RawTable, ReadOptions, format_list

MAX_ARRAYS = 10_000
_NAME_KEY = re.compile(
    r"(ch|chan|channel|col|column|detector|signal)s?(names?|labels?|list)"
    r"|channels?|columns|names|labels|block0items"
)
_OFFSETS = "offsets"
# By NumPy's kind of type.
_NOT_REAL = {"b": "logical", "c": "complex", "V": "complex", "S": "text", "U": "text", "O": "text or cells"}
_SETTINGS_GROUP = re.compile(r"(?i)setting|meta|config|header|info|param|acq|attr|daq")


@dataclass
class ArrayCatalogue:
    """The arrays and settings in a file. Paths are separated by slashes, and the root's is empty."""

    kind: str
    options: ReadOptions
    convention: Convention = "c"
    # Whether the format keeps channels in their true order, as TDMS does. Others are sorted by name.
    is_ordered: bool = False
    arrays: list[LazyArray] = field(default_factory=list)
    # By the path of the group or array that they describe.
    settings: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    # Descriptions of whatever cannot be a signal, for messages.
    others: list[str] = field(default_factory=list)
    # Arrays that are read only if asked for by name.
    previews: set[str] = field(default_factory=set)

    def add(self, array: LazyArray) -> None:
        """Record the array as a possible signal, as a setting, or field by field."""
        self.require_room(1)
        kind, whole = array.dtype.kind, (slice(None),) * len(array.shape)
        if array.dtype.names and array.dtype.names != ("real", "imag"):
            for name in array.dtype.names:
                self.add(_field(array, name))
            return
        if kind in "iufSUO" and 0 < array.size <= (MAX_COLUMNS if kind in "SUO" else MAX_CHANNELS):
            self.describe(array.group, {array.name: array.read(whole)})
        if kind in "iuf" and array.size >= MIN_PULSE_SAMPLES:
            self.arrays.append(array)
        else:
            what = _NOT_REAL.get(kind) or f"{array.size} value{'s' * (array.size != 1)}"
            self.others.append(f"{array.path} ({what})")

    def require_room(self, arrays: int) -> None:
        if len(self.arrays) + len(self.others) + arrays > MAX_ARRAYS:
            raise self.options.error(
                f"holds over {MAX_ARRAYS:,} arrays, which is the limit; save the pulses as one array"
            )

    def add_loaded(self, path: str, values: NDArray[Any]) -> None:
        self.add(LazyArray(path, values.shape, values.dtype, values.__getitem__))

    def describe(self, path: str, attributes: dict[str, Any]) -> None:
        self.settings[path] |= {str(key): _as_builtin(value) for key, value in attributes.items()}

    def settings_of(self, path: str) -> dict[str, Any]:
        """Nearest first. A group of settings beside the signal counts too."""
        parts = path.split("/")
        places = ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]
        places += [
            place
            for place in self.settings
            if place.rpartition("/")[0] in places[1:] and _SETTINGS_GROUP.match(place.rpartition("/")[2])
        ]
        merged: dict[str, Any] = {}
        for place in places:
            for key, value in self.settings.get(place, {}).items():
                # A scalar such as dt may have a unit of its own.
                unit = scale_from_settings(self.settings.get(f"{place}/{key}".lstrip("/"), {}))[0]
                is_timing = unit in SECONDS or (unit or "").endswith("Hz")
                merged.setdefault(key, f"{value} {unit}" if is_timing else value)
        return merged


def _field(table: LazyArray, name: str) -> LazyArray:
    dtype = table.dtype[name]

    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        outer = len(table.shape)
        return table.read(index[:outer])[name][(slice(None),) * outer + index[outer:]]

    return LazyArray(f"{table.path}/{name}".lstrip("/"), (*table.shape, *dtype.shape), dtype.base, read)


def _as_builtin(value: Any) -> Any:
    """A number, a text, or a list of them."""
    items = np.asarray(value).reshape(-1)[:MAX_COLUMNS].tolist()
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    items = [item.strip() if isinstance(item, str) else item for item in items]
    return items[0] if len(items) == 1 else items


class Candidate(NamedTuple):
    """A possible signal: one array, or vectors or matrices that are each a channel."""

    # What `--array` calls it.
    name: str
    arrays: list[LazyArray]

    def __str__(self) -> str:
        count, first = len(self.arrays), self.arrays[0]
        each = f"{first.size:,}" if first.is_vector else first.shape
        return f"'{self.name}' " + (str(first.shape) if count == 1 else f"({count} channels of {each})")


def pick_table(catalogue: ArrayCatalogue) -> RawTable:
    options, kind = catalogue.options, catalogue.kind
    name, arrays = choose_arrays(catalogue)
    first = arrays[0]
    beside = _vectors_around(arrays, catalogue)
    axis_vectors = [each for each in beside if _is_axis(each)]
    if first.is_vector and (len(arrays) > 1 or options.sidecar.axes in (None, ("samples",))):
        time = [_as_time_vector(each, catalogue) for each in axis_vectors if each.size == first.size]
        table = vector_table(kind, [*time, *arrays], options)
        if len(arrays) == 1 and len(options.wanted) == 1 and options.sidecar.columns is None:
            # A lone variable is the instrument's one channel, whatever its name.
            table.columns[-1].name = options.wanted[0]
    else:
        times = [each for each in axis_vectors if each.size in first.shape]
        if len(arrays) > 1:
            first, names = stack_channels(arrays), [each.heading or each.name for each in arrays]
            axes = stacked_axes(first, options)
        else:
            names, samples = _channel_names(first, options.wanted), times[0].size if times else None
            axes = find_axes(first, options, catalogue.convention, len(names), samples)
        fitting = (each for each in times if each.size == first.shape[axes.index("samples")])
        vector = next(fitting, None)
        table = matrix_table(kind, first, axes, options, names, vector and _as_time_vector(vector, catalogue))
        if len(arrays) > 1:
            # Each matrix has its own unit and scale.
            table.columns[: len(arrays)] = [
                column_of(column.name, column.head.astype(each.dtype), each.settings)
                for column, each in zip(table.columns, arrays, strict=False)
            ]
    _apply_offsets(table, first, beside, options)
    table.array = name
    named_unit = split_unit(first.name)[1] or parse_unit(first.name)
    if len(arrays) == 1 and unit_factor(named_unit or "", "V") and first.name.lower() != "v":
        for column in table.columns:
            column.unit = column.unit or (None if is_axis(column) else named_unit)
    return table


def _vectors_around(arrays: list[LazyArray], catalogue: ArrayCatalogue) -> list[LazyArray]:
    """The other vectors in the signal's group, then those in the groups that hold it."""
    group, taken = arrays[0].group, {array.path for array in arrays}
    others = (each for each in catalogue.arrays if each.is_vector and each.path not in taken)
    around = (each for each in others if not each.group or f"{group}/".startswith(f"{each.group}/"))
    return sorted(around, key=lambda each: -len(each.group))


def _as_time_vector(vector: LazyArray, catalogue: ArrayCatalogue) -> LazyArray:
    """A time vector must not inherit the unit of the signals around it."""
    own = catalogue.settings.get(vector.path, {})
    return replace(vector, settings=own if scale_from_settings(own)[0] in SECONDS else {})


def _is_axis(vector: LazyArray) -> bool:
    return is_axis(vector_column(vector))


def _channel_names(array: LazyArray, wanted: tuple[str, ...]) -> list[str]:
    """A setting such as `channel_names`, or else any list that includes the instrument's channels."""
    lists = {
        key: names
        for key, value in array.settings.items()
        if len(names := _as_strings(value)) in array.shape and len(set(names)) == len(names)
    }
    by_key = (names for key, names in lists.items() if _NAME_KEY.fullmatch(normalise_name(key)))
    by_content = (names for names in lists.values() if has_columns(wanted, names))
    return next(by_key, None) or next(by_content, [])


def _as_strings(value: Any) -> list[str]:
    """The items of a list, which may have been saved as one string: `a, b`, `a;b` or `["a", "b"]`."""
    if isinstance(value, str):
        inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        return [name.strip(" \"'") for name in re.split(r"[,;\t]", inner)]
    return value if isinstance(value, list) and all(isinstance(name, str) for name in value) else []


def _apply_offsets(table: RawTable, signal: LazyArray, beside: list[LazyArray], options: ReadOptions) -> None:
    """A vector of offsets beside the signal says where each segmented pulse starts."""
    vector = next((each for each in beside if (each.group, each.name) == (signal.group, _OFFSETS)), None)
    if vector is None:
        # The offsets of a pulse or two are so few that they were taken for a setting.
        setting = signal.settings.get(_OFFSETS)
        if isinstance(setting, list) and setting[-1:] == [table.rows] and not setting[0]:
            table.windows = np.array(setting, np.int64)
        return
    options.require_loadable(8 * vector.size)
    values = vector.values(0, vector.size)
    if vector.size <= len(table.columns) and values[-1] != table.rows:
        # These are the channels' DC offsets.
        return
    if table.windows or values[0] != 0 or values[-1] != table.rows or not (values[1:] > values[:-1]).all():
        raise options.error(
            f"its '{_OFFSETS}' must rise from 0 to its {table.rows:,} rows, to say where each pulse starts "
            "and the last one ends"
        )
    table.windows = values.astype(np.int64)


def choose_arrays(catalogue: ArrayCatalogue) -> Candidate:
    options, asked = catalogue.options, catalogue.options.sidecar.array
    candidates = _candidates(catalogue)
    if not candidates:
        only = f", only {format_list(catalogue.others)}" if catalogue.others else ""
        raise options.no_signal(
            f"holds no signal{only}; it needs an array of {MIN_PULSE_SAMPLES} or more real numbers"
        )
    chosen = _find_named(asked, candidates, catalogue) if asked else _only_plausible(candidates, catalogue)
    if chosen is None:
        cause = f"has no signal {asked!r}, only" if asked else "holds several arrays:"
        best, arrays = max(candidates, key=lambda each: sum(array.size for array in each.arrays))
        lone, advice = _lone_channels(candidates, arrays[0].size), "choose one"
        if 1 < len(lone) == len(options.wanted):
            best, advice = _joined_paths(lone), f"say which are {format_list(options.wanted)}, in that order"
        hint = options.hint("--array", best, array=best)
        raise options.error(f"{cause} {format_list(candidates)}; {advice}, as with {hint}")
    options.require_few_columns(len(chosen.arrays))
    return Candidate(chosen.name, [replace(a, settings=catalogue.settings_of(a.path)) for a in chosen.arrays])


def _joined_paths(arrays: list[LazyArray]) -> str:
    return ",".join(array.path for array in arrays)


def _candidates(catalogue: ArrayCatalogue) -> list[Candidate]:
    """Vectors or matrices of one group, shape and rate belong together. Times and offsets are left out."""
    alike: dict[object, list[LazyArray]] = defaultdict(list)
    wanted = {name.casefold() for name in catalogue.options.wanted}
    for array in catalogue.arrays:
        if not array.is_vector:
            is_channel = len(array.shape) == 2 and (
                array.name.casefold() in wanted
                or (min(array.shape) > USUAL_CHANNELS and len(wanted) not in array.shape)
            )
            alike[(array.group, array.shape) if is_channel else array.path].append(array)
        elif array.name.casefold() in wanted or not (array.name == _OFFSETS or _is_axis(array)):
            rate = rate_from_settings(catalogue.settings.get(array.path, {}))
            alike[array.group, array.size, rate and rate.hz].append(array)
    groups = [arrays[0].group for arrays in alike.values() if len(arrays) > 1]
    candidates = []
    for arrays in alike.values():
        if not catalogue.is_ordered:
            arrays.sort(key=lambda array: natural_sort_key(array.name))
        is_whole_group = len(arrays) > 1 and arrays[0].group and groups.count(arrays[0].group) == 1
        candidates.append(Candidate(arrays[0].group if is_whole_group else _joined_paths(arrays), arrays))
    return candidates


def _only_plausible(candidates: list[Candidate], catalogue: ArrayCatalogue) -> Candidate | None:
    longest, wanted = max(each.arrays[0].size for each in candidates), catalogue.options.wanted
    # A few numbers beside a long signal are its gains or angles.
    too_short = min(MAX_CHANNELS, longest / MAX_CHANNELS)
    left = [each for each in candidates if each.arrays[0].size > too_short]
    left = [each for each in left if each.arrays[0].path not in catalogue.previews]
    if len(left) > 1 and wanted:
        left = [each for each in left if has_columns(wanted, [array.name for array in each.arrays])]
    if len(left) == 1:
        return left[0]
    # The groups may bear the channels' names instead, as in fwd/data and side/data.
    lone = _lone_channels(candidates, longest)
    groups = [array.group.rpartition("/")[2] for array in lone]
    found = [columns_named(channel, groups) for channel in wanted]
    if not found or any(len(places) != 1 for places in found):
        return None
    arrays = [replace(lone[k], heading=groups[k]) for (k,) in found]
    return Candidate(_joined_paths(arrays), arrays) if _are_channels(arrays) else None


def _are_channels(arrays: list[LazyArray]) -> bool:
    shape = arrays[0].shape
    if all(array.is_vector for array in arrays):
        return len({array.size for array in arrays}) == 1
    return len(shape) == 2 and min(shape) >= MIN_PULSE_SAMPLES and all(each.shape == shape for each in arrays)


def _lone_channels(candidates: list[Candidate], size: int) -> list[LazyArray]:
    alone = (each.arrays[0] for each in candidates if len(each.arrays) == 1)
    return [array for array in alone if array.size == size and _are_channels([array])]


def _find_named(asked: str, candidates: list[Candidate], catalogue: ArrayCatalogue) -> Candidate | None:
    def named(text: str) -> list[LazyArray]:
        text = text.strip().strip("/")
        exact = [array for array in catalogue.arrays if text in (array.path, array.path.replace("/", "."))]
        return exact or [array for array in catalogue.arrays if array.name == text]

    within = [each for each in candidates if each.name == asked]
    within = within or [each for each in candidates if each.arrays[0].group == asked.strip("/")]
    if len(within) == 1:
        return Candidate(asked, within[0].arrays)
    found = [named(asked)] if named(asked) else [named(part) for part in asked.split(",")]
    if any(len(arrays) != 1 for arrays in found):
        return None
    arrays = [arrays[0] for arrays in found]
    if len(arrays) > 1 and not _are_channels(arrays):
        raise catalogue.options.error(
            f"{asked!r} are not vectors of one length, or matrices of pulses of one shape; choose one array"
        )
    return Candidate(asked, arrays)
