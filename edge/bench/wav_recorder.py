"""Capturing labelled samples into a DATA folder, as a WAV file and sidecar that survive a power cut."""

import errno
import itertools
import os
import struct
import tempfile
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from io import FileIO
from pathlib import Path

import numpy as np

from edge.acquire.source import Block, Gap, Notice, Source
from edge.bench.session import BenchSession
from edge.console import note, progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import RESERVED_LABELS
from edge.contracts.sidecar import Origin, Sidecar, sidecar_path, write_sidecar
from edge.runtime.sources import StopReason

MAX_LABEL_LENGTH = 100
# Training passes over folders whose names start with these.
_HIDDEN = (".", "__MACOSX")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# The sidecar lists every gap, so this bounds the memory and the time that rewriting it takes.
MAX_GAPS = 100_000
CHECKPOINT_S = 5.0

# Written here because libsndfile scales samples, and cannot say how much of a failed write was stored.
_HEADER = struct.Struct("<4sI8sIHHIIHH4sI")
_PCM, _FLOAT = 1, 3
# As a length, this means "to the end of the file". It stays after a power cut, and beyond 4 GB.
_OPEN_ENDED = 2**32 - 1
_SIDECAR_BYTES_PER_GAP = 64
_RESERVE_STEP_GAPS = 1024


@dataclass(frozen=True)
class Recorded:
    path: str
    label: str
    origin: Origin
    sample_rate_hz: float
    samples_read: int
    samples_lost: int
    samples_bridged: int
    gaps: int
    # None if the instrument describes no trigger.
    particles: int | None
    ending: StopReason


def class_folder(data: Path, label: str) -> Path:
    """Where this class's recordings go, if training would accept the label as it is."""
    is_plain = label.isprintable() and label == label.strip() and not {"/", "\\"} & set(label)
    if not is_plain or not 0 < len(label) <= MAX_LABEL_LENGTH or label.startswith(_HIDDEN):
        raise PolarpulseError(
            f"--label {label!r:.120} cannot name a folder in {data}; use 1 to {MAX_LABEL_LENGTH} printable "
            "characters, with no slash, no leading dot and no space at either end"
        )
    if label.lower() in RESERVED_LABELS.values():
        raise PolarpulseError(
            f"--label '{label}' is what rejected pulses are called; choose another, or 'blank' for filtered "
            "medium"
        )
    if data.exists() and not data.is_dir():
        raise PolarpulseError(f"{data}: not a folder; --out is the folder that holds a folder per class")
    classes = [entry.name for entry in data.iterdir() if entry.is_dir()] if data.exists() else []
    for name in classes if label not in classes else ():
        if name.casefold() == label.casefold():
            raise PolarpulseError(
                f"{data}: has a class '{name}', which '{label}' would split; spell it the same"
            )
    return data / label


def record(session: BenchSession, folder: Path, seconds: float | None) -> Recorded:
    """Whatever ends the capture, what came before it is kept, and an error says where."""
    source, recorder = session.source, WavRecorder(folder, session.source)
    try:
        with closing(recorder):
            _capture(session, recorder, seconds)
    except OSError as error:
        fix = "free some space" if error.errno in _FULL else "check the folder and its disk"
        raise PolarpulseError(f"{folder}: {error.strerror}; {fix}. {_kept(recorder, session)}") from None
    except PolarpulseError as error:
        raise PolarpulseError(f"{error}. {_kept(recorder, session)}") from None
    if recorder.path is None:
        raise PolarpulseError(f"{source.name}: gave no samples, so nothing was recorded; check what feeds it")
    return Recorded(
        str(recorder.path),
        folder.name,
        source.origin,
        source.instrument.sample_rate_hz,
        recorder.frames,
        session.frames_lost,
        session.frames_bridged,
        len(recorder.gaps),
        session.particles if session.triggers else None,
        session.ending,
    )


def _capture(session: BenchSession, recorder: "WavRecorder", seconds: float | None) -> None:
    with progress(f"Recording {session.source.name}", seconds) as advance:
        shown_s = 0.0
        for item in session.follow(seconds):
            if isinstance(item, np.ndarray):
                recorder.add_block(item)
            elif isinstance(item, Gap):
                recorder.add_gap(item.frames)
            elif isinstance(item, Notice):
                note(item.message)
            advance(session.elapsed_s - shown_s)
            shown_s = session.elapsed_s


def _kept(recorder: "WavRecorder", session: BenchSession) -> str:
    if recorder.path is None:
        return "Nothing was recorded"
    return (
        f"The {recorder.frames / session.instrument.sample_rate_hz:,.2f} s before that are in {recorder.path}"
    )


