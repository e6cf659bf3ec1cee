"""`host calibrate --sizes`: from beads of known diameters to the heights at the edges of size bins.

Mie theory gives the curve between the beads, and the beads correct it, as a beam is no plane wave. Scattering
oscillates with size, so an edge is left out where larger spheres can be dimmer than smaller ones.
"""

import math
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize

from edge.console import format_table, note
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument, unit_factor
from edge.contracts.optics import analyser_row
from edge.contracts.particles import UNCLASSIFIABLE, Flag
from edge.contracts.sizing import Sizing
from edge.pulses.levels import saturation_levels
from edge.pulses.scan import scan
from edge.quantify.interval_sums import trigger_weights
from host.calibrate.beads import MAX_SATURATED_FRACTION, MIN_BEADS
from host.calibrate.captures import Bead, read_captures
from host.calibrate.mie import Array, MieModel
from host.calibrate.paths import height_chances
from host.readers.folder import Recording
from host.readers.recordings import open_lab_recording

# The same for every unit, so that they line up. The usual standards of 1, 2, 3, 5, 7 and 10 lie well inside.
BINS_PER_DECADE = 6
# In log diameter: the curve's step, the ripple that is smoothed out, and the blur that an edge may have.
_STEP, _RIPPLE, _EDGE_BLUR = 0.01, 0.03, 0.08
# The curve is followed this many times beyond the beads, for sizes that would pass for others.
_REACH = 2.5
# In octaves of height: the narrowest bin that the records resolve; the least that beads must stand above the
# threshold; and the most by which beads next in size may differ from theory against each other.
_NARROWEST, _CLEARANCE, _MOST_DISAGREEMENT = 0.5, 2.0, 1.5
_FIT_STEP, _OUTLIERS = 0.125, 0.03
# A share of the pulses. Beyond it they are not beads of one size.
_MOST_UNEXPLAINED = 0.25
# The dimming of a stream with no walls.
_UNBOUNDED = 20.0
# The background takes some of the converter's range.
_HEADROOM = 0.8


class _Measured(NamedTuple):
    bead: Bead
    # In log2 of the unit: the height on the axis, and that at which such a pulse clips.
    on_axis: float
    ceiling: float
    # None if the threshold cuts the pulses off first.
    dimming: float | None
    spread: float


def calibrate_sizes(
    path: Path, instrument: Instrument, medium_index: float | None, aperture_deg: float | None
) -> Sizing:
    known = instrument.sizing or (instrument.calibration and instrument.calibration.beads)
    if known:
        medium_index, aperture_deg = medium_index or known.medium_index, aperture_deg or known.aperture_deg
    if not (medium_index and aperture_deg):
        raise PolarpulseError(
            f"{path}: for sizes, give --medium-index (air 1, water 1.333, seawater 1.34) and --aperture-deg, "
            "the half angle of the cone that each lens collects"
        )
    captures = read_captures(path, instrument)
    if not captures.beads:
        raise PolarpulseError(f"{path}: has no beads; give each size a folder, as in polystyrene-2um")
    instrument = captures.instrument
    theory = MieModel(instrument, medium_index, aperture_deg)
    indices = {bead: bead.index_at(theory.wavelength_nm) for bead in captures.beads}
    ((index, _),) = Counter(indices.values()).most_common(1)
    theory.require_contrast(index, path)
    if others := [bead.name for bead in indices if indices[bead] != index]:
        note(f"{path}: not used, as sizes go by one material: {', '.join(others)}")
    beads = sorted((bead for bead in indices if indices[bead] == index), key=lambda bead: bead.diameter_um)
    theory.require_diameters([bead.diameter_um for bead in beads], path)
    measured = [_measure(bead, captures.beads[bead], instrument.unit) for bead in beads]
    edges_um, heights = _edges(*_curve(measured, index, instrument, theory, path), measured)
    if len(edges_um) < 2:
        raise PolarpulseError(
            f"{path}: no size bin can be told from its neighbours, as the trigger's signal clips or does not "
            "rise with size near these beads; add smaller ones"
        )
    table = {"origin": captures.origin, "unit": instrument.unit, "refractive_index": round(index, 3)}
    table |= {"medium_index": medium_index, "aperture_deg": aperture_deg}
    table |= {"edges_um": edges_um, "edge_heights": [*map(_height, heights)], "beads": _described(measured)}
    return validate(Sizing, table, path)


