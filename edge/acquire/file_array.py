"""An array that lies uncompressed in a file, read a block at a time in constant memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.samples import Rails, delivered_type, rails_of
from edge.contracts.errors import PolarpulseError


@dataclass(frozen=True)
class StoredArray:
    """(frames, channels) or (windows, frames, channels). A row is one step along the first axis."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool = False
    # Three bytes a sample. `dtype` is then the int32 of the same byte order.
    packed_24: bool = False
    rate_hz: float | None = None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * (3 if self.packed_24 else self.dtype.itemsize)

    @property
    def sample_type(self) -> str:
        return "int24" if self.packed_24 else self.dtype.name

    @property
    def rails(self) -> Rails | None:
        return (-(2.0**23), 2.0**23 - 1) if self.packed_24 else rails_of(self.dtype)


class RowReader:
    """Delivers rows in C order, as a block's type, with those channels that are in `order`."""

    def __init__(self, array: StoredArray, file: FileIO, block_rows: int, order: list[int]) -> None:
        self._array, self._file = array, file
        self._order = None if order == list(range(array.shape[-1])) else order
        shape = (min(block_rows, array.shape[0]), *array.shape[1:-1], len(order))
        self._block = np.empty(shape, delivered_type(array.dtype))
        self._direct = not (array.fortran_order or array.packed_24 or self._order) and (
            array.dtype == self._block.dtype
        )
        self._next_row = 0
        self.stopped = False
        file.seek(array.offset)

    def blocks(self, rows: int) -> Iterator[NDArray[Any]]:
        """The next `rows` rows. Every block is the same memory."""
        whole, rest = divmod(rows, len(self._block))
        for block, repeats in ((self._block, whole), (self._block[:rest], int(rest > 0))):
            if not repeats:
                continue
            target = block.data.cast("B")
            size, readinto, direct = len(target), self._file.readinto, self._direct
            for _ in range(repeats):
                if self.stopped:
                    return
                if not direct:
                    self._convert_into(block)
                elif (got := readinto(target)) != size:
                    self._fill(target[got:])
                yield block

    def _convert_into(self, block: NDArray[Any]) -> None:
        array = self._array
        shape = (len(block), *array.shape[1:])
        if array.fortran_order:
            stored = self._read_columns(len(block))
        elif array.packed_24:
            stored = self._read_packed(shape)
        else:
            stored = np.empty(shape, array.dtype)
            self._fill(stored.reshape(-1).view(np.uint8).data)
        block[...] = stored if self._order is None else stored[..., self._order]
        self._next_row += len(block)

    def _read_columns(self, rows: int) -> NDArray[Any]:
        array = self._array
        columns = np.empty((*array.shape[:0:-1], rows), array.dtype)
        for index, column in enumerate(columns.reshape(-1, rows)):
            self._file.seek(array.offset + (index * array.shape[0] + self._next_row) * array.dtype.itemsize)
            self._fill(column.view(np.uint8).data)
        return columns.T

    def _read_packed(self, shape: tuple[int, ...]) -> NDArray[Any]:
        # Overlapping words, three bytes apart, hold each sample in their top bytes; the shift keeps the sign.
        count, dtype = math.prod(shape), self._array.dtype
        raw = np.zeros(3 * count + 1, np.uint8)
        self._fill(raw.data[1:] if dtype.str[0] == "<" else raw.data[:-1])
        words: NDArray[np.int32] = np.ndarray(count, dtype, raw, strides=(3,))
        return (words >> 8).reshape(shape)

    def _fill(self, target: memoryview) -> None:
        while len(target):
            got = self._file.readinto(target)
            if not got:
                raise PolarpulseError(
                    f"{self._array.path}: it shrank while being read; let its writer finish"
                )
            target = target[got:]
