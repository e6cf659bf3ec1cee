"""Signal faults drawn at random in kind, size, timing and instrument, and what a real node makes of them."""

import math
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np

from edge.contracts.instrument import Flow, load_instrument
from edge.records.reader import Records
from host.training.models import load_model
from hw_sim.signal.faults import Kind
from hw_sim.testing import Simulation
from tests.support.simulated_water import HARBOUR, new_node, run_node

INTERVALS = 5
ML_PER_S = 0.005
# These say that the water or the daylight has changed. Any other warning blames the instrument.
NOT_BLAME = {"misfit", "unknown_rise", "stray_light", "merged_pulses"}
FAULTS = (*get_args(Kind), "laser_out", "laser_flicker", "laser_dim", "fouling", "blockage", "flow")
HEALTHY = ("steady", "bloom", "bloom_ends", "untrained_bloom", "new_mixture", "daylight", "nightfall")


@dataclass
class Draw:
    seed: int
    kind: str
    instrument: object
    model: str | None
    length_s: float
    water: dict
    # The scenario's keys that are the instrument's doing, and no part of the truth.
    fault: dict = field(default_factory=dict)


@cache
def _model(name):
    return load_model(name)


def _between(rng, low, high):
    return float(math.exp(rng.uniform(math.log(low), math.log(high))))


def _instrument(rng, setup):
    base = load_instrument(setup)
    rate_hz = rng.choice([12_000, 24_000, 50_000] if setup == "seawater" else [400_000, 1_000_000])
    flow = Flow(focused=True, ml_per_min=60 * ML_PER_S, uncertainty=0)
    return base.model_copy(
        update={"sample_rate_hz": float(rate_hz), "flow": flow, "clip_counts": (-32768, 32767)}
    )


def draw(seed, kinds):
    rng = np.random.default_rng([seed, len(kinds)])
    kind, setup = kinds[seed % len(kinds)], str(rng.choice(["seawater", "aerosol"], p=[0.65, 0.35]))
    instrument, model = _instrument(rng, setup), setup if rng.random() < 0.8 else None
    width_s = instrument.trigger.pulse_width_s
    if model is None and rng.random() < 0.5:
        trigger = instrument.trigger.model_copy(update={"polarity": "negative"})
        instrument = instrument.model_copy(update={"trigger": trigger})
    rate_per_s, length_s = _between(rng, 0.02, 0.2) / width_s, width_s * rng.choice([5000, 10_000])
    hardware = {
        "noise_v_per_root_hz": _between(rng, 1e-6, 2.5e-6),
        "stray_light_v": float(rng.choice([0, 0.004, 0.02])),
    }
    water = {"rate_per_s": rate_per_s, "hardware": hardware}
    if setup == "seawater" and rng.random() < 0.2:
        water |= HARBOUR
    # One fault in ten is there from the start, so that the node has no clean reference.
    from_s = 0.0 if rng.random() < 0.1 else length_s * rng.uniform(1, 3.5)
    to_s = from_s + length_s * _between(rng, 0.05, 4)
    drawn = Draw(seed, kind, instrument, model, float(length_s), water)
    (_change_water if kind in HEALTHY else _add_fault)(drawn, rng, from_s, to_s)
    return drawn


def _course(from_s, to_s, usual, changed, ramp_s):
    ramp_s = min(ramp_s, (to_s - from_s) / 2)
    return [
        [from_s, usual if from_s else changed],
        [from_s + ramp_s, changed],
        [to_s, changed],
        [to_s + ramp_s, usual],
    ]


