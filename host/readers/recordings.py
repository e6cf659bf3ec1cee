"""Opening any recording that the host reads, resolving what it holds, and describing it."""

import stat
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from edge.acquire.effective_instrument import resolve_instrument
from edge.acquire.file_formats import RAW_SUFFIXES
from edge.acquire.recording import check_gaps, in_own_counts
from edge.acquire.source import Block, Gap, Item, Source, Windows
from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.optics import Optics
from edge.contracts.sidecar import Origin, Sidecar, read_sidecar
from host.readers.arrays import SEGMENTED, STREAM
from host.readers.columns import assign_roles, channel_names, choose_channels, signal_names
from host.readers.items import items_of
from host.readers.plausibility import (
    OSCILLATING,
    ROW_PER_PARTICLE,
    SEARCHED_FRAMES,
    has_row_per_particle,
    oscillates,
)
from host.readers.table import NoSignalError, RawTable, ReadOptions, RowBlock, SampleRate, format_list
from host.readers.units import COUNT, find_scale, looks_like_volts, unit_of, with_clip_in

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".asc", ".lvm")
# Modules of `formats`. Each is imported on use: its library loads more slowly than most files.
_READERS = {
    **dict.fromkeys((".wav", ".npy", *RAW_SUFFIXES), "wav_npy_raw"),
    **dict.fromkeys(TEXT_SUFFIXES, "text"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), "hdf5"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".mat": "matlab",
    ".npz": "npz",
    ".tdms": "tdms",
}
SUFFIXES = tuple(_READERS)
_SIGNATURES = {
    b"TDSm": "tdms",
    b"MATLAB ": "matlab",
    b"PAR1": "parquet",
    b"LabVIEW Measurement": "text",
}
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"
# Training opens each file several times.
_note_once = cache(note)


class CaptureInstrument(Instrument):
    """An instrument that saves a file for each particle, as a triggered oscilloscope does."""


class ResolvedRecording:
    """An open file with its channels, sample rate and unit worked out.

    The keys that are set in `reading` override the file's sidecar.
    """

    def __init__(self, path: Path, instrument: Instrument | None, reading: Sidecar | None = None) -> None:
        reader = import_module(f"host.readers.formats.{_reader_of(path)}")
        wanted = instrument.channels if instrument else ()
        self.options = options = ReadOptions(path, _sidecar_with(path, reading), wanted, reading is not None)
        self.name, self.origin = str(path), options.sidecar.origin
        with ExitStack() as stack:
            self.table: RawTable = reader.open_table(options, stack)
            _reject_unused_keys(self.table, options)
            self._resolve(instrument)
            self._stack = stack.pop_all()

    def _resolve(self, instrument: Instrument | None) -> None:
        table, options = self.table, self.options
        is_capture = "pulses" in (options.sidecar.axes or ()) or isinstance(instrument, CaptureInstrument)
        self.roles = roles = assign_roles(table, options, is_capture)
        self.segmented = roles.segmented
        headings = signal_names(table, roles.signals, options)
        self._order, self.matched = choose_channels(headings, options)
        names = channel_names(headings)
        self.names = [names[k] for k in self._order]
        self.unused = [name for k, name in enumerate(names) if k not in self._order]
        self._chosen = [roles.signals[k] for k in self._order]
        self.columns = [table.columns[k] for k in self._chosen]
        self.scale = find_scale(self.columns, options, instrument)
        self.rate = self._find_rate()
        self.assumes_seconds = bool(self.rate) and self.rate is roles.rate and roles.unit_is_assumed
        check_gaps(options.path, options.sidecar, self.segmented, table.rows)

    def _find_rate(self) -> SampleRate | None:
        options, timed = self.options, self.roles.rate
        if options.sidecar.sample_rate_hz:
            return SampleRate(options.sidecar.sample_rate_hz, "stated", 0)
        if self.roles.uneven:
            return None
        rates = {name: c.rate for name, c in zip(self.names, self.columns, strict=True) if c.rate}
        if not (first := next(iter(rates.values()), None)):
            return timed
        if not all(rate.agrees_with(first.hz) for rate in rates.values()):
            found = format_list(f"{name} at {rate.hz:g} Hz" for name, rate in rates.items())
            raise options.error(
                f"its channels differ in rate: {found}; choose those of one rate, as with "
                f"{options.hint('--channels', self.names[0], columns=self.names[:1])}"
            )
        if not timed or first.agrees_with(timed.hz) or timed.agrees_with(first.hz, in_any_time_unit=True):
            return first
        raise options.error(f"{first} but {timed}; give the true rate, as with {options.rate_hint(timed.hz)}")

    def effective_instrument(self, instrument: Instrument) -> Instrument:
        """The instrument as this file delivers it. A file that contradicts it is refused."""
        options, stated, rate, scale = self.options, self.options.sidecar, self.rate, self.scale
        own_hz = instrument.sample_rate_hz
        is_table = self.table.sample_type == "text" or all(column.name for column in self.columns)
        may_be_particles = is_table and not (rate or self.segmented)
        if may_be_particles and has_row_per_particle(self.columns, bool(self.roles.uneven)):
            cause = f"{self.roles.uneven}, and it " if self.roles.uneven else ""
            raise options.error(f"{cause}{ROW_PER_PARTICLE}; or, {options.even_spacing_hint(own_hz)}")
        if self.roles.uneven and not rate:
            raise options.error(f"{self.roles.uneven}; {options.even_spacing_hint(own_hz)}")
        if rate and not stated.sample_rate_hz and not rate.agrees_with(own_hz, self.assumes_seconds):
            raise options.error(
                f"{rate} but instrument '{instrument.name}' says {own_hz:.10g} Hz; correct the instrument, "
                f"or give the true rate, as with {options.rate_hint(rate.hz)}"
            )
        keys = {"unit": scale.unit, "units_per_count": scale.units_per_count, "channels": None}
        sidecar = in_own_counts(stated.model_copy(update=keys | {"optics": self._optics()}), instrument)
        if sidecar.unit and sidecar.unit != COUNT and not stated.units_per_count:
            instrument = with_clip_in(instrument, sidecar.unit, sidecar.units_per_count or 1)
        rails = {column.rails for column in self.columns}
        shared_rails = rails.pop() if len(rails) == 1 and scale.factors is None else None
        return resolve_instrument(instrument, sidecar, options.path, rails=shared_rails)

    def _optics(self) -> Optics | None:
        """The sidecar's optics, for the chosen channels in their order."""
        optics, count = self.options.sidecar.optics, len(self.roles.signals)
        lists = {
            key: value for key, value in optics or () if isinstance(value, tuple) and len(value) == count
        }
        chosen = {key: tuple(value[k] for k in self._order) for key, value in lists.items()}
        return optics.model_copy(update=chosen) if optics else None

    def read(self) -> Iterator[Block | Gap | Windows]:
        return items_of(self.table, self.roles, self._scaled_rows, self.options, self.rate)

    def _scaled_rows(self, key: int | None) -> Iterator[RowBlock]:
        blocks, factors = self.table.read(self._chosen, key), self.scale.factors
        if factors is None:
            return blocks
        return (rows._replace(samples=rows.samples * factors) for rows in blocks)

    def close(self) -> None:
        self._stack.close()


