"""WAV, .npy and raw samples, read by the node's own code wherever their layout allows."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.acquire.file_formats import RAW_SUFFIXES, RowReader, StoredArray, locate_samples
from edge.acquire.recording import BLOCK_FRAMES
from edge.contracts.errors import PolarpulseError
from host.readers.array_picker import ArrayCatalogue, pick_table
from host.readers.arrays import SEGMENTED, STREAM, Axes, LazyArray, find_axes, matrix_table
from host.readers.table import HEAD_ROWS, Column, RawTable, ReadOptions, RowBlock, SampleRate

# How oscilloscopes begin their own binary files, which are named like raw samples.
_VENDOR_SIGNATURES = {b"RG0": "a Rigol", b"AG1": "a Keysight", b"AG0": "a Keysight", b"PK\3\4": "a zip"}
# Smaller blocks cost more in Python than in copying, and larger ones do not fit the cache.
_BLOCK_BYTES = 512 << 10


def open_table(options: ReadOptions, stack: ExitStack) -> RawTable:
    suffix = options.path.suffix.lower()
    if suffix in RAW_SUFFIXES:
        stored = _locate_raw(options)
        axes: Axes = STREAM[::-1] if stored.fortran_order else STREAM
        return _stored_table("raw", stored, options, stack, axes)
    if suffix == ".npy" and (table := _named_fields(options)):
        return table
    stored = locate_samples(options.path, None, "int16")
    if suffix == ".wav":
        return _stored_table("WAV", stored, options, stack)
    if len(options.sidecar.axes or ()) == 1 and stored.shape[1:] == (1,):
        return replace(_stored_table(".npy", stored, options, stack), may_hold_time=True)
    array = _mapped(stored)
    axes = find_axes(array, options, "npy")
    if axes[::-1] in (STREAM, SEGMENTED):
        stored = replace(stored, shape=stored.shape[::-1], fortran_order=not stored.fortran_order)
    elif axes not in (STREAM, SEGMENTED):
        return matrix_table(".npy", array, axes, options, [])
    return replace(_stored_table(".npy", stored, options, stack, axes), may_hold_time="pulses" not in axes)


def _mapped(stored: StoredArray) -> LazyArray:
    def read(index: tuple[slice, ...]) -> NDArray[Any]:
        # Mapped anew each time, or every page read would stay in the process's memory.
        order: Any = "F" if stored.fortran_order else "C"
        return np.array(np.memmap(stored.path, stored.dtype, "r", stored.offset, stored.shape, order)[index])

    return LazyArray("", stored.shape, stored.dtype, read)


def _named_fields(options: ReadOptions) -> RawTable | None:
    try:
        with options.translate_errors(".npy"):
            table = np.load(options.path, mmap_mode="r")
            if not table.dtype.names:
                return None
    except PolarpulseError:
        # `locate_samples` says more exactly what is wrong.
        return None
    catalogue = ArrayCatalogue(".npy", options)
    with options.translate_errors(".npy"):
        catalogue.add(
            _mapped(StoredArray(options.path, table.offset, table.shape, table.dtype, np.isfortran(table)))
        )
        return pick_table(catalogue)


def _stored_table(
    kind: str, stored: StoredArray, options: ReadOptions, stack: ExitStack, axes: Axes | None = None
) -> RawTable:
    count, has_pulse_axis = stored.shape[-1], len(stored.shape) == 3
    row_frames = stored.shape[1] if has_pulse_axis else 1
    options.require_few_columns(count)
    options.require_short_window(row_frames)
    file = stack.enter_context(options.path.open("rb", buffering=0))

    def blocks(frames: int, order: list[int]) -> Iterator[NDArray[Any]]:
        reader = RowReader(stored, file, max(1, frames // row_frames), order)
        found = reader.blocks(stored.shape[0])
        return (block.reshape(-1, len(order)) for block in found) if has_pulse_axis else found

    def read(chosen: list[int], key: int | None) -> Iterator[RowBlock]:
        frames = max(BLOCK_FRAMES, _BLOCK_BYTES * row_frames // stored.row_bytes)
        if key is None:
            return map(RowBlock, blocks(frames, chosen))
        both = blocks(frames, [*chosen, key])
        return (RowBlock(np.ascontiguousarray(block[:, :-1]), block[:, -1]) for block in both)

    head = next(blocks(HEAD_ROWS, list(range(count))))
    # A WAV header holds whole hertz.
    rate = SampleRate(float(stored.rate_hz), "its header", 1 / stored.rate_hz) if stored.rate_hz else None
    columns = [Column("", head[:, k], rate=rate, rails=stored.rails) for k in range(count)]
    rows, windows = stored.shape[0] * row_frames, row_frames if has_pulse_axis else None
    return RawTable(kind, columns, rows, read, stored.sample_type, windows, axes=axes, may_hold_time=False)


def _locate_raw(options: ReadOptions) -> StoredArray:
    path, stated = options.path, options.sidecar
    count = stated.channel_count or len(stated.channels or options.wanted)
    if not count:
        raise options.error(
            "raw samples do not say how many channels they have; state it, as with "
            f"{options.hint('--layout', 'int16,channels=4', sample_format='int16', channel_count=4)}"
        )
    if stated.axes not in (None, STREAM, STREAM[::-1], ("samples",)):
        raise options.error(
            "raw samples are samples,channels or channels,samples; save segmented pulses as .npy"
        )
    sample_format, skip = stated.sample_format or "int16", stated.header_bytes or 0
    if stated.header_bytes is None:
        if not stated.sample_format:
            _require_int16(options)
        stored = locate_samples(path, count, sample_format)
    else:
        size, dtype = path.stat().st_size, np.dtype(sample_format)
        frames, extra = divmod(size - skip, count * dtype.itemsize)
        if extra or frames < 1:
            raise options.error(
                f"its {size:,} bytes less a header of {skip:,} are not a whole number of frames of {count} "
                f"{sample_format} channels; it is truncated, or has another layout"
            )
        stored = StoredArray(path, skip, (frames, count), dtype)
    dtype = stored.dtype.newbyteorder(">" if stated.byte_order == "big" else "<")
    return replace(stored, dtype=dtype, fortran_order=stated.axes == STREAM[::-1])


def _require_int16(options: ReadOptions) -> None:
    """Raw samples default to int16, so refuse a file that is clearly something else."""
    with options.path.open("rb") as file:
        start = file.read(1 << 16)
    for signature, maker in _VENDOR_SIGNATURES.items():
        if start.startswith(signature):
            raise options.error(
                f"begins like {maker} file, not bare samples; export it as CSV, or state its layout, as with "
                f"{options.hint('--layout', 'float32,skip=164', sample_format='float32', header_bytes=164)}"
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
            raise options.error(
                f"its bytes look like {name}, but raw samples are taken for int16; say which, as with "
                f"{options.hint('--layout', name, sample_format=name)}"
            )
