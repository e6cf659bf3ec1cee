"""A node's whole process on a clock that runs as fast as the processor, with an ADC that keeps that time."""

import time

from edge.acquire.source import Anchor
from edge.runtime.daemon import NodeDaemon
from tests.support.simulated_water import Replay, seawater

NEW_YEAR_S = 1_798_761_600


class FastClock:
    """`utc_s` is the truth, and the wall clock reads `error_s` ahead of it."""

    def __init__(self, monkeypatch):
        self.uptime_s, self.error_s, self.synchronised, self.boot = 100.0, 0.0, True, "first boot"
        self._booted_s = NEW_YEAR_S - self.uptime_s
        for name, reading in {"monotonic": lambda: self.uptime_s, "time": self._wall_s}.items():
            monkeypatch.setattr(time, name, reading)
            monkeypatch.setattr(time, f"{name}_ns", lambda reading=reading: round(reading() * 1e6) * 1000)
        monkeypatch.setattr(time, "sleep", self.advance)
        monkeypatch.setattr("edge.records.clock.is_disciplined", lambda: self.synchronised)
        for module in ("records.commit", "records.tables", "runtime.restart_reason"):
            monkeypatch.setattr(f"edge.{module}.boot_id", lambda: self.boot)
        monkeypatch.setattr("edge.runtime.daemon.POLL_S", 600)
        self._monkeypatch = monkeypatch

    @property
    def utc_s(self):
        return self._booted_s + self.uptime_s

    def _wall_s(self):
        return self.utc_s + self.error_s

    def advance(self, seconds):
        self.uptime_s += seconds

    def reboot(self):
        self._booted_s, self.uptime_s, self.boot = self.utc_s, 0.0, f"after {self.boot}"

    def serve(self, node, blocks, seconds=None, instrument=None):
        """Run the node's service. `blocks()` gives each run's samples."""
        adc = lambda *_: ClockedAdc(self, instrument or seawater(), blocks)  # noqa: E731
        self._monkeypatch.setattr("edge.runtime.cycle.open_source", adc)
        self.service = NodeDaemon(node, None)
        return self.service.run(seconds)


class ClockedAdc(Replay):
    def __init__(self, clock, instrument, blocks):
        super().__init__(instrument, (), live=True)
        self._clock, self._blocks, self._stopped = clock, blocks, False

    def items(self, wait_s):
        rate_hz, frames, next_anchor = self.instrument.sample_rate_hz, 0, 0
        for block in self._blocks():
            if self._stopped:
                return
            if block is None:
                self._clock.advance(1)
            else:
                if frames >= next_anchor:
                    next_anchor += 60 * rate_hz
                    yield Anchor(frames, time.monotonic_ns())
                frames += len(block)
                self._clock.advance(len(block) / rate_hz)
            yield block

    def stop(self):
        self._stopped = True

    def close(self):
        pass
