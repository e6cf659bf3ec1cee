"""The running node: a source, the pipeline and the writer, wired together."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import numpy as np

from edge.acquire.live import LiveSource
from edge.acquire.source import Anchor, Gap, Item, Notice, Source
from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import UNKNOWN, Particles
from edge.contracts.settings import NodeSettings
from edge.pulses.pipeline import Pipeline
from edge.pulses.thinning import Thinning
from edge.quantify.interval_builder import IntervalBuilder, IntervalRow
from edge.records.clock import anchor_at, stated_anchor
from edge.records.commit import AlertChange, Commit, Counters, Event, RunEntry, Waveform
from edge.records.writer import Writer
from edge.runtime.memory import peak_memory_mb
from edge.runtime.quality_monitor import QualityMonitor
from edge.runtime.sources import first_frames
from edge.runtime.waveforms import WaveformSampler
from edge.updates.model_supervisor import ModelSupervisor

POLL_S = 0.25
# A replay fills commits by size rather than by time. This bounds the node's memory.
COMMIT_BYTES = 2 << 20
# In empty water waking up is most of the work, so the node looks and polls so many times less often.
_QUIET_AFTER_S, _QUIET_SLOWNESS = 1.0, 4
SOURCE_ENDED, TIME_UP = "source ended", "time was up"


@dataclass(frozen=True)
class RunSummary:
    """Of one run, or the sum of several under the name of the last."""

    run: int | None = None
    model_id: str | None = None
    particles: int = 0
    unknown: int = 0
    samples_read: int = 0
    samples_lost: int = 0
    ending: str = ""
    # All threads, from the first sample to the last commit.
    cpu_s: float = 0.0
    peak_memory_mb: float | None = None

    def __add__(self, later: "RunSummary") -> "RunSummary":
        additive = ("particles", "unknown", "samples_read", "samples_lost", "cpu_s")
        return replace(later, **{name: getattr(self, name) + getattr(later, name) for name in additive})


class AcquisitionRun:
    """One run. Making it changes nothing in the folder, so a refusal leaves the records as they were.

    `on_poll` is called every `POLL_S`, or less often in empty water, with the seconds read meanwhile.
    """

    def __init__(
        self,
        folder: Path,
        settings: NodeSettings,
        source: Source,
        on_poll: Callable[[float], None] | None = None,
    ) -> None:
        self._folder, self._settings, self._source, self._on_poll = folder, settings, source, on_poll
        # A file waits, so all of it is classified.
        self._thinning = Thinning(settings.model.cpu_share) if source.live else None
        self._pipeline = Pipeline(source, self._add_particles, self._thinning)
        self._front_end = self._pipeline.front_end
        self._commit = Commit()
        self._commit_bytes = self._particles = self._unknown = self._frames_polled = 0
        self._writer: Writer | None = None
        self._ending = SOURCE_ENDED
        self._is_anchored = False
        self._vigil = QualityMonitor(folder, source, settings, self._warn, self._add_alert)
        self._reporter = IntervalBuilder(
            *(self._front_end, source, settings.intervals.length_s),
            *(self._vigil.outages, self._vigil.judge, self._add_interval),
        )
        self._waveforms = WaveformSampler(self._front_end, settings.storage, self._add_waveform)
        self._installed = ModelSupervisor(folder, source, settings, self._announce)
        # Nobody watches a buoy start, and counts without labels are worth more than nothing.
        self._follow_installed_model(must_load=not source.live)

    def stop(self, ending: str = "stopped") -> None:
        """Finish what was acquired, commit it and return. Safe in a signal handler."""
        self._ending = ending
        self._source.stop()

    def run(self, seconds: float | None = None, start_utc: datetime | None = None) -> RunSummary:
        """A run on its own. `start_utc` is when a file's first sample was taken."""
        if start_utc:
            self._commit.anchors.append(stated_anchor(start_utc))
            self._is_anchored = True
        with closing(Writer(self._folder)) as writer:
            return self.record(writer, None if seconds is None else (seconds, TIME_UP))

    def record(self, writer: Writer, limit: tuple[float, str] | None, dark: str | None = None) -> RunSummary:
        """`limit` is so many seconds of signal, and what to call an end by them. `dark` is JSON."""
        self._writer = writer
        self._commit.run = run = RunEntry.of(self._source, self._settings, dark)
        try:
            self._waveforms.recall(writer.memory())
            self._vigil.recall(writer.memory())
        except (TypeError, ValueError, AttributeError):
            self._warn("what the last run left is damaged, so the clean state and the alerts are learnt anew")
        self._vigil.use(self._commit.model.model_id if self._commit.model else None)
        started = time.process_time()
        try:
            self._consume(limit)
            if not self._front_end.position and self._ending == SOURCE_ENDED:
                raise PolarpulseError(f"{self._source.name}: ended before its first sample; check its writer")
        except BaseException as error:
            self._ending = f"failed: {error}"
            raise
        finally:
            self._finish(writer)
        model, front_end = self._commit.model, self._front_end
        return RunSummary(
            run.id,
            model.model_id if model else None,
            self._particles,
            self._unknown,
            front_end.frames_read,
            front_end.frames_lost,
            self._ending,
            time.process_time() - started,
            peak_memory_mb(),
        )

    def _consume(self, limit: tuple[float, str] | None) -> None:
        # A pulse may just miss one tick and then wait for the source, so each gets half the bound.
        # Nobody waits for a file's labels, so its batches are left to fill.
        tick_s = self._settings.model.max_latency_s / 2 if self._source.live else POLL_S
        commit_interval_s = self._settings.storage.commit_interval_s
        if live := self._source if isinstance(self._source, LiveSource) else None:
            live.wait_by(lambda: tick_s if self._front_end.waiting else POLL_S)
        items = self._source.items(tick_s)
        if limit is not None:
            items = self._limited(items, *limit)
        if not (self._source.live or self._is_anchored):
            self._anchor(0, time.monotonic_ns())
        push, clock = self._front_end.push_block, time.monotonic
        next_tick = next_poll = clock() + tick_s
        next_commit = next_tick + commit_interval_s
        room, particles_seen, quiet_from = 0, 0, next_tick + _QUIET_AFTER_S
        for item in items:
            if type(item) is np.ndarray and (room := room - len(item)) >= 0:
                push(item)
            else:
                self._take_note_of(item)
                room = self._reporter.push(item)
            if (now := clock()) < next_tick:
                continue
            next_tick = now + tick_s
            self._front_end.flush()
            if self._particles > particles_seen:
                particles_seen, quiet_from = self._particles, now + _QUIET_AFTER_S
            slowness = _QUIET_SLOWNESS if now >= quiet_from else 1
            if now >= next_poll:
                next_poll = now + slowness * POLL_S
                self._follow_installed_model(must_load=False)
                self._report_progress()
            if now >= next_commit:
                next_commit = now + commit_interval_s
                self._submit()
            if live and slowness > 1:
                live.rest(min(slowness * tick_s, POLL_S))

    def _limited(self, items: Iterator[Item | None], seconds: float, ending: str) -> Iterator[Item | None]:
        if (yield from first_frames(items, round(seconds * self._source.instrument.sample_rate_hz))):
            self._ending = ending

    def _report_progress(self) -> None:
        frames, self._frames_polled = (
            self._front_end.frames_read - self._frames_polled,
            self._front_end.frames_read,
        )
        if self._on_poll:
            self._on_poll(frames / self._source.instrument.sample_rate_hz)

    def _finish(self, writer: Writer) -> None:
        self._reporter.finish()
        # A source that failed before its first sample leaves no trace; a device's fault is worth one.
        if self._front_end.position or self._commit.events or not self._ending.startswith("failed"):
            self._commit.ending = self._ending
            self._submit()
        writer.flush()

    def _take_note_of(self, item: Item | None) -> None:
        if isinstance(item, Gap):
            self._commit.gaps.append((self._front_end.position, item.frames))
        elif isinstance(item, Anchor):
            self._anchor(item.frame, item.monotonic_ns)
        elif isinstance(item, Notice):
            self._announce(item.kind, item.message)

    def _anchor(self, frame: int, monotonic_ns: int) -> None:
        self._commit.anchors.append(anchor_at(frame, monotonic_ns, live=self._source.live))
        self._is_anchored = True

    def _announce(self, kind: str, message: str) -> None:
        note(message)
        self._commit.events.append(Event(kind, message, self._front_end.position))

    def _warn(self, message: str) -> None:
        self._announce("warning", message)

    def _add_alert(self, change: AlertChange) -> None:
        self._announce("alert" if change.raised else "alert cleared", change.message)
        self._commit.alerts.append(change)
        if change.raised:
            self._waveforms.reserve_next()

    def _add_interval(self, interval: IntervalRow) -> None:
        self._commit.intervals[interval.number] = interval
        self._count_bytes(len(interval.statistics))

    def _add_particles(self, particles: Particles) -> None:
        # First, because a waveform may fill the commit, which must not part particles from their interval.
        self._waveforms.keep_unknown(particles)
        self._commit.batches.append(particles)
        self._reporter.add(particles, self._thinning.one_in if self._thinning else 1)
        self._particles += len(particles)
        self._unknown += int(np.count_nonzero(particles.label == UNKNOWN))
        self._count_bytes(particles.nbytes)

    def _add_waveform(self, waveform: Waveform) -> None:
        self._commit.waveforms.append(waveform)
        self._count_bytes(waveform.counts.nbytes)

    def _count_bytes(self, added: int) -> None:
        self._commit_bytes += added
        if self._commit_bytes >= COMMIT_BYTES:
            self._submit()

    def _submit(self) -> None:
        if self._writer is None:
            return
        commit, front_end = self._commit, self._front_end
        commit.counters = Counters(front_end.frames_read, front_end.frames_lost, front_end.frames_blind)
        if open_interval := self._reporter.open_row():
            commit.intervals[open_interval.number] = open_interval
        if commit.intervals and not self._is_anchored:
            # A source's first anchor can trail its first samples, and no interval may be without a time.
            self._anchor(front_end.position, time.monotonic_ns())
        commit.memory = self._vigil.take_news() | self._waveforms.take_news()
        commit.health = self._source.health() | {
            "trigger_noise": front_end.noise,
            "model_in_use": commit.model and commit.model.model_id,
        }
        self._commit, self._commit_bytes = Commit(commit.run, commit.model), 0
        self._writer.submit(commit)

    def _follow_installed_model(self, must_load: bool) -> None:
        changed, classifier = self._installed.poll(must_load, self._pipeline)
        if not changed:
            return
        # Flushes first, so the block and the interval that end here hold all the old model's particles.
        self._pipeline.use(classifier)
        model = classifier.bundle if classifier else None
        self._reporter.use(model)
        self._vigil.use(model.model_id if model else None)
        self._submit()
        self._commit.model = model
        self._waveforms.restart(labelling=model is not None)
