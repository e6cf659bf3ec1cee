"""The latest pulses of a node on the bench, from what it has committed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.contracts.particles import RESERVED_LABELS, Flag, concatenate, no_particles
from edge.records.reader import Records, Run
from host.web.dashboard.axes import Tick, ValueAxis
from host.web.dashboard.panels import Panel, palette

WINDOW_S = 60
# The medians are of this much, so that they follow a hand on the optics.
RECENT_S = 5
# Blocks are at most about 100 kB each. In a dense stream these cover less than the window.
_MOST_BLOCKS = 256
_MOST_DOTS, _WAVEFORMS, _WAVEFORM_POINTS = 3000, 6, 400
_NO_CLASS_COLOUR = "#6b7580"


@dataclass(frozen=True)
class LivePulses:
    run: Run
    signal_s: float
    per_s: float
    clipped_share: float | None
    width_s: float | None
    # By channel, the median of the recent ones, and its share of the best of any channel within the window.
    heights: dict[str, tuple[float, float]]
    colours: dict[str, str]
    dots: Panel
    dot_ticks: list[Tick]
    waveforms: list[Panel]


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
    owners = np.searchsorted(np.cumsum([len(block) for _, block in blocks]), shown, side="right")
    labels = [
        names[blocks[owner][0]].get(label, "no label")
        for owner, label in zip(owners.tolist(), particles.label[shown].tolist(), strict=True)
    ]
    class_colours = palette(list(dict.fromkeys(name for each in classes.values() for name in each)))
    heights, colours = particles.heights[shown].sum(axis=1), palette(instrument.channels)
    return LivePulses(
        run,
        signal_s=now_s,
        per_s=int(recent.sum()) / (min(now_s - read_from_s, RECENT_S) or 1),
        clipped_share=float(np.mean(particles.flags[recent] & int(Flag.SATURATED) > 0)) if medians else None,
        width_s=float(np.median(particles.width_s[recent])) if medians else None,
        heights={name: (one, max(one, 0) / largest) for name, one in zip(colours, medians, strict=False)},
        colours=colours,
        dots=_dots(heights, age_s[shown], np.array(labels), class_colours, instrument.unit),
        dot_ticks=[(100 - 100 * ago / WINDOW_S, f"-{ago} s") for ago in range(10, WINDOW_S, 10)],
        waveforms=_waveforms(records, run, now_s, colours),
    )


def _best_heights(heights: NDArray[np.float32], age_s: NDArray[np.float64]) -> list[float]:
    """For each earlier stretch, its tallest channel's median. Bars shrink against these as light is lost."""
    stretches = age_s // RECENT_S
    return [float(np.median(heights[stretches == one], axis=0).max()) for one in set(stretches) - {0}]


def _dots(
    heights: NDArray[np.float32],
    age_s: NDArray[np.float64],
    labels: NDArray[np.str_],
    classes: dict[str, str],
    unit: str,
) -> Panel:
    places = 100 - 100 * age_s / WINDOW_S
    scale = ValueAxis(heights.tolist(), log=True)
    panel = Panel("Pulse heights, summed over the channels", unit, scale.ticks, [])
    for name in sorted(set(labels.tolist())):
        own = labels == name
        path = "".join(
            f"M{x:.2f} {scale.place(y)}h0" for x, y in zip(places[own], heights[own].tolist(), strict=True)
        )
        panel.key[name] = classes.get(name, _NO_CLASS_COLOUR)
        panel.paths.append(("dots", panel.key[name], path))
    return panel


def _waveforms(records: Records, run: Run, now_s: float, colours: dict[str, str]) -> list[Panel]:
    instrument, panels = run.instrument, []
    for time_s, counts in records.latest_waveforms(run, _WAVEFORMS):
        levels = counts[:: 1 + len(counts) // _WAVEFORM_POINTS] * instrument.units_per_count
        scale = ValueAxis([float(levels.min()), float(levels.max())], tight=True)
        width_ms = 1e3 * len(counts) / instrument.sample_rate_hz
        title = f"{max(now_s - time_s, 0):.0f} s ago, a window of {width_ms:.2g} ms"
        panels.append(Panel(title, instrument.unit, scale.ticks, []))
        places = np.linspace(0, 100, len(levels))
        for colour, column in zip(colours.values(), levels.T.tolist(), strict=True):
            points = (f"{x:.2f} {scale.place(y)}" for x, y in zip(places, column, strict=True))
            panels[-1].paths.append(("line", colour, f"M{'L'.join(points)}"))
    return panels
