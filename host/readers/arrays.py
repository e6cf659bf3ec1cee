"""An array of any order of axes, or several vectors, as a sheet."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.recording import BLOCK_FRAMES
from edge.acquire.samples import delivered_type, rails_of
from host.readers.axes import CUT, Axes
from host.readers.headings import stated_rate, stated_scale
from host.readers.sheet import OPENING_ROWS, Column, Request, Rows, Sheet, interleave
from host.readers.windows import require_short

_READ_BYTES = 2 << 20
_MOST_READ_BYTES = 128 << 20


@dataclass
class Array:
    """Numbers in a file, read only when they are asked for."""

    # Its place in the file, with slashes.
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[tuple[slice, ...]], NDArray[Any]]
    # Its attributes, then the scalars, texts and attributes around it, nearest first.
    settings: dict[str, Any] = field(default_factory=dict)
    # The shape of the pieces in which it is stored, which are best read whole.
    pieces: tuple[int, ...] | None = None
    # Its group, where its own name may have a slash in it.
    parent: str | None = None
    # What its column is called, where that is not its own name.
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
        """Of a vector."""
        return self.along(self.shape.index(self.size), start, stop).reshape(-1)

    def step(self, axis: int) -> int:
        """How much of this axis to read at once."""
        row_bytes = self.size // self.shape[axis] * self.dtype.itemsize
        piece = self.pieces[axis] if self.pieces else 1
        rows = max(1, _READ_BYTES // row_bytes // piece) * piece
        return max(1, min(rows, _MOST_READ_BYTES // row_bytes))


def column_of(name: str, opening: NDArray[Any], settings: dict[str, Any], channel: int = 0) -> Column:
    unit, gain = stated_scale(settings, channel)
    rails = rails_of(opening.dtype) if opening.dtype.kind in "iu" else None
    return Column(name, opening, unit, gain, stated_rate(settings), rails)


def vector_column(vector: Array, channel: int = 0) -> Column:
    return column_of(vector.heading or vector.name, vector.values(0, OPENING_ROWS), vector.settings, channel)


def vector_sheet(kind: str, vectors: list[Array], request: Request) -> Sheet:
    request.require_few_columns(len(vectors))
    length = vectors[0].size

    def read(chosen: list[int], key: int | None) -> Iterator[Rows]:
        first = vectors[chosen[0]]
        step = first.step(first.shape.index(length))
        for start in range(0, length, step):
            with request.library(kind):
                parts = [vectors[k].values(start, start + step) for k in chosen]
                keys = None if key is None else vectors[key].values(start, start + step)
            yield from interleave(parts, keys)

    return Sheet(kind, list(map(vector_column, vectors)), length, read, vectors[-1].dtype.name)


def matrix_sheet(
    kind: str, array: Array, axes: Axes, request: Request, names: list[str], time: Array | None = None
) -> Sheet:
    """A separate vector of times becomes the last column."""
    sizes = dict(zip(axes, array.shape, strict=True))
    count, is_cut = sizes.get("channels", 1), "pulses" in axes
    request.require_few_columns(count)
    if is_cut:
        require_short(sizes["samples"], "each pulse", request)
    axis = axes.index("pulses" if is_cut else "samples")
    order = [axes.index(name) for name in CUT if name in axes]

    def rows(start: int, stop: int) -> NDArray[Any]:
        with request.library(kind):
            return array.along(axis, start, stop).transpose(order).reshape(-1, count)

    def read(chosen: list[int], key: int | None) -> Iterator[Rows]:
        step, dtype = array.step(axis), delivered_type(array.dtype)
        for start in range(0, array.shape[axis], step):
            part, keys = rows(start, start + step), None
            if key is not None:
                with request.library(kind):
                    keys = time.values(start, start + step) if time and key == count else part[:, key]
            if chosen == list(range(count)) and part.flags.c_contiguous and part.dtype == dtype:
                yield Rows(part, keys)
            elif is_cut:
                yield Rows(np.ascontiguousarray(part[:, chosen], dtype))
            else:
                yield from interleave([part[:, k] for k in chosen], keys)

    opening = rows(0, math.ceil(OPENING_ROWS / sizes["samples"]) if is_cut else OPENING_ROWS)[:BLOCK_FRAMES]
    names = names if len(names) == count else [""] * count
    columns = [column_of(name, opening[:, k], array.settings, k) for k, name in enumerate(names)]
    if time:
        columns.append(vector_column(time))
    windows = sizes["samples"] if is_cut else None
    return Sheet(
        kind,
        columns,
        array.size // count,
        read,
        array.dtype.name,
        windows,
        axes=axes,
        may_hold_time=not is_cut or time is not None,
    )
