"""A reprocessed input's intervals: a recording's as a node would report them, a node's from its sample."""

import json
from collections.abc import Iterator
from datetime import datetime

from edge.acquire.source import Source
from edge.contracts.instrument import Instrument
from edge.contracts.intervals import Interval
from edge.contracts.particles import Particles
from edge.contracts.settings import IntervalSettings, QualitySettings
from edge.pulses.classifier import Classifier
from edge.pulses.scan import Batch, scan
from edge.quantify.interval_builder import interval_builder
from edge.quantify.monitor import Monitor
from edge.quantify.outages import Outages
from edge.records.clock import utc_in_microseconds
from edge.records.intervals import StoredInterval, estimate_interval
from edge.records.reader import Records, Run
from edge.records.reestimation import IntervalSample, ModelLabeller, Reestimator
from host.reprocess.job import Job


def scan_with_intervals(
    source: Source, classifier: Classifier, start_utc: datetime | None, intervals: list[Interval]
) -> Iterator[Particles]:
    """Appends each interval as it ends. With no `start_utc` its clock is "replayed", from 1970."""
    builder = interval_builder(source, Monitor(QualitySettings()), Outages(source.instrument))
    builder.use(classifier.bundle)
    run = Run(1, source.origin, source.segmented, source.instrument)
    clock, start_us = ("stated", utc_in_microseconds(start_utc)) if start_utc else ("replayed", 0)
    frame_us = 0 if source.segmented else 1e6 / source.instrument.sample_rate_hz
    for event in scan(source, classifier, interval_s=IntervalSettings().length_s):
        if isinstance(event, Batch):
            yield event.particles
        if closed := builder.add(event):
            row, (faults, tested, dead) = closed.row, closed.row.qc
            frames = row.first_frame, row.end_frame
            first_us, end_us = (start_us + round(frame * frame_us) for frame in frames)
            stored = StoredInterval(
                *(0, run.id, row.number, *frames, classifier.bundle.model_id, True),
                *(faults, tested, json.dumps(sorted(dead)), b"", clock, first_us, end_us),
            )
            intervals.append(estimate_interval(stored, closed.sums, run))


class _Recalibrating(ModelLabeller):
    def __init__(self, classifier: Classifier, job: Job) -> None:
        super().__init__(classifier)
        self._job = job
        if job.calibration:
            # What the node labelled with this very model was under another calibration.
            self.model_id += f"+{job.calibration.id}"

    def label(self, instrument: Instrument, sample: IntervalSample) -> Particles:
        return super().label(self._job.calibrated(instrument, "the sample"), sample)


def node_intervals(records: Records, runs: range, job: Job, classifier: Classifier) -> list[Interval]:
    """Nothing if these runs have no sample."""
    span = runs[0], runs[-1]
    if not records.rows("SELECT 1 FROM samples WHERE run BETWEEN ? AND ? LIMIT 1", *span):
        return []
    aggregator = Reestimator.of(records, _Recalibrating(classifier, job))
    first, last = records.rows("SELECT min(id), max(id) FROM intervals WHERE run BETWEEN ? AND ?", *span)[0]
    rows = (
        StoredInterval(*row)
        for row in records.interval_rows_after((first or 1) - 1, (last or 0) - (first or 0) + 1)
    )
    return list(
        aggregator.resample((row for row in rows if row.run in runs and row.run in aggregator.runs), [])
    )
