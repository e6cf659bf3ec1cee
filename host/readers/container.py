"""Finding the signal among the arrays of an HDF5, MATLAB or .npz file, or the groups of a TDMS file."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.instrument import MAX_CHANNELS, MIN_PULSE_SAMPLES, unit_factor
from host.readers.arrays import Array, matrix_sheet, vector_column, vector_sheet
from host.readers.axes import find_axes
from host.readers.channels import columns_named, natural
from host.readers.headings import SECONDS, split_unit, squeezed, stated_rate, stated_scale, unit_named
from host.readers.roles import is_axis
from host.readers.sheet import MAX_COLUMNS, NoSignalError, Request, Sheet, listed

MAX_ARRAYS = 10_000
_NAME_KEY = re.compile(
    r"(ch|chan|channel|col|column|detector|signal)s?(names?|labels?|list)"
    r"|channels?|columns|names|labels|block0items"
)
_OFFSETS = "offsets"
_SETTINGS_GROUP = re.compile(r"(?i)setting|meta|config|header|info|param|acq|attr|daq")


@dataclass
class Contents:
    """What a reader found. Paths have slashes, and the root's is empty."""

    kind: str
    request: Request
    convention: str = "c"
    arrays: list[Array] = field(default_factory=list)
    # By the path of the group or array that they describe.
    settings: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    # What is there but is no signal, in words.
    others: list[str] = field(default_factory=list)
    # Arrays that are read only if asked for by name.
    previews: set[str] = field(default_factory=set)

    def add(self, array: Array) -> None:
        """Take a signal, a setting or a table of fields, whichever it is."""
        self.require_room(1)
        kind, whole = array.dtype.kind, (slice(None),) * len(array.shape)
        if array.dtype.names and array.dtype.names != ("real", "imag"):
            for name in array.dtype.names:
                self.add(_field(array, name))
        elif kind in "iufSUO" and 0 < array.size <= (MAX_COLUMNS if kind in "SUO" else MAX_CHANNELS):
            self.describe(array.group, {array.name: array.read(whole)})
        if kind in "iuf" and array.size >= MIN_PULSE_SAMPLES:
            self.arrays.append(array)
        elif not array.dtype.names or array.dtype.names == ("real", "imag"):
            what = {
                "b": "logical",
                "c": "complex",
                "V": "complex",
                "S": "text",
                "U": "text",
                "O": "text or cells",
            }
            self.others.append(
                f"{array.path} ({what.get(kind, f'{array.size} value' + 's' * (array.size != 1))})"
            )

    def require_room(self, arrays: int) -> None:
        if len(self.arrays) + len(self.others) + arrays > MAX_ARRAYS:
            raise self.request.refusal(
                f"holds over {MAX_ARRAYS:,} arrays, which is the limit; save the pulses as one array"
            )

    def add_loaded(self, path: str, values: NDArray[Any]) -> None:
        self.add(Array(path, values.shape, values.dtype, values.__getitem__))

    def describe(self, path: str, attributes: dict[str, Any]) -> None:
        self.settings[path] |= {str(key): _plain(value) for key, value in attributes.items()}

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
                unit = stated_scale(self.settings.get(f"{place}/{key}".lstrip("/"), {}))[0]
                is_timing = unit in SECONDS or (unit or "").endswith("Hz")
                merged.setdefault(key, f"{value} {unit}" if is_timing else value)
        return merged


def _field(table: Array, name: str) -> Array:
    dtype = table.dtype[name]

    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        outer = len(table.shape)
        return table.read(index[:outer])[name][(slice(None),) * outer + index[outer:]]

    return Array(f"{table.path}/{name}".lstrip("/"), (*table.shape, *dtype.shape), dtype.base, read)


def _plain(value: Any) -> Any:
    """A number, a text, or a list of them."""
    items = np.asarray(value).reshape(-1)[:MAX_COLUMNS].tolist()
    items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in items]
    items = [item.strip() if isinstance(item, str) else item for item in items]
    return items[0] if len(items) == 1 else items


