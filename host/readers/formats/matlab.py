"""MATLAB files: versions 4 to 7 through SciPy, and 7.3 as HDF5."""

import math
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import IO, Any

import numpy as np
from scipy.io import matlab

from host.readers.array_picker import ArrayCatalogue, pick_table
from host.readers.table import RawTable, ReadOptions

_KIND = "MATLAB"
# Classes whose shape does not show how much memory they take.
_NESTED_CLASSES = ("struct", "cell", "object", "sparse", "function", "opaque")
_HEADER_BYTES, _COMPRESSED = 128, 15


def open_table(options: ReadOptions, stack: ExitStack) -> RawTable:
    catalogue = ArrayCatalogue(_KIND, options, "matlab")
    with options.translate_errors(_KIND), options.path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if matlab.matfile_version(file)[0] == 2:
            from host.readers.formats import hdf5

            return hdf5.open_table(options, stack, matlab=True)
        variables = matlab.whosmat(file)
        sizes = (
            math.prod(map(int, shape)) * _value_bytes(kind)
            for _, shape, kind in variables
            if kind != "sparse"
        )
        options.require_loadable(max(sum(sizes), options.path.stat().st_size))
        if any(kind in _NESTED_CLASSES for _, _, kind in variables) and matlab.matfile_version(file)[0]:
            for size in accumulate(_inflated_sizes(file)):
                options.require_loadable(size)
        loaded = matlab.loadmat(file)
        for name, _, kind in variables:
            if name in loaded and not name.startswith("__"):
                _add_variable(catalogue, name, loaded[name], kind)
        return pick_table(catalogue)


def _inflated_sizes(file: IO[bytes]) -> Iterator[int]:
    """Inflate every compressed variable a small piece at a time, and yield the size of each piece."""
    file.seek(_HEADER_BYTES - 2)
    tag = struct.Struct("<2I" if file.read(2) == b"IM" else ">2I")
    while len(start := file.read(tag.size)) == tag.size:
        kind, length = tag.unpack(start)
        end, inflater = file.tell() + length, zlib.decompressobj()
        while kind == _COMPRESSED and (piece := file.read(min(end - file.tell(), 1 << 14))):
            yield len(inflater.decompress(piece))
        file.seek(end)


def _value_bytes(kind: str) -> int:
    return np.dtype(kind).itemsize if kind.startswith(("int", "uint", "single")) else 8


def _add_variable(catalogue: ArrayCatalogue, path: str, value: Any, kind: str | None = None) -> None:
    if type(value) is not np.ndarray or kind == "logical":
        is_known = kind in ("logical", "sparse")
        catalogue.others.append(f"{path} ({kind if is_known else 'an object, such as a table or a string'})")
    elif value.dtype.names:
        for index, element in enumerate(value.flat, start=1):
            for name in value.dtype.names:
                place = f"{path}/{name}" if value.size == 1 else f"{path}({index})/{name}"
                _add_variable(catalogue, place, element[name])
    elif value.dtype.hasobject:
        if all(
            isinstance(cell, np.ndarray) and cell.dtype.kind == "U" and cell.size == 1 for cell in value.flat
        ):
            catalogue.add_loaded(path, np.array([cell.item() for cell in value.flat], str))
        else:
            for index, cell in enumerate(value.flat, start=1):
                _add_variable(catalogue, f"{path}/{index}", cell)
    else:
        # MATLAB stores whole doubles in the narrowest integers that hold them, whose limits are no rails.
        is_narrowed = value.dtype.kind in "iu" and (
            kind == "double" or (not kind and value.dtype.kind == "u")
        )
        catalogue.add_loaded(path, value.astype(np.float64) if is_narrowed else value)
