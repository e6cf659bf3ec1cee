"""The QC tests of an interval's pulses against those of earlier intervals that passed QC.

They compare width, shape, channel ratios and the unknown share. The water changes these too. A fault moves
every kind of particle alike, whereas a bloom adds a kind and leaves the others where they were.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import combinations
from typing import NamedTuple

import numpy as np

from edge.contracts.intervals import QcFlag
from edge.contracts.particles import UNKNOWN
from edge.quantify.abundance import Abundances
from edge.quantify.coincidence import rate_between_pauses
from edge.quantify.interval_sums import BINS_PER_OCTAVE, FIRST_CLASS_ROW, IntervalSums
from edge.quantify.pulse_profile import (
    ALL_PARTICLES,
    FEWEST_PULSES,
    Profile,
    PulseSample,
    Vector,
    agreed_shift,
)
from edge.quantify.quality import FEWEST_PARTICLES, Dimming, Observations, share_near_threshold

_ENOUGH_PULSES, _AGREEING_LABELS = 300, 3
# Factors on the width beyond which the flow has changed: as several labels agree, as one or two say, and as a
# slice of the interval says by itself, with labels and without.
_AGREED_WIDTH, _LONE_WIDTH, _SLICE_WIDTH, _UNLABELLED_WIDTH = 1.08, 1.15, 1.25, 1.4
# No particle crosses the beam in less than this share of the usual time.
_TOO_NARROW = 0.55
# Factors on a channel's share of the light: as several labels agree, in all pulses, and if unplugged.
_AGREED_GAIN, _LONE_GAIN, _UNPLUGGED = 1.08, 1.3, 0.1
# Of the change in the channels' shares, the most that a fault may leave unexplained.
_MOST_UNEXPLAINED = 0.3
# A fault leaves the rate, and the pulses' heights and variety, within this factor.
_SAME_WATER = 1.5
# The share of unknown particles from which most labels may belong to untrained ones.
_OPEN_WATER = 0.3
_MOST_CHANGE_OF_SHAPE = 0.35
_MOST_MISSED_SHARE = 0.08
# The threshold wavers by less than this against the pulses.
_LEAST_RISE_OF_THRESHOLD = 1.15
# The unknown particles have risen if their share and their rate both have, by this share of all particles.
_UNKNOWN_RISE = 0.05
# A fault or an untrained class spoils so many labels for each pulse that it has rejected.
_SPOILT_PER_REJECTED = 4
_MEMORY_S = 3600
# The share of the particles near the threshold that natural water stays under.
_PILED_UP = 0.25
# The shares of equal spacings that a periodic train gives among random arrivals.
_PERIODIC = 0.15, 0.95


class ModelFit(IntEnum):
    """How much of the water the model explains."""

    NONE = 0
    PART = 1
    WHOLE = 2


class PulseChange(NamedTuple):
    faults: QcFlag = QcFlag(0)
    # The flow over the usual one, if the widths differ by more than chance.
    speed: float = 1.0
    # Shares of the labels that may be wrong, and of the particles that may have been missed.
    mislabelled: float = 0.0
    missed: float = 0.0
    false_pulses: float = 0.0
    # A pulse that is narrower is no particle.
    least_width_s: float = 0.0
    unplugged: frozenset[int] = frozenset()

    def joined(self, other: "PulseChange") -> "PulseChange":
        """Either's speed may be the true one, so the confidence interval must hold both."""
        slowest, _, fastest = sorted((1, self.speed, other.speed))
        return self._replace(
            faults=self.faults | other.faults,
            speed=fastest if fastest > 1 else slowest,
            missed=max(self.missed, 1 - slowest if fastest > 1 else 0),
            mislabelled=max(self.mislabelled, other.mislabelled),
            false_pulses=self.false_pulses + other.false_pulses,
        )


