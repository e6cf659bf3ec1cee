"""Finding the samples in a WAV, .npy or raw file, and reading them a block at a time in constant memory."""

import math
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from edge.acquire.samples import Rails, delivered_type, rails_of
from edge.contracts.archives import read_npy_header
from edge.contracts.errors import PolarpulseError
from edge.contracts.sidecar import SampleFormat, sidecar_path

RAW_SUFFIXES = (".raw", ".bin", ".dat", ".pcm")
SUFFIXES = (".wav", ".npy", *RAW_SUFFIXES)

_WAV_TYPES = {"PCM_U8": "u1", "PCM_16": "i2", "PCM_24": "i4", "PCM_32": "i4", "FLOAT": "f4", "DOUBLE": "f8"}
# Taggers and editors leave a little padding after the last chunk.
_WAV_PADDING_BYTES = 4096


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


def locate_samples(path: Path, raw_channels: int | None, raw_format: SampleFormat) -> StoredArray:
    suffix = path.suffix.lower()
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise PolarpulseError(f"{path}: not a file; give a recording, or pipe samples to standard input")
        if suffix not in SUFFIXES:
            raise PolarpulseError(
                f"{path}: not a kind of recording that a node replays; use {', '.join(SUFFIXES)}. "
                "`host classify` reads other formats"
            )
        if not status.st_size:
            raise PolarpulseError(f"{path}: the file is empty; record or copy it again")
        with path.open("rb") as file:
            _check_signature(path, file, suffix)
            if suffix == ".wav":
                array = _locate_wav(path, file, status.st_size)
            elif suffix == ".npy":
                array = _locate_npy(path, file, status.st_size)
            else:
                array = _locate_raw(path, status.st_size, raw_channels, raw_format)
    except OSError as error:
        raise PolarpulseError(f"{path}: {error.strerror}") from None
    if min(array.shape) < 1:
        raise PolarpulseError(f"{path}: holds no samples; record it again")
    return array


def _check_signature(path: Path, file: BinaryIO, suffix: str) -> None:
    start = file.read(12)
    file.seek(0)
    found = None
    if start[:4] in (b"RIFF", b"RIFX", b"RF64") and start[8:] == b"WAVE":
        found = ".wav"
    elif start.startswith(np.lib.format.MAGIC_PREFIX):
        found = ".npy"
    if found and found != suffix:
        raise PolarpulseError(f"{path}: this is a {found} file; rename it to end in {found}")
    if not found and suffix not in RAW_SUFFIXES:
        raise PolarpulseError(
            f"{path}: not a {suffix} file, whatever its name; save it as one, or name bare samples .raw"
        )


def _truncated(path: Path, promised: int, present: int) -> PolarpulseError:
    return PolarpulseError(
        f"{path}: truncated: its header promises {promised:,} bytes of samples but {present:,} are there; "
        "copy or record it again"
    )


def _locate_raw(path: Path, size: int, channels: int | None, sample_format: SampleFormat) -> StoredArray:
    if not channels:
        raise PolarpulseError(
            f'{path}: raw samples do not say how many channels they have; list "channels" in '
            f"{sidecar_path(path).name}"
        )
    dtype = np.dtype(sample_format).newbyteorder("<")
    frames, extra = divmod(size, channels * dtype.itemsize)
    if extra:
        raise PolarpulseError(
            f"{path}: {size:,} bytes is not a whole number of frames of {channels} {sample_format} channels; "
            "it is truncated, or has another channel count or sample format"
        )
    return StoredArray(path, 0, (frames, channels), dtype)


