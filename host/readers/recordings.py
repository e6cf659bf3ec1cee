"""Opening any recording that the host reads: the node's formats and the lab's."""

import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from edge.acquire.file_formats import RAW_SUFFIXES
from edge.acquire.source import Item, Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import Sidecar, read_sidecar
from host.readers.sheet import NoSignalError, Request, Sheet
from host.readers.understanding import ResolvedRecording

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".asc", ".lvm")
# Each reader is a module with `open_sheet`. Their libraries take longer to import than most files to read.
_READERS = {
    **dict.fromkeys((".wav", ".npy", *RAW_SUFFIXES), "plain"),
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
    b"\x89HDF\r\n": "hdf5",
    b"MATLAB ": "matlab",
    b"PAR1": "parquet",
    b"LabVIEW Measurement": "text",
}
_TEXT_BYTES = bytes(range(32, 127)) + b"\t\r\n"


def open_lab_recording(path: Path, instrument: Instrument, reading: Sidecar | None = None) -> Source:
    """The keys that are set in `reading` override the recording's sidecar."""
    return LabRecording(Path(path), instrument, reading)


class LabRecording:
    live = False

    def __init__(self, path: Path, instrument: Instrument, reading: Sidecar | None = None) -> None:
        with ExitStack() as stack:
            self.understanding = stack.enter_context(understand(path, instrument, reading))
            self.instrument = self.understanding.resolve(instrument)
            self._open = stack.pop_all()
        self.name = str(path)
        self.origin = self.understanding.request.stated.origin
        self.segmented = self.understanding.segmented
        self.frames = self.understanding.sheet.rows
        self._stopped = False

    def items(self, wait_s: float) -> Iterator[Item | None]:
        items = self.understanding.items()
        while not self._stopped and (item := next(items, None)) is not None:
            yield item

    def stop(self) -> None:
        self._stopped = True

    def health(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        self.stop()
        self._open.close()


@contextmanager
def understand(
    path: Path, instrument: Instrument | None = None, reading: Sidecar | None = None
) -> Iterator[ResolvedRecording]:
    with ExitStack() as stack:
        reader = _reader_of(path)
        wanted = instrument.channels if instrument else ()
        request = Request(path, _stated(path, reading), wanted, reading is not None)
        sheet: Sheet = import_module(f"host.readers.{reader}").open_sheet(request, stack)
        _refuse_idle_keys(sheet, request)
        yield ResolvedRecording(sheet, request, instrument)


def _stated(path: Path, reading: Sidecar | None) -> Sidecar:
    changes = {key: getattr(reading, key) for key in reading.model_fields_set} if reading else {}
    if "unit" in changes:
        changes.setdefault("units_per_count", None)
    return read_sidecar(path).model_copy(update=changes)


def _reader_of(path: Path) -> str:
    suffix = path.suffix.lower()
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise PolarpulseError(f"{path}: not a file; give one recording")
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise PolarpulseError(f"{path}: {error.strerror}") from None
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
    is_ascii = (
        b"\n" in start and b"\0" not in start and len(start.translate(None, _TEXT_BYTES)) < len(start) / 50
    )
    return "text" if suffix in RAW_SUFFIXES and is_ascii else _READERS[suffix]


def _refuse_idle_keys(sheet: Sheet, request: Request) -> None:
    """An option that changed nothing would leave the user sure of a reading that was not made."""
    applies = {
        "array": sheet.array is not None,
        "axes": sheet.axes is not None or request.stated.axes in (("samples",), ("samples", "channels")),
        "decimal": sheet.sample_type == "text",
        **dict.fromkeys(("byte_order", "header_bytes", "channel_count"), sheet.format == "raw"),
    }
    for key, has_use in applies.items():
        if getattr(request.stated, key) is not None and not has_use:
            raise request.refusal(f"'{key}' does not apply to this {sheet.format} file; leave it out")
