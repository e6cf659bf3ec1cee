"""A stream as a series of readings for aligning the optics: a screen on a terminal, otherwise lines."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.table import Table
from rich.text import Text

from edge.acquire.source import Gap, Notice, Source
from edge.bench.session import BenchSession, SeenPulse, installed_classifier
from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import NodeSettings
from edge.pulses.levels import ChannelLevel, rails_in_units
from edge.updates.model_supervisor import is_withheld

# After this long without a sample or a gap, a reading says so.
SILENCE_S = 1.0
SCREEN_INTERVAL_S = 0.25
LINE_INTERVAL_S = 1.0

_BARS, _PLAIN_BARS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"
_HISTORY = 200
# Readings behind the rate and the live share, which would flicker if taken from one.
_AVERAGED = 8
_MOST_PULSE_ROWS = 10


@dataclass(frozen=True)
class Reading:
    """One stretch of signal. `channels` is empty if it held no sample."""

    end_s: float
    live_s: float
    lost_s: float
    particles: int
    channels: dict[str, ChannelLevel]
    # The latest pulses, oldest first, also from before this stretch.
    pulses: list[SeenPulse]
    notices: list[str]


def labelling_session(node: Path, settings: NodeSettings, source: Source, span_s: float) -> BenchSession:
    """With the labels that the node would give. Optics can be aligned without any."""
    try:
        classifier = installed_classifier(node)
        if classifier is None or not is_withheld(classifier, source, settings):
            return BenchSession(source, span_s, classifier)
        cause = "the model was trained on simulation, and this signal is not declared simulated"
    except PolarpulseError as error:
        cause = str(error)
    note(f"{cause}; showing pulses without labels")
    return BenchSession(source, span_s)


def readings(
    session: BenchSession, seconds: float | None, every_s: float | None, *, paced: bool = False
) -> Iterator[Reading]:
    """A reading for each `every_s` of signal, or one for all of it. `paced` plays a file in real time."""
    step = session.frames_in(every_s) if every_s else None
    rate_hz, notices = session.instrument.sample_rate_hz, dict[str, str]()
    before = (0, 0, 0)

    def read() -> Reading:
        nonlocal before, notices
        session.flush()
        totals = (session.frames_read, session.frames_lost, session.particles)
        frames, lost, particles = (total - earlier for total, earlier in zip(totals, before, strict=True))
        levels, pulses = session.meter.take(), list(session.recent)
        reading = Reading(
            session.elapsed_s,
            frames / rate_hz,
            lost / rate_hz,
            particles,
            levels,
            pulses,
            list(notices.values()),
        )
        before, notices = totals, {}
        return reading

    started = last_item_at = time.monotonic()
    for item in session.follow(seconds, every_s or 1.0):
        if isinstance(item, Notice):
            notices[item.kind] = item.message
        elif isinstance(item, np.ndarray | Gap):
            if paced and not session.source.live:
                time.sleep(max(0, started + session.elapsed_s - time.monotonic()))
            last_item_at = time.monotonic()
            if step and (session.frames_read + session.frames_lost) % step == 0:
                yield read()
        elif step and time.monotonic() - last_item_at > SILENCE_S:
            last_item_at = time.monotonic()
            yield read()
    if not step or (session.frames_read, session.frames_lost) != before[:2]:
        yield read()


def draw_screen(session: BenchSession, seconds: float | None) -> None:
    screen = Screen(session)
    with Live(screen, auto_refresh=False, vertical_overflow="crop") as live:
        live.refresh()
        for reading in readings(session, seconds, SCREEN_INTERVAL_S, paced=True):
            screen.show(reading)
            live.refresh()


def print_lines(session: BenchSession, seconds: float | None) -> None:
    print(describe_source(session), flush=True)
    for reading in readings(session, seconds, LINE_INTERVAL_S):
        for message in reading.notices:
            note(message)
        print(describe_reading(reading, session), flush=True)


def describe_reading(reading: Reading, session: BenchSession) -> str:
    if not reading.channels:
        return f"{reading.end_s:7.2f} s  no samples"
    channels = "  ".join(
        f"{name} {level.level:.4g} noise {level.noise:.2g} peak {_peak(level, session):.3g}"
        + (f" CLIPS {100 * level.clipped_share:.3g}%" if level.clipped_share else "")
        for name, level in reading.channels.items()
    )
    return f"{reading.end_s:7.2f} s  {_describe_rates([reading], session)}  {channels}"


def describe_source(session: BenchSession) -> str:
    source, instrument = session.source, session.instrument
    rate = f"{instrument.sample_rate_hz:,.0f} samples/s"
    return f"{source.name}: {rate}, in {instrument.unit}, origin {source.origin}"


class Screen:
    """A Rich renderable that fits itself to the terminal. Names go in as `Text`, never as markup."""

    def __init__(self, session: BenchSession) -> None:
        self._session = session
        self._history: deque[Reading] = deque(maxlen=_HISTORY)
        self._notice: Text | None = None

    def show(self, reading: Reading) -> None:
        self._history.append(reading)
        if reading.notices:
            lines = (f"At {reading.end_s:.0f} s, {message}" for message in reading.notices)
            self._notice = Text("\n".join(lines), "yellow")

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(describe_source(self._session), "bold", no_wrap=True, overflow="crop")
        if not self._history or not self._history[-1].channels:
            yield Text("No samples are coming. Ctrl-C ends.", "bold red" if self._history else "")
        else:
            latest = self._history[-1]
            rates = _describe_rates(list(self._history)[-_AVERAGED:], self._session)
            yield Text(f"{latest.end_s:.1f} s  {rates}  Ctrl-C ends\n")
            yield self._channels(latest, options)
            notice_lines = len(self._notice.wrap(console, options.max_width)) if self._notice else 0
            rows = min(options.size.height - len(latest.channels) - notice_lines - 7, _MOST_PULSE_ROWS)
            if rows > 0 and latest.pulses:
                yield Text()
                yield self._pulses(latest, rows, options.max_width)
        if self._notice:
            yield self._notice

    def _channels(self, latest: Reading, options: ConsoleOptions) -> Table:
        headings = ("level", "noise", "peak", "pulse", "clipped")
        name_width = min(max(map(len, latest.channels)), 16)
        trace_width = options.max_width - name_width - 10 * len(headings) - 1
        table = _table()
        table.add_column(width=name_width, no_wrap=True)
        for heading in headings:
            table.add_column(heading, justify="right", width=9, no_wrap=True)
        if trace_width > 0:
            table.add_column(" peaks, log scale", width=trace_width, no_wrap=True, overflow="crop")
        for index, (name, level) in enumerate(latest.channels.items()):
            heights = [pulse.heights[index] for pulse in latest.pulses]
            cells = [
                Text(name, "bold"),
                Text(f"{level.level:.4g}"),
                Text("flat", "bold red") if level.lowest == level.highest else Text(f"{level.noise:.2g}"),
                Text(f"{_peak(level, self._session):.3g}"),
                Text(f"{statistics.median(heights):.3g}" if heights else "-"),
                Text(f"{100 * level.clipped_share:.3g}%", "bold red") if level.clipped_share else Text("-"),
                self._trace(name, trace_width - 1, _PLAIN_BARS if options.ascii_only else _BARS),
            ]
            table.add_row(*cells[: len(table.columns)])
        return table

    def _trace(self, name: str, width: int, bars: str) -> Text:
        """A bar for each reading. Full height is the range, and each step down halves the peak."""
        levels = [reading.channels.get(name) for reading in list(self._history)[-max(width, 1) :]]
        peaks = [_peak(level, self._session) if level else 0 for level in levels]
        low, high = rails_in_units(self._session.instrument) or (0, max(peaks))
        trace = Text(" ")
        for level, peak in zip(levels, peaks, strict=True):
            halvings = math.log2((high - low) / peak) if peak else math.inf
            step = round(min(max(len(bars) - halvings, 1), len(bars) - 1)) if level else 0
            trace.append(bars[step], "red" if level and level.clipped_share else "green")
        return trace

    def _pulses(self, latest: Reading, rows: int, width: int) -> Table:
        names = list(latest.channels)[: max(1, (width - 40) // 10)]
        table = _table()
        for heading in ("time, s", "width, ms", *names):
            table.add_column(Text(heading), justify="right", width=9, no_wrap=True)
        table.add_column(" label, flags", width=max(1, width - 10 * len(table.columns)), no_wrap=True)
        for pulse in latest.pulses[: -rows - 1 : -1]:
            table.add_row(
                f"{pulse.time_s:.3f}",
                f"{pulse.width_s * 1e3:.3g}",
                *(f"{height:.3g}" for height in pulse.heights[: len(names)]),
                Text(" " + ", ".join(filter(None, (pulse.label, *pulse.flags)))),
            )
        return table


def _table() -> Table:
    return Table(box=None, padding=(0, 1, 0, 0), pad_edge=False, header_style="dim")


def _peak(level: ChannelLevel, session: BenchSession) -> float:
    """The furthest that the signal went from its level, in the direction of a pulse."""
    up, down = level.highest - level.level, level.level - level.lowest
    return {"positive": up, "negative": down, "auto": max(up, down)}[session.instrument.trigger.polarity]


def _describe_rates(stretches: list[Reading], session: BenchSession) -> str:
    live_s, lost_s = sum(each.live_s for each in stretches), sum(each.lost_s for each in stretches)
    rate = (
        f"{sum(each.particles for each in stretches) / live_s:,.0f} pulses/s"
        if session.triggers
        else "no trigger"
    )
    return f"{live_s / (live_s + lost_s):.0%} live  {rate}"
