"""CAPTURES: a folder for the dark level, one for each state of the lamp, and one for each kind of bead."""

import math
import re
import shlex
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.optics import Polarisation
from edge.contracts.sidecar import Origin
from edge.pulses.levels import saturation_levels
from host.calibrate.mie import Array
from host.readers.folder import Recording, read_data_folder
from host.readers.recordings import describe_lab_recording, open_lab_recording

# B and C (square micrometres) of a one-term Sellmeier formula, for visible and near-infrared light.
# Silica beads are porous, so their index is below that of fused silica and varies by maker.
MATERIALS = {
    "polystyrene": (1.4435, 0.020216),
    "psl": (1.4435, 0.020216),
    "pmma": (1.1819, 0.011313),
    "silica": (1.45**2 - 1, 0.0),
}
_NUMBER = r"\d+(?:\.\d+)?"
_BEAD_NAME = re.compile(rf"({'|'.join(MATERIALS)}|n[12](?:\.\d+)?)-({_NUMBER})(um|µm|nm)(?:-cv({_NUMBER}))?")
_DEFAULT_CV_PERCENT = 3
DARK = "dark"
_NAMED_STATES: dict[str, Polarisation] = {"lcp": "lcp", "rcp": "rcp", "unpolarised": "none"}
_CIRCULAR = {"lcp": "left-circular (V = -1)", "rcp": "right-circular (V = +1)"}
_SLICES = 16
_MIN_FRAMES = 16 * _SLICES
# A few clipped samples, as in a spike, do not move the mean.
_MAX_CLIPPED_FRACTION = 1e-3


@dataclass(frozen=True)
class Bead:
    name: str
    material: str
    diameter_um: float
    # The coefficient of variation of the diameter.
    spread: float

    def index_at(self, wavelength_nm: float) -> float:
        if self.material not in MATERIALS:
            return float(self.material.removeprefix("n"))
        strength, resonance_um2 = MATERIALS[self.material]
        return math.sqrt(1 + strength / (1 - resonance_um2 / (wavelength_nm / 1000) ** 2))


def parse_bead(name: str) -> Bead | None:
    """Read a name such as `polystyrene-2um`, `psl-700nm-cv2` or `n1.68-3um`."""
    if not (match := _BEAD_NAME.fullmatch(name)):
        return None
    material, diameter, unit, cv_percent = match.groups()
    diameter_um = float(diameter) / (1000 if unit == "nm" else 1)
    spread = float(cv_percent or _DEFAULT_CV_PERCENT) / 100
    return Bead(name, material, diameter_um, spread) if diameter_um and 0 < spread <= 0.25 else None


@dataclass(frozen=True)
class Captures:
    path: Path
    # In the recordings' unit.
    instrument: Instrument
    origin: Origin
    dark: list[Recording]
    lamp: list[tuple[Polarisation, Recording]]
    beads: dict[Bead, list[Recording]]


def has_captures(path: Path) -> bool:
    if path.exists() and not path.is_dir():
        raise PolarpulseError(f"{path}: not a folder; CAPTURES is a folder that holds a folder per capture")
    return path.is_dir() and any(entry.is_dir() for entry in path.iterdir())


def read_captures(path: Path, instrument: Instrument) -> Captures:
    data = read_data_folder(path, instrument, least_classes=1)
    captures = Captures(path, data.instrument, data.origin, [], [], {})
    for recording in data.recordings:
        name = data.classes[recording.label].lower()
        if name == DARK:
            captures.dark.append(recording)
        elif (state := _parse_state(name)) is not None:
            captures.lamp.append((state, recording))
        elif bead := parse_bead(name):
            captures.beads.setdefault(bead, []).append(recording)
        else:
            raise PolarpulseError(
                f"{recording.path.parent}: its name says nothing of what it holds; use {DARK}, "
                f"linear-DEGREES, {', '.join(_NAMED_STATES)}, or for beads a material "
                f"({', '.join(MATERIALS)}, or an index as in n1.59) and a diameter, as in polystyrene-2um"
            )
    return captures


def _parse_state(name: str) -> Polarisation | None:
    linear = re.fullmatch(r"linear-(-?\d{1,3}(?:\.\d+)?)", name)
    return float(linear[1]) % 180 if linear else _NAMED_STATES.get(name)


def state_name(state: Polarisation) -> str:
    if isinstance(state, str):
        return next(name for name, named in _NAMED_STATES.items() if named == state)
    return f"linear-{state:g}"


def arms_of(instrument: Instrument) -> list[list[int]]:
    """The channels at each scattering angle."""
    if instrument.optics.analysers is None:
        raise PolarpulseError(
            f"{instrument.name}: to calibrate it, give its file [optics] with analysers: for each channel an "
            'angle in degrees, "lcp", "rcp" or "none"'
        )
    angles = instrument.optics.angles_deg or (0.0,) * len(instrument.channels)
    return [[k for k, own in enumerate(angles) if own == angle] for angle in dict.fromkeys(angles)]


