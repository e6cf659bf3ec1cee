"""The flow rate, by counting a bead standard of known concentration just as a node would count it."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import chi2, chisquare

from edge.acquire.source import Gap, Item, Source
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Flow, load_instrument
from edge.contracts.intervals import WARNINGS, QcFlag
from edge.contracts.particles import Particles, concatenate
from edge.contracts.sidecar import Origin
from edge.quantify.abundance import estimate_abundances
from edge.quantify.recording import quantify_recording
from edge.quantify.unmixing import Z_INTERVAL
from host.calibrate.instrument_file import require_replaceable, save_flow
from host.calibrate.mie import Array
from host.calibrate.particle_signals import signals_of
from host.readers.recordings import open_lab_recording

# Counting alone is then good to 5%.
MIN_BEADS = 400
# The relative uncertainty of the standard's concentration, after dilution.
STANDARD_UNCERTAINTY = 0.05
# A rate is unsteady if, between equal stretches, it varies beyond both this share and what chance explains.
_STRETCHES, _MAX_RATE_SPREAD, _UNSTEADY_P_VALUE = 10, 0.1, 1e-4
# By whether the flow is focused: the debris allowed, and the ratio of undetected to detected debris.
_MAX_DEBRIS, _UNSEEN_DEBRIS = {True: 0.15, False: 0.03}, {True: 1, False: 4}
_DISQUALIFYING = QcFlag.MERGED_PULSES | QcFlag.DEAD_CHANNEL | QcFlag.DEAD_SENSOR
_DISQUALIFYING |= QcFlag.INTERFERENCE | QcFlag.GLITCHES | QcFlag.FLOW_CHANGE
_MAX_FITTED = 600
_NEIGHBOURS, _NEAR = 4, 0.01
# How much a channel's fraction of the light may vary between beads, in the tails of a lot.
_FRACTION_SD = 0.02
_OUTLIER_P_VALUE = 1e-4
# In the root of the log of a pulse's dimming, which is its distance from the beam's axis.
_DISTANCE_BIN = 0.4
# In a focused flow, no bead is this many times dimmer than the bright ones.
_FOCUSED_DIMMING = 20


class _GapTracker:
    """A source that notes where its gaps are, so that they are not mistaken for a drop in the rate."""

    def __init__(self, source: Source) -> None:
        self._source, self._passed, self._recorded = source, [0], [0]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def items(self, wait_s: float) -> Iterator[Item | None]:
        for item in self._source.items(wait_s):
            if isinstance(item, Gap | np.ndarray):
                lost, kept = (item.frames, 0) if isinstance(item, Gap) else (0, len(item))
                self._passed.append(self._passed[-1] + lost + kept)
                self._recorded.append(self._recorded[-1] + kept)
            yield item

    def fraction_before(self, times_s: Array) -> Array:
        """The fraction of the recorded frames that precede each time."""
        frames = np.interp(times_s * self.instrument.sample_rate_hz, self._passed, self._recorded)
        return np.asarray(frames / self._recorded[-1])


class FlowResult(NamedTuple):
    flow: Flow
    beads: int
    origin: Origin


def calibrate_flow(
    recording: Path | None,
    instrument_path: Path,
    out: Path | None,
    beads_per_ml: float,
    focused: bool | None,
    stream_radii: float | None,
) -> FlowResult:
    """Where `focused` or `stream_radii` is None, the instrument's own is kept."""
    instrument = load_instrument(instrument_path)
    if recording is None or recording.is_dir():
        raise PolarpulseError("--beads-per-ml needs CAPTURES to be one continuous recording of the standard")
    if instrument.flow and focused in (None, instrument.flow.focused):
        focused, stream_radii = instrument.flow.focused, stream_radii or instrument.flow.stream_radii
    if focused is None:
        raise PolarpulseError(f"{instrument_path}: has no [flow] yet; give --focused or --unfocused")
    if out:
        require_replaceable(instrument_path, out)
    shape = {"focused": focused, "stream_radii": stream_radii, "ml_per_min": 1, "uncertainty": 0}
    trial = instrument.model_copy(update={"flow": validate(Flow, shape, "--stream-radii")})
    with closing(open_lab_recording(recording, trial)) as source:
        flow, beads = measure_flow(source, beads_per_ml)
    if out:
        save_flow(flow, instrument_path, out)
    return FlowResult(flow, beads, source.origin)


