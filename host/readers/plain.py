"""WAV, .npy and raw samples, read by the node's own code wherever their layout allows."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.file_array import RowReader, StoredArray
from edge.acquire.file_formats import RAW_SUFFIXES, locate_samples
from edge.acquire.recording import BLOCK_FRAMES
from edge.contracts.errors import PolarpulseError
from host.readers.arrays import Array, matrix_sheet
from host.readers.axes import CUT, STREAM, find_axes
from host.readers.container import Contents, container_sheet
from host.readers.sheet import OPENING_ROWS, Column, Rate, Request, Rows, Sheet
from host.readers.windows import require_short

# How oscilloscopes begin their own binary files, which are named like raw samples.
_VENDORS = {b"RG0": "a Rigol", b"AG1": "a Keysight", b"AG0": "a Keysight", b"PK\3\4": "a zip"}
# In smaller blocks, Python's part in each shows beside the copying. Larger ones leave the cache.
_BLOCK_BYTES = 512 << 10


def open_sheet(request: Request, stack: ExitStack) -> Sheet:
    suffix = request.path.suffix.lower()
    if suffix in RAW_SUFFIXES:
        return _sheet("raw", _locate_raw(request), request, stack)
    if suffix == ".npy" and (table := _named_fields(request)):
        return table
    stored = locate_samples(request.path, None, "int16")
    if suffix == ".wav":
        return _sheet("WAV", stored, request, stack)
    if len(request.stated.axes or ()) == 1 and stored.shape[1:] == (1,):
        return _sheet(".npy", stored, request, stack)
    array = _mapped(stored)
    axes = find_axes(stored.shape, array.read, request, convention="ours")
    if axes[::-1] in (STREAM, CUT):
        stored = replace(stored, shape=stored.shape[::-1], fortran_order=not stored.fortran_order)
    elif axes not in (STREAM, CUT):
        return matrix_sheet(".npy", array, axes, request, [])
    return replace(_sheet(".npy", stored, request, stack), axes=axes)


def _mapped(stored: StoredArray) -> Array:
    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        # Mapped anew each time, or every page read would stay in the process's memory.
        order: Any = "F" if stored.fortran_order else "C"
        return np.array(np.memmap(stored.path, stored.dtype, "r", stored.offset, stored.shape, order)[index])

    return Array("", stored.shape, stored.dtype, read)


def _named_fields(request: Request) -> Sheet | None:
    try:
        with request.library(".npy"):
            table = np.load(request.path, mmap_mode="r")
            if not table.dtype.names:
                return None
    except PolarpulseError:
        # `locate_samples` says more exactly what is wrong.
        return None
    contents = Contents(".npy", request)
    with request.library(".npy"):
        contents.add(
            _mapped(StoredArray(request.path, table.offset, table.shape, table.dtype, np.isfortran(table)))
        )
        return container_sheet(contents)


def _sheet(kind: str, stored: StoredArray, request: Request, stack: ExitStack) -> Sheet:
    count, is_cut = stored.shape[-1], len(stored.shape) == 3
    row_frames = stored.shape[1] if is_cut else 1
    request.require_few_columns(count)
    require_short(row_frames, "each pulse", request)
    file = stack.enter_context(request.path.open("rb", buffering=0))

    def blocks(frames: int, order: list[int]) -> Iterator[NDArray[Any]]:
        reader = RowReader(stored, file, max(1, frames // row_frames), order)
        found = reader.blocks(stored.shape[0])
        return (block.reshape(-1, len(order)) for block in found) if is_cut else found

    def read(chosen: list[int], key: int | None) -> Iterator[Rows]:
        frames = max(BLOCK_FRAMES, _BLOCK_BYTES * row_frames // stored.row_bytes)
        if key is None:
            return map(Rows, blocks(frames, chosen))
        both = blocks(frames, [*chosen, key])
        return (Rows(np.ascontiguousarray(block[:, :-1]), block[:, -1]) for block in both)

    opening = next(blocks(OPENING_ROWS, list(range(count))))
    # A WAV header holds whole hertz.
    rate = Rate(float(stored.rate_hz), "its header", 1 / stored.rate_hz) if stored.rate_hz else None
    return Sheet(
        kind,
        [Column("", opening[:, k], rate=rate, rails=stored.rails) for k in range(count)],
        stored.shape[0] * row_frames,
        read,
        stored.sample_type,
        row_frames if is_cut else None,
        axes=(STREAM[::-1] if stored.fortran_order else STREAM) if kind == "raw" else None,
        may_hold_time=kind == ".npy" and not is_cut,
    )


def _locate_raw(request: Request) -> StoredArray:
    path, stated = request.path, request.stated
    count = stated.channel_count or len(stated.channels or request.wanted)
    if not count:
        raise request.refusal(
            "raw samples do not say how many channels they have; state it, as with "
            f"{request.settle('--layout', 'int16,channels=4', sample_format='int16', channel_count=4)}"
        )
    if stated.axes not in (None, STREAM, STREAM[::-1], ("samples",)):
        raise request.refusal("raw samples are samples,channels or channels,samples; save cut pulses as .npy")
    sample_format, skip = stated.sample_format or "int16", stated.header_bytes or 0
    if stated.header_bytes is None:
        _require_bare(request)
        stored = locate_samples(path, count, sample_format)
    else:
        size, dtype = path.stat().st_size, np.dtype(sample_format)
        frames, extra = divmod(size - skip, count * dtype.itemsize)
        if extra or frames < 1:
            raise request.refusal(
                f"its {size:,} bytes less a header of {skip:,} are not a whole number of frames of {count} "
                f"{sample_format} channels; it is truncated, or has another layout"
            )
        stored = StoredArray(path, skip, (frames, count), dtype)
    dtype = stored.dtype.newbyteorder(">" if stated.byte_order == "big" else "<")
    return replace(stored, dtype=dtype, fortran_order=stated.axes == STREAM[::-1])


def _require_bare(request: Request) -> None:
    """Refuse what plainly is not the int16 that raw samples are taken for."""
    with request.path.open("rb") as file:
        start = file.read(1 << 16)
    if request.stated.sample_format:
        return
    for signature, maker in _VENDORS.items():
        if start.startswith(signature):
            raise request.refusal(
                f"begins like {maker} file, not bare samples; export it as CSV, or state its layout, as with "
                f"{request.settle('--layout', 'float32,skip=164', sample_format='float32', header_bytes=164)}"
            )
    for name in ("float32", "float64"):
        values = np.frombuffer(start[: len(start) // 8 * 8], name)
        with np.errstate(invalid="ignore"):
            sizes = np.abs(values[values != 0])
            if len(sizes) < 256 or not ((sizes > 1e-12) & (sizes < 1e9)).all():
                continue
        # A steady int16 level can pass for a float too, but then its lower words are steady, and not zero.
        lower = values.view("<i2")[:: values.itemsize // 2].astype(float)
        if not lower.any() or np.abs(np.diff(lower)).mean() > 10_000:
            raise request.refusal(
                f"its bytes look like {name}, but raw samples are taken for int16; say which, as with "
                f"{request.settle('--layout', name, sample_format=name)}"
            )
