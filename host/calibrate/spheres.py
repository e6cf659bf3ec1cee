"""Each particle's diameter and refractive index, if it is a clear, uniform sphere.

Mie scattering oscillates with both, so quite different spheres can give the same few numbers, and so can a
cell or a grain. Every sphere on a grid is therefore weighed by its likelihood, and so are its rivals: spheres
outside the grid, and particles that only roughly scatter as some sphere does. How common each kind is comes
from the recording itself (empirical Bayes). The answer is a range as well as a best fit.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from edge.acquire.source import Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from host.calibrate.mie import MIN_CONTRAST, Array, MieModel
from host.calibrate.particle_signals import ParticleSignals, polarisation, read_signals

FITS = ("unique", "ambiguous", "poor", "spoilt")
# Credible levels: for the spheres in range, and wider for a rival, as particles of one kind all err alike.
INTERVAL, _RIVAL_INTERVAL = 0.9, 0.99
# A fit is unique if its ranges are no wider than these: a fraction of the diameter, and a span of index.
UNIQUE_WITHIN = (0.1, 0.1)

# What calibration, drift and the theory leave uncertain: in q, u and v, and in the log of an arm's fraction.
_POLARISATION_SD = 0.025
_FRACTION_SD = 0.06
_MIN_HEIGHT_SD = 0.15
# A sphere in range misses by more than this many deviations, taken together, about once in a thousand.
_POOR_SIGMAS = 3.1
# A particle gets no values if its probability of being a sphere in range is below this.
_MIN_PROBABILITY = 0.5
# A range is widened to include that of each rival with at least this probability.
_PLAUSIBLE = 0.01
# A fraction of the diameter. A slightly oval particle reads as a sphere that is off by this much.
_MIN_DIAMETER_ERROR = 0.03
_SIZE_STEP = 0.04
_MAX_SIZES, _INDICES = 700, 61
_BATCH = 64
# The rivals' grid reaches this many times beyond the diameters, and up to this index.
_RIVAL_REACH, _HIGHEST_INDEX = 4, 2.4
_RIVAL_SIZES, _RIVAL_INDICES = 200, 24
# How many times farther than a sphere an oval or absorbing particle strays from theory; and a cell or grain.
_NONSPHERE_SD_RATIOS = (2.5, 8.0)
# No recording rules a rival out: the least prior for outside spheres and for each non-spherical kind.
_MIN_PRIORS = np.array([0, 0.03, 0.03, 0.1])
_MIXTURE_SAMPLE, _EM_ITERATIONS = 256, 50


class _ReadingGrid:
    """Spheres of every index and diameter, with the readings that each would give."""

    def __init__(self, indices: Array, diameters_um: Array, values: Array, sds: Array) -> None:
        self.indices, self.diameters_um = indices, diameters_um
        # A sphere with the medium's own index scatters nothing.
        values = np.nan_to_num(values)
        self._powers = np.vstack([values.T**2, values.T, np.ones(len(values))])
        # Spheres between grid points must find one, so each is blurred by the distance to its neighbours.
        grid = (values / sds[0]).reshape(len(indices), len(diameters_um), -1)
        steps = (np.gradient(grid, axis=axis) for axis in (0, 1) if grid.shape[axis] > 1)
        self.blur: Array = 1 + np.sum([np.mean(step**2, axis=-1).ravel() for step in steps], axis=0) / 12

    def squares(self, values: Array, sds: Array) -> Array:
        """(particles, spheres) sums of squared deviations."""
        weights, values = np.where(np.isfinite(values), sds**-2, 0), np.nan_to_num(values)
        terms = np.hstack([weights, -2 * weights * values, (weights * values**2).sum(axis=1, keepdims=True)])
        return np.asarray(terms @ self._powers, np.float32)


class _Likelihoods(NamedTuple):
    # For the spheres in range, those outside, and each non-spherical kind: (particles, indices, diameters)
    # likelihoods times priors, on one scale for each particle.
    odds: list[Array]
    # The distance to the best sphere in range, in standard deviations.
    misfit: Array

    def evidence(self) -> Array:
        return np.column_stack([one.sum(axis=(1, 2), dtype=float) for one in self.odds])


class SphereGrid:
    """The prior is even over the grid, which is even in the index and in the logarithm of the diameter."""

    def __init__(
        self,
        instrument: Instrument,
        source: str,
        diameters_um: tuple[float, float] | None = None,
        indices: tuple[float, float] | None = None,
    ) -> None:
        calibration = instrument.calibration
        if not (calibration and calibration.beads and all(arm.response for arm in calibration.arms)):
            raise PolarpulseError(
                f"{source}: sizing spheres needs a calibration with beads; run `host calibrate` with a "
                "recording of some"
            )
        beads = calibration.beads
        self._instrument, self.unit = instrument, calibration.unit
        self._theory = theory = MieModel(instrument, beads.medium_index, beads.aperture_deg)
        low, high = diameters_um or (
            max(beads.diameter_um / 10, theory.smallest_um),
            min(beads.diameter_um * 3, theory.largest_um),
        )
        indices = indices or (max(1.3, beads.medium_index + 0.03), 1.8)
        if not (low < high and 1 <= indices[0] <= indices[1] <= 4):
            raise PolarpulseError(f"{source}: give each range as LOW HIGH, with indices from 1 to 4")
        theory.require_diameters((low, high), source)
        count = math.log(high / low) * theory.wavenumber * high / 2 / _SIZE_STEP
        self.diameters_um = np.geomspace(low, high, int(np.clip(count, 50, _MAX_SIZES)))
        self.indices = np.unique(np.linspace(*indices, _INDICES))
        theory.require_contrast(indices[0] if len(self.indices) == 1 else math.inf, source)

        self._height_sd = max(beads.height_spread, _MIN_HEIGHT_SD)
        gains = np.zeros(len(instrument.channels))
        for channels, arm in zip(theory.arms, calibration.arms, strict=True):
            gains[channels] = arm.response

        def grid(indices: Array, diameters_um: Array) -> _ReadingGrid:
            # In parts, as each costs what its largest sphere does.
            parts = [theory.channels(indices, part) for part in np.array_split(diameters_um, 6)]
            heights = np.concatenate(parts, axis=1) * gains
            return _ReadingGrid(indices, diameters_um, *self._features(heights.reshape(-1, len(gains)), 0))

        self._grid = grid(self.indices, self.diameters_um)
        least, most = min(low, beads.diameter_um / 10), max(high, beads.diameter_um * 3)
        reach = max(least / _RIVAL_REACH, theory.smallest_um), min(most * _RIVAL_REACH, theory.largest_um)
        self._rivals = rivals = grid(_rival_indices(beads.medium_index), np.geomspace(*reach, _RIVAL_SIZES))
        is_inside = np.outer(
            (rivals.indices >= indices[0]) & (rivals.indices <= indices[1]),
            (rivals.diameters_um >= low) & (rivals.diameters_um <= high),
        )
        self._outside = (~is_inside.ravel() / max(int((~is_inside).sum()), 1)).astype(np.float32)

    def _features(self, heights: Array, noise: float) -> tuple[Array, Array]:
        """Log brightness, each arm's log fraction, then q, u and v; and the deviation of each."""
        by_arm = np.maximum(self._theory.by_arm(heights), max(noise, 1e-30))
        logs = np.log(by_arm)
        channels = np.array([len(arm) for arm in self._theory.arms])
        # A particle's path through the beam changes its brightness, but equally at every angle.
        values, sds = [logs.mean(axis=1)], [np.full(len(logs), self._height_sd)]
        if len(channels) > 1:
            values += list((logs - values[0][:, None]).T)
            sds += list(np.hypot(_FRACTION_SD, noise * channels**0.5 / by_arm).T)
        for component, intensity in polarisation(self._instrument, heights).values():
            values.append(component)
            sds.append(np.hypot(_POLARISATION_SD, 2 * noise / np.maximum(intensity, 1e-30)))
        return np.array(values).T, np.array(sds).T

    def _likelihoods(self, heights: Array, noise: float) -> _Likelihoods:
        values, sds = self._features(heights, noise)
        grid, rivals, features = self._grid, self._rivals, values.shape[1]
        own, others = grid.squares(values, sds), rivals.squares(values, sds)
        variances = [grid.blur, *(rivals.blur + ratio**2 - 1 for ratio in (1, *_NONSPHERE_SD_RATIOS))]
        costs = [
            squares / variance.astype(np.float32) + (features * np.log(variance)).astype(np.float32)
            for squares, variance in zip((own, others, others, others), variances, strict=True)
        ]
        least = np.min([cost.min(axis=1, keepdims=True) for cost in costs], axis=0)
        # The floor keeps the exponential away from denormal numbers, which are slow.
        odds = [np.exp(np.maximum((least - cost) / 2, -60)) for cost in costs]
        priors = 1 / own.shape[1], self._outside, 1 / others.shape[1], 1 / others.shape[1]
        # Wilson and Hilferty's normal form of chi-squared.
        reduced, spread = np.maximum((own / grid.blur).min(axis=1), 0) / features, 2 / (9 * features)
        return _Likelihoods(
            [
                (one * prior).reshape(len(heights), len(of.indices), -1)
                for one, prior, of in zip(odds, priors, (grid, rivals, rivals, rivals), strict=True)
            ],
            np.maximum((np.cbrt(reduced) - 1 + spread) / spread**0.5, 0),
        )

    def fit_mixture(self, heights: Array, noise: float) -> Array:
        """The mixture weight of each kind of particle, by expectation-maximisation."""
        heights = heights[:: 1 + len(heights) // _MIXTURE_SAMPLE]
        mixture = np.full(len(_MIN_PRIORS), 1 / len(_MIN_PRIORS))
        if len(heights):
            parts = np.array_split(heights, math.ceil(len(heights) / _BATCH))
            evidence = np.vstack([self._likelihoods(part, noise).evidence() for part in parts])
            for _ in range(_EM_ITERATIONS):
                posterior = evidence * mixture
                # One particle of each kind stands in for what a short recording cannot show.
                counts = (posterior / posterior.sum(axis=1, keepdims=True)).sum(axis=0) + 1
                mixture = counts / counts.sum()
        return np.asarray(np.maximum(mixture, _MIN_PRIORS))

    def retrieve(self, heights: Array, noise: float, mixture: Array) -> tuple[dict[str, Array], Array]:
        """The best sphere in range and the ranges; and the probability that the particle is such a sphere."""
        likelihoods = self._likelihoods(heights, noise)
        posterior = likelihoods.evidence() * mixture
        posterior /= posterior.sum(axis=1, keepdims=True)
        is_counted = posterior >= _PLAUSIBLE
        is_counted[:, 0] = True
        kinds = [(self._grid, likelihoods.odds[0], INTERVAL)]
        kinds += [(self._rivals, odds, _RIVAL_INTERVAL) for odds in likelihoods.odds[1:]]
        size_ranges = [_credible_range(grid.diameters_um, odds.sum(1), level) for grid, odds, level in kinds]
        index_ranges = [_credible_range(grid.indices, odds.sum(2), level) for grid, odds, level in kinds]
        sizes, indices = _hull(size_ranges, is_counted), _hull(index_ranges, is_counted)
        best = likelihoods.odds[0].reshape(len(heights), -1).argmax(axis=1)
        best_index, best_size = np.divmod(best, len(self.diameters_um))
        diameter_um = self.diameters_um[best_size]
        return {
            "diameter_um": diameter_um,
            "diameter_low_um": np.minimum(sizes[0], diameter_um * (1 - _MIN_DIAMETER_ERROR)),
            "diameter_high_um": np.maximum(sizes[1], diameter_um * (1 + _MIN_DIAMETER_ERROR)),
            "index": self.indices[best_index],
            "index_low": indices[0],
            "index_high": indices[1],
            "misfit": likelihoods.misfit,
        }, posterior[:, 0]


def _rival_indices(medium_index: float) -> Array:
    """Closest together at low contrast, where cells are. In a liquid there are bubbles too."""
    least = max(medium_index + MIN_CONTRAST, 1.25) - medium_index
    indices = medium_index + np.geomspace(least, max(_HIGHEST_INDEX - medium_index, 0.5), _RIVAL_INDICES)
    return np.r_[1.0, 1.01, indices] if medium_index > 1.1 else indices


def sphere_tables(
    source: Source, grid: SphereGrid, advance: Callable[[float], None] = lambda _share: None
) -> Iterator[pa.Table]:
    """A row per particle, in pieces."""
    signals = read_signals(source, grid.unit)
    count = len(signals.heights)
    if not count:
        raise PolarpulseError(f"{source.name}: has no pulses")
    mixture = grid.fit_mixture(signals.heights[signals.is_clean], signals.noise)
    for start in range(0, count, _BATCH):
        rows = slice(start, start + _BATCH)
        yield _table(source, signals, rows, *grid.retrieve(signals.heights[rows], signals.noise, mixture))
        advance(min(_BATCH, count - start) / count)


def _credible_range(nodes: Array, odds: Array, interval: float) -> Array:
    """(2, particles) central ranges. Each node stands for the stretch halfway to its neighbours."""
    edges = np.concatenate([nodes[:1], (nodes[1:] + nodes[:-1]) / 2, nodes[-1:]])
    below = np.cumsum(odds, axis=1, dtype=float)
    below /= below[:, -1:]
    tail = (1 - interval) / 2
    return np.array([edges[(below < tail).sum(axis=1)], edges[(below < 1 - tail).sum(axis=1) + 1]])


def _hull(ranges: list[Array], is_counted: NDArray[np.bool_]) -> tuple[Array, Array]:
    lows, highs = np.moveaxis(np.array(ranges), 0, -1)
    return lows.min(axis=1, where=is_counted, initial=np.inf), highs.max(axis=1, where=is_counted, initial=0)


def _table(
    source: Source, signals: ParticleSignals, rows: slice, found: dict[str, Array], probability: Array
) -> pa.Table:
    is_wide = found["diameter_high_um"] - found["diameter_low_um"] > UNIQUE_WITHIN[0] * found["diameter_um"]
    is_wide |= found["index_high"] - found["index_low"] > UNIQUE_WITHIN[1]
    is_unusable = ~signals.is_clean[rows]
    is_poor = (found["misfit"] > _POOR_SIGMAS) | (probability < _MIN_PROBABILITY)
    position = signals.particles.position[rows]
    columns: dict[str, Any] = (
        {"window": position.astype(np.int64)} if source.segmented else {"time_s": position}
    )
    columns["fit"] = np.select([is_unusable, is_poor, is_wide], FITS[:0:-1], FITS[0])
    for name, values in found.items():
        columns[name] = pa.array(values.astype(np.float32), mask=is_unusable | (is_poor & (name != "misfit")))
    columns["calibration_id"] = [source.instrument.calibration_id] * len(position)
    columns["origin"] = [source.origin] * len(position)
    return pa.table(columns)
