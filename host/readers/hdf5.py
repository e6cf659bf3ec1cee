"""HDF5, and MATLAB's version 7.3, which is HDF5 with every array's axes reversed."""

from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from edge.contracts.instrument import MAX_CHANNELS
from host.readers.arrays import Array
from host.readers.container import Contents, container_sheet
from host.readers.sheet import MAX_COLUMNS, Request, Sheet

_MATLAB_NUMBERS = ("double", "single", "int", "uint")


def open_sheet(request: Request, stack: ExitStack, *, matlab: bool = False) -> Sheet:
    contents = Contents("MATLAB 7.3", request, "matlab") if matlab else Contents("HDF5", request)
    with request.library(contents.kind):
        # Without locking, files open on read-only and network drives too.
        file = stack.enter_context(h5py.File(request.path, "r", locking=False))
        contents.describe("", _attributes(file))
        take = _take_matlab if matlab else _take
        file.visititems(lambda path, item: take(contents, path, item))
        return container_sheet(contents)


def _attributes(item: Any) -> dict[str, Any]:
    attributes = {}
    for key in item.attrs:
        try:
            attributes[key] = item.attrs[key]
        except (OSError, TypeError):
            # Of a type that NumPy has no equal for, and so no rate, unit or name.
            continue
    return attributes


def _take(contents: Contents, path: str, item: Any) -> None:
    contents.describe(path, _attributes(item))
    if not isinstance(item, h5py.Dataset) or item.shape is None:
        return
    if item.size and not item.is_virtual and not item.id.get_storage_size():
        contents.others.append(f"{path} (never written)")
    else:
        contents.add(Array(path, item.shape, item.dtype, item.__getitem__, pieces=item.chunks))


def _take_matlab(contents: Contents, path: str, item: Any) -> None:
    if path.startswith("#") or not isinstance(item, h5py.Dataset) or "MATLAB_sparse" in item.parent.attrs:
        return
    kind = _class_of(item)
    if "MATLAB_empty" in item.attrs:
        contents.others.append(f"{path} (empty)")
    elif kind.startswith(_MATLAB_NUMBERS):
        pieces = item.chunks and item.chunks[::-1]
        contents.add(
            Array(path, item.shape[::-1], item.dtype, lambda index: item[index[::-1]].T, pieces=pieces)
        )
    elif texts := _texts(item):
        contents.add_loaded(path, np.array(texts))
    elif kind == "cell":
        _take_cells(contents, path, item)
    else:
        contents.others.append(f"{path} ({kind})")


def _take_cells(contents: Contents, path: str, item: Any) -> None:
    """A field of an array of structs is stored as cells are, but has no class."""
    contents.require_room(item.size)
    cells = [item.file[reference] for reference in item[()].flat]
    is_field, (struct, _, field) = "MATLAB_class" not in item.attrs, path.rpartition("/")
    if is_field and all(getattr(cell, "size", 0) <= MAX_CHANNELS for cell in cells):
        contents.others.append(f"{path} (a few values in each struct)")
        return
    for index, cell in enumerate(cells, start=1):
        place = f"{struct}({index})/{field}" if is_field else f"{path}/{index}"
        _take_matlab(contents, place, cell)
        if isinstance(cell, h5py.Group):
            cell.visititems(lambda inner, each, place=place: _take_matlab(contents, f"{place}/{inner}", each))


def _class_of(item: Any) -> str:
    default = "cell" if item.dtype.kind == "O" else "double"
    kind = item.attrs.get("MATLAB_class", default)
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _texts(item: Any) -> list[str]:
    """The rows of a char array, or the texts in a cell array."""
    if item.size > MAX_COLUMNS or item.ndim != 2:
        return []
    if _class_of(item) == "char":
        return ["".join(map(chr, row)) for row in item[()].T.tolist()]
    cells = [item.file[reference] for reference in item[()].flat] if _class_of(item) == "cell" else []
    if all(isinstance(cell, h5py.Dataset) and _class_of(cell) == "char" for cell in cells):
        return [text for cell in cells for text in _texts(cell)]
    return []
