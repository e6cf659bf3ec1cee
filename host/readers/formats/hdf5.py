"""HDF5, and MATLAB's version 7.3, which is HDF5 with every array's axes reversed."""

from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np

from edge.contracts.instrument import MAX_CHANNELS
from host.readers.array_picker import ArrayCatalogue, pick_table
from host.readers.arrays import LazyArray
from host.readers.table import MAX_COLUMNS, RawTable, ReadOptions

_MATLAB_NUMBERS = ("double", "single", "int", "uint")


def open_table(options: ReadOptions, stack: ExitStack, *, matlab: bool = False) -> RawTable:
    catalogue = ArrayCatalogue("MATLAB 7.3", options, "matlab") if matlab else ArrayCatalogue("HDF5", options)
    with options.translate_errors(catalogue.kind):
        # Without locking, files open on read-only and network drives too.
        file = stack.enter_context(h5py.File(options.path, "r", locking=False))
        catalogue.describe("", _attributes(file))
        add = _add_matlab_item if matlab else _add_item
        file.visititems(lambda path, item: add(catalogue, path, item))
        return pick_table(catalogue)


def _attributes(item: Any) -> dict[str, Any]:
    attributes = {}
    for key in item.attrs:
        try:
            attributes[key] = item.attrs[key]
        except (OSError, TypeError):
            # NumPy has no such type, so it cannot be a rate, unit or name.
            continue
    return attributes


def _add_item(catalogue: ArrayCatalogue, path: str, item: Any) -> None:
    catalogue.describe(path, _attributes(item))
    if not isinstance(item, h5py.Dataset) or item.shape is None:
        return
    if item.size and not item.is_virtual and not item.id.get_storage_size():
        catalogue.others.append(f"{path} (never written)")
    else:
        catalogue.add(LazyArray(path, item.shape, item.dtype, item.__getitem__, chunks=item.chunks))


def _add_matlab_item(catalogue: ArrayCatalogue, path: str, item: Any) -> None:
    if path.startswith("#") or not isinstance(item, h5py.Dataset) or "MATLAB_sparse" in item.parent.attrs:
        return
    kind = _class_of(item)
    if "MATLAB_empty" in item.attrs:
        catalogue.others.append(f"{path} (empty)")
    elif kind.startswith(_MATLAB_NUMBERS):
        chunks = item.chunks and item.chunks[::-1]
        catalogue.add(
            LazyArray(path, item.shape[::-1], item.dtype, lambda index: item[index[::-1]].T, chunks=chunks)
        )
    elif strings := _strings(item):
        catalogue.add_loaded(path, np.array(strings))
    elif kind == "cell":
        _add_cells(catalogue, path, item)
    else:
        catalogue.others.append(f"{path} ({kind})")


def _add_cells(catalogue: ArrayCatalogue, path: str, item: Any) -> None:
    """A field of an array of structs is stored as cells are, but has no class."""
    catalogue.require_room(item.size)
    cells = [item.file[reference] for reference in item[()].flat]
    is_field, (struct, _, field) = "MATLAB_class" not in item.attrs, path.rpartition("/")
    if is_field and all(getattr(cell, "size", 0) <= MAX_CHANNELS for cell in cells):
        catalogue.others.append(f"{path} (a few values in each struct)")
        return
    for index, cell in enumerate(cells, start=1):
        place = f"{struct}({index})/{field}" if is_field else f"{path}/{index}"
        _add_matlab_item(catalogue, place, cell)
        if isinstance(cell, h5py.Group):
            cell.visititems(
                lambda inner, each, place=place: _add_matlab_item(catalogue, f"{place}/{inner}", each)
            )


def _class_of(item: Any) -> str:
    default = "cell" if item.dtype.kind == "O" else "double"
    kind = item.attrs.get("MATLAB_class", default)
    return kind.decode() if isinstance(kind, bytes) else str(kind)


def _strings(item: Any) -> list[str]:
    """The rows of a char array, or the strings in a cell array."""
    if item.size > MAX_COLUMNS or item.ndim != 2:
        return []
    if _class_of(item) == "char":
        return ["".join(map(chr, row)) for row in item[()].T.tolist()]
    cells = [item.file[reference] for reference in item[()].flat] if _class_of(item) == "cell" else []
    if all(isinstance(cell, h5py.Dataset) and _class_of(cell) == "char" for cell in cells):
        return [text for cell in cells for text in _strings(cell)]
    return []