def measure_flow(source: Source, beads_per_ml: float) -> tuple[Flow, int]:
    """The source's own flow, scaled so that it would report this concentration; and the beads counted."""
    trial = source.instrument.flow
    assert trial is not None
    if source.segmented:
        raise PolarpulseError(f"{source.name}: segmented pulses have no rate; record a continuous signal")
    batches: list[Particles] = []
    tracker = _GapTracker(source)
    statistics, faults = quantify_recording(tracker, on_particles=batches.append)
    for name, advice in WARNINGS.items():
        if QcFlag[name.upper()] & faults & _DISQUALIFYING:
            advice = "dilute the standard" if name == "merged_pulses" else advice
            raise PolarpulseError(f"{source.name}: {name.replace('_', ' ')}: {advice}")
    total = estimate_abundances(statistics, is_stream=True, merged=False).total
    found = total.concentration_per_ml
    if total.count < MIN_BEADS or found is None:
        raise PolarpulseError(
            f"{source.name}: has {total.count} beads, and the flow needs {MIN_BEADS}; record for longer"
        )
    pulses = signals_of(concatenate(batches), source.instrument, float(statistics.mean("trigger_noise")))
    _require_steady(tracker.fraction_before(pulses.particles.position), source.name)
    # Clipped pulses count too, or only the debris would be left of bright beads.
    debris = debris_fraction(pulses.heights[pulses.is_single], pulses.noise, trial.focused)
    if debris > _MAX_DEBRIS[trial.focused]:
        raise PolarpulseError(
            f"{source.name}: at least {debris:.0%} of the pulses are unlike the rest, so they are not all "
            "beads of one kind; flush the cell and dilute the standard in a filtered medium"
            + ", or give --unfocused if beads pass beside the beam"
            * trial.focused
        )
    beads, counting = round(total.count * (1 - debris)), math.log(found.value / found.low) / Z_INTERVAL
    measured = {
        "ml_per_min": float(f"{trial.ml_per_min * found.value * (1 - debris) / beads_per_ml:.4g}"),
        "uncertainty": round(
            math.hypot(counting, STANDARD_UNCERTAINTY, _UNSEEN_DEBRIS[trial.focused] * debris), 3
        ),
        "source": f"{beads:,} beads at {beads_per_ml:,.10g} per mL (origin {source.origin})",
    }
    return validate(Flow, trial.model_dump() | measured, source.name), beads


def _require_steady(times: Array, name: str) -> None:
    """A chi-squared test on the beads' arrival times, which are scaled from 0 to 1."""
    counts, _ = np.histogram(times, _STRETCHES, (0, 1))
    relative, mean = counts / counts.mean(), counts.mean()
    if relative.var(ddof=1) - 1 / mean > _MAX_RATE_SPREAD**2 and chisquare(counts).pvalue < _UNSTEADY_P_VALUE:
        raise PolarpulseError(
            f"{name}: the rate is not steady, from {relative.min():.0%} to {relative.max():.0%} of its mean; "
            "flush the cell, stir the standard, and record once the flow has settled"
        )


def debris_fraction(heights: Array, noise: float, focused: bool) -> float:
    """The fraction of single pulses that are not beads. Some dim debris goes unseen.

    All beads divide their light between the channels alike, and differ only by their path through the beam.
    """
    heights = heights[heights.sum(axis=1) > 0]
    alike = heights[_has_bead_ratios(heights, noise)].sum(axis=1)
    if focused:
        alike = alike[alike * _FOCUSED_DIMMING >= np.quantile(alike, 0.95)]
    return 1 - (len(alike) - _dim_excess(alike)) / len(heights)


def _has_bead_ratios(heights: Array, noise: float) -> Array:
    """Inliers of a minimum covariance determinant fit to the brightest third."""
    from sklearn.covariance import MinCovDet

    totals, free = heights.sum(axis=1), heights.shape[1] - 1
    if not free:
        return np.ones(len(heights), bool)
    fractions = heights[:, 1:] / totals[:, None]
    bright = fractions[totals >= np.quantile(totals, 2 / 3)][:_MAX_FITTED]
    # The jitter gives the fit full rank, whatever the channels.
    jitter = np.random.default_rng(0).normal(0, _FRACTION_SD, bright.shape)
    core = MinCovDet(random_state=0).fit(bright + jitter)
    variances, axes = np.linalg.eigh(core.covariance_)
    squares = ((fractions - core.location_) @ axes) ** 2 / (variances + (2 * noise / totals[:, None]) ** 2)
    # A lot's sizes trace a thin curve, whose ends leave the core. Debris is a cloud, with no such neighbours.
    nearest, _ = KDTree(fractions[:_MAX_FITTED]).query(fractions, [_NEIGHBOURS])
    return np.asarray((squares.sum(axis=1) <= chi2.isf(_OUTLIER_P_VALUE, free)) | (nearest[:, 0] < _NEAR))


def _dim_excess(totals: Array) -> float:
    """Beads grow no more common away from the beam's axis, so a rise among the dim pulses is debris."""
    distances = np.sqrt(np.maximum(np.log(np.quantile(totals, 0.95) / totals), 0))
    counts = np.bincount(((distances[distances >= 1] - 1) / _DISTANCE_BIN).astype(int))
    ceiling, excess = _DISTANCE_BIN * np.count_nonzero(distances < 1), 0.0
    for count in counts.tolist():
        if count > ceiling + 3 * np.sqrt(2 * ceiling):
            excess += count - ceiling
        ceiling = min(ceiling, count + np.sqrt(count))
    return excess