def container_sheet(contents: Contents) -> Sheet:
    request, kind = contents.request, contents.kind
    name, arrays = choose_arrays(contents)
    first = arrays[0]
    beside = vectors_around(arrays, contents)
    axis_vectors = [each for each in beside if _is_axis(each)]
    if first.is_vector and (len(arrays) > 1 or request.stated.axes in (None, ("samples",))):
        time = [_timed(each, contents) for each in axis_vectors if each.size == first.size]
        sheet = vector_sheet(kind, [*time, *arrays], request)
        if len(arrays) == 1 and len(request.wanted) == 1 and request.stated.columns is None:
            # The name of a lone variable is no channel's.
            sheet.columns[-1].name = request.wanted[0]
    else:
        names = _channel_names(first, request.wanted)
        times = [each for each in axis_vectors if each.size in first.shape]
        axes = find_axes(
            first.shape,
            first.read,
            request,
            convention=contents.convention,
            channels=len(names),
            samples=times[0].size if times else None,
        )
        fitting = (each for each in times if each.size == first.shape[axes.index("samples")])
        vector = next(fitting, None)
        sheet = matrix_sheet(kind, first, axes, request, names, vector and _timed(vector, contents))
    if offsets := next((each for each in beside if (each.group, each.name) == (first.group, _OFFSETS)), None):
        sheet.windows = _offsets(offsets, sheet, request)
    elif isinstance(few := first.settings.get(_OFFSETS), list) and few[-1:] == [sheet.rows] and not few[0]:
        sheet.windows = np.array(few, np.int64)
    sheet.array = name
    named_unit = split_unit(first.name)[1] or unit_named(first.name)
    if len(arrays) == 1 and unit_factor(named_unit or "", "V") and first.name.lower() != "v":
        for column in sheet.columns:
            column.unit = column.unit or (None if is_axis(column) else named_unit)
    return sheet


def vectors_around(arrays: list[Array], contents: Contents) -> list[Array]:
    """The other vectors in the signal's group, then those in the groups that hold it."""
    group, taken = arrays[0].group, {array.path for array in arrays}
    around = (
        each
        for each in contents.arrays
        if each.is_vector
        and each.path not in taken
        and (not each.group or f"{group}/".startswith(f"{each.group}/"))
    )
    return sorted(around, key=lambda each: -len(each.group))


def _timed(vector: Array, contents: Contents) -> Array:
    """The unit of the signals around it is not that of a time vector."""
    own = contents.settings.get(vector.path, {})
    return replace(vector, settings=own if stated_scale(own)[0] in SECONDS else {})


def _is_axis(vector: Array) -> bool:
    return is_axis(vector_column(vector))


def _channel_names(array: Array, wanted: tuple[str, ...]) -> list[str]:
    """A list under a key that says so or, under any other, one that has the instrument's channels."""
    lists = {
        key: names
        for key, value in array.settings.items()
        if len(names := _texts(value)) in array.shape and len(set(names)) == len(names)
    }
    by_key = (names for key, names in lists.items() if _NAME_KEY.fullmatch(squeezed(key)))
    by_content = (
        names for names in lists.values() if wanted and all(columns_named(name, names) for name in wanted)
    )
    return next(by_key, None) or next(by_content, [])


def _texts(value: Any) -> list[str]:
    """Of a list, or of one that was saved as a single text: `a, b`, `a;b` or `["a", "b"]`."""
    if isinstance(value, str):
        inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        return [name.strip(" \"'") for name in re.split(r"[,;\t]", inner)]
    return value if isinstance(value, list) and all(isinstance(name, str) for name in value) else []


def _offsets(vector: Array, sheet: Sheet, request: Request) -> NDArray[np.int64] | int | None:
    request.require_loadable(8 * vector.size)
    values = vector.values(0, vector.size)
    if vector.size <= len(sheet.columns) and values[-1] != sheet.rows:
        # One for each channel: levels, not rows.
        return sheet.windows
    if sheet.windows or values[0] != 0 or values[-1] != sheet.rows or not (values[1:] > values[:-1]).all():
        raise request.refusal(
            f"its '{_OFFSETS}' must rise from 0 to its {sheet.rows:,} rows, to say where each pulse starts "
            "and the last one ends"
        )
    return values.astype(np.int64)


def choose_arrays(contents: Contents) -> tuple[str, list[Array]]:
    """One array, or vectors that are each a channel, with the name by which `--array` would choose them."""
    request, asked = contents.request, contents.request.stated.array
    candidates = _candidates(contents)
    if not candidates:
        only = f", only {listed(contents.others)}" if contents.others else ""
        raise NoSignalError(
            f"{request.path}: holds no signal{only}; it needs an array of {MIN_PULSE_SAMPLES} or more "
            "real numbers"
        )
    chosen = _asked_for(asked, candidates, contents) if asked else _evident(candidates, contents)
    if chosen is None:
        shown = listed(f"'{name}' {_extent(arrays)}" for name, arrays in candidates.items())
        cause = f"has no signal {asked!r}, only" if asked else "holds several arrays:"
        best = max(candidates, key=lambda name: sum(array.size for array in candidates[name]))
        lone, advice = _lone_vectors(candidates, candidates[best][0].size), "choose one"
        if 1 < len(lone) == len(request.wanted):
            best = ",".join(array.path for array in lone)
            advice = f"say which are {listed(request.wanted)}, in that order"
        raise request.refusal(
            f"{cause} {shown}; {advice}, as with {request.settle('--array', best, array=best)}"
        )
    request.require_few_columns(len(chosen[1]))
    return chosen[0], [replace(array, settings=contents.settings_of(array.path)) for array in chosen[1]]