def _add_fault(drawn, rng, from_s, to_s):
    instrument, width_s = drawn.instrument, drawn.instrument.trigger.pulse_width_s
    noise_v = drawn.water["hardware"]["noise_v_per_root_hz"] * math.sqrt(instrument.sample_rate_hz / 2)
    channel, sign = int(rng.integers(len(instrument.channels))), float(rng.choice([1, 1, -1]))
    anywhere, ramp_s = rng.choice([channel, None]), width_s * rng.choice([0.01, 2000])
    if drawn.kind == "laser_flicker":
        period_s, dark = width_s * _between(rng, 100, 2000), rng.uniform(0.1, 0.6)
        starts = np.arange(from_s, min(to_s, INTERVALS * drawn.length_s), period_s) + 1e-9
        flicker = [_course(start, start + dark * period_s, 1, 0, width_s / 100) for start in starts]
        drawn.fault = {"laser_power": [point for each in flicker for point in each]}
        return
    courses = {
        "laser_out": ("laser_power", 1, 0, width_s / 100),
        "laser_dim": ("laser_power", 1, _between(rng, 0.02, 0.9), ramp_s),
        "fouling": ("fouling", 0, rng.uniform(0.1, 0.95), ramp_s),
        "blockage": ("rate_per_s", drawn.water["rate_per_s"], 0, width_s),
        "flow": ("flow_speed", 1, _between(rng, 0.12, 2), ramp_s),
    }
    if drawn.kind in courses:
        key, *course = courses[drawn.kind]
        drawn.fault = {key: _course(from_s, to_s, *course)}
        return
    sizes = {
        "rotated_channels": {"channel": channel},
        "swapped_channels": {"channel": channel},
        "channel_gain": {"channel": channel, "gain": _between(rng, 0.05, 2)},
        "unplugged_channel": {"channel": channel, "gain": _between(rng, 0.003, 0.1), "volts": noise_v},
        "tone": {
            "channel": anywhere,
            "volts": noise_v * _between(rng, 0.3, 300),
            "hz": min(_between(rng, 0.01, 20) / width_s, 0.47 * instrument.sample_rate_hz),
        },
        "noise": {
            "channel": anywhere,
            "volts": noise_v * _between(rng, 0.5, 100),
            "hz": rng.choice([None, _between(rng, 0.05, 3) / width_s]),
        },
        "glitches": {
            "channel": anywhere,
            "volts": sign * noise_v * _between(rng, 10, 10_000),
            "hz": _between(rng, 0.003, 1) / width_s,
        },
        "echo": {
            "gain": _between(rng, 0.02, 0.6),
            "frames": round(instrument.pulse_samples * rng.uniform(0.3, 1.4)),
        },
        "rail": {"channel": rng.choice([channel, None, None]), "volts": sign},
        "stuck_buffer": {"frames": round(_between(rng, 1, 30_000))},
    }
    fault = {"kind": drawn.kind, "from_s": from_s, "to_s": to_s} | sizes[drawn.kind]
    drawn.fault = {"faults": [{key: value for key, value in fault.items() if value is not None}]}


def _change_water(drawn, rng, from_s, to_s):
    water, width_s = drawn.water, drawn.instrument.trigger.pulse_width_s
    ramp_s, setup = drawn.length_s * _between(rng, 0.001, 1), drawn.instrument.name
    names = _model(setup).manifest.classes
    strangers = ["debris", "karenia"] if setup == "seawater" else ["fly-ash", "psl-2um", "sodium-chloride"]
    name = str(rng.choice(strangers if drawn.kind == "untrained_bloom" else names))
    bloom_per_s, daylight_v = _between(rng, 0.02, 0.5) / width_s, _between(rng, 0.002, 0.3)
    if name == "karenia":
        water["particles"] = (
            HARBOUR["particles"] if "mixture" in water else {name: HARBOUR["particles"][name]}
        )
    if drawn.kind in ("bloom", "untrained_bloom", "new_mixture"):
        per_s = water["rate_per_s"] * rng.uniform(0.3, 2) if drawn.kind == "new_mixture" else bloom_per_s
        water["added_per_s"] = {name: _course(from_s, to_s, 0, per_s, ramp_s)}
    if drawn.kind == "new_mixture":
        water["rate_per_s"] = _course(from_s, to_s, water["rate_per_s"], 0, ramp_s)
    elif drawn.kind == "bloom_ends":
        water["added_per_s"] = {name: _course(0, to_s, 0, bloom_per_s, ramp_s)}
    elif drawn.kind in ("daylight", "nightfall"):
        dawn_s = from_s if drawn.kind == "daylight" else 0
        water["daylight_v"] = _course(dawn_s, to_s, 0, daylight_v, max(ramp_s, drawn.length_s / 10))


def _expected(drawn):
    """By class and in total: the particles per millilitre of the water in each interval."""
    water = Simulation(drawn.instrument, **drawn.water)
    per_s = _by_interval(water.rates_per_s(_times_s(drawn)))
    return dict(zip(water.classes, per_s / ML_PER_S, strict=True)) | {"total": per_s.sum(axis=0) / ML_PER_S}


def _times_s(drawn):
    return (np.arange(INTERVALS * 1000) + 0.5) / 1000 * drawn.length_s


def _by_interval(values):
    return values.reshape(len(values), INTERVALS, -1).mean(axis=2)


