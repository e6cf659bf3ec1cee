"""Size distributions, from the histogram of heights that every interval stores for each label.

Like particles give different heights by their paths through the beam, which Richardson-Lucy deconvolution
undoes. A bin's confidence interval allows for counting, for a drift of the light that QC lets pass, and for
pulses that are mislabelled, merged or from a faulty interval.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from edge.contracts.instrument import Flow, Instrument, unit_factor
from edge.contracts.intervals import Abundance, Interval, QcFlag
from edge.contracts.sizing import Sizing
from edge.quantify.interval_sums import (
    BINS_PER_OCTAVE,
    EMPTY_ROW,
    FIRST_CLASS_ROW,
    HEIGHT_BINS,
    UNKNOWN_ROW,
    IntervalSums,
    Vector,
)
from edge.quantify.unmixing import Z_INTERVAL
from host.calibrate.paths import height_chances

# Heights mean what they did on beads in spite of these alone.
_HARMLESS = (
    QcFlag.SAMPLES_LOST | QcFlag.SATURATION | QcFlag.STRAY_LIGHT | QcFlag.MISFIT | QcFlag.UNKNOWN_RISE
) | (QcFlag.BLOCKAGE | QcFlag.STUCK_BUFFER)
# Thresholds are told apart to this many octaves.
_LEVEL = 1 / 8
_EDGES = np.arange(HEIGHT_BINS) / BINS_PER_OCTAVE
# Heights on the axis, as cells of a quarter octave.
_CELLS = np.arange(2 * HEIGHT_BINS + 1) / (2 * BINS_PER_OCTAVE)
_ON_AXIS = (_CELLS[1:] + _CELLS[:-1]) / 2
_ITERATIONS = 200
# In octaves: the light may have risen a tenth since the beads, or dimmed by a quarter before QC warns.
_DRIFTS = np.array([0, 0.15, -0.15, -0.4])
# The share by which the beads may misstate how many bright particles pass for dimmer ones.
_PATH_ERROR = 0.15


class Sizes(NamedTuple):
    sizing: Sizing
    # By kind and name, as the table's rows: (3, bins), the shares with their limits. The first and the last
    # bin are what lies outside the edges.
    shares: dict[tuple[str, str], Vector]


class Heights:
    """The histograms of several intervals. Each is over its own threshold, so they are kept apart by that."""

    def __init__(self, sizing: Sizing, sums: IntervalSums, faults: int) -> None:
        self.sizing, self.by_level = sizing, dict[int, Vector]()
        instrument = sums.instrument
        scale = unit_factor(instrument.unit, sizing.unit)
        if not (scale and sums["probes"]) or faults & ~_HARMLESS:
            return
        if threshold := scale * instrument.trigger.threshold_over(float(sums.mean("trigger_noise"))):
            self.by_level[round(np.log2(threshold) / _LEVEL)] = sums["heights"].copy()

    def add(self, other: "Heights") -> None:
        for level, heights in other.by_level.items():
            self.by_level[level] = self.by_level.get(level, 0) + heights

    def over_one_threshold(self) -> tuple[int, Vector]:
        """That of most pulses."""
        usual = max(self.by_level, key=lambda level: self.by_level[level].sum())
        return usual, np.sum([one @ _shift(level - usual) for level, one in self.by_level.items()], axis=0)


@lru_cache(maxsize=64)
def _shift(levels: int) -> Vector:
    """Moves a histogram up by so many levels. What falls off an end stays in the last bin."""
    places = np.arange(HEIGHT_BINS)
    moved = np.clip(places + levels * _LEVEL * BINS_PER_OCTAVE, 0, HEIGHT_BINS - 1)
    return np.asarray(np.maximum(1 - np.abs(moved[:, None] - places), 0))


class _Response(NamedTuple):
    # (cells, bins of height): where the pulses of each height on the axis fall.
    chances: Vector
    # (drifts, cells, bins of size): the part of each cell that lies in each bin.
    binning: Vector
    # (cells,): 1 over the relative volume in which such a particle triggers.
    weights: Vector
    # (bins of height, bins of size), as `binning`.
    observed: Vector


@lru_cache(maxsize=64)
def _response(sizing: Sizing, flow: Flow | None, level: int) -> _Response:
    beads = sorted(sizing.beads, key=lambda one: one.height)
    at_beads = np.log2([one.height for one in beads]) - level * _LEVEL
    dimming = np.interp(_ON_AXIS, at_beads, [one.dimming_octaves for one in beads])
    spread = np.interp(_ON_AXIS, at_beads, [one.spread_octaves for one in beads])
    edges = np.log2(sizing.edge_heights) - level * _LEVEL

    def binned(cells: Vector, edges: Vector) -> Vector:
        below = np.clip((edges - cells[:-1, None]) / np.diff(cells)[:, None], 0, 1)
        return np.diff(below, prepend=0, append=1)

    # As in edge.quantify.volume: a particle triggers out to where its height meets the threshold.
    reach = np.ones(len(_ON_AXIS)) if flow and flow.focused else np.sqrt(np.minimum(_ON_AXIS, dimming + 0.1))
    if flow and flow.stream_radii:
        reach = np.minimum(np.sqrt(_ON_AXIS * np.log(2) / 2), flow.stream_radii)
    return _Response(
        height_chances(_EDGES, _ON_AXIS, dimming, spread),
        np.array([binned(_CELLS, edges + drift) for drift in _DRIFTS]),
        1 / reach,
        binned(_CELLS[::2], edges),
    )


def estimate_sizes(heights: Heights, sums: IntervalSums, interval: Interval) -> Sizes | None:
    """None if most of the pulses came in faulty intervals."""
    if not heights.by_level:
        return None
    level, by_label = heights.over_one_threshold()
    usable = by_label[EMPTY_ROW + 1 :].sum() / max(sums["heights"][EMPTY_ROW + 1 :].sum(), 1)
    if usable < 0.5 or interval.lower_bound:
        return None
    rows = {("class", name): by_label[FIRST_CLASS_ROW + at] for at, name in enumerate(interval.classes)}
    abundances = [*interval.classes.values(), *filter(None, [interval.unknown]), interval.total]
    if interval.unknown:
        rows["unknown", "unknown"] = by_label[UNKNOWN_ROW]
    rows["total", "total"] = by_label[EMPTY_ROW + 1 :].sum(axis=0)
    counts = np.array([*rows.values()])
    share, low, high = _shares(counts, _response(heights.sizing, sums.instrument.flow, level))
    labelled = sum(one.count for one in abundances[:-1])
    doubt = np.array([[_mislabelled(one, labelled)] for one in abundances])
    # Two particles in one pulse are lost to their own bins, and may be found in the next.
    nearby = share + np.pad(share[:, :-1], ((0, 0), (1, 0)))
    doubt = doubt + 1 - usable + 2 * interval.health.hidden_share * nearby
    bounds = np.stack([share, (low - doubt).clip(0, share), (high + doubt).clip(share, 1)], axis=1)
    return Sizes(heights.sizing, {key: bounds[at] for at, key in enumerate(rows) if counts[at].any()})


def _shares(counts: Vector, response: _Response) -> tuple[Vector, Vector, Vector]:
    """(rows, bins of size) each."""
    chances, (binning, *_), weights = response.chances, response.binning, response.weights
    found = np.ones((len(counts), len(chances)))
    for _ in range(_ITERATIONS):
        found *= (counts / (found @ chances + 1e-30)) @ chances.T
    weighted = found * weights
    whole = np.maximum(weighted.sum(axis=1, keepdims=True), 1e-30)
    drifted = weighted @ response.binning / whole
    # A bin's particles are known by those pulses that fall in its own range, among the dimmed ones of larger.
    in_range, size = chances @ response.observed, np.maximum(binning.sum(axis=0), 1e-9)
    own = np.maximum((binning * in_range).sum(axis=0) / size, 0.1)
    seen, others = counts @ response.observed, found @ (in_range * (1 - binning))
    per_pulse = np.maximum(weights @ binning / size, weights.min()) / own / whole
    error = np.hypot(Z_INTERVAL * np.sqrt(seen), _PATH_ERROR * others)
    above = (error + Z_INTERVAL**2) * per_pulse
    # The iterations take an empty bin towards zero, but never there.
    return drifted[0].round(12), drifted.min(axis=0) - error * per_pulse, drifted.max(axis=0) + above


def _mislabelled(abundance: Abundance, labelled: int) -> float:
    """The part of a class that may be others' pulses or lie under other labels, beyond chance."""
    if not (abundance.share and abundance.share.high and abundance.count):
        return 0.0
    raw = abundance.count / labelled
    apart = max(1 - abundance.share.low / raw, 1 - raw / abundance.share.high)
    return float(np.sqrt(max(apart**2 - Z_INTERVAL**2 * (1 - raw) / abundance.count, 0)))


