"""Quality control from interval to interval: runs the QC tests and keeps their references up to date.

A fault can hide particles, invent them, or spoil their labels. The pulses or frames concerned are entered in
the interval's sums as systematic errors, which widen its confidence intervals and add up to hours and days.
"""

import math
from dataclasses import dataclass, field

from edge.contracts.intervals import QcFlag
from edge.contracts.manifest import Manifest
from edge.contracts.settings import QualitySettings
from edge.quantify import quality
from edge.quantify.abundance import Abundances, estimate_abundances
from edge.quantify.coincidence import arrivals, echoes
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.pulse_profile import FEWEST_PULSES, UNLIKE_TRAINING, speed_against_model
from edge.quantify.quality import FAILING, FEWEST_PARTICLES, Dimming, Observations, QcResult, Reference
from edge.quantify.usual_pulses import ModelFit, PulseChange, UsualPulses

# These leave the instrument as it should be: the first two are allowed for, and the last is the water's.
HARMLESS = QcFlag.SAMPLES_LOST | QcFlag.SATURATION | QcFlag.MISFIT
_CHANNELS = QcFlag.DEAD_CHANNEL | QcFlag.CHANNEL_ORDER | QcFlag.CHANNEL_GAIN
_HIDING = _CHANNELS | QcFlag.INTERFERENCE | QcFlag.DIM_MISSED
# Under these, pulses beyond the usual rate may be the fault's own.
_INVENTING = (
    QcFlag.FLOW_CHANGE | QcFlag.PULSE_SHAPE | QcFlag.GLITCHES | QcFlag.INTERFERENCE | QcFlag.STUCK_BUFFER
)
# By the share of the labels that they put in doubt.
_MISLABELLING = {
    1.0: _CHANNELS | QcFlag.FLOW_CHANGE | QcFlag.PULSE_SHAPE | QcFlag.WRONG_RATE,
    0.1: QcFlag.FOULING | QcFlag.LASER_DECAY | QcFlag.NOISE | QcFlag.INTERFERENCE | QcFlag.DIM_MISSED,
}
# These show in the pulses, so they stand until there are enough pulses to say otherwise.
_PERSISTENT = QcFlag.FOULING | QcFlag.LASER_DECAY | QcFlag.FLOW_CHANGE | QcFlag.DIM_MISSED
# A pulse that falls between samples is missed, and the others have no shape.
_UNDERSAMPLED = QcFlag.DIM_MISSED | QcFlag.PULSE_SHAPE
# False pulses are worth a warning beyond this share and number.
_MOST_FALSE_SHARE, _MOST_FALSE = 0.05, 5
# Of the stated width, foot to foot. A Gaussian pulse measures 0.42 of it.
_NARROWEST_PULSE = 0.12
# Some of a fault's pulses pass for particles. A reversal that follows one passes for its undershoot.
_FALSE_PER_ODD, _FALSE_PER_REVERSAL = 1.5, 4
_STEADY_TONE, _MOST_NEAR_A_TONE = 1.3, 0.05
NEW_WATER_S = 6 * 3600


