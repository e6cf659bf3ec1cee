"""A recording of beads beside Mie theory: does the polarisation agree, and what height does a bead give?

Means are compared, because they are linear in the light: noise and paths through the beam bias nothing.
"""

from contextlib import closing
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.particles import Flag
from host.calibrate.captures import Bead
from host.calibrate.mie import Array, MieModel
from host.calibrate.particle_signals import polarisation, read_signals
from host.readers.folder import Recording
from host.readers.recordings import open_lab_recording

MIN_BEADS = 100
# In q, u or v, beyond three standard errors: what roughness and a beam that is no plane wave may explain.
MAX_DEVIATION = 0.08
_THEORY_SD = 0.015
# A lot's standard deviations from its label: in log diameter, in log spread, and in index.
_LABEL_SD = (0.015, 0.3, 0.004)
_LABEL_STEPS = np.linspace(-2, 2, 9)
_SIZES = 400
# Leaving clipped beads out would make the rest look dimmer than they are.
MAX_SATURATED_FRACTION = 0.02
# A pulse this many times brighter or dimmer than the median is a clump or debris.
_OUTLIER_FACTOR = 10


class BeadLot(NamedTuple):
    """A bottle of beads."""

    diameter_um: float
    diameter_spread: float
    refractive_index: float

    def diameters_um(self, deviations: float = 3) -> Array:
        return self.diameter_um * np.exp(self.diameter_spread * np.linspace(-deviations, deviations, _SIZES))

    def weights(self, diameters_um: Array) -> Array:
        """The lognormal size distribution, on diameters that are evenly spaced in their logarithm."""
        density = np.exp(-((np.log(diameters_um / self.diameter_um) / self.diameter_spread) ** 2) / 2)
        return np.asarray(density / density.sum())

    def cross_sections(self, theory: MieModel) -> Array:
        """(diameters, channels)"""
        return np.asarray(theory.channels(np.array([self.refractive_index]), self.diameters_um())[0])


class MieComparison(NamedTuple):
    measured: float
    mie: float
    allowed: float

    @property
    def excess(self) -> float:
        return abs(self.measured - self.mie) - self.allowed


@dataclass(frozen=True)
class BeadCheck:
    bead: Bead
    lot: BeadLot
    # (beads, channels): calibrated, before any scale.
    heights: Array
    # q, u and v of all the beads' light together.
    polarisation: dict[str, MieComparison]
    # Per arm: height over cross-section, and its relative standard error.
    response: Array
    response_error: Array
    height_spread: float

    @property
    def agrees(self) -> bool:
        return all(comparison.excess <= 0 for comparison in self.polarisation.values())


def check_beads(
    bead: Bead, recordings: list[Recording], instrument: Instrument, theory: MieModel, lot: BeadLot | None
) -> BeadCheck:
    """Without a known `lot`, take the one near the beads' label that fits best."""
    folder = recordings[0].path.parent
    label = BeadLot(bead.diameter_um, bead.spread, bead.index_at(theory.wavelength_nm))
    theory.require_diameters(label.diameters_um()[[0, -1]].tolist(), folder)
    theory.require_contrast(label.refractive_index, folder)
    heights = _single_beads(recordings, instrument)
    by_arm = theory.by_arm(heights)
    found, errors = by_arm.mean(axis=0), by_arm.std(axis=0) / len(heights) ** 0.5
    if (is_dark := found <= 4 * errors).any():
        raise PolarpulseError(
            f"{folder}: the detectors at {theory.angles_deg[is_dark.argmax()]:g} degrees see no light from "
            "these beads; check them, or use larger beads"
        )
    measured = _mean_polarisation(instrument, heights)
    lot = lot or _fit_lot(label, measured, instrument, theory)
    expected = lot.weights(lot.diameters_um()) @ lot.cross_sections(theory)
    mie = polarisation(instrument, expected[None])
    comparisons = {
        name: MieComparison(mean, float(mie[name][0][0]), MAX_DEVIATION + 3 * error)
        for name, (mean, error) in measured.items()
    }
    spread = float(np.log(heights.sum(axis=1)).std())
    response = found / theory.by_arm(expected)
    return BeadCheck(bead, lot, heights, comparisons, response, errors / found, spread)


def _mean_polarisation(instrument: Instrument, heights: Array) -> dict[str, tuple[float, float]]:
    """With standard errors by the jackknife."""
    all_but_one = polarisation(instrument, (heights.sum(axis=0) - heights) / (len(heights) - 1))
    return {
        name: (float(values.mean()), float(values.std()) * (len(heights) - 1) ** 0.5)
        for name, (values, _) in all_but_one.items()
    }


def _fit_lot(
    label: BeadLot, measured: dict[str, tuple[float, float]], instrument: Instrument, theory: MieModel
) -> BeadLot:
    """A thousandth in index can move u by a few hundredths, so no label is exact enough to check against."""
    sizes, spreads, indices = np.outer(_LABEL_SD, _LABEL_STEPS)
    diameter_um, diameter_spread, refractive_index = label
    lots = [
        BeadLot(diameter_um * np.exp(size), diameter_spread * np.exp(spread), refractive_index + index)
        for index, size, spread in product(indices, sizes, spreads)
    ]
    diameters_um = label.diameters_um(3 * np.exp(spreads[-1]) + sizes[-1] / label.diameter_spread)
    weights = np.array([lot.weights(diameters_um) for lot in lots[: len(sizes) * len(spreads)]])
    expected = np.concatenate(weights @ theory.channels(refractive_index + indices, diameters_um))
    costs = np.square(list(product(_LABEL_STEPS, repeat=3))).sum(axis=1)
    for name, (values, _) in polarisation(instrument, expected).items():
        mean, error = measured[name]
        costs += (values - mean) ** 2 / (error**2 + _THEORY_SD**2)
    return BeadLot(*(float(f"{value:.5g}") for value in lots[costs.argmin()]))


def _single_beads(recordings: list[Recording], instrument: Instrument) -> Array:
    parts, saturated = [], 0
    for recording in recordings:
        with closing(open_lab_recording(recording.path, recording.instrument)) as source:
            # Whatever calibration the recording was made with, it is the new one that is being checked.
            source.instrument = source.instrument.model_copy(update={"calibration": instrument.calibration})
            signals = read_signals(source, instrument.unit)
        parts.append(signals.heights[signals.is_clean])
        saturated += int(np.count_nonzero(signals.particles.flags & int(Flag.SATURATED)))
    heights, folder = np.concatenate(parts), recordings[0].path.parent
    if saturated > MAX_SATURATED_FRACTION * (len(heights) + saturated):
        raise PolarpulseError(
            f"{folder}: {saturated:,} beads are clipped beside {len(heights):,} clean ones; use smaller beads"
        )
    if len(heights):
        totals = heights.sum(axis=1)
        typical = np.median(totals)
        heights = heights[(totals > typical / _OUTLIER_FACTOR) & (totals < typical * _OUTLIER_FACTOR)]
    if len(heights) < MIN_BEADS:
        raise PolarpulseError(
            f"{folder}: has {len(heights)} clean pulses of single beads and {MIN_BEADS} are needed; "
            "record longer, or dilute the beads if they overlap"
        )
    return heights
