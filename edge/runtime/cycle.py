"""One sampling cycle of the wet end: set the plates, flush, read the dark, warm up, sample, switch off."""

import math
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge.acquire.source import Source
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import NodeSettings
from edge.contracts.wet_end import DARK_SETTLING_S, WetEndSettings
from edge.pulses.levels import LevelMeter
from edge.runtime.sources import no_samples_error, open_source
from edge.wet_end.lines import WetEnd
from edge.wet_end.switch_off import noting_use

# A DAQ's program may be slow to start. Nothing is switched on meanwhile.
START_PATIENCE_S = 30.0
# Laser and pumps go off when the source has given no samples for this long.
SILENCE_S = 10.0
_POLL_S = 0.1

Wait = Callable[[float], None]


class DarkReading(NamedTuple):
    """Per channel, with the laser off, in the instrument's unit before calibration."""

    level: tuple[float, ...]
    noise: tuple[float, ...]


class Cycle(NamedTuple):
    source: Source
    # None unless the laser is switched and the source gave finite samples.
    dark: DarkReading | None


def wet_end_for(settings: NodeSettings, source: str | None) -> WetEndSettings | None:
    """What is switched for this source: nothing for a file, also not for one on standard input."""
    if settings.wet_end is None or source not in (None, "-"):
        return None
    is_replay = source == "-" and stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    return None if is_replay else settings.wet_end


@contextmanager
def wet_end_on(node: Path, settings: NodeSettings, source: str | None, wait: Wait) -> Iterator[Cycle]:
    """Yield the source once the sample is fresh and the laser warm.

    `wait` sleeps, and may raise to stop. Unless it is given 0, no source is open, so it can drain a pipe.
    """
    wiring = wet_end_for(settings, source)

    def opened() -> closing[Source]:
        return closing(open_source(node, settings, source))

    with opened() as first:
        if wiring is None:
            yield Cycle(first, None)
            return
        # A source that cannot work costs no pumping.
        _await_samples(first, wait)
    with ExitStack() as cleanup:
        cleanup.enter_context(noting_use(node, wiring))
        wet_end = WetEnd(wiring, settings.adc.gpio if settings.adc else None, cleanup)
        wet_end.polarise(first.instrument.optics.incident, wait)
        wet_end.switch("pumps", True)
        wet_end.switch("flush_pumps", True)
        wait(max(0.0, wiring.flush_lead_s - wiring.laser_lead_s))
        dark = None
        if wiring.laser is not None:
            wait(DARK_SETTLING_S)
            with opened() as in_the_dark:
                dark = _read_dark(in_the_dark, wiring.dark_s)
            wet_end.switch("laser", True)
            wait(wiring.warm_up_s)
        wet_end.switch("flush_pumps", False)
        sampled = cleanup.enter_context(opened())
        # Closing an ADC can hang, so the laser goes off before that.
        cleanup.callback(wet_end.switch, "laser", False)
        yield Cycle(sampled, dark)


def _await_samples(source: Source, wait: Wait) -> None:
    deadline = time.monotonic() + START_PATIENCE_S
    for item in source.items(_POLL_S):
        if isinstance(item, np.ndarray):
            return
        wait(0)
        if time.monotonic() > deadline:
            raise _silence_error(source, START_PATIENCE_S)
    raise no_samples_error(source)


def _silence_error(source: Source, seconds: float) -> PolarpulseError:
    return PolarpulseError(
        f"{source.name}: gave no samples in {seconds:g} s, so laser and pumps are off; check what feeds it"
    )


def _read_dark(source: Source, seconds: float) -> DarkReading | None:
    meter = LevelMeter(source.instrument, seconds)
    frames_left = math.ceil(seconds * source.instrument.sample_rate_hz)
    deadline = time.monotonic() + seconds + SILENCE_S
    for item in source.items(_POLL_S):
        if isinstance(item, np.ndarray):
            meter.add(item[:frames_left])
            frames_left -= len(item)
        if frames_left <= 0 or time.monotonic() > deadline:
            break
    levels = meter.take().values()
    if not levels:
        raise _silence_error(source, SILENCE_S)
    if not all(math.isfinite(each.level + each.noise) for each in levels):
        return None
    return DarkReading(tuple(each.level for each in levels), tuple(each.noise for each in levels))
