"""NumPy's .npz archives."""

import zipfile
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.archives import open_zip, read_npy_header
from host.readers.array_picker import ArrayCatalogue, pick_table
from host.readers.arrays import LazyArray
from host.readers.table import RawTable, ReadOptions

_KIND = ".npz"


def open_table(options: ReadOptions, stack: ExitStack) -> RawTable:
    catalogue = ArrayCatalogue(_KIND, options)
    with options.translate_errors(_KIND):
        archive = stack.enter_context(open_zip(stack.enter_context(options.path.open("rb"))))
        # The bytes of each array that has been loaded.
        loaded: list[int] = []
        for member in archive.namelist():
            if not member.endswith(".npy"):
                catalogue.others.append(member)
            elif (array := _array(archive, member, options, loaded)).dtype.hasobject:
                catalogue.others.append(f"{array.path} (pickled objects, which are never loaded)")
            else:
                catalogue.add(array)
        return pick_table(catalogue)


def _array(archive: zipfile.ZipFile, member: str, options: ReadOptions, loaded: list[int]) -> LazyArray:
    with archive.open(member) as file:
        shape, _, dtype, _ = read_npy_header(file)

    @cache
    def load() -> NDArray[Any]:
        loaded.append(array.size * max(dtype.itemsize, 1))
        options.require_loadable(sum(loaded))
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    array = LazyArray(member.removesuffix(".npy"), shape, dtype, lambda index: load()[index])
    return array
