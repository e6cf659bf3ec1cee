"""From an interval's sums to counts, shares, rates and concentrations, with 95% confidence intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edge.contracts.field_model import ReferenceFit
from edge.contracts.intervals import Abundance, Estimate
from edge.quantify.coincidence import Arrivals, arrivals, coincidence_factors
from edge.quantify.fractions import Fractions, estimate_fractions
from edge.quantify.interval_sums import (
    EMPTY_ROW,
    FIRST_CLASS_ROW,
    UNKNOWN_ROW,
    UNLABELLED_ROW,
    IntervalSums,
    Vector,
)
from edge.quantify.unmixing import Z_INTERVAL
from edge.quantify.volume import effective_flow

# The mean count that gives at least one particle 95% of the time.
_SURE_OF_ONE = 3.0
# From simulated mixtures of eight classes. Per share of particles hidden: the standard error that blends give
# a class's share, relative to it; and the most that they add to the unknown share.
_BLEND_ERROR, _BLENDS_UNKNOWN = 0.5, 0.3
# Beyond this share hidden that error grows twice as fast, and by its square blends add so much to the unknown
# share, and to a class's.
_CROWDED, _CROWD_UNKNOWN, _CROWD_PHANTOM = 0.1, 1.4, 0.3
# Beyond this share of unknown particles the water is not the model's. Without a correction they include the
# known ones that it rejects.
_MOST_UNKNOWN, _MOST_UNKNOWN_UNCORRECTED = 0.02, 0.05
# While the labels still fit, up to so many untrained particles pass for known for each that is rejected; and
# a class loses up to so many to rejection for each that keeps its label.
_PASSING_PER_REJECTED, _REJECTED_PER_LABELLED = 3, 2
_ALL_BUT_WHOLLY = 0.95


@dataclass(frozen=True)
class Abundances:
    total: Abundance
    classes: dict[str, Abundance]
    unknown: Abundance | None
    shares: Fractions | None
    arrivals: Arrivals
    # The unknown share, less what blends may have added; and whether that or the labels rule out that the
    # water holds only the model's classes.
    unexplained: float
    misfit: bool
    # Whether labels may be shared with untrained particles: under a misfit, or a field model.
    is_open: bool


class Bounds(NamedTuple):
    value: Vector
    low: Vector
    high: Vector

    @classmethod
    def lognormal(cls, value: Vector | float, uncertainty: Vector | Sequence[float]) -> "Bounds":
        """From a standard uncertainty, as a share."""
        return cls(*value * np.exp(np.outer([0, -Z_INTERVAL, Z_INTERVAL], uncertainty)))

    def times(self, other: "Bounds") -> "Bounds":
        """Independent errors add in quadrature, on each side by itself, as ratios to the value."""
        value = self.value * other.value
        with np.errstate(divide="ignore", invalid="ignore"):
            below = np.hypot(np.log(self.low / self.value), np.log(other.low / other.value))
            low = np.where(value > 0, value * np.exp(-below), 0)
        # Written so that a count of zero keeps its upper limit.
        above = np.hypot((self.high - self.value) * other.value, self.high * (other.high - other.value))
        return Bounds(value, low, value + above)

    def widened(self, below: float, above: float) -> "Bounds":
        """By these factors, for a systematic error."""
        return Bounds(self.value, self.low * min(below, 1), self.high * max(above, 1))

    def estimates(self, is_lower_bound: bool = False) -> list[Estimate]:
        highs = [None] * len(self.high) if is_lower_bound else self.high.tolist()
        return [*map(Estimate, self.value.tolist(), self.low.tolist(), highs)]


def estimate_abundances(sums: IntervalSums, is_stream: bool, merged: bool) -> Abundances:
    """`merged` is whether pulses merged in any part of this time, which the sums alone may not show."""
    # Arrays in here have a value per class, then one for unknown particles, then one for all together.
    manifest, flow, live_s = sums.manifest, sums.instrument.flow, sums.live_s
    names = manifest.classes if manifest else ()
    references = manifest.field.references if manifest and manifest.field else ()
    rows = [*range(FIRST_CLASS_ROW, FIRST_CLASS_ROW + len(names)), UNKNOWN_ROW]
    by_label = sums["heights"]
    heights = np.vstack([by_label[rows], by_label[EMPTY_ROW + 1 :].sum(axis=0)])
    counts = heights.sum(axis=1)
    shares = estimate_fractions(sums.effective_histogram(), manifest).with_coincident() if manifest else None
    share, limit = _share_bounds(shares)
    passed = arrivals(sums)._replace(merged=merged)
    unexplained, misfit = 0.0, False
    if shares:
        share, limit = _with_hidden(share, limit, heights, passed.factor)
        blends = _CROWD_UNKNOWN * (1 - 1 / passed.factor) ** 2
        # A field model expects its background, and widens its own intervals in water that is unlike it.
        unexplained = 0 if references else max(share.value[-2] - blends, 0)
        most = _MOST_UNKNOWN if shares.corrected else _MOST_UNKNOWN_UNCORRECTED
        misfit = shares.misfit or (not references and shares.unknown_share_low - blends > most)
        if misfit and not references:
            share, limit = _in_open_water(share, limit, shares, unexplained)
        elif shares.corrected and not references:
            # Too few are rejected to fail the fit, yet their like may pass for a class.
            passing = _PASSING_PER_REJECTED * share.low[-2]
            share.low[:-2] = np.maximum(share.low[:-2] - passing, 0)
            limit[:-2] += passing
        systematic = float(sums["doubted_labels"] / max(sums["pulses"], 1))
        share.low[:-1], share.high[:-1] = np.clip(
            [share.low[:-1] - systematic, share.high[:-1] + systematic], 0, 1
        )
        limit[:-2] = np.minimum(limit[:-2] + systematic, 1)
    columns: dict[str, Sequence[object]] = {"count": counts.round().astype(int).tolist()}
    if shares:
        factor = references[0].share_factor if references else 1
        published = _of_all_particles(_with_scale_error(share, references), factor) if references else share
        columns["share"] = [*published.estimates()[:-1], None]
        columns["detection_limit_share"] = [*np.minimum(factor * limit[:-2], 1).tolist(), None, None]

    if is_stream and live_s:
        total, live_frames = _total_rate(sums, passed), live_s * sums.instrument.sample_rate_hz
        # Time in which particles went unseen is taken to have been like the rest, if it was the lesser part.
        sensitive = 1 - float(sums["frames_insensitive"]) / live_frames
        is_lower_bound = merged or sensitive < 0.5
        genuine = 1 - float(sums["doubted_pulses"] / max(sums["pulses"], 1))
        searched = live_frames / (live_frames + float(sums["frames_silent"]))
        rate = share.times(total).widened(genuine * searched, 1 / max(sensitive, 0.5))
        if merged:
            rate.low[-1], rate.value[-1] = np.maximum([rate.low[-1], rate.value[-1]], passed.least_per_s)
        widened = _with_scale_error(rate, references)
        columns["rate_per_s"] = widened.estimates(is_lower_bound)
        if flow:
            # In a crowd the threshold rises, so that the few pulses found would seem to fill a tiny volume.
            ml_per_s, uncertainty = effective_flow(0 * heights if passed.beyond_range else heights, flow)
            for at, each in enumerate(references):
                if each.ml_per_s and manifest:
                    calibrated_at = manifest.instrument.flow or flow
                    ml_per_s[at] = each.ml_per_s * flow.sample_ml_per_min / calibrated_at.sample_ml_per_min
                    uncertainty[at] = math.hypot(
                        each.volume_uncertainty, flow.uncertainty * (flow != calibrated_at)
                    )
            # The interval holds both the stated flow and the one that the pulses' widths imply.
            slowness = 1 / (1 + float(sums["flow_excess_frames"]) / live_frames)
            per_ml = rate.times(Bounds.lognormal(1 / ml_per_s, uncertainty)).widened(slowness, slowness)
            least_rate = np.maximum(limit * total.value, _SURE_OF_ONE / live_s)
            columns["concentration_per_ml"] = per_ml.estimates(is_lower_bound)
            columns["volume_ml"] = (ml_per_s * live_s).tolist()
            columns["volume_uncertainty"] = uncertainty.tolist()
            if not is_lower_bound:
                limits = (least_rate / ml_per_s).tolist()
                # How much of an untrained class is rejected cannot be known, so it has no limit.
                columns["detection_limit_per_ml"] = [*limits[:-2], None, limits[-1]]

    *known, unknown, everything = (
        Abundance(**dict(zip(columns, values, strict=True))) for values in zip(*columns.values(), strict=True)
    )
    classes = dict(zip(names, known, strict=True))
    return Abundances(
        everything,
        classes,
        unknown if shares else None,
        shares,
        passed,
        unexplained,
        misfit,
        misfit or bool(references),
    )


def _with_scale_error(bounds: Bounds, references: Sequence[ReferenceFit]) -> Bounds:
    if not any(uncertainty := [each.scale_uncertainty for each in references]):
        return bounds
    return bounds.times(Bounds.lognormal(1, [*uncertainty, 0, 0]))


def _of_all_particles(share: Bounds, factor: float) -> Bounds:
    """A microscope also counts particles that are too dim to trigger. They join the unknown ones."""
    scaled = factor * np.array(share)
    scaled[:, -2] += 1 - factor
    return Bounds(*scaled.clip(0, 1))


def total_rate(sums: IntervalSums) -> Estimate:
    """Of all particles, per second. There must be live time."""
    return _total_rate(sums, arrivals(sums)).estimates()[0]


def _in_open_water(
    share: Bounds, limit: Vector, shares: Fractions, unexplained: float
) -> tuple[Bounds, Vector]:
    """Untrained particles may look exactly like a class, so its labels bound it only from above."""
    passing = 1 if shares.misfit else _PASSING_PER_REJECTED * unexplained
    low, high = share.low.copy(), share.high.copy()
    low[:-2] = np.maximum(low[:-2] - passing, 0)
    # A bad fit may take a class's own labels away from it.
    high[:-2] = np.maximum(high[:-2], shares.count / shares.particles)
    high[:-2] = np.minimum(high[:-2] + np.minimum(_REJECTED_PER_LABELLED * high[:-2], unexplained), 1)
    # With next to nothing labelled, it may as well be the instrument that is not the model's.
    high[:-2] = np.maximum(high[:-2], unexplained * (unexplained > _ALL_BUT_WHOLLY))
    return Bounds(share.value, low, high), np.append(limit[:-2] + passing, limit[-2:])


def _share_bounds(shares: Fractions | None) -> tuple[Bounds, Vector]:
    if shares is None:
        return Bounds(*np.ones((3, 2))), np.zeros(2)
    bounds = Bounds(
        np.append(shares.share, [shares.unknown_share, 1]),
        np.append(shares.share_low, [shares.unknown_share_low, 1]),
        np.append(shares.share_high, [shares.unknown_share_high, 1]),
    )
    return bounds, np.append(shares.detection_limit, [0, 0])


def _total_rate(sums: IntervalSums, passed: Arrivals) -> Bounds:
    counts = sums["heights"].sum(axis=1)
    # Unlabelled pulses are taken to be empty as often as the labelled ones were.
    empty_share = counts[EMPTY_ROW] / max(counts.sum() - counts[UNLABELLED_ROW], 1)
    effective_count = (
        max(float(counts.sum() * (1 - empty_share) - sums["pulses_while_blind"]), 0)
        * passed.effective_fraction
    )
    limits = np.array([[effective_count], *([each] for each in poisson_limits(effective_count))])
    return Bounds(*limits * (passed.factor / passed.effective_fraction / sums.live_s))


def poisson_limits(count: float) -> tuple[float, float]:
    """Byar's approximation to the exact 95% limits of a count."""

    def limit(count: float, z: float) -> float:
        return count * max(1 - 1 / (9 * count) + z / (3 * math.sqrt(count)), 0) ** 3 if count else 0.0

    return limit(count, -Z_INTERVAL), limit(count + 1, Z_INTERVAL)


