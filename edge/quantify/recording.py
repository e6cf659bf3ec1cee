"""A whole recording as a node would report it, with all its intervals added up."""

import math
from collections.abc import Callable

from edge.acquire.source import Source
from edge.contracts.intervals import QcFlag
from edge.contracts.particles import Particles
from edge.contracts.settings import IntervalSettings, QualitySettings
from edge.pulses.classifier import Classifier
from edge.pulses.scan import Batch, scan
from edge.quantify.interval_builder import interval_builder
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.monitor import Monitor
from edge.quantify.outages import Outages

# A short recording is checked in up to this many parts, so that a fault in one stretch is not averaged away.
_PARTS, _SHORTEST_PART_S = 10, 5.0


def quantify_recording(
    source: Source,
    classifier: Classifier | None = None,
    on_particles: Callable[[Particles], None] = lambda _particles: None,
    on_frames: Callable[[float], None] = lambda _frames: None,
) -> tuple[IntervalSums, QcFlag]:
    """The sums that `estimate_abundances` takes, and the faults of any part. The first is the reference."""
    bundle = classifier.bundle if classifier else None
    whole, faults = IntervalSums(source.instrument, bundle.manifest if bundle else None), QcFlag(0)
    intervals = interval_builder(source, Monitor(QualitySettings()), Outages(source.instrument))
    intervals.use(bundle)
    for event in scan(source, classifier, interval_s=_part_s(source), on_frames=on_frames):
        if isinstance(event, Batch):
            on_particles(event.particles)
        if closed := intervals.add(event):
            whole.add_packed(closed.row.statistics)
            faults |= closed.row.qc.flags
    return whole, faults


def _part_s(source: Source) -> float:
    usual_s, rate_hz = IntervalSettings().length_s, source.instrument.sample_rate_hz
    if not source.frames:
        return usual_s
    parts = min(max(int(source.frames / rate_hz / _SHORTEST_PART_S), 1), _PARTS)
    return min(math.ceil(source.frames / parts) / rate_hz, usual_s)
