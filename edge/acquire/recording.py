"""Replaying a recording: WAV, .npy or raw samples, with what its sidecar adds."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from cython_ext.sample_buffer import LARGEST_SAMPLE
from edge.acquire.effective_instrument import channel_order, resolve_instrument
from edge.acquire.file_formats import RowReader, StoredArray, locate_samples
from edge.acquire.samples import are_like_volts, require_scale
from edge.acquire.source import Gap, Item, Source, Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import LAB_KEYS, SampleFormat, Sidecar, read_sidecar, sidecar_path

BLOCK_FRAMES = 16_384


def open_recording(
    path: Path,
    instrument: Instrument,
    *,
    block_frames: int = BLOCK_FRAMES,
    sample_format: SampleFormat = "int16",
) -> Source:
    """Open a file for replay. `sample_format` describes raw files; the others describe themselves."""
    return _Recording(Path(path), instrument, block_frames, sample_format)


def require_finite(path: Path, instrument: Instrument, *, sample_format: SampleFormat = "int16") -> None:
    """Refuse a recording that holds NaN or infinity. Only files of floats need reading for that."""
    with closing(_Recording(Path(path), instrument, BLOCK_FRAMES, sample_format)) as recording:
        recording.require_finite()


class _Recording:
    live = False

    def __init__(
        self, path: Path, instrument: Instrument, block_frames: int, raw_format: SampleFormat
    ) -> None:
        array, sidecar = _locate(path, instrument, raw_format)
        if sidecar.unit is None:
            require_scale(instrument, array.dtype, path)
            _refuse_volts_as_counts(array, instrument)
        self.instrument = resolve_instrument(
            instrument,
            in_own_counts(sidecar, instrument),
            path,
            rails=array.rails,
            header_rate_hz=array.rate_hz,
        )
        self.origin = sidecar.origin
        self.name = str(path)
        self.segmented = len(array.shape) == 3
        row_frames = array.shape[1] if self.segmented else 1
        self.frames: int | None = array.shape[0] * row_frames
        self._array, self._gaps = array, sidecar.gaps
        order = channel_order(instrument, sidecar.channels, sidecar_path(path))
        self._file = path.open("rb", buffering=0)
        self._reader = RowReader(array, self._file, max(1, block_frames // row_frames), order)

    def items(self, wait_s: float) -> Iterator[Item | None]:
        if self.segmented:
            return self._windows()
        return self._stream() if self._gaps else self._reader.blocks(self._array.shape[0])

    def _stream(self) -> Iterator[Item]:
        done = 0
        for position, lost in self._gaps:
            yield from self._reader.blocks(position - done)
            if self._reader.stopped:
                return
            yield Gap(lost)
            done = position
        yield from self._reader.blocks(self._array.shape[0] - done)

    def _windows(self) -> Iterator[Item]:
        count, frames, channels = self._array.shape
        for block in self._reader.blocks(count):
            yield Windows(block.reshape(-1, channels), np.arange(len(block) + 1, dtype=np.int64) * frames)

    def require_finite(self) -> None:
        done = 0
        for block in self._reader.blocks(self._array.shape[0]) if self._array.dtype.kind == "f" else ():
            finite = np.abs(block) < LARGEST_SAMPLE
            if not finite.all():
                index = tuple(np.argwhere(~finite)[0])
                row = done + index[0]
                place = f"window {row}, frame {index[1]}" if self.segmented else f"frame {row}"
                raise PolarpulseError(
                    f"{self.name}: {_describe_sample(block[index])} at {place} of channel "
                    f"'{self.instrument.channels[index[-1]]}'; remove or replace samples that are not finite"
                )
            done += len(block)

    def stop(self) -> None:
        self._reader.stopped = True

    def health(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self.stop()
        self._file.close()


def _refuse_volts_as_counts(array: StoredArray, instrument: Instrument) -> None:
    if array.dtype.kind != "f" or instrument.units_per_count == 1:
        return
    channels, rows = array.shape[-1], BLOCK_FRAMES if len(array.shape) == 2 else 1
    with array.path.open("rb", buffering=0) as file:
        opening = next(RowReader(array, file, rows, list(range(channels))).blocks(array.shape[0]))
    if are_like_volts(opening.reshape(-1, channels)):
        raise PolarpulseError(
            f"{array.path}: holds small fractions and no unit, and instrument '{instrument.name}' would take "
            f'them for counts; give its unit, as {{"unit": "V"}}, in {sidecar_path(array.path).name}'
        )


def _describe_sample(sample: float) -> str:
    return "NaN" if np.isnan(sample) else "infinity" if np.isinf(sample) else f"an overflow, {sample:g},"


def _locate(path: Path, instrument: Instrument, raw_format: SampleFormat) -> tuple[StoredArray, Sidecar]:
    sidecar = read_sidecar(path) if path.is_file() else Sidecar()
    if key := next((key for key in LAB_KEYS if getattr(sidecar, key) is not None), None):
        raise PolarpulseError(
            f"{sidecar_path(path)}: only the host acts on '{key}'; for a node, save the signal as WAV or as "
            "(samples, channels) in .npy"
        )
    named = sidecar.channels or instrument.channels
    array = locate_samples(path, len(named), sidecar.sample_format or raw_format)
    _check_channel_count(array, len(instrument.channels), f"instrument '{instrument.name}'")
    if sidecar.channels is not None:
        _check_channel_count(array, len(sidecar.channels), sidecar_path(path).name)
    check_gaps(path, sidecar, len(array.shape) == 3, array.shape[0])
    return array, sidecar


def check_gaps(path: Path, sidecar: Sidecar, segmented: bool, frames: int | None) -> None:
    if sidecar.gaps and segmented:
        raise PolarpulseError(f"{sidecar_path(path)}: pulses that are already cut have no gaps; remove them")
    if sidecar.gaps and frames is not None and sidecar.gaps[-1][0] > frames:
        raise PolarpulseError(
            f"{sidecar_path(path)}: a gap at frame {sidecar.gaps[-1][0]:,} lies past the {frames:,} "
            f"frames of {path.name}; the recording is truncated, or this sidecar is another's"
        )


def in_own_counts(sidecar: Sidecar, instrument: Instrument) -> Sidecar:
    """Samples that are said to be counts take the scale of an instrument that knows what a count is."""
    if sidecar.unit == "count" and sidecar.units_per_count in (None, 1) and instrument.units_per_count != 1:
        return sidecar.model_copy(update={"unit": None, "units_per_count": None})
    return sidecar


def _check_channel_count(array: StoredArray, expected: int, owner: str) -> None:
    found = array.shape[-1]
    if found == expected:
        return
    fix = "use the instrument that made this recording"
    if array.path.suffix.lower() == ".npy" and expected in array.shape[:-1]:
        fix = f"the axes of its shape {array.shape} look swapped: channels must come last"
    elif array.path.suffix.lower() == ".npy" and expected == 1 and len(array.shape) == 2:
        fix += ", or if each row is a pulse, save it as (pulses, samples, 1)"
    raise PolarpulseError(
        f"{array.path}: has {found:,} channel{'s' * (found != 1)} but {owner} has {expected}; {fix}"
    )