def _height(octaves: float) -> float:
    return float(f"{2**octaves:.4g}")


def _described(measured: list[_Measured]) -> list[dict[str, object]]:
    """Beads too dim to show the stream's walls are taken to have those of the next larger."""
    described, dimming = [], _UNBOUNDED
    for one in reversed(measured):
        dimming = dimming if one.dimming is None else one.dimming
        shape = {"dimming_octaves": round(dimming, 2), "spread_octaves": round(one.spread, 3)}
        described.append({"name": one.bead.name, "height": _height(one.on_axis), **shape})
    return described[::-1]


def _measure(bead: Bead, recordings: list[Recording], unit: str) -> _Measured:
    parts, thresholds, ceilings, clipped = [], [], [], 0
    folder = recordings[0].path.parent
    for recording in recordings:
        with closing(open_lab_recording(recording.path, recording.instrument)) as source:
            source.instrument = own = source.instrument.model_copy(update={"calibration": None})
            scanning = scan(source)
            particles = scanning.particles()
        if source.segmented:
            raise PolarpulseError(
                f"{recording.path}: holds segmented pulses; sizes need a continuous recording"
            )
        clipped += int(np.count_nonzero(particles.flags & int(Flag.SATURATED)))
        clean = particles[particles.flags & int(UNCLASSIFIABLE | Flag.SATURATED | Flag.COINCIDENT) == 0]
        if len(clean):
            scale = unit_factor(own.unit, unit) or 1
            by_channel = clean.heights * trigger_weights(own) * own.units_per_count * scale
            parts.append(by_channel.sum(axis=1, dtype=float))
            thresholds.append(scale * own.trigger.threshold_over(scanning.front_end.noise or 0))
            rail = _HEADROOM * np.abs(saturation_levels(own)).max() * own.units_per_count * scale
            ceilings.append(rail * by_channel.sum() / by_channel.sum(axis=0).max())
    count = sum(map(len, parts))
    if clipped > MAX_SATURATED_FRACTION * (count + clipped):
        raise PolarpulseError(
            f"{folder}: {clipped:,} beads are clipped beside {count:,} clean ones; use smaller beads"
        )
    if count < MIN_BEADS:
        raise PolarpulseError(
            f"{folder}: has {count} clean pulses of single beads and {MIN_BEADS} are needed; "
            "record longer, or dilute the beads if they overlap"
        )
    heights = np.concatenate(parts)
    # A signal with no noise has no threshold to speak of.
    threshold = max(*thresholds, heights.max() * 2**-_UNBOUNDED)
    on_axis, dimming, spread = _fit_paths(np.log2(np.maximum(heights / threshold, 1)), folder)
    seen = dimming if dimming < on_axis - 1 else None
    return _Measured(bead, on_axis + math.log2(threshold), math.log2(min(ceilings)), seen, spread)


def _fit_paths(octaves: Array, folder: Path) -> tuple[float, float, float]:
    """By maximum likelihood, with room for some debris and clumps."""
    edges = np.arange(0, octaves.max() + 1, _FIT_STEP)
    counts = np.histogram(octaves, [*edges, np.inf])[0]

    def chances(shape: Array) -> Array:
        return np.asarray(height_chances(edges, *shape[:, None])[0])

    def cost(shape: Array) -> float:
        return float(-counts @ np.log((1 - _OUTLIERS) * chances(shape) + _OUTLIERS / len(edges)))

    top = float(np.quantile(octaves, 0.9))
    bounds = (0, edges[-1]), (0, _UNBOUNDED), (0.03, 0.6)
    starts = ((top, dimming, 0.15) for dimming in (0.1, 2.0, min(top + 1, _UNBOUNDED)))
    best = min(
        (minimize(cost, x, method="Nelder-Mead", bounds=bounds) for x in starts), key=lambda fit: fit.fun
    )
    if best.x[0] < _CLEARANCE:
        raise PolarpulseError(f"{folder}: these beads barely pass the trigger's threshold; use larger ones")
    coarse = np.arange(0, len(edges), 4)
    unexplained = np.abs(np.add.reduceat(counts / counts.sum() - chances(best.x), coarse)).sum() / 2
    if unexplained > _MOST_UNEXPLAINED:
        raise PolarpulseError(
            f"{folder}: {unexplained:.0%} of the pulses are unlike beads of one size; flush the cell, and "
            "dilute the beads in a filtered medium"
        )
    on_axis, dimming, spread = best.x.tolist()
    return on_axis, dimming, spread


