"""Arrays as raw tables: reading them in blocks, and inferring which axis is time, channels or pulses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edge.acquire.recording import BLOCK_FRAMES
from edge.acquire.samples import delivered_type, rails_of
from edge.contracts.instrument import MAX_CHANNELS
from host.readers.headers import rate_from_settings, scale_from_settings
from host.readers.table import HEAD_ROWS, Column, RawTable, ReadOptions, RowBlock, interleave

_READ_BYTES = 2 << 20
_MAX_READ_BYTES = 128 << 20
Axes = tuple[str, ...]
# Whose customary order of axes breaks a tie. An .npy file is expected in the order that a node reads.
Convention = Literal["npy", "matlab", "c"]
STREAM, SEGMENTED = ("samples", "channels"), ("pulses", "samples", "channels")
# An axis this many times shorter than every other is the channels, whatever the instrument.
_CLEARLY_SHORTER = 4
_CORNER = 256


@dataclass
class LazyArray:
    """Numbers in a file, read only when they are asked for."""

    # Its place in the file, with slashes.
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[tuple[slice, ...]], NDArray[Any]]
    # Its attributes, then the scalars, texts and attributes around it, nearest first.
    settings: dict[str, Any] = field(default_factory=dict)
    # The shape of its storage chunks, which are best read whole.
    chunks: tuple[int, ...] | None = None
    # Its group, for formats in which a name may contain a slash.
    parent: str | None = None
    # The name of its column, if that differs from its own name.
    heading: str | None = None

    @property
    def name(self) -> str:
        return self.path.removeprefix(f"{self.group}/")

    @property
    def group(self) -> str:
        return self.path.rpartition("/")[0] if self.parent is None else self.parent

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        return len(self.shape) <= 2 and self.size == max(self.shape)

    def along(self, axis: int, start: int, stop: int) -> NDArray[Any]:
        return self.read(
            tuple(slice(start, stop) if k == axis else slice(None) for k in range(len(self.shape)))
        )

    def values(self, start: int, stop: int) -> NDArray[Any]:
        """A slice of a vector, whichever axis it lies along."""
        return self.along(self.shape.index(self.size), start, stop).reshape(-1)

    def step(self, axis: int) -> int:
        """How much of this axis to read at once."""
        row_bytes = self.size // self.shape[axis] * self.dtype.itemsize
        chunk = self.chunks[axis] if self.chunks else 1
        rows = max(1, _READ_BYTES // row_bytes // chunk) * chunk
        return max(1, min(rows, _MAX_READ_BYTES // row_bytes))


def column_of(name: str, head: NDArray[Any], settings: dict[str, Any], channel: int = 0) -> Column:
    unit, gain = scale_from_settings(settings, channel)
    rails = rails_of(head.dtype) if head.dtype.kind in "iu" else None
    return Column(name, head, unit, gain, rate_from_settings(settings), rails)


def vector_column(vector: LazyArray) -> Column:
    return column_of(vector.heading or vector.name, vector.values(0, HEAD_ROWS), vector.settings)


def vector_table(kind: str, vectors: list[LazyArray], options: ReadOptions) -> RawTable:
    options.require_few_columns(len(vectors))
    length = vectors[0].size

    def read(chosen: list[int], key: int | None) -> Iterator[RowBlock]:
        first = vectors[chosen[0]]
        step = first.step(first.shape.index(length))
        for start in range(0, length, step):
            with options.translate_errors(kind):
                parts = [vectors[k].values(start, start + step) for k in chosen]
                keys = None if key is None else vectors[key].values(start, start + step)
            yield from interleave(parts, keys)

    return RawTable(kind, list(map(vector_column, vectors)), length, read, vectors[-1].dtype.name)


def matrix_table(
    kind: str,
    array: LazyArray,
    axes: Axes,
    options: ReadOptions,
    names: list[str],
    time: LazyArray | None = None,
) -> RawTable:
    """A separate vector of times becomes the last column."""
    sizes = dict(zip(axes, array.shape, strict=True))
    count, has_pulse_axis = sizes.get("channels", 1), "pulses" in axes
    options.require_few_columns(count)
    if has_pulse_axis:
        options.require_short_window(sizes["samples"])
    axis = axes.index("pulses" if has_pulse_axis else "samples")
    order = [axes.index(name) for name in SEGMENTED if name in axes]

    def rows(start: int, stop: int) -> NDArray[Any]:
        with options.translate_errors(kind):
            return array.along(axis, start, stop).transpose(order).reshape(-1, count)

    def read(chosen: list[int], key: int | None) -> Iterator[RowBlock]:
        step, dtype = array.step(axis), delivered_type(array.dtype)
        for start in range(0, array.shape[axis], step):
            part, keys = rows(start, start + step), None
            if key is not None:
                with options.translate_errors(kind):
                    keys = time.values(start, start + step) if time and key == count else part[:, key]
            if chosen == list(range(count)) and part.flags.c_contiguous and part.dtype == dtype:
                yield RowBlock(part, keys)
            elif has_pulse_axis:
                yield RowBlock(np.ascontiguousarray(part[:, chosen], dtype))
            else:
                yield from interleave([part[:, k] for k in chosen], keys)

    head = rows(0, math.ceil(HEAD_ROWS / sizes["samples"]) if has_pulse_axis else HEAD_ROWS)[:BLOCK_FRAMES]
    names = names if len(names) == count else [""] * count
    columns = [column_of(name, head[:, k], array.settings, k) for k, name in enumerate(names)]
    if time:
        columns.append(vector_column(time))
    table = RawTable(kind, columns, array.size // count, read, array.dtype.name, axes=axes)
    if has_pulse_axis:
        table.windows, table.may_hold_time = sizes["samples"], time is not None
    return table


def find_axes(
    array: LazyArray,
    options: ReadOptions,
    convention: Convention,
    channels: int = 0,
    samples: int | None = None,
) -> Axes:
    """Name each axis. `channels` and `samples` are the counts that the file states elsewhere, if any."""
    shape, stated = array.shape, options.sidecar
    if stated.axes is not None:
        if stated.axes[0] == "pulses" and len(stated.axes) == len(shape) + 1:
            # The file is one capture.
            return stated.axes[1:]
        if len(stated.axes) != len(shape):
            raise options.error(f"its shape is {shape}, but {len(stated.axes)} axes were named; name each")
        return stated.axes
    if len(shape) == 1:
        return ("samples",)
    if len(shape) > 3:
        raise options.error(
            f"its shape is {shape}; expected (samples, channels) or (pulses, samples, channels)"
        )
    usual = STREAM if len(shape) == 2 else SEGMENTED
    layouts: list[Axes] = list(permutations(usual))
    layouts = [each for each in layouts if shape[each.index("samples")] == samples] or layouts
    count = channels or len(stated.channels or ()) or (0 if stated.columns else len(options.wanted))
    fitting = [each for each in layouts if shape[each.index("channels")] == count]
    likely = fitting or _by_size(shape, layouts, convention)
    if len(shape) == 2 and count == 1 and not fitting and min(shape) > 2:
        likely = []
    if convention == "npy" and usual in likely:
        return usual
    if len(likely) == 1:
        return likely[0]
    if len(shape) == 3 and len(likely) == 2:
        first = likely[0]
        is_customary = first == SEGMENTED or (first[0] == "pulses" and convention != "matlab")
        if is_customary and not _smoother_across_pulses(array.read((slice(_CORNER),) * 3), first):
            return first
    if len(likely) < 2:
        likely = [each for each in layouts if shape[each.index("channels")] <= MAX_CHANNELS]
        likely += [("pulses", "samples"), ("samples", "pulses")] if len(shape) == 2 else []
    if not likely:
        raise options.error(f"no axis of its shape {shape} is within the limit of {MAX_CHANNELS} channels")
    limit = f", and the limit is {MAX_CHANNELS} channels" if min(shape) > MAX_CHANNELS else ""
    raise options.error(
        f"its shape {shape} does not show which axis is time{limit}: it may be "
        f"{' or '.join(','.join(each) for each in likely)}; say which, as with "
        f"{options.hint('--layout', ','.join(likely[0]), axes=likely[0])}"
    )


def stack_channels(matrices: list[LazyArray]) -> LazyArray:
    """Matrices of one shape, along a last axis."""
    first, dtype = matrices[0], np.result_type(*(each.dtype for each in matrices))

    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        return np.stack([each.read(index[:2]) for each in matrices[index[2]]], axis=-1)

    chunks = first.chunks and (*first.chunks, 1)
    return replace(first, shape=(*first.shape, len(matrices)), dtype=dtype, read=read, chunks=chunks)


def stacked_axes(stack: LazyArray, options: ReadOptions) -> Axes:
    """Neighbouring samples are alike, and neighbouring pulses no more so than any two (von Neumann ratio)."""
    if stated := tuple(axis for axis in options.sidecar.axes or () if axis != "channels"):
        if len(stated) == 2:
            return (*stated, "channels")
    else:
        corner = stack.read((slice(4 * _CORNER),) * 3).astype(np.float32)
        with np.errstate(all="ignore"):
            down, across = (np.mean(np.diff(corner, axis=k) ** 2) / corner.var(axis=k).mean() for k in (0, 1))
        if across < down / 2 or down < across / 2:
            return SEGMENTED if across < down else ("samples", "pulses", "channels")
    raise options.error(
        f"has a matrix {stack.shape[:2]} for each channel, which may be pulses,samples or samples,pulses; "
        f"say which, as with {options.hint('--layout', 'pulses,samples', axes=SEGMENTED[:2])}"
    )


def _by_size(shape: tuple[int, ...], layouts: list[Axes], convention: Convention) -> list[Axes]:
    if len(layouts) == 1 or (convention == "npy" and shape[-1] <= min(shape[-2], MAX_CHANNELS)):
        return layouts[:1]
    least, next_least, *_ = sorted(shape)
    # A squarish matrix may as well be one channel's pulses.
    has_rival = next_least <= MAX_CHANNELS or len(shape) == 2
    if least > MAX_CHANNELS or (least * _CLEARLY_SHORTER > next_least and has_rival):
        return []
    return [each for each in layouts if shape[each.index("channels")] == least]


def _smoother_across_pulses(corner: NDArray[Any], axes: Axes) -> bool:
    """A signal changes less from sample to sample than from particle to particle."""
    if min(corner.shape[axes.index(axis)] for axis in SEGMENTED[:2]) < 2:
        return bool(corner.shape[axes.index("samples")] < 2)
    with np.errstate(all="ignore"):
        across, along = (np.diff(corner.astype(float), axis=axes.index(axis)).std() for axis in SEGMENTED[:2])
    return bool(across < 0.7 * along)
