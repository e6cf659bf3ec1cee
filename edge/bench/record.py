"""Capturing raw, labelled samples into a DATA folder."""

import errno
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.acquire.source import Gap, Notice
from edge.bench.session import Watch
from edge.bench.wav_recorder import Take
from edge.console import note, progress
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import RESERVED_LABELS
from edge.contracts.sidecar import Origin

MAX_LABEL_LENGTH = 100
# Training passes over folders whose names start with these.
_HIDDEN = (".", "__MACOSX")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    ending: str


def class_folder(data: Path, label: str) -> Path:
    """Where this class's recordings go, if training would take the label as it is."""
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


def record(watch: Watch, folder: Path, seconds: float | None) -> Recorded:
    """Whatever ends the capture, what came before it is kept, and an error says where."""
    source, take = watch.source, Take(folder, watch.source)
    try:
        with closing(take):
            _capture(watch, take, seconds)
    except OSError as error:
        fix = "free some space" if error.errno in _FULL else "check the folder and its disk"
        raise PolarpulseError(f"{folder}: {error.strerror}; {fix}. {_kept(take, watch)}") from None
    except PolarpulseError as error:
        raise PolarpulseError(f"{error}. {_kept(take, watch)}") from None
    if take.path is None:
        raise PolarpulseError(f"{source.name}: gave no samples, so nothing was recorded; check what feeds it")
    return Recorded(
        str(take.path),
        folder.name,
        source.origin,
        source.instrument.sample_rate_hz,
        take.frames,
        watch.frames_lost,
        watch.frames_bridged,
        len(take.gaps),
        watch.particles if watch.triggers else None,
        watch.ending,
    )


def _capture(watch: Watch, take: Take, seconds: float | None) -> None:
    with progress(f"Recording {watch.source.name}", seconds) as advance:
        shown_s = 0.0
        for item in watch.follow(seconds):
            if isinstance(item, np.ndarray):
                take.add_block(item)
            elif isinstance(item, Gap):
                take.add_gap(item.frames)
            elif isinstance(item, Notice):
                note(item.message)
            advance(watch.elapsed_s - shown_s)
            shown_s = watch.elapsed_s


def _kept(take: Take, watch: Watch) -> str:
    if take.path is None:
        return "Nothing was recorded"
    return f"The {take.frames / watch.instrument.sample_rate_hz:,.2f} s before that are in {take.path}"