def _truth(drawn, simulation, expected):
    """What really passed, over the volume that it passed in. If little water flowed, what the water held."""
    flowing = _by_interval(simulation.rates_per_s(_times_s(drawn))).sum(axis=0)
    volumes_ml, passed = flowing / expected["total"] * drawn.length_s, simulation.take_truth()
    is_enough, truth = volumes_ml > ML_PER_S * drawn.length_s / 2, {}
    for name, per_ml in expected.items():
        times_s = passed["time_s"][(passed["class"] == name) | (name == "total")]
        counts, _ = np.histogram(times_s, INTERVALS, (0, INTERVALS * drawn.length_s))
        truth[name] = np.divide(counts, volumes_ml, out=per_ml.copy(), where=is_enough)
    return truth | {"total": truth["total"] * _bright_share(drawn)}


def _bright_share(drawn):
    """In each interval, that of the particles which the sound instrument can see. Others are in no figure."""
    if not ("mixture" in drawn.water or "debris" in drawn.water.get("added_per_s", ())):
        return 1
    sound = Simulation(drawn.instrument, seed=drawn.seed, **drawn.water)
    sound.samples(sound.frames_in(INTERVALS * drawn.length_s))
    passed, trigger = sound.take_truth(), drawn.instrument.trigger
    # The trigger averages a quarter of a width, which keeps nine tenths of a pulse's height.
    is_bright = (
        0.9 * passed["peak_sigma"] * math.sqrt(drawn.instrument.pulse_samples / 4) > trigger.threshold_sigma
    )
    at = (passed["time_s"] // drawn.length_s).astype(int)
    return np.bincount(at, is_bright, INTERVALS) / np.bincount(at, minlength=INTERVALS)


def run(drawn):
    """The intervals; the truth; and each change of an alert, with its interval, its class and its level."""
    truth = _expected(drawn)
    watched = [
        "total",
        *(
            [name for name in truth if name in _model(drawn.model).manifest.classes][:2]
            if drawn.model
            else []
        ),
    ]
    # One that should stand from the first interval on, and one that should never be raised.
    alerts = {
        (name, float(f"{factor * truth[name][0]:.3g}"))
        for name in watched
        for factor in (0.5, 1.5)
        if truth[name][0]
    }
    settings = f"[intervals]\nlength_s = {drawn.length_s}\n" + "".join(
        f'[[alerts]]\nwatch = "{name}"\nabove_per_ml = {level}\nfor_s = 0\nclear_below = 1\n'
        for name, level in sorted(alerts)
    )
    simulation = Simulation(drawn.instrument, seed=drawn.seed, **drawn.water | drawn.fault)
    blocks = simulation.blocks(simulation.frames_in(INTERVALS * drawn.length_s), 1 << 16)
    with tempfile.TemporaryDirectory() as folder, mock.patch("edge.runtime.run.note"):
        node = new_node(
            Path(folder, "node"), drawn.model and _model(drawn.model), settings, drawn.instrument.name
        )
        intervals = run_node(node, blocks, drawn.instrument)
        with Records(node) as records:
            rows = records.rows("SELECT frame, name, raised, message FROM alerts")
    frames = drawn.length_s * drawn.instrument.sample_rate_hz
    changes = [
        (round(frame / frames) - 1, name.split()[0], float(name.split()[2].replace(",", "")), raised, message)
        for frame, name, raised, message in rows
    ]
    return intervals[:INTERVALS], _truth(drawn, simulation, truth), changes


def _misses(estimate, true):
    high = math.inf if estimate.high is None else estimate.high
    return estimate.low > 1.1 * true or high < 0.9 * true


def score(drawn):
    """Counts of intervals, and of alerts, by what became of them."""
    intervals, truth, changes = run(drawn)
    counts = Counter(draws=1, intervals=len(intervals))
    for at, interval in enumerate(intervals):
        kinds = {"total": interval.total} | interval.classes
        true = {name: truth[name][at] if name in truth else 0 for name in kinds}
        found = {name: kind.concentration_per_ml for name, kind in kinds.items() if kind.concentration_per_ml}
        misses = any(_misses(estimate, true[name]) for name, estimate in found.items())
        passes = interval.flags["aggregate"] == 1
        counts["pass"] += passes
        counts["pass and miss"] += passes and misses
        counts["flagged and miss"] += misses and not passes
        counts["total over 1.5x"] += "total" in found and found["total"].low > 1.5 * true["total"]
        counts["blamed"] += bool(set(interval.warnings) - NOT_BLAME)
    for at, name, level, raised, _ in changes:
        counts["alerts moved"] += 1
        counts["falsely"] += truth[name][at] < 0.9 * level if raised else truth[name][at] > 1.1 * level
    return counts