def _locate_npy(path: Path, file: BinaryIO, size: int) -> StoredArray:
    try:
        shape, fortran_order, dtype, offset = read_npy_header(file)
    except ValueError:
        raise PolarpulseError(f"{path}: its header is truncated or damaged; copy or save it again") from None
    if dtype.kind not in "iuf":
        content = "pickled Python objects" if dtype.hasobject else f"{dtype} values"
        raise PolarpulseError(f"{path}: holds {content}; save one plain array of integers or real numbers")
    if not 1 <= len(shape) <= 3:
        raise PolarpulseError(
            f"{path}: its shape is {shape}; expected (samples, channels) or (pulses, samples, channels)"
        )
    array = StoredArray(path, offset, shape if len(shape) > 1 else (*shape, 1), dtype, fortran_order)
    promised, present = shape[0] * array.row_bytes, size - array.offset
    if present < promised:
        raise _truncated(path, promised, present)
    if present > promised:
        raise PolarpulseError(
            f"{path}: {present - promised:,} bytes follow its array; save one array to each file"
        )
    return array


def _locate_wav(path: Path, file: BinaryIO, size: int) -> StoredArray:
    """libsndfile reads the format. It hides a wrong length, so that is taken from the chunks themselves."""
    import soundfile

    byte_order = ">" if file.read(4) == b"RIFX" else "<"
    offset, data_bytes = _find_wav_data(path, file, size, byte_order)
    file.seek(0)
    try:
        info = soundfile.info(file)
    except soundfile.LibsndfileError as error:
        if wide := _locate_wav_of_int64(path, file, offset, data_bytes):
            return wide
        raise PolarpulseError(f"{path}: damaged WAV header ({error.error_string}); export it again") from None
    if info.subtype not in _WAV_TYPES:
        raise PolarpulseError(f"{path}: compressed as {info.subtype_info}; export it as PCM or float")
    dtype, packed = np.dtype(byte_order + _WAV_TYPES[info.subtype]), info.subtype == "PCM_24"
    frames = data_bytes // (info.channels * (3 if packed else dtype.itemsize))
    return StoredArray(
        path, offset, (frames, info.channels), dtype, packed_24=packed, rate_hz=info.samplerate
    )


def _locate_wav_of_int64(path: Path, file: BinaryIO, offset: int, data_bytes: int) -> StoredArray | None:
    """SciPy writes NumPy's default integers so, and libsndfile does not read them."""
    file.seek(0)
    _, _, chunk = file.read(min(offset, _WAV_PADDING_BYTES)).partition(b"fmt ")
    tag, channels, rate_hz, frame_bytes, bits = struct.unpack_from("<4xHHI4xHH", chunk.ljust(20, b"\0"))
    if (tag, bits, frame_bytes) != (1, 64, 8 * channels) or not channels or not rate_hz:
        return None
    return StoredArray(path, offset, (data_bytes // frame_bytes, channels), np.dtype("<i8"), rate_hz=rate_hz)


def _find_wav_data(path: Path, file: BinaryIO, size: int, byte_order: str) -> tuple[int, int]:
    """The offset and length of the samples."""
    long_length = None
    try:
        (riff_length,) = struct.unpack(f"{byte_order}I4x", file.read(8))
        while True:
            name, length = struct.unpack(f"{byte_order}4sI", file.read(8))
            offset = file.tell()
            if name == b"data":
                break
            if name == b"ds64":
                riff_length, long_length = struct.unpack("<QQ", file.read(16))
            file.seek(offset + length + length % 2)
    except struct.error:
        raise PolarpulseError(f"{path}: truncated before its first sample; copy or record it again") from None
    present = size - offset
    if long_length is not None:
        length = long_length
    # A recorder that cannot seek back leaves zero, or about the largest length that it can write.
    placeholder = length == 0 or (long_length is None and -length % 2**31 <= 2**16)
    if placeholder and riff_length + 8 != size:
        return offset, present
    if length > present:
        raise _truncated(path, length, present)
    file.seek(offset + length + length % 2)
    if present - length > _WAV_PADDING_BYTES and not file.read(3).isalnum():
        raise PolarpulseError(
            f"{path}: its header covers {length:,} of {present:,} bytes of samples, as when a recorder is "
            "cut off; repair it with: sox --ignore-length IN.wav OUT.wav"
        )
    return offset, length