@dataclass
class UsualPulses:
    """Under one model and one stated flow. It is plain data, which the node stores."""

    # When they were first seen: a `ModelFit`, their rate, and whether they came at a fixed period.
    fit: int
    first_per_s: float
    is_periodic: bool
    # These follow the water.
    per_s: float
    unknown_share: float
    unknown_per_s: float
    # Of the latest interval to pass QC: the pulses' skewness and kurtosis, and their `_diversity`.
    shape: list[float] = field(default_factory=list)
    variety: list[float] = field(default_factory=list)
    # By label: the pulses so far, and then the centre of their profile, which stays once there are enough.
    centres: dict[str, list[float]] = field(default_factory=dict)
    # By class: the threshold at the time, and then its share below each half octave above that.
    dim_shares: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def first(cls, sums: IntervalSums, seen: Observations, found: Abundances, fit: ModelFit) -> "UsualPulses":
        water = _rate_and_unknowns(sums, found)
        return cls(int(fit), water[0], seen.sample.share_periodic() > _PERIODIC[0], *water)

    def learn(self, sums: IntervalSums, seen: Observations, found: Abundances) -> None:
        for name, profile in _genuine(seen.sample, found).items():
            known, *before = self.centres.get(name, [0, *profile.centre])
            if known < _ENOUGH_PULSES:
                mean = np.average([before, profile.centre], axis=0, weights=[known, profile.pulses])
                self.centres[name] = [known + profile.pulses, *mean.tolist()]
        # The mixture sets the channels' shares of all pulses together, so only a jump in those says anything.
        together = seen.sample.profiles[ALL_PARTICLES]
        self.centres[ALL_PARTICLES][2:] = together.centre[1:].tolist()
        self.shape, self.variety = list(seen.probes[-1].usual_shape), _diversity(together)
        threshold = sums.instrument.trigger.threshold_over(seen.noise)
        heights, names = sums["heights"], sums.manifest.classes if sums.manifest else ()
        for name, row in zip(
            [ALL_PARTICLES, *names], [heights.sum(axis=0), *heights[FIRST_CLASS_ROW:]], strict=True
        ):
            if name not in self.dim_shares and row.sum() >= (FEWEST_PARTICLES if name else 1):
                self.dim_shares[name] = [threshold, *np.round(row.cumsum() / row.sum(), 3).tolist()]
        # The unknown particles are followed down at once and up slowly, so that no bloom creeps up unseen.
        per_s, share, unknown_per_s = _rate_and_unknowns(sums, found)
        quickly = -math.expm1(-sums["pulses"] / FEWEST_PARTICLES) / 2
        slowly = min(sums.duration_s / _MEMORY_S, quickly)
        weight = slowly if share > self.unknown_share and unknown_per_s > self.unknown_per_s else quickly
        self.per_s += quickly * (per_s - self.per_s)
        self.unknown_share += weight * (share - self.unknown_share)
        self.unknown_per_s += weight * (unknown_per_s - self.unknown_per_s)

    def compare(
        self, sums: IntervalSums, seen: Observations, found: Abundances, dimming: Dimming
    ) -> PulseChange:
        per_s, mislabelled = _rate_and_unknowns(sums, found)[0], self._newly_mislabelled(found)
        rate, change = per_s / self.per_s, PulseChange()
        if len(seen.sample) >= FEWEST_PULSES:
            change = self._compare_profiles(sums, seen.sample, found, rate)
        faults, missed = change.faults, 0.0
        # A test signal has nothing between its pulses, and pickup has the particles.
        if (
            rate > _SAME_WATER
            and not self.is_periodic
            and _PERIODIC[0] < seen.sample.share_periodic() < _PERIODIC[1]
        ):
            faults |= QcFlag.INTERFERENCE
            # No label vouches for them: a buffer that sticks too briefly to show copies real particles.
            change = change._replace(false_pulses=(1 - 1 / rate) * float(sums["pulses"]))
        if mislabelled:
            reshaped = np.abs(np.subtract(seen.probes[-1].usual_shape, self.shape)).max()
            if not faults and len(seen.sample) >= FEWEST_PULSES:
                is_same = self._is_same_water(seen.sample.profiles[ALL_PARTICLES], rate)
                faults = QcFlag.PULSE_SHAPE.when(is_same and reshaped > _MOST_CHANGE_OF_SHAPE)
            faults |= QcFlag.UNKNOWN_RISE
            # If it is a fault, it may also be why there are fewer pulses.
            missed = max(1 - rate, 0)
        if QcFlag.FLOW_CHANGE in faults and change.speed < 1:
            # Wider pulses hide more of their neighbours than the correction knows.
            width_s = sums.instrument.trigger.pulse_width_s or 0
            missed = max(missed, -math.expm1(per_s * width_s * (1 - 1 / change.speed)))
        if self._is_intermittent(sums, seen.sample, per_s):
            faults, missed = faults | QcFlag.BLOCKAGE, 1 - rate
        threshold = sums.instrument.trigger.threshold_over(seen.high_noise)
        lost = [_share_below(each, threshold / (dimming.by_class or 1)) for each in self.dim_shares.values()]
        # With no labels to go by, dimmer pulses count if as many are missing as that would explain.
        overall = _share_below(self.dim_shares[ALL_PARTICLES], threshold / (dimming.overall or 1))
        is_sudden = (mislabelled or not sums.manifest) and rate < 1 - overall / 2
        is_piled_up = dimming.by_class is None and share_near_threshold(sums) > _PILED_UP
        if is_sudden or (is_piled_up and per_s < (1 - overall / 2) * self.first_per_s):
            lost.append(overall)
        faults |= QcFlag.DIM_MISSED.when(max(lost) > _MOST_MISSED_SHARE)
        least_width_s = _TOO_NARROW * math.exp(self.centres[ALL_PARTICLES][1])
        return change._replace(
            faults=faults, mislabelled=mislabelled, missed=missed, least_width_s=least_width_s
        )

    def unlabelled_excess(self, sums: IntervalSums, found: Abundances) -> float:
        """The pulses beyond the usual rate that no label vouches for."""
        per_s, unknown_share, _ = _rate_and_unknowns(sums, found)
        is_vouched = (
            found.shares and found.shares.corrected and not (found.shares.misfit or found.shares.field_fit)
        )
        share = min(1 - self.per_s / per_s, _SPOILT_PER_REJECTED * unknown_share if is_vouched else 1)
        return max(share, 0) * float(sums["pulses"])

    def _newly_mislabelled(self, found: Abundances) -> float:
        """The share of the labels that a rise in what the model cannot explain puts in doubt."""
        shares, rate = found.shares, found.total.rate_per_s
        if not shares or not rate or not found.misfit:
            return 0.0
        # When a bloom ends, the same unknown particles make a larger share.
        usual = max(self.unknown_share, self.unknown_per_s / max(rate.value, 1e-30))
        if self.fit == ModelFit.WHOLE and usual < _OPEN_WATER:
            return (
                1.0
                if shares.misfit
                else min(_SPOILT_PER_REJECTED * found.unexplained, 1) * (shares.unknown_share_low > usual)
            )
        surely = found.unexplained - 1.5 * (shares.unknown_share - shares.unknown_share_low)
        return min(_SPOILT_PER_REJECTED * (found.unexplained - usual), 1) * (surely > usual + _UNKNOWN_RISE)

    def _is_same_water(self, pulses: Profile, rate: float) -> bool:
        """A fault of the channels leaves the particles as many, as bright and as varied as they were."""
        ratios = np.append(np.divide(_diversity(pulses), self.variety), rate)
        return bool(np.abs(np.log(ratios)).max() < math.log(_SAME_WATER))

    def _fault_of_channels(self, pulses: Profile, rate: float) -> QcFlag:
        if not self._is_same_water(pulses, rate):
            return QcFlag(0)
        known, _, *usual = self.centres[ALL_PARTICLES]
        return _channel_fault(np.array(usual), pulses.centre[1:] - usual, pulses.error(known)[1:])

    def _is_intermittent(self, sums: IntervalSums, sample: PulseSample, per_s: float) -> bool:
        """Whether particles come at their usual rate, but between pauses too short to show singly."""
        within, error = rate_between_pauses(sums)
        frames, particles, _ = np.transpose(sample.slices)
        # A rate that differs from slice to slice also puts more particles close together.
        uneven = (particles * (particles - 1) / np.maximum(frames, 1))[frames > 0].sum() / max(
            particles.sum(), 1
        )
        even = max(uneven * sums.instrument.sample_rate_hz, per_s)
        return bool(per_s < 0.85 * self.per_s and 1.15 * even < within - 3 * error < self.per_s)

    def _compare_profiles(
        self, sums: IntervalSums, sample: PulseSample, found: Abundances, rate: float
    ) -> PulseChange:
        """`rate` is over the usual one."""
        profiles = _genuine(sample, found).items()
        known = {name: (now, self.centres[name]) for name, now in profiles if name in self.centres}
        shifts = {name: now.centre - before[1:] for name, (now, before) in known.items()}
        errors = {name: now.error(before[0]) for name, (now, before) in known.items()}
        overall, error = shifts.pop(ALL_PARTICLES), errors.pop(ALL_PARTICLES)
        agreed = agreed_shift([*shifts.values()], [*errors.values()]) if shifts else 0 * overall
        # Among many untrained particles a label is as much theirs as its class's, and changes with them.
        is_open = max(found.unexplained, self.unknown_share) > _OPEN_WATER
        is_widely_agreed, is_labelled = len(shifts) >= _AGREEING_LABELS, bool(sums.manifest)

        if is_widely_agreed:
            most_widened = _SLICE_WIDTH if is_open else _AGREED_WIDTH
        else:
            most_widened = _UNLABELLED_WIDTH if found.is_open else _LONE_WIDTH
        speed = self._speed_by_slices(sums, sample, is_labelled and not is_open)
        faults = QcFlag.FLOW_CHANGE.when(speed != 1 or abs(agreed[0]) > math.log(most_widened))
        if speed == 1:
            is_real = not is_labelled and abs(overall[0]) > 3 * error[0]
            speed = math.exp(-overall[0] if is_real else -agreed[0])

        cause, labels_fail = QcFlag(0), found.misfit or not is_labelled
        # A misfit goes with the model that found it, so a fault in part of the interval must be named too.
        for pulses in (sample.profiles[ALL_PARTICLES], *sample.ends()) if found.misfit else ():
            cause = cause or self._fault_of_channels(pulses, rate)
        was_dark = sample.dark_for_a_while(np.add(self.centres[ALL_PARTICLES][2:], math.log(_UNPLUGGED)))
        unplugged = np.flatnonzero(was_dark | (overall[1:] < math.log(_UNPLUGGED))).tolist()
        if labels_fail and unplugged and cause != QcFlag.CHANNEL_ORDER:
            return PulseChange(faults | QcFlag.DEAD_CHANNEL, speed, unplugged=frozenset(unplugged))
        if is_widely_agreed and not is_open and rate < _SAME_WATER:
            cause = cause or QcFlag.CHANNEL_GAIN.when(np.abs(agreed[1:]).max() > math.log(_AGREED_GAIN))
        return PulseChange(faults | cause, speed)

    def _speed_by_slices(self, sums: IntervalSums, sample: PulseSample, trusts_labels: bool) -> float:
        """The mean over time, since a slow stretch brings few pulses. It is 1 if no slice stands out."""
        widths, labels = sample.widths()
        widened = widths - self.centres[ALL_PARTICLES][1]
        for name in self.centres.keys() - {ALL_PARTICLES}:
            widened[labels == int(name)] = widths[labels == int(name)] - self.centres[name][1]
        limit = math.log(_SLICE_WIDTH if trusts_labels else _UNLABELLED_WIDTH)
        usual_per_frame, excess = self.per_s / sums.instrument.sample_rate_hz, 0.0
        frames = particles = first = end = 0
        for each in sample.slices:
            frames, particles, end = frames + each.live_frames, particles + each.particles, end + each.sampled
            if end - first < FEWEST_PULSES:
                continue
            ranked = np.sort(widened[first:end])
            quartile = ranked[len(ranked) // 4]
            # However many large particles a bloom adds, the narrow ones keep coming at their own rate.
            narrowest = ranked[int(min(usual_per_frame * frames / particles, 1) * len(ranked) / 4)]
            # Glitches are narrow too, but leave the particles as wide as they were.
            if narrowest > limit or (quartile < -limit and ranked[-len(ranked) // 8] < 0):
                excess += frames * math.expm1(-quartile)
            frames, particles, first = 0, 0, end
        speed = 1 + excess / max(sum(each.live_frames for each in sample.slices), 1)
        # Pulses come in proportion to the speed, so their mean width is one over its mean in time.
        return min(speed, 1 / float(np.exp(widened).mean())) if speed < 1 else speed


def _rate_and_unknowns(sums: IntervalSums, found: Abundances) -> tuple[float, float, float]:
    """Particles per second; the share of them that is unknown; and their rate."""
    per_s = found.total.rate_per_s.value if found.total.rate_per_s else 0
    share = found.unknown.share.value if found.unknown and found.unknown.share else 0
    return per_s or 1 / sums.live_s, share, share * per_s


def _genuine(sample: PulseSample, found: Abundances) -> dict[str, Profile]:
    """The profiles, less those of labels that are mostly mistakes for other classes, or blends."""
    shares = found.shares
    mistaken = np.flatnonzero(2 * shares.share * shares.particles < shares.count).tolist() if shares else []
    if not found.is_open:
        mistaken.append(UNKNOWN)
    return {name: each for name, each in sample.profiles.items() if not name or int(name) not in mistaken}


def _diversity(pulses: Profile) -> list[float]:
    """The height's upper quartile, the ratio of its quartiles, and the shares' scatter."""
    scatter = float(pulses.scatter[1:].sum()) + 1e-9
    return [math.exp(pulses.upper_height), math.exp(pulses.height_range), scatter]


def _share_below(dim_shares: list[float], threshold: float) -> float:
    first_threshold, *shares = dim_shares
    if not first_threshold or threshold < _LEAST_RISE_OF_THRESHOLD * first_threshold:
        return 0.0
    bins = BINS_PER_OCTAVE * math.log2(threshold / first_threshold)
    return float(np.interp(bins, np.arange(len(shares) + 1), [0, *shares]))


def _channel_fault(usual: Vector, shift: Vector, error: Vector) -> QcFlag:
    """Whether the channels' shares are the usual ones in another order, or with one of them scaled."""
    channels, size = np.arange(len(usual)), np.linalg.norm(shift)
    if size < max(math.log(_LONE_GAIN), 3 * np.linalg.norm(error)):
        return QcFlag(0)
    orders = [np.roll(channels, by) for by in channels[1:]]
    orders += [
        np.select([channels == a, channels == b], [b, a], channels) for a, b in combinations(channels, 2)
    ]
    if min(np.linalg.norm(usual + shift - usual[order]) for order in orders) < _MOST_UNEXPLAINED * size:
        return QcFlag.CHANNEL_ORDER
    *others, odd = np.sort(np.abs(shift - np.median(shift)))
    return QcFlag.CHANNEL_GAIN if np.linalg.norm(others) < _MOST_UNEXPLAINED * odd else QcFlag(0)