@dataclass
class Monitor:
    settings: QualitySettings
    reference: Reference | None = None
    usual: UsualPulses | None = None
    # What the last interval with enough pulses showed of `_PERSISTENT`.
    standing: QcFlag = field(default_factory=lambda: QcFlag(0))
    # For how long `unknown_rise` has stood alone.
    new_water_s: float = 0.0
    # Whether the source is too slow for the pulses.
    is_undersampled: bool = False

    def run_qc(self, sums: IntervalSums, seen: Observations, closed: bool) -> QcResult:
        """Also enters systematic errors in `sums`. A closed interval that passes updates the references."""
        result = quality.check_dead_time(sums, seen).joined(quality.check_saturation(sums))
        result = result.joined(QcResult(QcFlag.WRONG_RATE.when(seen.clock_speed != 1), QcFlag(0)))
        if seen.probes:
            result = result.joined(self._check_probes(sums, seen))
        if not sums.live_s:
            return result
        found = estimate_abundances(sums, is_stream=True, merged=arrivals(sums).merged)
        merged = QcResult(QcFlag.MERGED_PULSES.when(found.arrivals.merged), QcFlag.MERGED_PULSES)
        result = result.joined(merged).joined(quality.check_fit(found))
        fit, untrained_flow = _fit(sums, seen, found)
        # What was learnt under a worse fit was a fault, or water that has gone.
        usual = self.usual if self.usual and self.usual.fit >= fit else None
        change = PulseChange()
        # A crowd or a dead channel moves every level, and says nothing of the windows or the laser.
        if seen.probes and not result.flags & (QcFlag.MERGED_PULSES | FAILING):
            levels, change = self._check_changes(sums, seen, found, usual)
            result = result.joined(levels)
        change = change.joined(untrained_flow).joined(_false_pulses(sums, seen, change))
        faults = change.faults | self.standing.when(len(seen.sample) < FEWEST_PULSES)
        faults |= _UNDERSAMPLED.when(self.is_undersampled)
        result = result.joined(QcResult(faults, faults, change.unplugged))
        if usual and result.flags & _INVENTING:
            change = change._replace(
                false_pulses=max(change.false_pulses, usual.unlabelled_excess(sums, found))
            )
        _add_systematic_errors(sums, result.flags, _mistimed(change, sums, seen.clock_speed))
        if closed:
            self._remember(sums, seen, result.flags)
            if self._passes_qc(sums, result.flags):
                self.reference = quality.update_reference(sums, seen, self.reference)
                if len(seen.sample) >= FEWEST_PULSES:
                    self.usual = usual or UsualPulses.first(sums, seen, found, fit)
                    self.usual.learn(sums, seen, found)
        return result

    def _check_probes(self, sums: IntervalSums, seen: Observations) -> QcResult:
        """Takes out of `sums` the time of a dead sensor, and enters the probes that saw a crowd."""
        result, probes = quality.check_channels(sums, seen, self.reference), seen.probes
        if QcFlag.DEAD_SENSOR in result.flags:
            sums["frames_blind"] = sums["frames_read"]
        # Once there is a reference, slow swings show as noise, and daylight is told from them.
        is_swinging = not self.reference and sum(each.slow for each in probes) > max(len(probes) / 4, 1)
        has_tone = (is_swinging or quality.has_tone(probes)) and not self._is_clear_of_tone(sums, seen)
        # A signal that is disturbed in other ways may look like a crowd by chance.
        is_broken = any(seen.dead_frames.get(cause) for cause in (QcFlag.DEAD_SENSOR, QcFlag.STUCK_BUFFER))
        if not (has_tone or is_broken or _has_reversals(sums, seen)):
            sums["crowded_probes"] = quality.crowded_probes(probes, self.reference, sums.instrument)
        return result._replace(flags=result.flags | QcFlag.INTERFERENCE.when(has_tone))

    def _is_clear_of_tone(self, sums: IntervalSums, seen: Observations) -> bool:
        """A steady tone that was always there does no harm if the particles stand well above it."""
        if reference := self.reference:
            return reference.has_tone and seen.high_noise < _STEADY_TONE * reference.trigger_noise
        is_steady = seen.high_noise < _STEADY_TONE * min(each.trigger_noise for each in seen.probes)
        is_clear = quality.share_near_threshold(sums) < _MOST_NEAR_A_TONE
        return is_steady and is_clear and len(seen.sample) >= FEWEST_PULSES

    def _remember(self, sums: IntervalSums, seen: Observations, faults: QcFlag) -> None:
        if seen.brightness:
            outages = QcFlag(sum(cause for cause, frames in seen.dead_frames.items() if frames))
            self.standing = faults & _PERSISTENT & (self.standing | ~outages)
        if faults & ~(HARMLESS | QcFlag.STRAY_LIGHT) == QcFlag.UNKNOWN_RISE:
            self.new_water_s += sums.duration_s
        elif QcFlag.UNKNOWN_RISE not in faults:
            self.new_water_s = 0

    def accept_new_water(self) -> None:
        """A rise in unknown particles that lasts, with no sign of a fault, is the water now."""
        if self.new_water_s >= NEW_WATER_S:
            self.usual, self.new_water_s = None, 0

    def _check_changes(
        self, sums: IntervalSums, seen: Observations, found: Abundances, usual: UsualPulses | None
    ) -> tuple[QcResult, PulseChange]:
        if reference := self.reference:
            dimming = reference.dimming(seen.brightness, found.is_open)
            change = usual.compare(sums, seen, found, dimming) if usual else PulseChange()
            was_dim = bool(self.standing & (QcFlag.FOULING | QcFlag.LASER_DECAY))
            return quality.check_levels(sums, seen, reference, dimming, self.settings, was_dim), change
        # The first interval has only its own quietest moment to go by.
        quiet = min(seen.probes, key=lambda each: each.trigger_noise)
        noisy = [each.trigger_noise > quality.MOST_NOISE_FACTOR * quiet.trigger_noise for each in seen.probes]
        if sum(noisy) <= max(len(noisy) / 4, 1):
            return QcResult(QcFlag(0), QcFlag(0)), PulseChange()
        reference = Reference(quiet.trigger_noise, quiet.channel_noise, quiet.baseline)
        levels = quality.check_levels(sums, seen, reference, Dimming(1, 1), self.settings)
        return levels, PulseChange(missed=sum(noisy) / len(noisy))

    def _passes_qc(self, sums: IntervalSums, faults: QcFlag) -> bool:
        """Daylight spoils no pulse, so what is usual follows the water by day too."""
        is_probed = sums["probes"] >= quality.FEWEST_PROBES and not sums["railed_probes"]
        return is_probed and not faults & ~(HARMLESS | QcFlag.STRAY_LIGHT.when(self.usual))


