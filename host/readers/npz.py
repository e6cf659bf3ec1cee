"""NumPy's .npz archives."""

import zipfile
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.archives import open_zip, read_npy_header
from host.readers.arrays import Array
from host.readers.container import Contents, container_sheet
from host.readers.sheet import Request, Sheet

_KIND = ".npz"


def open_sheet(request: Request, stack: ExitStack) -> Sheet:
    contents = Contents(_KIND, request)
    with request.library(_KIND):
        archive = stack.enter_context(open_zip(stack.enter_context(request.path.open("rb"))))
        # The bytes of each array that has been loaded.
        loaded: list[int] = []
        for member in archive.namelist():
            if not member.endswith(".npy"):
                contents.others.append(member)
            elif (array := _array(archive, member, request, loaded)).dtype.hasobject:
                contents.others.append(f"{array.path} (pickled objects, which are never loaded)")
            else:
                contents.add(array)
        return container_sheet(contents)


def _array(archive: zipfile.ZipFile, member: str, request: Request, loaded: list[int]) -> Array:
    with archive.open(member) as file:
        shape, _, dtype, _ = read_npy_header(file)

    @cache
    def load() -> NDArray[Any]:
        loaded.append(array.size * max(dtype.itemsize, 1))
        request.require_loadable(sum(loaded))
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    array = Array(member.removesuffix(".npy"), shape, dtype, lambda index: load()[index])
    return array