class WavRecorder:
    """Starts with its first block, so that no empty recording is ever left for training to trip over."""

    def __init__(self, folder: Path, source: Source) -> None:
        self.path: Path | None = None
        self.frames = 0
        self.gaps: list[tuple[int, int]] = []
        self._folder, self._source = folder, source
        self._file: FileIO | None = None
        self._new_folders = [path for path in (folder, *folder.parents) if not path.exists()]
        self._sample_bytes, self._format = 0, _PCM
        self._gaps_saved: tuple[tuple[int, int], ...] | None = None
        self._next_checkpoint = 0.0
        self._start_utc: datetime | None = None
        # Space held back for the last sidecar. The file has no name, so a crash frees it too.
        self._reserve: FileIO | None = None

    def add_block(self, block: Block) -> None:
        if self._file is None and self._source.live:
            self._start_utc = datetime.now(timezone.utc)
        file = self._file or self._start(block)
        unwritten = block.astype(block.dtype.newbyteorder("<"), copy=False).data.cast("B")
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        finally:
            self.frames = max(0, file.tell() - _HEADER.size) // self._frame_bytes
        if time.monotonic() >= self._next_checkpoint:
            self._checkpoint(file)

    def add_gap(self, frames: int) -> None:
        if self.gaps and self.gaps[-1][0] == self.frames:
            frames += self.gaps.pop()[1]
        elif len(self.gaps) == MAX_GAPS:
            raise PolarpulseError(
                f"{self._source.name}: reached the {MAX_GAPS:,} gaps that one recording may have; "
                "`edge doctor` says why samples are lost"
            )
        elif len(self.gaps) % _RESERVE_STEP_GAPS == 0:
            self._hold_space()
        self.gaps.append((self.frames, frames))

    def close(self) -> None:
        if self._reserve:
            self._reserve.close()
        if self._file is None or not self.frames:
            self._discard()
            return
        with self._file as file:
            data_bytes = self.frames * self._frame_bytes
            file.truncate(_HEADER.size + data_bytes)
            self._checkpoint(file)
            os.pwrite(file.fileno(), self._header(data_bytes), 0)
            os.fsync(file.fileno())

    @property
    def _frame_bytes(self) -> int:
        return self._sample_bytes * len(self._source.instrument.channels)

    def _start(self, block: Block) -> FileIO:
        self._sample_bytes, self._format = block.itemsize, _FLOAT if block.dtype.kind == "f" else _PCM
        self._folder.mkdir(parents=True, exist_ok=True)
        self._reserve = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        self._hold_space()
        # Any file of the same stem would share the sidecar.
        taken = {entry.stem.lower() for entry in self._folder.iterdir()}
        for number in itertools.count(1):
            path = self._folder / f"recording-{number}.wav"
            if path.stem not in taken:
                with suppress(FileExistsError):
                    self._file, self.path = path.open("xb", buffering=0), path
                    break
        assert self._file is not None
        self._file.write(self._header(_OPEN_ENDED))
        self._checkpoint(self._file)
        return self._file

    def _hold_space(self) -> None:
        if self._reserve:
            room_for_gaps = len(self.gaps) + 2 * _RESERVE_STEP_GAPS
            os.posix_fallocate(self._reserve.fileno(), 0, room_for_gaps * _SIDECAR_BYTES_PER_GAP)

    def _checkpoint(self, file: FileIO) -> None:
        """Samples first, so that the sidecar never lists a gap beyond those that reached the disk."""
        os.fsync(file.fileno())
        instrument, gaps = self._source.instrument, tuple(self.gaps)
        if gaps != self._gaps_saved:
            described = {
                key: getattr(instrument, key) for key in Sidecar.model_fields if hasattr(instrument, key)
            }
            described["start_utc"] = self._start_utc
            write_sidecar(Path(file.name), Sidecar(**described, gaps=gaps, origin=self._source.origin))
        self._gaps_saved, self._next_checkpoint = gaps, time.monotonic() + CHECKPOINT_S

    def _header(self, data_bytes: int) -> bytes:
        instrument = self._source.instrument
        # The header holds whole hertz; the sidecar has the exact rate.
        rate_hz = max(1, round(instrument.sample_rate_hz))
        riff_bytes = data_bytes + _HEADER.size - 8
        if riff_bytes >= _OPEN_ENDED:
            riff_bytes = data_bytes = _OPEN_ENDED
        layout = (self._format, len(instrument.channels), rate_hz, rate_hz * self._frame_bytes % 2**32)
        sizes = (self._frame_bytes, 8 * self._sample_bytes)
        return _HEADER.pack(b"RIFF", riff_bytes, b"WAVEfmt ", 16, *layout, *sizes, b"data", data_bytes)

    def _discard(self) -> None:
        if self._file and self.path:
            self._file.close()
            sidecar_path(self.path).unlink(missing_ok=True)
            self.path.unlink()
            self.path = None
        for folder in self._new_folders:
            with suppress(OSError):
                folder.rmdir()
