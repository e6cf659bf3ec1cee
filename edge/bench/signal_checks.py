"""Judging a stretch of signal: dead channels, clipping, noise and pulses."""

import math
import statistics
from collections.abc import Iterator, Mapping

from edge.bench.findings import Finding, Status
from edge.bench.session import Watch
from edge.pulses.levels import ChannelLevel, rails_in_units

Levels = Mapping[str, ChannelLevel]

# Fewer pulses than this say nothing about a channel, a gain or a model.
ENOUGH_PULSES = 30
_PINNED_SHARE = 0.9
_MOST_CLIPPED_SHARE = 0.02
_MOST_SATURATED_SHARE = 0.1
# Beyond this, under two decades of height lie between the trigger's threshold and the rail.
_MOST_NOISE_OF_RANGE = 0.005
_MOST_NOISE_OVER_OTHERS = 10
# In sigmas of its noise, the mean pulse of a dark channel, and that of the brightest if it is to be judged.
_DARK_SIGMAS, _BRIGHT_SIGMAS = 1, 10
_WIDTH_FACTOR = 3
# A particle's width is its area over its height, and a Gaussian's feet are six sigmas apart.
_FEET_PER_WIDTH = 6 / math.sqrt(2 * math.pi)


def check_signal(watch: Watch, levels: Levels) -> Iterator[Finding]:
    unit = watch.instrument.unit
    noise = ", ".join(f"{name} {level.noise:.2g}" for name, level in levels.items())
    clipped = max(level.clipped_share for level in levels.values())
    clipping = Finding("clipping", "ok", f"{clipped:.2%} of the worst channel's samples")
    if watch.instrument.clip_counts is None:
        clipping = Finding("clipping", "skipped", "the instrument gives no clip_counts")
    yield from list(_dead_channels(watch, levels)) or [Finding("channels", "ok", "each carries a signal")]
    yield from list(_clipping(watch, levels)) or [clipping]
    yield from list(_noise(watch, levels)) or [Finding("noise", "ok", f"{noise} {unit} RMS")]
    if watch.triggers:
        yield _pulses(watch)


def _dead_channels(watch: Watch, levels: Levels) -> Iterator[Finding]:
    heights = dict(zip(levels, watch.height_sums / max(watch.particles, 1), strict=True))
    is_lit = watch.particles >= ENOUGH_PULSES and any(
        heights[name] > _BRIGHT_SIGMAS * level.noise for name, level in levels.items()
    )
    for name, level in levels.items():
        where = f"{level.level:.4g} {watch.instrument.unit}"
        if level.clipped_share >= _PINNED_SHARE:
            fix = "check its detector's supply and offset, shade it from daylight, or widen the ADC's range"
            yield Finding("channels", "failed", f"{name} sits at a rail, {where}", fix)
        elif level.lowest == level.highest:
            fix = "check its detector's supply and cable, and which input it is wired to"
            # A coarse converter can hide a live detector's noise, until a pulse comes.
            status: Status = "failed" if watch.particles else "warning"
            yield Finding("channels", status, f"{name} never moves from {where}", fix)
        elif is_lit and heights[name] < -_DARK_SIGMAS * level.noise:
            found = f"{name} moves against the other channels in a pulse"
            yield Finding("channels", "warning", found, "swap its two wires, or invert its amplifier")
        elif is_lit and heights[name] < _DARK_SIGMAS * level.noise:
            found = f"{name} shows only noise while the others saw {watch.particles:,} pulses"
            fix = "check its detector's supply, cable and alignment, unless its analyser is meant to be dark"
            yield Finding("channels", "warning", found, fix)


def _clipping(watch: Watch, levels: Levels) -> Iterator[Finding]:
    fix = "lower the gain or the laser's power, move the offset away from the rail, or widen the ADC's range"
    for name, level in levels.items():
        if _MOST_CLIPPED_SHARE < level.clipped_share < _PINNED_SHARE:
            yield Finding("clipping", "warning", f"{level.clipped_share:.0%} of {name}'s samples clip", fix)
    if watch.particles >= ENOUGH_PULSES and watch.saturated > _MOST_SATURATED_SHARE * watch.particles:
        yield Finding("clipping", "warning", f"{watch.saturated:,} of {watch.particles:,} pulses clip", fix)


def _noise(watch: Watch, levels: Levels) -> Iterator[Finding]:
    low, high = rails_in_units(watch.instrument) or (-math.inf, math.inf)
    fix = "check its ground and shield, that its input is not floating, and that no lamp shines on it"
    for name, level in levels.items():
        others = [other.noise for key, other in levels.items() if key != name and other.noise]
        found = f"{name} has {level.noise:.2g} {watch.instrument.unit} RMS of noise"
        if level.noise > _MOST_NOISE_OF_RANGE * (high - low):
            yield Finding("noise", "warning", f"{found}, {level.noise / (high - low):.1%} of the range", fix)
        elif others and (ratio := level.noise / statistics.median(others)) > _MOST_NOISE_OVER_OTHERS:
            yield Finding("noise", "warning", f"{found}, {ratio:.0f} times that of the others", fix)


def _pulses(watch: Watch) -> Finding:
    if not watch.particles:
        fix = "unless the medium is clean, check the laser, the flow and trigger.polarity with `edge scope`"
        return Finding("pulses", "warning", f"no pulse in {watch.live_s:.3g} s", fix)
    width_s = _FEET_PER_WIDTH * statistics.median(pulse.width_s for pulse in watch.recent)
    found = f"{watch.particles:,} in {watch.live_s:.3g} s, typically {width_s * 1e3:.3g} ms from foot to foot"
    expected_s = watch.instrument.trigger.pulse_width_s or width_s
    if watch.particles >= ENOUGH_PULSES and not 1 / _WIDTH_FACTOR < width_s / expected_s < _WIDTH_FACTOR:
        fix = f"check the flow and sample_rate_hz, or set trigger.pulse_width_s = {width_s:.2g}"
        return Finding(
            "pulses", "warning", f"pulses last {width_s * 1e3:.3g} ms, not {expected_s * 1e3:.3g}", fix
        )
    return Finding("pulses", "ok", found)
