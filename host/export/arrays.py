"""Arrow arrays, made and read through their buffers.

Wherever pyarrow itself converts to or from Python or NumPy (`pa.array`, `pa.scalar`, `to_numpy`), it first
imports pandas, which would double the time of a short command.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from edge.records.clock import utc_in_microseconds

UTC_TIME = pa.timestamp("us", "UTC")


def from_numpy(values: NDArray[Any], valid: ArrayLike | None = None) -> pa.Array:
    data = _bitmap(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_bitmap(valid), data])


def from_values(values: Iterable[Any], kind: pa.DataType) -> pa.Array:
    """Text, times, booleans or 64-bit numbers. None becomes null."""
    items = list(values)
    valid = np.array([item is not None for item in items], bool)
    if kind == pa.string():
        encoded = [(item or "").encode() for item in items]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        buffers = [_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
        return pa.Array.from_buffers(kind, len(items), buffers)
    if kind == UTC_TIME:
        items = [item and utc_in_microseconds(item) for item in items]
    dtype = {pa.float64(): "float64", pa.bool_(): "bool"}.get(kind, "int64")
    return from_numpy(np.array([0 if item is None else item for item in items], dtype), valid).view(kind)


def from_codes(names: Iterable[str | None], codes: NDArray[Any]) -> pa.Array:
    """The name at each of these indices."""
    return from_values(names, pa.string()).take(from_numpy(codes))


def repeated(value: object, rows: int, kind: pa.DataType | None = None) -> pa.Array:
    """Text, unless `kind` says otherwise."""
    return pa.repeat(from_values([value], kind or pa.string())[0], rows)


def to_floats(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Null becomes NaN."""
    filled = column.cast(pa.float64()).fill_null(from_values([np.nan], pa.float64())[0]).combine_chunks()
    return np.frombuffer(filled.buffers()[1], np.float64, len(filled), 8 * filled.offset)


def _bitmap(bits: ArrayLike | None) -> pa.Buffer | None:
    return None if bits is None else pa.py_buffer(np.packbits(np.asarray(bits), bitorder="little"))
