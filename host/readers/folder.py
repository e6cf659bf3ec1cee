"""DATA: a folder per class, with one or more recordings in each."""

import hashlib
import re
import sys
import unicodedata
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.acquire.source import Windows
from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, load_instrument, unit_factor
from edge.contracts.manifest import MAX_CLASSES
from edge.contracts.particles import RESERVED_LABELS
from edge.contracts.sidecar import Origin, Sidecar, sidecar_path
from edge.contracts.taxa import TAXA_FILE
from host.readers.channels import natural
from host.readers.clock import FEWEST_TELLING_ROWS
from host.readers.headings import squeezed
from host.readers.recordings import SUFFIXES, LabRecording, open_lab_recording, understand
from host.readers.scale import COUNT, looks_like_counts, looks_like_volts
from host.readers.sheet import NoSignalError

BLANK = "blank"
MAX_NAME_LENGTH = 100
_FINGERPRINT_FRAMES = 1 << 14
# Notes and truth tables, by their names or by columns that describe particles and not samples.
_PAPER_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
_PAPERWORK = re.compile(r"(?i)truth$|^(readme|notes?|labels?|metadata|truth)($|[\W_])|[\W_](notes|labels)$")
_PARTICLE_COLUMNS = {"widths", "diameterum"}


@dataclass(frozen=True)
class Recording:
    path: Path
    # An index into the folder's classes.
    label: int
    # As the recording delivers it, with its sidecar's rate and units.
    instrument: Instrument
    segmented: bool
    origin: Origin


@dataclass(frozen=True)
class DataFolder:
    path: Path
    # The instrument as given, but with the recordings' unit and calibration.
    instrument: Instrument
    classes: tuple[str, ...]
    recordings: tuple[Recording, ...]
    blanks: tuple[Path, ...]
    # Whatever is there but is not read, with hidden files and paperwork last.
    skipped: tuple[Path, ...]

    @property
    def segmented(self) -> bool:
        return self.recordings[0].segmented

    @property
    def origin(self) -> Origin:
        """Measured only if every recording is, and simulated if any is."""
        origins = {recording.origin for recording in self.recordings}
        if "simulated" in origins:
            return "simulated"
        return "measured" if origins == {"measured"} else "unknown"


def read_data_folder(
    path: str | Path, instrument: Instrument | str | Path, *, least_classes: int = 2
) -> DataFolder:
    """List DATA and check every recording's header. Classes are in the order of `sorted`."""
    path = Path(path)
    instrument = load_instrument(instrument)
    if not path.is_dir():
        raise PolarpulseError(f"{path}: not a folder; DATA is a folder that holds a folder per class")
    entries = _entries(path)
    folders = [entry for entry in entries if entry.is_dir() and not _is_hidden(entry)]
    skipped = [entry for entry in entries if entry not in folders and entry.name != TAXA_FILE]
    files: dict[str, list[Path]] = {}
    blanks: list[Path] = []
    for folder in folders:
        found, others = recordings_in(folder)
        skipped += others
        if folder.name.lower() == BLANK:
            blanks += found
        else:
            _check_class(folder, found, others)
            # macOS spells an accented letter in two parts, and Windows in one.
            files.setdefault(unicodedata.normalize("NFC", folder.name), []).extend(found)
    classes = tuple(sorted(files))
    _check_class_count(path, classes, least_classes)
    recordings = _examine(
        [(file, label) for label, name in enumerate(classes) for file in files[name]], instrument
    )
    _check_alike(recordings)
    _refuse_copies([recording.path for recording in recordings] + blanks, instrument)
    skipped.sort(key=_is_routine)
    return DataFolder(
        path, _as_recorded(recordings[0], instrument), classes, recordings, tuple(blanks), tuple(skipped)
    )


def recordings_in(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's recordings, and whatever else is there but their sidecars."""
    entries = _entries(folder)
    found = [entry for entry in entries if _is_recording(entry)]
    belonging = {*found, *map(sidecar_path, found), folder / TAXA_FILE}
    return found, [entry for entry in entries if entry not in belonging]


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda entry: natural(entry.name))


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith((".", "__MACOSX", "~$", "$RECYCLE.BIN", "@eaDir"))


def _is_routine(entry: Path) -> bool:
    return _is_hidden(entry) or bool(_PAPERWORK.search(entry.stem))


def _is_recording(entry: Path) -> bool:
    """A damaged recording is one all the same, so that it is refused and not passed over."""
    if entry.suffix.lower() not in SUFFIXES or entry.is_dir() or _is_hidden(entry):
        return False
    is_paper = entry.suffix.lower() in _PAPER_SUFFIXES
    if entry.stem.lower().endswith("truth") or (is_paper and _PAPERWORK.search(entry.stem)):
        return False
    if not is_paper:
        return True
    try:
        # The sidecar may be that of a recording of the same name.
        with understand(entry, reading=Sidecar(channels=None, columns=None, gaps=())) as understood:
            names = {squeezed(name) for name in understood.names}
            is_jotting = not understood.segmented and len(understood.columns[0].opening) < FEWEST_TELLING_ROWS
            return not is_jotting and not names & _PARTICLE_COLUMNS
    except NoSignalError:
        return False
    except PolarpulseError:
        return True


