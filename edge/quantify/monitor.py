"""Quality control from interval to interval: runs the tests, learns their references, and widens the limits.

A fault does up to three things to the figures: it hides particles, invents them, or spoils their labels. How
many pulses or frames that concerns is entered in the interval's sums, so that it adds up to hours and days.
"""

import math
from dataclasses import dataclass, field

from edge.contracts.intervals import QcFlag
from edge.contracts.settings import QualitySettings
from edge.quantify import quality
from edge.quantify.abundance import Abundances, estimate_abundances
from edge.quantify.coincidence import arrivals, echoes
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.pulse_profile import FEWEST_PULSES, speed_against_model
from edge.quantify.quality import FAILING, FEWEST_PARTICLES, Dimming, Observations, QcResult, Reference
from edge.quantify.usual_pulses import Change, Fit, UsualPulses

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
    1.0: _CHANNELS | QcFlag.FLOW_CHANGE | QcFlag.PULSE_SHAPE,
    0.1: QcFlag.FOULING | QcFlag.LASER_DECAY | QcFlag.NOISE | QcFlag.INTERFERENCE | QcFlag.DIM_MISSED,
}
# These show in the pulses, so they stand until there are enough pulses to say otherwise.
_STANDING = QcFlag.FOULING | QcFlag.LASER_DECAY | QcFlag.FLOW_CHANGE | QcFlag.DIM_MISSED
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
    # What the last interval with enough pulses showed of `_STANDING`.
    standing: QcFlag = field(default_factory=lambda: QcFlag(0))
    # For how long `unknown_rise` has stood alone.
    new_water_s: float = 0.0

    def judge(self, statistics: IntervalSums, seen: Observations, closed: bool) -> QcResult:
        """Also enters in `statistics` how far to doubt them. A closed interval teaches the references."""
        verdict = quality.judge_time(statistics, seen).joined(quality.judge_range(statistics))
        if seen.probes:
            verdict = verdict.joined(self._judge_probes(statistics, seen))
        if not statistics.live_s:
            return verdict
        found = estimate_abundances(statistics, is_stream=True, merged=arrivals(statistics).merged)
        merged = QcResult(QcFlag.MERGED_PULSES.when(found.arrivals.merged), QcFlag.MERGED_PULSES)
        verdict = verdict.joined(merged).joined(quality.judge_fit(found))
        fit, untrained_flow = _fit(statistics, seen, found)
        # What was learnt under a worse fit was a fault, or water that has gone.
        usual = self.usual if self.usual and self.usual.fit >= fit else None
        change = Change()
        # A crowd or a dead channel moves every level, and says nothing of the windows or the laser.
        if seen.probes and not verdict.faults & (QcFlag.MERGED_PULSES | FAILING):
            levels, change = self._judge_changes(statistics, seen, found, usual)
            verdict = verdict.joined(levels)
        change = change.joined(untrained_flow).joined(_false_pulses(statistics, seen, change))
        faults = change.faults | self.standing.when(len(seen.sample) < FEWEST_PULSES)
        verdict = verdict.joined(QcResult(faults, faults, change.unplugged))
        if usual and verdict.faults & _INVENTING:
            change = change._replace(
                false_pulses=max(change.false_pulses, usual.unlabelled_excess(statistics, found))
            )
        _enter_doubts(statistics, verdict.faults, change)
        if closed:
            self._remember(statistics, seen, verdict.faults)
            if self._is_sound(statistics, verdict.faults):
                self.reference = quality.learn(statistics, seen, self.reference)
                if len(seen.sample) >= FEWEST_PULSES:
                    self.usual = usual or UsualPulses.first(statistics, seen, found, fit)
                    self.usual.learn(statistics, seen, found)
        return verdict

    def _judge_probes(self, statistics: IntervalSums, seen: Observations) -> QcResult:
        """Takes out of `statistics` the time of a dead sensor, and enters the probes that saw a crowd."""
        verdict, probes = quality.judge_channels(statistics, seen, self.reference), seen.probes
        if QcFlag.DEAD_SENSOR in verdict.faults:
            statistics["frames_blind"] = statistics["frames_read"]
        # Once there is a reference, slow swings show as noise, and daylight is told from them.
        is_swinging = not self.reference and sum(each.slow for each in probes) > max(len(probes) / 4, 1)
        has_tone = (is_swinging or quality.has_tone(probes)) and not self._is_clear_of_tone(statistics, seen)
        # A signal that is disturbed in other ways may look like a crowd by chance.
        is_broken = any(seen.dead_frames.get(cause) for cause in (QcFlag.DEAD_SENSOR, QcFlag.STUCK_BUFFER))
        if not (has_tone or is_broken or _has_reversals(statistics, seen)):
            statistics["crowded_probes"] = quality.crowded_probes(
                probes, self.reference, statistics.instrument
            )
        return verdict._replace(faults=verdict.faults | QcFlag.INTERFERENCE.when(has_tone))

    def _is_clear_of_tone(self, statistics: IntervalSums, seen: Observations) -> bool:
        """A steady tone that was always there does no harm if the particles stand well above it."""
        if reference := self.reference:
            return reference.has_tone and seen.high_noise < _STEADY_TONE * reference.trigger_noise
        is_steady = seen.high_noise < _STEADY_TONE * min(each.trigger_noise for each in seen.probes)
        is_clear = quality.share_near_threshold(statistics) < _MOST_NEAR_A_TONE
        return is_steady and is_clear and len(seen.sample) >= FEWEST_PULSES

    def _remember(self, statistics: IntervalSums, seen: Observations, faults: QcFlag) -> None:
        if seen.brightness:
            outages = QcFlag(sum(cause for cause, frames in seen.dead_frames.items() if frames))
            self.standing = faults & _STANDING & (self.standing | ~outages)
        if faults & ~(HARMLESS | QcFlag.STRAY_LIGHT) == QcFlag.UNKNOWN_RISE:
            self.new_water_s += statistics.duration_s
        elif QcFlag.UNKNOWN_RISE not in faults:
            self.new_water_s = 0

    def accept_new_water(self) -> None:
        """A rise in unknown particles that lasts, with no sign of a fault, is the water now."""
        if self.new_water_s >= NEW_WATER_S:
            self.usual, self.new_water_s = None, 0

    def _judge_changes(
        self, statistics: IntervalSums, seen: Observations, found: Abundances, usual: UsualPulses | None
    ) -> tuple[QcResult, Change]:
        if reference := self.reference:
            dimming = reference.dimming(seen.brightness, found.misfit)
            change = usual.compare(statistics, seen, found, dimming) if usual else Change()
            was_dim = bool(self.standing & (QcFlag.FOULING | QcFlag.LASER_DECAY))
            return quality.judge_levels(statistics, seen, reference, dimming, self.settings, was_dim), change
        # The first interval has only its own quietest moment to go by.
        quiet = min(seen.probes, key=lambda each: each.trigger_noise)
        noisy = [each.trigger_noise > quality.MOST_NOISE_FACTOR * quiet.trigger_noise for each in seen.probes]
        if sum(noisy) <= max(len(noisy) / 4, 1):
            return QcResult(QcFlag(0), QcFlag(0)), Change()
        reference = Reference(quiet.trigger_noise, quiet.channel_noise, quiet.baseline)
        levels = quality.judge_levels(statistics, seen, reference, Dimming(1, 1), self.settings)
        return levels, Change(missed=sum(noisy) / len(noisy))

    def _is_sound(self, statistics: IntervalSums, faults: QcFlag) -> bool:
        """Daylight spoils no pulse, so what is usual follows the water by day too."""
        is_probed = statistics["probes"] >= quality.FEWEST_PROBES and not statistics["railed_probes"]
        return is_probed and not faults & ~(HARMLESS | QcFlag.STRAY_LIGHT.when(self.usual))


