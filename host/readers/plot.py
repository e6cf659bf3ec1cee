"""A recording's start with its triggers, as a figure: a row for each channel."""

from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from edge.acquire.source import Gap, Windows
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import replacing
from edge.contracts.instrument import Instrument
from edge.pulses.front_end import Pulses
from host.readers.autoconfigure import Excerpt

_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_CHANNELS = 16
_MAX_POINTS = 3000
_CLOSE_UP_PULSES = 5
_SIGNAL, _TRIGGER = "#0072b2", "#d55e00"


def require_plot_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise PolarpulseError(f"{path}: a plot's name must end in {', '.join(_SUFFIXES)}")


def plot_excerpt(
    excerpt: Excerpt, instrument: Instrument, found: Pulses | None, is_timed: bool, path: Path
) -> None:
    """The whole excerpt beside its first pulses. Segmented pulses are laid end to end."""
    require_plot_suffix(path)
    positions, starts = _positions(excerpt)
    centres = np.empty(0) if found is None else found.centre_s * instrument.sample_rate_hz
    if starts and len(centres):
        centres = centres + np.concatenate(starts)
    margin = 2 * (instrument.pulse_samples or 100)
    first = centres[:_CLOSE_UP_PULSES] if len(centres) else positions[:1000]
    close_up = slice(*np.searchsorted(positions, [first[0] - margin, first[-1] + margin]))
    step = 1 / instrument.sample_rate_hz if is_timed and not starts else 1
    names = instrument.channels[:_MAX_CHANNELS]
    with rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(13, 1.2 + 1.5 * len(names)), layout="constrained")
        figure.suptitle(
            f"{Path(excerpt.name).name}: {len(centres):,} triggers in the first {excerpt.frames:,} samples "
            f"(origin: {excerpt.origin})"
        )
        grid = figure.subplots(len(names), 2, sharex="col", squeeze=False, width_ratios=[3, 2])
        for k, (name, row) in enumerate(zip(names, grid, strict=True)):
            values = excerpt.channel(k) * np.float32(instrument.units_per_count)
            for axes, part in zip(row, (slice(None), close_up), strict=True):
                _draw(axes, positions[part] * step, values[part], centres * step)
            row[0].set_ylabel(f"{name}\n({instrument.unit})")
        for axes in grid[-1]:
            axes.set_xlabel("sample" if step == 1 else "time (s)")
        with replacing(path) as scratch:
            figure.savefig(scratch, dpi=110)


def _positions(excerpt: Excerpt) -> tuple[NDArray[np.int64], list[NDArray[np.int64]]]:
    """Each frame's number, counting lost ones, and where the windows start."""
    runs, starts, done = [], [], 0
    for item in excerpt.items:
        if isinstance(item, Gap):
            done += item.frames
            continue
        if isinstance(item, Windows):
            starts.append(done + item.offsets[:-1])
        frames = int(item.offsets[-1]) if isinstance(item, Windows) else len(item)
        runs.append(done + np.arange(frames))
        done += frames
    return np.concatenate(runs), starts


def _draw(
    axes: Axes, times: NDArray[np.number], values: NDArray[np.float32], triggers: NDArray[np.number]
) -> None:
    if len(values) > _MAX_POINTS:
        # Each stretch's extremes, so that no pulse falls between the points drawn.
        edges = np.linspace(0, len(values), _MAX_POINTS, endpoint=False).astype(int)
        low, high = np.minimum.reduceat(values, edges), np.maximum.reduceat(values, edges)
        axes.fill_between(times[edges], low, high, color=_SIGNAL, linewidth=0.5)
    else:
        axes.plot(times, values, color=_SIGNAL, linewidth=0.8)
    shown = triggers[(triggers >= times[0]) & (triggers <= times[-1])] if len(times) else triggers[:0]
    shown = shown[:: len(shown) // _MAX_POINTS + 1]
    near_top = np.full(len(shown), 0.97)
    axes.plot(shown, near_top, "v", color=_TRIGGER, markersize=4, transform=axes.get_xaxis_transform())
    axes.margins(x=0, y=0.1)