def _check_class(folder: Path, found: list[Path], others: list[Path]) -> None:
    if folder.name.lower() in RESERVED_LABELS.values():
        raise PolarpulseError(
            f"{folder}: '{folder.name}' is the label of rejected pulses and cannot name a class; rename the "
            f"folder, to '{BLANK}' if it holds filtered medium"
        )
    if len(folder.name) > MAX_NAME_LENGTH or not folder.name.isprintable():
        raise PolarpulseError(
            f"{folder.parent}: {folder.name!r} cannot name a class; use up to {MAX_NAME_LENGTH} printable "
            "characters"
        )
    if not found:
        instead = f", only {others[0].name}{' and others' * (len(others) > 1)}" if others else ""
        raise PolarpulseError(
            f"{folder}: this class folder has no recordings ({', '.join(SUFFIXES)}){instead}; add some or "
            "remove the folder"
        )


def _check_class_count(path: Path, classes: tuple[str, ...], least: int) -> None:
    if not classes:
        raise PolarpulseError(f"{path}: has no class folders; put each class's recordings in a folder in it")
    if len(classes) < least:
        raise PolarpulseError(
            f"{path}: has a single class, '{classes[0]}'; a classifier needs at least two class folders, "
            f"and '{BLANK}' is not one"
        )
    if len(classes) > MAX_CLASSES:
        raise PolarpulseError(f"{path}: has {len(classes)} class folders, and the limit is {MAX_CLASSES}")


def _examine(files: list[tuple[Path, int]], instrument: Instrument) -> tuple[Recording, ...]:
    recordings, volts, counts = [], None, None
    for path, label in files:
        with closing(LabRecording(path, instrument)) as source:
            recordings.append(Recording(path, label, source.instrument, source.segmented, source.origin))
            understood = source.understanding
        if source.instrument.unit == COUNT and understood.scale.unit is None:
            volts = volts or (path if looks_like_volts(understood.columns) else None)
            counts = counts or (path if looks_like_counts(understood.columns) else None)
    if volts and counts:
        raise PolarpulseError(
            f"{volts}: holds small fractions, as volts are, but {counts} holds counts, and neither has a "
            "unit; give unit and units_per_count in their sidecars"
        )
    if volts:
        note(
            f"{volts}: holds small fractions and no unit, which are taken for counts. If they are volts, "
            'write unit = "V" in the instrument, so that a node converts its own counts.'
        )
    return tuple(recordings)


def _check_alike(recordings: tuple[Recording, ...]) -> None:
    first = recordings[0]
    for other in recordings:
        if other.segmented != first.segmented:
            cut, continuous = (first, other) if first.segmented else (other, first)
            raise PolarpulseError(
                f"{cut.path}: holds cut pulses but {continuous.path} is continuous, and a model could learn "
                "that difference instead of the classes; use one kind"
            )
        if (other.instrument.calibration is None) != (first.instrument.calibration is None):
            bare, calibrated = (first, other) if other.instrument.calibration else (other, first)
            raise PolarpulseError(
                f"{bare.path}: has no calibration but {calibrated.path} has, and a model could learn that "
                "difference instead of the classes; give an instrument file with the first one's calibration"
            )
        if unit_factor(other.instrument.unit, first.instrument.unit) is None:
            raise PolarpulseError(
                f"{other.path}: its unit is '{other.instrument.unit}' but that of {first.path} is "
                f"'{first.instrument.unit}'; give unit and units_per_count in the instrument or the sidecars"
            )


def _as_recorded(recording: Recording, instrument: Instrument) -> Instrument:
    keys = ["calibration"]
    if unit_factor(recording.instrument.unit, instrument.unit) is None:
        keys += ["unit", "units_per_count", "clip_counts"]
    return instrument.model_copy(update={key: getattr(recording.instrument, key) for key in keys})


def _refuse_copies(paths: list[Path], instrument: Instrument) -> None:
    """By samples, so that a copy in another format shows. Only those that start alike are read whole."""
    lookalikes: dict[bytes, list[Path]] = defaultdict(list)
    for path in paths:
        lookalikes[_fingerprint(path, instrument, _FINGERPRINT_FRAMES)].append(path)
    for alike in (each for each in lookalikes.values() if len(each) > 1):
        seen: dict[bytes, Path] = {}
        for second in alike:
            if (first := seen.setdefault(_fingerprint(second, instrument, sys.maxsize), second)) != second:
                harm = (
                    "be held out to test itself" if first.parent == second.parent else "belong to two classes"
                )
                raise PolarpulseError(
                    f"{second}: is the same recording as {first}, and cannot {harm}; remove one"
                )


def _fingerprint(path: Path, instrument: Instrument, frames: int) -> bytes:
    digest = hashlib.sha256()
    with closing(open_lab_recording(path, instrument)) as source, np.errstate(over="ignore"):
        for item in source.items(wait_s=1):
            if isinstance(samples := item.samples if isinstance(item, Windows) else item, np.ndarray):
                digest.update(samples[:frames].astype(np.float32).tobytes())
                if (frames := frames - len(samples)) <= 0:
                    break
    return digest.digest()