def _fit(sums: IntervalSums, seen: Observations, found: Abundances) -> tuple[ModelFit, PulseChange]:
    """How well the model explains the pulses, and what follows if they are not as wide as in training."""
    if not (sums.manifest and found.shares) or found.arrivals.merged:
        return ModelFit.NONE, PulseChange()
    if (speed := speed_against_model(seen.sample.profiles, sums.manifest)) != 1:
        return ModelFit.NONE, PulseChange(QcFlag.MISFIT, speed, mislabelled=_mislabelled_at(speed))
    if found.shares.isolated < FEWEST_PARTICLES:
        return ModelFit.NONE, PulseChange()
    if not found.misfit:
        return ModelFit.WHOLE, PulseChange()
    return ModelFit.PART if found.shares.count.sum() >= FEWEST_PARTICLES else ModelFit.NONE, PulseChange()


def _most_false(sums: IntervalSums) -> float:
    return max(_MOST_FALSE_SHARE * float(sums["pulses"]), _MOST_FALSE)


def _has_reversals(sums: IntervalSums, seen: Observations) -> bool:
    return seen.reversals > _most_false(sums)


def _false_pulses(sums: IntervalSums, seen: Observations, change: PulseChange) -> PulseChange:
    width_s = sums.instrument.trigger.pulse_width_s or 0
    narrow = seen.sample.share_narrower(max(_NARROWEST_PULSE * width_s, change.least_width_s))
    odd, found = narrow * float(sums["pulses"]) + echoes(sums), PulseChange()
    if odd + sums["glitches"] > _most_false(sums):
        found = PulseChange(QcFlag.GLITCHES, false_pulses=_FALSE_PER_ODD * odd)
    if _has_reversals(sums, seen):
        found = found.joined(
            PulseChange(QcFlag.INTERFERENCE, false_pulses=_FALSE_PER_REVERSAL * seen.reversals)
        )
    return found


def _mistimed(change: PulseChange, sums: IntervalSums, clock_speed: float) -> PulseChange:
    """Frames that come too fast overstate the time, as if particles were missed. Slow ones do the reverse."""
    return change._replace(
        missed=max(change.missed, 1 - 1 / clock_speed),
        false_pulses=change.false_pulses + max(1 - clock_speed, 0) * float(sums["pulses"]),
    )


def for_new_labels(sums: IntervalSums, faults: int, manifest: Manifest | None) -> IntervalSums:
    """A copy with no labels. A fault would spoil the new ones too, but what the old model lacked does not."""
    other = sums.unlabelled(manifest)
    speed = 1 + float(sums["flow_excess_frames"] / max(sums["frames_read"] - sums["frames_blind"], 1))
    mislabelled = max(_mislabelled_by(faults), _mislabelled_at(speed))
    other["doubted_labels"] = min(
        sums["doubted_labels"], mislabelled * sums["pulses"] + sums["doubted_pulses"]
    )
    return other


def _mislabelled_by(faults: int) -> float:
    return max((share for share, kind in _MISLABELLING.items() if faults & kind), default=0)


def _mislabelled_at(speed: float) -> float:
    """Of the flow over that in training."""
    change = abs(math.log(max(speed, 1e-9)))
    return change / 2 if change > math.log(UNLIKE_TRAINING) else 0


def _add_systematic_errors(sums: IntervalSums, faults: QcFlag, change: PulseChange) -> None:
    pulses, live_frames = sums["pulses"], sums["frames_read"] - sums["frames_blind"]
    mislabelled = max(change.mislabelled, _mislabelled_by(faults))
    # If nearly everything looks like a glitch, the stated pulse width may be what is wrong.
    is_hiding = faults & _HIDING or sums["glitches"] > 10 * max(pulses, _MOST_FALSE)
    sums["doubted_pulses"] = min(change.false_pulses, pulses)
    sums["doubted_labels"] = min(mislabelled * pulses + change.false_pulses, pulses)
    sums["flow_excess_frames"] = (change.speed - 1) * live_frames
    missed = 1 if is_hiding else change.missed
    sums["frames_insensitive"] = min(sums["frames_insensitive"] + missed * live_frames, live_frames)