def _fit(statistics: IntervalSums, seen: Observations, found: Abundances) -> tuple[Fit, Change]:
    """How well the model explains the pulses, and what follows if they are not as wide as in training."""
    if not (statistics.manifest and found.shares) or found.arrivals.merged:
        return Fit.NONE, Change()
    if (speed := speed_against_model(seen.sample.profiles, statistics.manifest)) != 1:
        return Fit.NONE, Change(QcFlag.MISFIT, speed, mislabelled=abs(math.log(speed)) / 2)
    if found.shares.isolated < FEWEST_PARTICLES:
        return Fit.NONE, Change()
    if not found.misfit:
        return Fit.WHOLE, Change()
    return Fit.PART if found.shares.count.sum() >= FEWEST_PARTICLES else Fit.NONE, Change()


def _most_false(statistics: IntervalSums) -> float:
    return max(_MOST_FALSE_SHARE * float(statistics["pulses"]), _MOST_FALSE)


def _has_reversals(statistics: IntervalSums, seen: Observations) -> bool:
    return seen.reversals > _most_false(statistics)


def _false_pulses(statistics: IntervalSums, seen: Observations, change: Change) -> Change:
    width_s = statistics.instrument.trigger.pulse_width_s or 0
    narrow = seen.sample.share_narrower(max(_NARROWEST_PULSE * width_s, change.least_width_s))
    odd, found = narrow * float(statistics["pulses"]) + echoes(statistics), Change()
    if odd + statistics["glitches"] > _most_false(statistics):
        found = Change(QcFlag.GLITCHES, false_pulses=_FALSE_PER_ODD * odd)
    if _has_reversals(statistics, seen):
        found = found.joined(Change(QcFlag.INTERFERENCE, false_pulses=_FALSE_PER_REVERSAL * seen.reversals))
    return found


def _enter_doubts(statistics: IntervalSums, faults: QcFlag, change: Change) -> None:
    pulses, live_frames = statistics["pulses"], statistics["frames_read"] - statistics["frames_blind"]
    mislabelled = max(
        [change.mislabelled, *(share for share, kind in _MISLABELLING.items() if faults & kind)]
    )
    # If nearly everything looks like a glitch, the stated pulse width may be what is wrong.
    is_hiding = faults & _HIDING or statistics["glitches"] > 10 * max(pulses, _MOST_FALSE)
    statistics["doubted_pulses"] = min(change.false_pulses, pulses)
    statistics["doubted_labels"] = min(mislabelled * pulses + change.false_pulses, pulses)
    statistics["flow_excess_frames"] = (change.speed - 1) * live_frames
    missed = 1 if is_hiding else change.missed
    statistics["frames_insensitive"] = min(
        statistics["frames_insensitive"] + missed * live_frames, live_frames
    )