def _curve(
    measured: list[_Measured], index: float, instrument: Instrument, theory: MieModel, path: Path
) -> tuple[Array, Array]:
    """Log diameters, and log2 of the height at each."""
    at_beads = np.log([one.bead.diameter_um for one in measured])
    first = max(at_beads[0] - math.log(_REACH), math.log(theory.smallest_um))
    logs = np.arange(first, min(at_beads[-1] + math.log(_REACH), math.log(theory.largest_um)), _STEP)
    optics, watched = instrument.optics, [*map(instrument.channels.index, instrument.trigger_channels)]
    if not (optics.angles_deg and optics.analysers):
        raise PolarpulseError(f"{instrument.name}: for Mie theory, give its file optics.analysers")
    angles = sorted({optics.angles_deg[at] for at in watched})
    stokes = theory.stokes(np.array([index]), np.exp(logs), angles)[0]
    light = np.sum(
        [
            stokes[:, angles.index(optics.angles_deg[at])] @ analyser_row(optics.analysers[at])
            for at in watched
        ],
        0,
    )
    mie = gaussian_filter1d(np.log2(light), _RIPPLE / _STEP, mode="nearest")
    residuals = np.array([one.on_axis for one in measured]) - np.interp(at_beads, logs, mie)
    for at in np.flatnonzero(np.abs(np.diff(residuals)) > _MOST_DISAGREEMENT):
        raise PolarpulseError(
            f"{path}: against {measured[at].bead.name}, {measured[at + 1].bead.name} gives "
            f"{2 ** np.diff(residuals)[at]:.2g} times the light that Mie theory does; check their names, "
            "--medium-index, --aperture-deg and [optics], and that laser and gain stayed the same"
        )
    # A sphere sees less of the beam's brightest part by the square of its diameter.
    return logs, mie + np.interp(np.exp(2 * logs), np.exp(2 * at_beads), residuals)


def _edges(logs: Array, curve: Array, measured: list[_Measured]) -> tuple[list[float], list[float]]:
    """From below the smallest beads' bin to above the largest's."""
    first, last = (round(BINS_PER_DECADE * math.log10(measured[at].bead.diameter_um)) for at in (0, -1))
    edges_um: list[float] = []
    heights: list[float] = []
    for number in range(first, last + 2):
        edge = math.log(10) * (number - 0.5) / BINS_PER_DECADE
        smaller, larger = curve[logs < edge - _EDGE_BLUR], curve[logs > edge + _EDGE_BLUR]
        if not (len(smaller) and len(larger) and smaller.max() < larger.min()):
            continue
        height = float(np.clip(np.interp(edge, logs, curve), smaller.max(), larger.min()))
        if max(heights, default=-math.inf) + _NARROWEST <= height < min(one.ceiling for one in measured):
            edges_um.append(float(f"{math.exp(edge):.3g}"))
            heights.append(height)
    return edges_um, heights


def sizing_text(sizing: Sizing) -> str:
    rows: list[list[object]] = [["beads", f"height on the axis ({sizing.unit})"]]
    rows += [[one.name, f"{one.height:.3g}"] for one in sizing.beads]
    return (
        f"{format_table(rows)}\nBins of optical diameter, for spheres of index {sizing.refractive_index:g}, "
        f"have edges at {', '.join(f'{edge:g}' for edge in sizing.edges_um)} um."
    )
