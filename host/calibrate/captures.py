"""CAPTURES: a folder for darkness, one for each state of the lamp, and one for each kind of bead."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.optics import Polarisation
from edge.contracts.sidecar import Origin
from host.calibrate.materials import MATERIALS, Bead, parse_bead
from host.readers.folder import Recording, read_data_folder

DARK = "dark"
_NAMED_STATES: dict[str, Polarisation] = {"lcp": "lcp", "rcp": "rcp", "unpolarised": "none"}
_CIRCULAR = {"lcp": "left-circular (V = -1)", "rcp": "right-circular (V = +1)"}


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
    """A lone detector has nothing to be compared with, so only beads can say anything of it."""
    if len(channels) == 1:
        return []
    analysers = instrument.optics.analysers or ()
    linear: list[Polarisation] = [0.0, 45.0, 90.0, 135.0]
    # Four states alone would fit perfectly even with the polariser far off in one of them.
    return (
        [*linear, "lcp", "rcp"]
        if any(analysers[k] in _CIRCULAR for k in channels)
        else [*linear, 20.0, 110.0]
    )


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
        "It is right that these find no pulse.",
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