def _with_hidden(share: Bounds, limit: Vector, heights: Vector, factor: float) -> tuple[Bounds, Vector]:
    """From shares of the pulses seen to shares of the particles that passed: more dim ones were hidden."""
    if factor == 1 or not share.value[:-1].any():
        return share, limit
    counts, hidden = heights.sum(axis=1), coincidence_factors(heights[-1], factor)
    # One particle's worth of the usual factor stands in for a class that was not seen.
    factors = (heights @ hidden + factor) / (counts + 1)
    factors = np.append(factors[:-1] / (factors[:-1] @ share.value[:-1]), 1)
    # What hid a particle is a blend, which may pass for one particle of another class or of none.
    blends = 1 - 1 / factor
    error = _BLEND_ERROR * (blends + max(blends - _CROWDED, 0))
    systematic = Z_INTERVAL * error * np.append(np.ones(len(counts) - 1), 0)
    value, low, high = share.times(
        Bounds(factors, factors * np.exp(-systematic), factors * np.exp(systematic))
    )
    low[:-2] = np.maximum(low[:-2] - _CROWD_PHANTOM * max(blends**2 - _CROWDED**2, 0), 0)
    low[-2] = max(low[-2] - max(_BLENDS_UNKNOWN * blends, _CROWD_UNKNOWN * blends**2), 0)
    return Bounds(np.minimum(value, 1), np.minimum(low, 1), np.minimum(high, 1)), np.minimum(
        limit * factors, 1
    )
