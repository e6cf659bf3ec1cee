"""What pipes, ADCs and DAQs share: a thread that fills the ring, and the items that come out of it."""

import signal
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cython_ext import ring
from edge.acquire.samples import delivered_type
from edge.acquire.signals import STOP_SIGNALS
from edge.acquire.source import Anchor, Bridged, Gap, Item, Notice
from edge.contracts.instrument import Instrument
from edge.contracts.sidecar import Origin

ANCHOR_INTERVAL_S = 60.0
# A fault that comes and goes must not fill the records.
_NOTICE_INTERVAL_S = 60.0
_MAX_MARKS = 256


class LiveSource(ABC):
    """Acquisition starts when the first item is asked for, so a slow start-up overruns nothing."""

    live = True
    segmented = False
    frames: int | None = None

    def __init__(
        self,
        name: str,
        instrument: Instrument,
        origin: Origin,
        stored: np.dtype[Any],
        block_frames: int,
        ring_frames: int,
    ) -> None:
        self.name, self.instrument, self.origin = name, instrument, origin
        self._block = np.empty((block_frames, len(instrument.channels)), stored)
        self._ring = ring.Ring(ring_frames, self._block[0].nbytes)
        self._marks: deque[Notice | Anchor] = deque(maxlen=_MAX_MARKS)
        self._quiet_until: dict[str, float] = {}
        self._failure: Exception | None = None
        self._patience_s: Callable[[], float] | None = None
        self._thread = threading.Thread(target=self._run, name="acquire", daemon=True)

    @abstractmethod
    def _produce(self) -> None:
        """Fill the ring until it is stopped. An exception reaches the consumer after the last frame."""

    def _check_health(self) -> None:  # noqa: B027
        """Called before each item, in the consumer's thread, to notify of anything amiss."""

    def _notify(self, kind: str, message: str) -> None:
        now = time.monotonic()
        if now >= self._quiet_until.get(kind, now):
            self._quiet_until[kind] = now + _NOTICE_INTERVAL_S
            self._marks.append(Notice(kind, f"{self.name}: {message}"))

    def _run(self) -> None:
        # Python handles signals in the main thread, which would sleep on if one landed here.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._produce()
        except Exception as error:
            self._failure = error
        finally:
            self._ring.finish()

    def wait_by(self, patience_s: Callable[[], float]) -> None:
        """Ask before each item how long to wait for it. Every needless wake-up costs battery."""
        self._patience_s = patience_s

    def rest(self, duration_s: float) -> None:
        """Let samples gather, unless some are waiting. It takes little of the ring's room."""
        if not self._ring.backlog:
            time.sleep(min(duration_s, self._ring.capacity / self.instrument.sample_rate_hz / 8))

    def items(self, wait_s: float) -> Iterator[Item | None]:
        if self._thread.ident is None:
            self._thread.start()
        block, take = self._block, self._ring.take
        target, dtype = block.reshape(-1).view(np.uint8), delivered_type(block.dtype)
        bridged = 0
        while True:
            kind, frames, time_ns = take(target, self._patience_s() if self._patience_s else wait_s)
            self._check_health()
            while self._marks:
                yield self._marks.popleft()
            if kind == ring.FRAMES:
                if bridged:
                    yield Bridged(min(bridged, frames))
                    bridged = max(0, bridged - frames)
                yield block[:frames].astype(dtype, copy=False)
            elif kind == ring.BRIDGED:
                bridged = frames
            elif kind == ring.GAP:
                yield Gap(frames)
            elif kind == ring.ANCHOR:
                yield Anchor(frames, time_ns)
            elif kind == ring.EMPTY:
                yield None
            elif self._failure:
                raise self._failure
            else:
                return

    def stop(self) -> None:
        self._ring.stop()

    def health(self) -> dict[str, Any]:
        return {"backlog_s": self._ring.backlog / self.instrument.sample_rate_hz}

    def close(self) -> None:
        self.stop()
        if self._thread.ident is not None:
            self._thread.join()