class LabRecording(ResolvedRecording):
    """A recording of a known instrument, as a `Source`."""

    live = _stopped = False

    def _resolve(self, instrument: Instrument | None) -> None:
        assert instrument is not None
        super()._resolve(instrument)
        self.instrument, self.frames = self.effective_instrument(instrument), self.table.rows
        if self.table.warning:
            _note_once(f"{self.name}: {self.table.warning}")

    def items(self, wait_s: float) -> Iterator[Item | None]:
        items = self.read()
        if not self.segmented and self.instrument.trigger.polarity == "auto":
            items = self._refusing_bursts(items)
        while not self._stopped and (item := next(items, None)) is not None:
            yield item

    def _refusing_bursts(self, items: Iterator[Block | Gap | Windows]) -> Iterator[Block | Gap | Windows]:
        instrument, start, frames = self.instrument, [], 0
        weights = np.isin(instrument.channels, instrument.trigger_channels).astype(np.float32)
        while frames < SEARCHED_FRAMES and (item := next(items, None)) is not None:
            if isinstance(item, np.ndarray):
                with np.errstate(all="ignore"):
                    start.append(item @ weights)
                frames += len(item)
            yield item
        if frames and oscillates(np.concatenate(start), instrument.pulse_samples or 0):
            raise self.options.error(OSCILLATING)
        yield from items

    def stop(self) -> None:
        self._stopped = True

    def health(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self.stop()
        super().close()


def open_lab_recording(path: Path, instrument: Instrument, reading: Sidecar | None = None) -> Source:
    return LabRecording(Path(path), instrument, reading)


def _sidecar_with(path: Path, reading: Sidecar | None) -> Sidecar:
    changes = {key: getattr(reading, key) for key in reading.model_fields_set} if reading else {}
    if "unit" in changes:
        changes.setdefault("units_per_count", None)
    return read_sidecar(path).model_copy(update=changes)


def is_hdf5(path: Path) -> bool:
    """Instruments give HDF5 suffixes of their own, and may put a header before its signature."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(8192)
        return any(start.startswith(b"\x89HDF\r\n", offset) for offset in (0, 512, 1024, 2048, 4096))
    return False


def _reader_of(path: Path) -> str:
    suffix = path.suffix.lower()
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise PolarpulseError(f"{path}: not a file; give one recording")
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise PolarpulseError(f"{path}: {error.strerror}") from None
    if not start.startswith(b"MATLAB ") and is_hdf5(path):
        return "hdf5"
    if suffix not in _READERS:
        raise PolarpulseError(f"{path}: not a kind of recording read here; use {', '.join(SUFFIXES)}")
    if not start:
        kind = NoSignalError if suffix == ".txt" else PolarpulseError
        raise kind(f"{path}: the file is empty; record or copy it again")
    if suffix not in TEXT_SUFFIXES:
        for signature, reader in _SIGNATURES.items():
            if start.startswith(signature):
                return reader
    # .dat is as often a text table as raw samples. A few letters in a heading may be beyond ASCII.
    is_ascii = b"\0" not in start and len(start.translate(None, _TEXT_BYTES)) < len(start) / 50
    return "text" if suffix in RAW_SUFFIXES and is_ascii and b"\n" in start else _READERS[suffix]


def _reject_unused_keys(table: RawTable, options: ReadOptions) -> None:
    """An option that is silently ignored would leave the user believing that it was applied."""
    applies = {
        "array": table.array is not None,
        "axes": table.axes is not None
        or options.sidecar.axes in (None, STREAM[:1], STREAM, SEGMENTED[:2], SEGMENTED),
        "decimal": table.sample_type == "text",
        **dict.fromkeys(("byte_order", "header_bytes", "channel_count"), table.format == "raw"),
    }
    for key, is_used in applies.items():
        if getattr(options.sidecar, key) is not None and not is_used:
            raise options.error(f"'{key}' does not apply to this {table.format} file; leave it out")


class RecordingDescription(TypedDict):
    """The fields of `host inspect --json`."""

    kind: str
    format: str
    array: str | None
    axes: list[str] | None
    channels: list[str]
    matched: str | None
    instrument_channels: list[str] | None
    unused_channels: list[str]
    # The length of a stream, or of the longest segmented pulse.
    samples: int
    windows: int | None
    samples_lost: int
    sample_rate_hz: float | None
    rate_source: str | None
    time_column: str | None
    duration_s: float | None
    sample_type: str
    unit: str | None
    units_per_count: float | None
    channel_units: list[str | None]
    origin: Origin
    notes: list[str]


def describe_lab_recording(
    path: Path, instrument: Instrument | None = None, reading: Sidecar | None = None
) -> RecordingDescription:
    with closing(ResolvedRecording(Path(path), instrument, reading)) as resolved:
        table, rate, scale, time = resolved.table, resolved.rate, resolved.scale, resolved.roles.time
        rate_hz = rate.hz if rate else None
        if instrument:
            rate_hz = resolved.effective_instrument(instrument).sample_rate_hz
        samples, windows, lost = _lengths(resolved)
        notes = (
            [f"It has no sample rate: {resolved.roles.uneven}."] if resolved.roles.uneven and not rate else []
        )
        if table.warning:
            notes.append(table.warning)
        if resolved.assumes_seconds:
            notes.append("Its times have no unit, and are taken for seconds.")
        if scale.unit is None and looks_like_volts(resolved.columns):
            notes.append("It holds small fractions and no unit. If they are volts, give --unit V.")
        return {
            "kind": "recording",
            "format": table.format,
            "array": table.array,
            "axes": list(table.axes) if table.axes else None,
            "channels": resolved.names,
            "matched": resolved.matched,
            "instrument_channels": list(instrument.channels) if instrument else None,
            "unused_channels": resolved.unused,
            "samples": samples,
            "windows": windows,
            "samples_lost": lost,
            "sample_rate_hz": rate_hz,
            "rate_source": rate.source if rate else None,
            "time_column": None if time is None else table.columns[time].name or str(time + 1),
            "duration_s": samples / rate_hz if rate_hz else None,
            "sample_type": table.sample_type,
            "unit": scale.unit,
            "units_per_count": scale.units_per_count,
            "channel_units": [unit_of(column) for column in resolved.columns],
            "origin": resolved.origin,
            "notes": notes,
        }


def _lengths(resolved: ResolvedRecording) -> tuple[int, int | None, int]:
    """Samples, windows and lost samples. The file is read only if its header cannot tell."""
    table, gaps = resolved.table, resolved.options.sidecar.gaps
    if table.rows is not None and isinstance(table.windows, int):
        return table.windows, table.rows // table.windows, 0
    if table.rows is not None and not resolved.segmented and resolved.roles.time is None:
        return table.rows, None, sum(frames for _, frames in gaps)
    samples = windows = lost = 0
    for item in resolved.read():
        if isinstance(item, Windows):
            samples = max(samples, int(np.diff(item.offsets).max()))
            windows += len(item.offsets) - 1
        elif isinstance(item, Gap):
            lost += item.frames
        else:
            samples += len(item)
    return samples, windows if resolved.segmented else None, lost
