"""A whole recording as a node would report it, with all its intervals added up."""

import math
from collections.abc import Callable

from edge.acquire.source import Source
from edge.contracts.intervals import QcFlag
from edge.contracts.particles import Particles
from edge.contracts.settings import IntervalSettings, QualitySettings
from edge.pulses.classifier import Classifier
from edge.pulses.pipeline import Pipeline
from edge.quantify.interval_builder import IntervalBuilder, IntervalRow
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.monitor import Monitor
from edge.quantify.outages import Outages
from edge.quantify.quality import Observations, QcResult, judge_windows

# A short recording is judged in up to this many parts, so that a fault in one stretch is not averaged away.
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
    monitor = Monitor(QualitySettings())

    def judge(statistics: IntervalSums, seen: Observations, _end: int, closed: bool) -> QcResult:
        return judge_windows(statistics) if source.segmented else monitor.judge(statistics, seen, closed)

    def add(row: IntervalRow) -> None:
        nonlocal faults
        whole.add_packed(row.statistics)
        faults |= row.verdict.faults

    def take(particles: Particles) -> None:
        reporter.add(particles, 1)
        on_particles(particles)

    pipeline = Pipeline(source, take)
    reporter = IntervalBuilder(
        pipeline.front_end, source, _part_s(source), Outages(source.instrument), judge, add
    )
    pipeline.use(classifier)
    reporter.use(bundle)
    for item in source.items(wait_s=1):
        before = pipeline.front_end.frames_read
        reporter.push(item)
        on_frames(pipeline.front_end.frames_read - before)
    reporter.finish()
    return whole, faults


def _part_s(source: Source) -> float:
    usual_s, rate_hz = IntervalSettings().length_s, source.instrument.sample_rate_hz
    if source.segmented or not source.frames:
        return usual_s
    parts = min(max(int(source.frames / rate_hz / _SHORTEST_PART_S), 1), _PARTS)
    return min(math.ceil(source.frames / parts) / rate_hz, usual_s)
