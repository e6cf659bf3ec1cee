"""Beads beside Mie theory, as a figure: a row for each kind."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.instrument import Instrument
from host.calibrate.beads import BeadCheck
from host.calibrate.mie import MieModel
from host.calibrate.particle_signals import polarisation
from host.calibrate.procedure import CalibrationResult
from host.readers.plot import require_plot_suffix

_COLOURS = {"q": "#0072b2", "u": "#d55e00", "v": "#009e73"}
_ANGLES_DEG = np.arange(0.0, 181, 2)
_MAX_POINTS = 2000


def plot_beads(result: CalibrationResult, path: Path) -> None:
    require_plot_suffix(path)
    if result.theory is None:
        raise PolarpulseError(f"{result.path}: has no beads to plot; add some, or leave out --plot")
    names = list(result.checks[0].polarisation)
    pairs = [(f"q{name[1:]}", name) for name in names if name[0] != "q" and f"q{name[1:]}" in names]
    figure = Figure(figsize=(6 + 3.4 * len(pairs), 0.5 + 3.5 * len(result.checks)), layout="constrained")
    figure.suptitle(
        f"Beads against Mie theory: {result.instrument.name} (origin: {result.calibration.origin})",
        parse_math=False,
    )
    widths = [1.8] + [1] * len(pairs)
    rows = figure.subplots(len(result.checks), len(widths), squeeze=False, width_ratios=widths)
    for row, check in zip(rows, result.checks, strict=True):
        _plot_against_angle(row[0], check, result.theory)
        for axes, pair in zip(row[1:], pairs, strict=True):
            _plot_each_bead(axes, pair, check, result.instrument, result.theory)
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)


def _plot_against_angle(axes: Axes, check: BeadCheck, theory: MieModel) -> None:
    lot = check.lot
    stokes = theory.stokes(np.array([lot.refractive_index]), lot.diameters_um(), _ANGLES_DEG.tolist())[0]
    mean = np.tensordot(lot.weights(lot.diameters_um()), stokes, 1)
    for column, (letter, colour) in enumerate(_COLOURS.items(), 1):
        axes.plot(
            _ANGLES_DEG, mean[:, column] / mean[:, 0], color=colour, linewidth=1.2, label=f"{letter}, Mie"
        )
    analysed = [angle for angle, arm in zip(theory.angles_deg, theory.arms, strict=True) if len(arm) > 1]
    for name, (measured, _, allowed) in check.polarisation.items():
        angle = float(name[2:] or analysed[0])
        axes.errorbar(angle, measured, allowed, fmt="o", color=_COLOURS[name[0]], mec="black", capsize=3)
    axes.errorbar([], [], [], fmt="o", color="grey", mec="black", label="measured, with tolerance")
    axes.set(xlim=(0, 180), ylim=(-1.35, 1.1), xticks=range(0, 181, 30), yticks=np.linspace(-1, 1, 5))
    axes.set(xlabel="Scattering angle (°)", ylabel="Mean polarisation")
    axes.set_title(
        f"{check.bead.name} {'agrees' if check.agrees else 'DISAGREES'}: {len(check.heights):,} beads\n"
        f"lot of {lot.diameter_um:.3g} µm ± {lot.diameter_spread:.1%}, index {lot.refractive_index:.3f}",
        fontsize="medium",
    )
    axes.legend(ncols=4, loc="lower center", fontsize="small", frameon=False, columnspacing=1)


def _plot_each_bead(
    axes: Axes, pair: tuple[str, str], check: BeadCheck, instrument: Instrument, theory: MieModel
) -> None:
    found = polarisation(instrument, check.heights[:_MAX_POINTS])
    expected = polarisation(instrument, check.lot.cross_sections(theory))
    across, up = (found[name][0] for name in pair)
    axes.plot(*(expected[name][0] for name in pair), color="black", lw=0.6, zorder=1, label="Mie, over sizes")
    axes.scatter(across, up, s=8, color=_COLOURS[pair[1][0]], alpha=0.5, lw=0, label="each bead")
    low, high = np.nanquantile([across, up], [0.005, 0.995], axis=1)
    middle, reach = (low + high) / 2, max(0.15, 0.75 * (high - low).max())
    axes.set(xlim=(middle[0] - reach, middle[0] + reach), ylim=(middle[1] - reach, middle[1] + reach))
    axes.set(xlabel=pair[0], ylabel=pair[1], aspect="equal")
    axes.locator_params(nbins=5)
    axes.legend(loc="lower left", fontsize="small", frameon=False)