def mean_sizes(parts: Sequence[tuple[Interval, Sizes | None]]) -> Sizes | None:
    """Of set-ups with the same bins, weighted by their particles."""
    counted = [(interval, sizes) for interval, sizes in parts if interval.total.count]
    known = [(interval, sizes) for interval, sizes in counted if sizes]
    if len(known) < len(counted) or len({sizes.sizing.edges_um for _, sizes in known}) != 1:
        return None
    shares = {}
    for key in {key: None for _, sizes in known for key in sizes.shares}:
        own = [
            (_particles(interval, *key), sizes.shares[key])
            for interval, sizes in known
            if key in sizes.shares
        ]
        shares[key] = np.average([each for _, each in own], 0, [weight + 1e-30 for weight, _ in own])
    return Sizes(known[0][1].sizing, shares)


def _particles(interval: Interval, kind: str, name: str) -> float:
    one = interval.classes[name] if kind == "class" else getattr(interval, kind)
    return float(one.concentration_per_ml.value * interval.live_s if one.concentration_per_ml else one.count)


def is_alike(instrument: Instrument, other: Instrument) -> bool:
    """Whether the beads of one can speak for the other. That the gain stayed is for the user to know."""
    same = [(one.optics, set(one.trigger_channels)) for one in (instrument, other)]
    return same[0] == same[1] and unit_factor(instrument.unit, other.unit) is not None
