"""A live node's process: one run after another, as the schedule and new settings ask, until it is stopped."""

import gc
import json
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.contracts.files import require_lasting
from edge.contracts.settings import NodeSettings
from edge.records.commit import Commit, Event
from edge.records.writer import Writer
from edge.runtime.cycle import lit
from edge.runtime.restart_reason import FAILED, STARTED, STOPPED, start_event
from edge.runtime.run import POLL_S, SOURCE_ENDED, TIME_UP, AcquisitionRun, RunSummary
from edge.runtime.schedule import next_slot
from edge.runtime.sources import open_source
from edge.runtime.watchdog import Watchdog
from edge.updates.settings_supervisor import SettingsSupervisor
from edge.wet_end.switch_off import IN_USE_FILE, switch_off

_STOPPED, _RECONFIGURED = "stopped", "settings changed"


class _Interrupted(BaseException):
    """Ends a wait, with the reason."""


class NodeDaemon:
    """`source` is "-" for standard input, or None for the ADC."""

    def __init__(self, folder: Path, source: str | None) -> None:
        self._folder, self._source = folder, source
        self._installed = SettingsSupervisor(folder, self._announce)
        self._watchdog = Watchdog()
        self._node: AcquisitionRun | None = None
        self._is_stopping = self._is_under_way = False
        self._may_join = True
        self._signal_s = 0.0
        self._summary = RunSummary()
        # They wait for a run, so that a source that is refused outright leaves the records as they were.
        self._events: list[Event] = []

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._is_stopping = True
        if self._node:
            self._node.stop(_STOPPED)

    def run(self, seconds: float | None = None) -> RunSummary:
        """`seconds` of signal, over all runs."""
        self._switch_off_what_was_left()
        try:
            require_lasting(self._folder)
        except PolarpulseError as error:
            # Its links can still send what it counts.
            self._announce("warning", str(error))
        settings = self._installed.load()
        with closing(Writer(self._folder)) as self._writer:
            self._events.insert(
                0, self._writer.read(start_event, Event(STARTED, "with the disk out of reach"))
            )
            self._watchdog.ready()
            if self._source is None and settings.adc:
                self._get_under_way()
            try:
                ending = self._runs(settings, seconds)
            except Exception as error:
                cause = str(error) if isinstance(error, PolarpulseError) else repr(error)
                self._log(Event(FAILED, cause))
                raise
            self._installed.close()
            self._log(Event(STOPPED, "it was told to stop" if ending == _STOPPED else f"its {ending}"))
        return replace(self._summary, ending=ending)

    def _switch_off_what_was_left(self) -> None:
        """If no `edge off` followed a kill, the laser would otherwise burn until the next cycle."""
        if (self._folder / IN_USE_FILE).exists():
            lines, problems = switch_off(self._folder)
            outcome = ". ".join(dict.fromkeys(problems)) or f"switched off {', '.join(lines)}"
            self._announce("wet end", f"the wet end was left in use; {outcome}")

    def _runs(self, settings: NodeSettings, seconds: float | None) -> str:
        # What exists by now is here to stay, and need not be swept after every run.
        gc.freeze()
        while True:
            try:
                ending = self._cycle(settings, seconds and seconds - self._signal_s)
            except _Interrupted as reason:
                ending = str(reason)
            except Exception as error:
                if not self._installed.failed(error):
                    raise
                ending = _RECONFIGURED
            if self._is_stopping or ending == SOURCE_ENDED:
                return _STOPPED if self._is_stopping else ending
            if ending == TIME_UP:
                return ending
            # A run's parts refer to each other and hold megabytes, which the collector does not go by.
            gc.collect()
            settings = self._installed.load()

    def _cycle(self, settings: NodeSettings, left_s: float | None) -> str:
        def wait(duration_s: float) -> None:
            self._wait(settings, duration_s)

        limit = None if left_s is None else (left_s, TIME_UP)
        if settings.schedule:
            lead_s = settings.wet_end.lead_s if settings.wet_end else 0
            slot = next_slot(settings.schedule, lead_s, time.time(), self._may_join)
            if self._may_join and slot.rest_s:
                note(f"resting for {slot.rest_s:.0f} s, until the schedule's next cycle")
            wait(slot.rest_s)
            if limit is None or slot.sample_s < limit[0]:
                limit = (slot.sample_s, "cycle ended")
        with lit(self._folder, settings, self._source, wait) as (source, dark):
            self._node = AcquisitionRun(self._folder, settings, source, self._poll)
            if self._is_stopping:
                raise _Interrupted(_STOPPED)
            try:
                summary = self._node.record(self._writer, limit, dark and json.dumps(dark._asdict()))
            finally:
                self._node = None
        self._summary += summary
        self._signal_s += (summary.samples_read + summary.samples_lost) / source.instrument.sample_rate_hz
        self._may_join = summary.ending == _RECONFIGURED
        if summary.run:
            self._get_under_way()
        return summary.ending

    def _poll(self, signal_s: float) -> None:
        """Called by the run, with the seconds of samples that were read since it last did."""
        if signal_s:
            self._watchdog.feed()
            self._get_under_way()
        if self._installed.poll(signal_s) and self._node:
            self._node.stop(_RECONFIGURED)

    def _wait(self, settings: NodeSettings, duration_s: float) -> None:
        until = time.monotonic() + duration_s
        with closing(self._ticks(settings, until)) as ticks:
            while True:
                self._watchdog.feed()
                if self._is_stopping:
                    raise _Interrupted(_STOPPED)
                if self._installed.poll(0.0):
                    raise _Interrupted(_RECONFIGURED)
                if time.monotonic() >= until:
                    return
                next(ticks)

    def _ticks(self, settings: NodeSettings, until: float) -> Generator[None, None, None]:
        """Let time pass. A pipe is drained meanwhile, or its writer would stall and its samples go stale."""
        if self._source is None:
            while True:
                time.sleep(max(min(POLL_S, until - time.monotonic()), 0))
                yield
        with closing(open_source(self._folder, settings, self._source)) as pipe:
            due = 0.0
            for _ in pipe.items(POLL_S):
                if (now := time.monotonic()) >= min(due, until):
                    due = now + POLL_S
                    yield
        raise _Interrupted(SOURCE_ENDED)

    def _announce(self, kind: str, message: str) -> None:
        note(message)
        self._log(Event(kind, message))

    def _get_under_way(self) -> None:
        self._is_under_way = True
        if self._events:
            events, self._events = self._events, []
            self._writer.submit(Commit(events=events))

    def _log(self, event: Event) -> None:
        self._events.append(event)
        if self._is_under_way:
            self._get_under_way()