def states_needed(instrument: Instrument, channels: list[int]) -> list[Polarisation]:
    """An arm with one detector needs no lamp: there is no other channel to compare it with."""
    if len(channels) == 1:
        return []
    analysers = instrument.optics.analysers or ()
    linear: list[Polarisation] = [0.0, 45.0, 90.0, 135.0]
    # Four states would always fit exactly, even if the polariser was wrong in one of them.
    is_circular = any(analysers[k] in _CIRCULAR for k in channels)
    return [*linear, "lcp", "rcp"] if is_circular else [*linear, 20.0, 110.0]


def guide(instrument: Instrument, path: Path) -> tuple[list[str], str]:
    """The folders to record, and the instructions for a person."""
    arms = arms_of(instrument)
    states = list(dict.fromkeys(state for arm in arms for state in states_needed(instrument, arm)))
    steps = {DARK: "lamp off, everything else as for the next"}
    for state in states:
        steps[state_name(state)] = _CIRCULAR.get(str(state)) or f"polariser at {state:g} degrees"
    record = f"edge record NODE --out {shlex.quote(str(path))} --label"
    commands = [f"  {record} {name} --seconds 1" for name in steps]
    width = max(map(len, commands))
    lines = [
        f"To calibrate '{instrument.name}', stop the flow and shine a steady lamp into the detectors, bright "
        "enough to fill\nabout half their range. Angles count from the scattering plane. Record:",
        "",
        *(f"{command:{width}}  # {light}" for command, light in zip(commands, steps.values(), strict=True)),
        "",
        "These recordings should find no pulses.",
    ]
    if sum(len(arm) > 1 for arm in arms) > 1:
        lines.append("If the lamp reaches one scattering angle at a time, repeat each state for each angle.")
    lines += [
        "To check the result against Mie theory, and to put two units on one scale, also record 1,000 or more"
        "\nbeads of one size with the laser on and the lamp off, under their material and diameter:",
        "",
        f"  {record} polystyrene-2um --seconds 60",
        "",
        "Then run this command again.",
    ]
    return list(steps), "\n".join(lines)


@dataclass(frozen=True)
class DcLevel:
    """The steady level of a capture, with one value per channel in each array."""

    path: Path
    mean: Array
    # The standard deviation of single samples.
    noise: Array
    # The range of the means of the capture's slices.
    drift: Array


def read_level(recording: Recording, unit: str) -> DcLevel:
    path, instrument = recording.path, recording.instrument
    if recording.segmented:
        raise PolarpulseError(f"{path}: holds segmented pulses; a steady level needs a continuous recording")
    low, high = saturation_levels(instrument)
    sums, squares = np.zeros((2, _SLICES, len(instrument.channels)))
    counts, clipped, done = np.zeros((_SLICES, 1)), np.zeros(len(instrument.channels)), 0
    with closing(open_lab_recording(path, instrument)) as source:
        frames = source.frames or describe_lab_recording(path, instrument)["samples"]
        if frames < _MIN_FRAMES:
            raise PolarpulseError(f"{path}: has {frames} frames; record at least {_MIN_FRAMES}")
        for block in source.items(wait_s=1):
            if isinstance(block, np.ndarray):
                if not np.isfinite(block).all():
                    raise PolarpulseError(f"{path}: holds NaN or infinity; replace this capture")
                slices = np.arange(done, done + len(block)) * _SLICES // frames
                present, starts, lengths = np.unique(slices, return_index=True, return_counts=True)
                sums[present] += np.add.reduceat(block, starts, dtype=float)
                squares[present] += np.add.reduceat(np.square(block, dtype=float), starts)
                counts[present, 0] += lengths
                clipped += ((block <= low) | (block >= high)).sum(axis=0)
                done += len(block)
    if clipped.max() > _MAX_CLIPPED_FRACTION * frames:
        raise PolarpulseError(
            f"{path}: channel '{instrument.channels[clipped.argmax()]}' is clipped in "
            f"{clipped.max() / frames:.1%} of its samples; dim the lamp, or if it is dark, move its offset "
            "into the converter's range, and replace this capture"
        )
    means = sums / counts
    noise = np.sqrt(np.maximum(np.median(squares / counts - means**2, axis=0), 0))
    per_count = instrument.units_per_count * (unit_factor(instrument.unit, unit) or 1)
    return DcLevel(path, means.mean(axis=0) * per_count, noise * per_count, np.ptp(means, axis=0) * per_count)


def pooled_level(levels: list[DcLevel]) -> DcLevel:
    """Of several captures of one state. Differences between them count as drift."""
    means = np.array([level.mean for level in levels])
    noise = np.max([level.noise for level in levels], axis=0)
    drift = np.max([np.ptp(means, axis=0), *(level.drift for level in levels)], axis=0)
    path = levels[0].path if len(levels) == 1 else levels[0].path.parent
    return DcLevel(path, means.mean(axis=0), noise, drift)
