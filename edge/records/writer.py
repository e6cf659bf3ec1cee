"""Commits what the node has found, on a thread of its own so that a slow card never holds up the trigger.

A live node goes on counting whatever happens to the disk. What cannot be written waits in memory, without its
particles' rows.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from edge.console import note
from edge.contracts.errors import PolarpulseError
from edge.records.commit import ALERTS_KEY, AlertChange, Commit, Event, RunEntry
from edge.records.database import NodeDatabase
from edge.records.retention import StorageLimits
from edge.records.schema import DamagedRecords, UnreachableRecords, log_bytes

QUEUED_COMMITS = 2
# Space that is set free when the disk turns out to be full, since even dropping rows needs some.
RESERVE_FILE, RESERVE_BYTES = "ballast", 8 << 20
# Two weeks of one-minute intervals, or two months of half-hourly cycles, in some 30 MB.
HELD_INTERVALS_PER_COMMIT, HELD_COMMITS = 6, 3000
# While another program's query keeps the log from being reused, intervals are written this seldom.
PINNED_COMMIT_INTERVAL_S = 900.0
# The sample may fill the day's budget this far, so that in crowded water the particles' rows give way to it.
_SAMPLE_OVERDRAFT = 1.25
_DAY_S = 86_400

T = TypeVar("T")


class Writer:
    """Serves any number of runs, one after another. It leaves the folder alone until it is used."""

    def __init__(self, node: Path) -> None:
        self._database, self._reserve = NodeDatabase(node), node / RESERVE_FILE
        self._state: dict[str, Any] | None = None
        self._held: deque[Commit] = deque(maxlen=HELD_COMMITS)
        self._events: list[Event] = []
        # A new database has begun, and no commit of a run has been fitted to it yet.
        self._database_is_new = False
        # What keeps the node from writing, and when each kind of trouble was last announced.
        self._write_error: str | None = None
        self._announced: dict[str, float] = {}
        self._budget_used, self._budget_at, self._written_at = 0.0, time.monotonic(), time.monotonic()
        self._queue: queue.Queue[Commit | None] = queue.Queue(QUEUED_COMMITS)
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="writer")
        self._thread.start()

    def read(self, query: Callable[[NodeDatabase], T], otherwise: T) -> T:
        """Look at the records, between runs. A disk that cannot be reached gives `otherwise`."""
        self.flush()
        try:
            return self._with_recovery(lambda: query(self._database), is_writing=False)
        except (UnreachableRecords, OSError):
            return otherwise

    def load_state(self) -> dict[str, Any]:
        """As the last run left it."""
        if self._state is None:
            self._state = self.read(NodeDatabase.load_state, None)
        return self._state or {}

    def submit(self, commit: Commit) -> None:
        """Waits while the queue is full, and raises whatever stopped an earlier commit."""
        if self._failure:
            raise self._failure
        if self._state is None:
            # What could not be read must not be overwritten by a run that began without it.
            commit.state = {}
        else:
            self._state = self._state | commit.state
        self._queue.put(commit)

    def flush(self) -> None:
        self._queue.join()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        if self._held and not self._failure:
            self._write_held()
        self._database.close()
        if self._failure:
            raise self._failure
        if intervals := sum(len(commit.intervals) for commit in self._held):
            raise PolarpulseError(f"{self._write_error}; the last {intervals} intervals could not be stored")

    def _work(self) -> None:
        # After a failure the queue is still drained, or `submit` could wait for ever.
        while (commit := self._queue.get()) is not None:
            try:
                if self._failure is None:
                    self._process(commit)
            except BaseException as error:
                self._failure = error
            self._queue.task_done()

    def _process(self, commit: Commit) -> None:
        run = commit.run
        if run and not run.live:
            self._write(commit)
            return
        if run and not self._fit_to_budget(commit, run):
            self._announce(
                "write limit", "particles_mb_per_day is reached: only some particles' rows are stored"
            )
        if run and self._is_log_pinned(run):
            self._hold(commit)
            self._announce("log pinned", "another program keeps a query open: only intervals are stored")
            if time.monotonic() - self._written_at >= PINNED_COMMIT_INTERVAL_S:
                self._write_held()
        elif not (self._write_held() and self._try_write(commit)):
            self._hold(commit)
            self._announce("disk", f"{self._write_error}; counting goes on, and intervals wait in memory")
        elif run and not self._reserve.exists():
            self._allocate_reserve(run)

    def _write_held(self) -> bool:
        while self._held and self._try_write(self._held[0]):
            self._held.popleft()
        return not self._held

    def _try_write(self, commit: Commit) -> bool:
        try:
            self._write(commit)
        except (UnreachableRecords, OSError) as error:
            self._write_error = str(error)
            return False
        self._written_at = time.monotonic()
        return True

    def _write(self, commit: Commit) -> None:
        def attempt() -> None:
            if self._database_is_new and commit.run:
                self._continue_in_new_database(commit, commit.run)
            commit.events, self._events = [*self._events, *commit.events], []
            self._database.write(commit)

        self._with_recovery(attempt, is_writing=True)

    def _with_recovery(self, attempt: Callable[[], T], is_writing: bool) -> T:
        try:
            return attempt()
        except DamagedRecords as error:
            aside = self._database.set_aside()
            self._announce(
                "damage", f"{error}; it is kept in {aside}, and a new database begins", always=True
            )
            # The commit may hold only events, in the middle of a run.
            self._database_is_new |= is_writing
        except (UnreachableRecords, OSError):
            if not self._reserve.exists():
                raise
            self._reserve.unlink()
            self._announce("disk", "the disk is full or failing: the oldest records give way to new ones")
            with suppress(UnreachableRecords):
                self._database.checkpoint()
        return attempt()

    def _continue_in_new_database(self, commit: Commit, run: RunEntry) -> None:
        """Give the commit what a new database needs in order to make sense of the rest of the run."""
        run.id, self._database_is_new = None, False
        if run.last_anchor:
            commit.anchors.insert(0, run.last_anchor)
        commit.state = dict(self._state or {})
        commit.alerts[:0] = [
            AlertChange(run.committed.read + run.committed.lost, name, True, f"{name}: alert stands raised")
            for name, state in commit.state.get(ALERTS_KEY, {}).items()
            if state["raised"]
        ]

    def _hold(self, commit: Commit) -> None:
        commit.shed_waveforms()
        commit.shed_particles()
        commit.sample = []
        last = self._held[-1] if self._held else None
        if last and last.run is commit.run and len(last.intervals) <= HELD_INTERVALS_PER_COMMIT:
            last.absorb(commit)
        else:
            self._held.append(commit)

    def _fit_to_budget(self, commit: Commit, run: RunEntry) -> bool:
        """A leaky bucket spares the card: a day's worth of bytes may go at once, and drains evenly.

        Returns whether the commit is still whole.
        """
        allowed, now = run.storage.particles_mb_per_day * 1e6, time.monotonic()
        self._budget_used = max(self._budget_used - allowed * (now - self._budget_at) / _DAY_S, 0)
        self._budget_at = now
        if not (is_whole := self._budget_used < allowed):
            commit.shed_waveforms()
            commit.shed_particles()
        if self._budget_used < _SAMPLE_OVERDRAFT * allowed:
            self._budget_used += commit.particle_bytes + commit.waveform_bytes + commit.sample_bytes
        else:
            commit.shed_sample()
        return is_whole

    def _is_log_pinned(self, run: RunEntry) -> bool:
        path = self._database.path
        with suppress(PolarpulseError, OSError):
            # The rest of its share is for the commits that follow.
            if log_bytes(path) > (limit := 0.7 * StorageLimits.of(path, run.storage).log):
                self._database.checkpoint()
                return log_bytes(path) > limit
        return False

    def _allocate_reserve(self, run: RunEntry) -> None:
        path = self._database.path
        if StorageLimits.of(path, run.storage).by_disk > path.stat().st_size + RESERVE_BYTES:
            with suppress(OSError, AttributeError), self._reserve.open("wb") as reserve:
                os.posix_fallocate(reserve.fileno(), 0, RESERVE_BYTES)

    def _announce(self, kind: str, message: str, always: bool = False) -> None:
        """Trouble that lasts is announced once a day."""
        now = time.monotonic()
        if always or now >= self._announced.get(message, now - _DAY_S) + _DAY_S:
            self._announced[message] = now
            note(message)
            self._events.append(Event(kind, message))
