"""An ADC on a simulated board, fed with tones, so that every sample can be checked against its own time."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tomli_w

from edge.acquire.chips import default_wiring
from edge.acquire.source import Anchor, Bridged, Gap, Notice
from hw_sim.devices.board import Board
from tests.edge.acquire.delivery import rig

TONE_V, OFFSET_V = 0.3, 0.6


def tones(time_s, channels):
    return OFFSET_V + TONE_V * np.sin(2 * np.pi * np.outer(time_s, 31 + 3 * np.arange(channels)))


class Tones:
    def __init__(self, instrument):
        self.instrument, self._frames = instrument, 0

    def light(self, frames):
        time_s = (self._frames + np.arange(frames)) / self.instrument.sample_rate_hz
        self._frames += frames
        return tones(time_s, len(self.instrument.channels)).astype(np.float32)

    def take_truth(self):
        return np.zeros(0, [("time_s", float)])


def make_node(folder, chip, *, instrument=None, rate_hz=None, gpio=None, **adc):
    """Write a node with the default wiring and rate, except as given. A value of None removes its key."""
    instrument = instrument or rig()
    settings, default_hz = default_wiring(chip, instrument)
    table = settings.model_dump(exclude_none=True) | adc
    table["gpio"] = {key: value for key, value in (table["gpio"] | (gpio or {})).items() if value is not None}
    described = instrument.model_dump(exclude_none=True) | {"sample_rate_hz": rate_hz or default_hz}
    (folder / "node.toml").write_text(tomli_w.dumps({"adc": table}))
    (folder / "instrument.toml").write_text(tomli_w.dumps(described))
    return folder


def acquire(
    node, *, seconds=0.3, then=(), channels=4, setup="", environment=None, wired_as=None, **board_options
):
    """Acquire for so long in virtual time. The faults in `then` count from the start of acquisition."""
    script = Path(__file__).with_name("capture.py")
    board_options.setdefault("virtual_time", True)
    with Board(wired_as or node, light=Tones(rig(channels)), **board_options) as board:
        command = [sys.executable, script, node, str(seconds), setup]
        env = board.environment | (environment or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # lgpio makes a FIFO in the working directory.
        with subprocess.Popen(command, env=env, cwd=node, **pipes) as child:
            child.stdout.readline()
            for fault in then:
                board.inject(fault)
        assert child.returncode == 0
        return Capture(counters=board.counters(), **pickle.loads((node / "capture.pickle").read_bytes()))


class Capture(SimpleNamespace):
    def of(self, kind):
        return [item for item in self.items if isinstance(item, kind)]

    def notices(self, kind):
        return " ".join(notice.message for notice in self.of(Notice) if notice.kind == kind)

    @property
    def read(self):
        return sum(map(len, self.of(np.ndarray)))

    @property
    def lost(self):
        return sum(gap.frames for gap in self.of(Gap))

    @property
    def bridged(self):
        return sum(mark.frames for mark in self.of(Bridged))

    def time_ns(self, frame):
        anchor = self.of(Anchor)[0]
        return anchor.monotonic_ns + (frame - anchor.frame) * 1e9 / self.instrument.sample_rate_hz

    def frame_numbers(self):
        numbers, next_frame = [], 0
        for item in self.items:
            if isinstance(item, np.ndarray):
                numbers.append(next_frame + np.arange(len(item)))
                next_frame += len(item)
            elif isinstance(item, Gap):
                next_frame += item.frames
        return np.concatenate(numbers)

    def errors_v(self):
        """How far each sample is from the light at the time that the source claims for it."""
        volts = np.concatenate(self.of(np.ndarray)) * self.instrument.units_per_count
        time_s = (self.time_ns(self.frame_numbers()) - self.counters["epoch_ns"]) / 1e9
        return np.abs(volts - tones(time_s, volts.shape[1]))

    def assert_unbroken(self):
        """Only the moment between the last read and the stop may be lost."""
        assert (self.frame_numbers()[-1], self.bridged) == (self.read - 1, 0)
        assert self.lost <= 1

    def assert_refused(self, cause):
        assert re.search(cause, self.error or ""), self.error
        assert not self.items

    def assert_accounted(self):
        """Read plus lost is what the clock says was produced."""
        assert self.read + self.lost == self.health["frames_produced"]
        assert (self.lost, self.bridged) == (self.health["frames_lost"], self.health["frames_bridged"])
        end_ns, slack_ns = self.time_ns(self.read + self.lost), 2e9 / self.instrument.sample_rate_hz
        assert end_ns <= self.ended_ns + slack_ns
        assert self.error or end_ns >= self.stopped_ns - slack_ns


def assert_true_to_the_light(capture, stale_frames=0):
    """Typically within 0.3 ms or a sample of the tones, for a chip's filter or multiplexer; never far off."""
    assert capture.read, capture.error
    capture.assert_accounted()
    errors_v = capture.errors_v()[: capture.read - stale_frames]
    coarseness = max(1, 4000 / capture.instrument.sample_rate_hz)
    assert np.median(errors_v) < 0.015 * coarseness
    assert errors_v.max() < min(0.07 * coarseness, 0.2)