def _extent(arrays: list[Array]) -> str:
    return str(arrays[0].shape) if len(arrays) == 1 else f"({len(arrays)} channels of {arrays[0].size:,})"


def _candidates(contents: Contents) -> dict[str, list[Array]]:
    """Vectors of one group, length and rate belong together. Times and offsets are no candidates."""
    alike: dict[object, list[Array]] = defaultdict(list)
    claimed = {name.casefold() for name in contents.request.wanted}
    for array in contents.arrays:
        if not array.is_vector:
            alike[array.path].append(array)
        elif array.name.casefold() in claimed or not (array.name == _OFFSETS or _is_axis(array)):
            rate = stated_rate(contents.settings.get(array.path, {}))
            alike[array.group, array.size, rate and rate.hz].append(array)
    groups = [arrays[0].group for arrays in alike.values() if len(arrays) > 1]
    candidates = {}
    for arrays in alike.values():
        # Only TDMS keeps its channels in an order that means something.
        if contents.kind != "TDMS":
            arrays.sort(key=lambda array: natural(array.name))
        is_whole_group = len(arrays) > 1 and arrays[0].group and groups.count(arrays[0].group) == 1
        candidates[arrays[0].group if is_whole_group else ",".join(array.path for array in arrays)] = arrays
    return candidates


def _evident(candidates: dict[str, list[Array]], contents: Contents) -> tuple[str, list[Array]] | None:
    longest = max(arrays[0].size for arrays in candidates.values())
    left = [
        (name, arrays)
        for name, arrays in candidates.items()
        # A few numbers beside a long signal are its gains or angles.
        if arrays[0].path not in contents.previews
        and (arrays[0].size > MAX_CHANNELS or arrays[0].size * MAX_CHANNELS > longest)
    ]
    if len(left) > 1 and (wanted := contents.request.wanted):
        left = [
            (name, arrays)
            for name, arrays in left
            if all(columns_named(channel, [array.name for array in arrays]) for channel in wanted)
        ]
    return left[0] if len(left) == 1 else _one_in_each_group(candidates, longest, contents.request.wanted)


def _lone_vectors(candidates: dict[str, list[Array]], size: int) -> list[Array]:
    alone = (arrays[0] for arrays in candidates.values() if len(arrays) == 1)
    return [array for array in alone if array.is_vector and array.size == size]


def _one_in_each_group(
    candidates: dict[str, list[Array]], size: int, wanted: tuple[str, ...]
) -> tuple[str, list[Array]] | None:
    """As in fwd/data and side/data, where the groups bear the channels' names."""
    lone = _lone_vectors(candidates, size)
    groups = [array.group.rpartition("/")[2] for array in lone]
    found = [columns_named(channel, groups) for channel in wanted]
    if not found or any(len(places) != 1 for places in found):
        return None
    arrays = [replace(lone[k], heading=groups[k]) for (k,) in found]
    return ",".join(array.path for array in arrays), arrays


def _asked_for(
    asked: str, candidates: dict[str, list[Array]], contents: Contents
) -> tuple[str, list[Array]] | None:
    def named(text: str) -> list[Array]:
        text = text.strip().strip("/")
        exact = [array for array in contents.arrays if text in (array.path, array.path.replace("/", "."))]
        return exact or [array for array in contents.arrays if array.name == text]

    if asked in candidates:
        return asked, candidates[asked]
    within = [arrays for arrays in candidates.values() if arrays[0].group == asked.strip("/")]
    if len(within) == 1:
        return asked, within[0]
    found = [named(asked)] if named(asked) else [named(part) for part in asked.split(",")]
    if any(len(arrays) != 1 for arrays in found):
        return None
    arrays = [arrays[0] for arrays in found]
    if len(arrays) > 1 and not all(array.is_vector and array.size == arrays[0].size for array in arrays):
        raise contents.request.refusal(f"{asked!r} are not vectors of one length; choose one array")
    return asked, arrays
