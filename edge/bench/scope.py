"""A stream as a series of readings, for a person who is aligning the optics."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.acquire.source import Gap, Notice, Source
from edge.bench.session import SeenPulse, Watch, installed_classifier
from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.settings import NodeSettings
from edge.pulses.levels import ChannelLevel
from edge.updates.model_supervisor import is_withheld

# After this long without a sample or a gap, a reading says so.
SILENCE_S = 1.0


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


def labelling_watch(node: Path, settings: NodeSettings, source: Source, span_s: float) -> Watch:
    """With the labels that the node would give. Optics can be aligned without any."""
    try:
        classifier = installed_classifier(node)
        if classifier is None or not is_withheld(classifier, source, settings):
            return Watch(source, span_s, classifier)
        cause = "the model was trained on simulation, and this signal is not declared simulated"
    except PolarpulseError as error:
        cause = str(error)
    note(f"{cause}; showing pulses without labels")
    return Watch(source, span_s)


def readings(
    watch: Watch, seconds: float | None, every_s: float | None, *, paced: bool = False
) -> Iterator[Reading]:
    """A reading for each `every_s` of signal, or one for all of it. `paced` plays a file in real time."""
    step = watch.frames_in(every_s) if every_s else None
    rate_hz, notices = watch.instrument.sample_rate_hz, dict[str, str]()
    before = (0, 0, 0)

    def read() -> Reading:
        nonlocal before, notices
        watch.flush()
        totals = (watch.frames_read, watch.frames_lost, watch.particles)
        frames, lost, particles = (total - earlier for total, earlier in zip(totals, before, strict=True))
        levels, pulses = watch.meter.take(), list(watch.recent)
        reading = Reading(
            watch.elapsed_s,
            frames / rate_hz,
            lost / rate_hz,
            particles,
            levels,
            pulses,
            list(notices.values()),
        )
        before, notices = totals, {}
        return reading

    started = heard = time.monotonic()
    for item in watch.follow(seconds, every_s or 1.0):
        if isinstance(item, Notice):
            notices[item.kind] = item.message
        elif isinstance(item, np.ndarray | Gap):
            if paced and not watch.source.live:
                time.sleep(max(0, started + watch.elapsed_s - time.monotonic()))
            heard = time.monotonic()
            if step and (watch.frames_read + watch.frames_lost) % step == 0:
                yield read()
        elif step and time.monotonic() - heard > SILENCE_S:
            heard = time.monotonic()
            yield read()
    if not step or (watch.frames_read, watch.frames_lost) != before[:2]:
        yield read()
