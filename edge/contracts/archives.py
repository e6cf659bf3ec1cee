"""Reading zip archives and NumPy's formats, at a cost that is known before anything is unpacked.

Whatever is wrong with one raises ValueError, to which the caller adds the file's name.
"""

import io
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from tokenize import TokenError
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MAX_MEMBERS = 10_000
# Deflate reaches 1,030 on zeros, and measured or trained numbers come nowhere near.
MAX_EXPANSION = 500
_HARMLESS_BYTES = 16 << 20
_NPY_HEADER_BYTES = 1 << 16


class TooLargeError(ValueError):
    """It may be sound, but is not worth finding out."""


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Read its members with a size: without one, zipfile inflates all that there is before it counts."""
    archive = zipfile.ZipFile(file)
    if len(archive.filelist) > MAX_MEMBERS:
        raise TooLargeError(f"has {len(archive.filelist):,} members, and the limit is {MAX_MEMBERS:,}")
    for member in archive.filelist:
        # The other methods heed no size at all.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename!r:.60} is compressed by another method than deflate")
    return archive


def unzip(packed: bytes, most_bytes: int, names: str = "(?s).*") -> dict[str, bytes]:
    """The members whose names match a pattern."""
    with _as_value_error(), open_zip(io.BytesIO(packed)) as archive:
        wanted = [member for member in archive.filelist if re.fullmatch(names, member.filename)]
        size = sum(member.file_size for member in wanted)
        if size > most_bytes:
            raise TooLargeError(f"larger than the {most_bytes >> 20:,} MB allowed, once unpacked")
        if size > max(_HARMLESS_BYTES, MAX_EXPANSION * len(packed)):
            raise TooLargeError(f"would unpack to over {MAX_EXPANSION} times its size, which is the limit")
        members = {}
        for member in wanted:
            with archive.open(member) as file:
                members[member.filename] = file.read(member.file_size)
        return members


def read_npy_header(file: IO[bytes]) -> "tuple[tuple[int, ...], bool, np.dtype[Any], int]":
    """The shape, whether it is in Fortran's order, the type, and where the values start."""
    from numpy.lib import format as npy

    # NumPy reads as long a header as the file claims, and only then finds it too long.
    start = io.BytesIO(file.read(_NPY_HEADER_BYTES))
    with _as_value_error():
        read = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(start)
    if min(shape, default=0) < 0:
        raise ValueError(f"an array cannot have the shape {shape}")
    return shape, fortran_order, dtype, start.tell()


def unpack_arrays(packed: bytes, most_bytes: int) -> "dict[str, NDArray[Any]]":
    """The arrays of numbers in an .npz."""
    import numpy as np

    arrays = {}
    for name, content in unzip(packed, most_bytes).items():
        shape, _, dtype, offset = read_npy_header(io.BytesIO(content))
        if dtype.kind not in "biuf" or offset + math.prod(shape) * dtype.itemsize != len(content):
            raise ValueError(f"{name!r:.60} is not the array of numbers that its header describes")
        arrays[name.removesuffix(".npy")] = np.load(io.BytesIO(content))
    return arrays


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, OverflowError) as error:
        raise ValueError(str(error)) from None
    # A header is a Python literal, and the parser calls one that is nested too deeply out of memory.
    except (MemoryError, SyntaxError, TokenError, TypeError):
        raise ValueError("an array's header is damaged") from None
