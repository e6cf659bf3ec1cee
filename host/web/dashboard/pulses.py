"""The latest pulses of a node on the bench, from what it has committed."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from edge.contracts.particles import RESERVED_LABELS, Flag, concatenate, no_particles
from edge.records.reader import Records, Run
from host.explore.sample import NO_LABEL
from host.web.charts import Axis, Grid, axis_of, labelled_chart, pulse_chart
from host.web.vega import Chart

WINDOW_S = 60
# The medians are of this much, so that they follow a hand on the optics.
RECENT_S = 5
# Blocks are at most about 100 kB each. In a dense stream these cover less than the window.
_MOST_BLOCKS = 256
_MOST_DOTS, _WAVEFORMS = 10_000, 6


@dataclass(frozen=True)
class LivePulses:
    run: Run
    signal_s: float
    per_s: float
    clipped_share: float | None
    width_s: float | None
    # By channel, the median of the recent ones, and its share of the best of any channel within the window.
    heights: dict[str, tuple[float, float]]
    dots: Chart
    waveforms: list[Chart]


def read_pulses(records: Records) -> LivePulses | None:
    """Of the latest run, unless that is segmented or there is none."""
    latest = records.latest_run()
    if not latest or (run := records.runs(latest.id)[latest.id]).segmented:
        return None
    instrument = run.instrument
    now_s = (latest.samples_read + latest.samples_lost) / instrument.sample_rate_hz
    ids = records.block_ids(run.id, now_s - WINDOW_S)
    blocks = [
        (model, block) for of_run, model, block in records.blocks(ids[-_MOST_BLOCKS:]) if of_run == run.id
    ]
    particles = concatenate([no_particles(len(instrument.channels)), *(block for _, block in blocks)])
    read_from_s = float(particles.position[0]) if len(ids) > _MOST_BLOCKS and len(particles) else 0
    # The node may have committed again since `now_s`.
    age_s = now_s - particles.position
    recent = (age_s >= 0) & (age_s <= RECENT_S)
    medians = np.median(particles.heights[recent], axis=0).tolist() if recent.any() else []
    shown = np.flatnonzero((age_s >= 0) & (age_s <= WINDOW_S))
    shown = shown[:: 1 + len(shown) // _MOST_DOTS]
    largest = max([*medians, *_best_heights(particles.heights[shown], age_s[shown]), 0]) or 1

    models = records.models()
    classes = {model: models[model].classes if model else () for model, _ in blocks}
    names = {model: RESERVED_LABELS | dict(enumerate(each)) for model, each in classes.items()}
    owners = np.repeat(np.array([model for model, _ in blocks], object), [len(block) for _, block in blocks])
    labels = [names[owners[at]].get(int(particles.label[at]), NO_LABEL) for at in shown]
    heights = axis_of("height", particles.heights[shown].sum(axis=1), instrument.unit)
    grid = Grid(Axis("seconds from now", -age_s[shown], fixed=(-WINDOW_S, 0)), heights, 300, 70)
    known = list(dict.fromkeys(name for each in classes.values() for name in each))
    axes = instrument.channels, 1 / instrument.sample_rate_hz, instrument.unit, run.origin
    return LivePulses(
        run,
        signal_s=now_s,
        per_s=int(recent.sum()) / (min(now_s - read_from_s, RECENT_S) or 1),
        clipped_share=float(np.mean(particles.flags[recent] & int(Flag.SATURATED) > 0)) if medians else None,
        width_s=float(np.median(particles.width_s[recent])) if medians else None,
        heights={name: (one, max(one, 0) / largest) for name, one in zip(axes[0], medians, strict=False)},
        dots=replace(labelled_chart("Pulse heights", grid, labels, known, run.origin), shape="wide"),
        waveforms=[
            pulse_chart(f"{max(now_s - time_s, 0):.0f} s ago", counts * instrument.units_per_count, *axes)
            for time_s, counts in records.latest_waveforms(run, _WAVEFORMS)
        ],
    )


def _best_heights(heights: NDArray[np.float32], age_s: NDArray[np.float64]) -> list[float]:
    """For each earlier stretch, its tallest channel's median. Bars shrink against these as light is lost."""
    stretches = age_s // RECENT_S
    return [float(np.median(heights[stretches == one], axis=0).max()) for one in set(stretches) - {0}]
