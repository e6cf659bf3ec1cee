"""The real daemon on a thread of its own, in lockstep with a test that supplies its samples and its time."""

import queue
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from edge.acquire import pipe
from edge.contracts.particles import UNLABELLED
from edge.contracts.settings import read_node_instrument, read_settings
from edge.pulses.classifier import Classifier
from edge.records.writer import Writer
from edge.runtime.daemon import NodeDaemon
from edge.runtime.run import AcquisitionRun
from edge.updates.configuration import ConfigurationChange
from edge.updates.install import apply_update
from tests.support.signals import seawater_counts
from tests.support.simulated_water import Replay

# One second, with 50 pulses.
SECOND = seawater_counts(50)
# Enough for a poll and a commit to fall due after every item.
_STEP_S = 1000.0
_TIMEOUT_S = 30.0


class SteppedSource(Replay):
    """Asks `next_item` for each item, so the daemon has dealt with one by the time that it asks again."""

    def __init__(self, instrument, next_item):
        super().__init__(instrument, (), live=True)
        self._next_item, self._is_stopped = next_item, False

    def items(self, wait_s):
        while not self._is_stopped:
            if isinstance(item := self._next_item(), Exception):
                raise item
            yield item

    def stop(self):
        self._is_stopped = True

    def close(self):
        pass


class LiveNode:
    """`edge run --source -`. Each method returns once the daemon is waiting for samples, or has ended."""

    def __init__(self, folder):
        self.folder, self.error, self.runs = folder, None, 0
        self._commits, self._skipped_s = [], 0.0
        self._items, self._idle = queue.SimpleQueue(), queue.SimpleQueue()
        self._cleanup = ExitStack()
        patch = self._cleanup.enter_context(pytest.MonkeyPatch.context())
        monotonic, submit = time.monotonic, Writer.submit

        def record(writer, commit):
            self._commits.append(commit)
            submit(writer, commit)
            # Probation reads the records, so the writer's thread keeps in step too.
            writer.flush()

        patch.setattr(time, "monotonic", lambda: monotonic() + self._skipped_s)
        patch.setattr(Writer, "submit", record)
        patch.setattr(sys, "stdin", SimpleNamespace(fileno=lambda: 0))
        patch.setattr(pipe, "PipeSource", self._open)
        patch.delenv("NOTIFY_SOCKET", raising=False)
        self._daemon = NodeDaemon(folder, "-")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self.is_running = self._idle.get(timeout=_TIMEOUT_S)
        self.poll()

    def sample(self, seconds, block=SECOND):
        for _ in range(seconds):
            self._send(block)
        return self

    def poll(self):
        """Time passes, and no sample comes."""
        return self._send(None)

    def fail(self, error):
        """The source raises this."""
        return self._send(error)

    def stop(self):
        self._daemon.stop()
        assert not self.poll().is_running
        self._thread.join(_TIMEOUT_S)
        self._cleanup.close()
        return self

    def crash(self, in_network=False):
        """Stop, and leave the probation files as they were before: between two batches, or during one."""

        def files():
            return {path: path.read_bytes() for path in self.folder.glob("updates/*.trial")}

        left, decide = files(), Classifier.decide
        if in_network:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(Classifier, "decide", lambda *given: left.update(files()) or decide(*given))
                self.sample(1)
        self.stop()
        for path, content in left.items():
            path.write_bytes(content)
        return self

    @property
    def model_id(self):
        model = next(commit for commit in reversed(self._commits) if commit.run).model
        return model and model.model_id

    @property
    def kinds(self):
        """Of the recorded events that concern an update."""
        events = (event for commit in self._commits for event in commit.events)
        about = ("model", "settings")
        return [each.kind for each in events if each.kind.startswith(about) or each.message.startswith(about)]

    @property
    def is_labelled(self):
        labels = [batch.label for commit in self._commits for batch in commit.batches]
        return np.concatenate(labels) != UNLABELLED

    def _send(self, item):
        if self.is_running:
            self._items.put(item)
            self.is_running = self._idle.get(timeout=_TIMEOUT_S)
        return self

    def _open(self, _descriptor, instrument, *_):
        self.runs += 1
        self.settings = read_settings(self.folder)
        return SteppedSource(instrument, self._next_item)

    def _next_item(self):
        self._idle.put(True)
        item = self._items.get()
        self._skipped_s += _STEP_S
        return item

    def _run(self):
        try:
            self._daemon.run()
        except Exception as error:
            self.error = error
        finally:
            self._idle.put(False)


def replay(folder, seconds=1):
    """The summary of a run over a file."""
    source = Replay(read_node_instrument(folder), [SECOND] * seconds)
    return AcquisitionRun(folder, read_settings(folder), source).run()


def configure(node, values=(), **change):
    return apply_update(node, "configuration", ConfigurationChange(values=dict(values), **change).pack())
