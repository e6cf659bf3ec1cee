"""The wet end's parts on lines that are plain objects."""

import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edge.bench.checks import check_dark
from edge.contracts.calibration import Arm, Calibration
from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from edge.contracts.optics import stokes_vector
from edge.contracts.settings import read_settings
from edge.contracts.wet_end import WavePlate, WetEndSettings
from edge.contracts.wiring import GpioSettings
from edge.runtime import cycle
from edge.runtime.daemon import NodeDaemon
from edge.runtime.status import node_status
from edge.wet_end import lines as wet_end
from edge.wet_end import switch_off as wet_end_off
from edge.wet_end.wave_plates import Motor, plate_angles_deg
from tests.support.clocks import FastClock

PLATE = {"step": 5, "home": 6, "steps_per_turn": 720, "home_deg": 30}


def retarder(angle_deg, waves):
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    turn = np.array([[cos, sin], [-sin, cos]])
    return turn.T @ np.diag([1, np.exp(-2j * np.pi * waves)]) @ turn


@pytest.mark.parametrize("polariser_deg", [0, 90, -17])
@pytest.mark.parametrize("incident", [0, 45, 120.5, "lcp", "rcp"])
def test_jones_calculus_agrees_with_the_angles(incident, polariser_deg):
    angles, start = plate_angles_deg(incident, polariser_deg), np.radians(polariser_deg)
    plates = retarder(angles["quarter_wave"], 0.25) @ retarder(angles["half_wave"], 0.5)
    field = x, y = plates @ [np.cos(start), np.sin(start)]
    # The seawater instrument's right-circular analyser: a fast axis at 45 degrees, then a polariser at 90.
    right = abs((retarder(45, 0.25) @ field)[1]) ** 2
    stokes = (1, abs(x) ** 2 - abs(y) ** 2, 2 * (x * y.conjugate()).real, 2 * right - 1)
    assert stokes == pytest.approx(stokes_vector(incident), abs=1e-9)


@pytest.mark.parametrize("incident", [None, "none"])
def test_plates_cannot_make_unpolarised_light(incident):
    with pytest.raises(PolarpulseError, match=r"give optics\.incident"):
        plate_angles_deg(incident, 0)


class Mount:
    """Its sensor is low for 20 steps from home, and chatters as it rises."""

    def __init__(self, position, steps_per_turn=720):
        self.position, self.steps_per_turn = position, steps_per_turn

    def write(self, high):
        self.position = (self.position + high) % self.steps_per_turn

    def read(self):
        return self.position >= 20 and self.position != 21

    def turn_to(self, angle_deg):
        Motor("half_wave", WavePlate(**PLATE), self, self, lambda _seconds: None).turn_to(angle_deg)


@pytest.mark.parametrize("start", [0, 1, 20, 21, 400, 719])
def test_a_motor_ends_at_the_same_step_wherever_it_starts(start):
    mount = Mount(start)
    mount.turn_to(10)
    assert mount.position == 320


def test_a_turn_of_the_wrong_length_is_refused():
    with pytest.raises(PolarpulseError, match="a turn took 730 steps, not 720"):
        Mount(5, 730).turn_to(10)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "no line is wired"),
        ({"laser": 5, "pumps": [4, 5]}, r"line 5 is both laser and pumps\.1"),
        ({"half_wave": PLATE}, "give both"),
        ({"lazer": 5}, "did you mean 'laser'"),
    ],
)
def test_impossible_wiring_is_refused(table, message):
    with pytest.raises(PolarpulseError, match=message):
        validate(WetEndSettings, table, "node.toml")


def test_a_line_of_the_adc_is_not_switched():
    with pytest.raises(PolarpulseError, match=r"wet_end\.laser: line 17 is also in adc\.gpio"):
        wet_end.WetEnd(WetEndSettings(laser=17), GpioSettings(reset=17), ExitStack())


@pytest.fixture
def levels(monkeypatch):
    """By line, the level that it was last given."""
    written = {}

    def claim(_chip, wired, _table, _cleanup):
        written.update(dict(wired.values()))
        return {
            role: SimpleNamespace(write=lambda high, line=line: written.update({line: high}))
            for role, (line, _) in wired.items()
        }

    monkeypatch.setattr(wet_end, "claim_lines", claim)
    monkeypatch.setattr(wet_end_off, "claim_lines", claim)
    return written


@pytest.fixture
def piped(node, monkeypatch):
    """A node with a wet end, whose DAQ never runs dry."""
    (node / "node.toml").write_text("[wet_end]\nlaser = 1\npumps = [2]\nflush_s = 0\ndark_s = 0.001\n")
    with Path("/dev/zero").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        yield node


@pytest.fixture
def daq(piped, monkeypatch):
    """The writing end of the node's pipe, with nothing sent yet."""
    read, write = os.pipe()
    with os.fdopen(read) as stdin, os.fdopen(write, "wb", buffering=0) as writer:
        monkeypatch.setattr("sys.stdin", stdin)
        for name in ("cycle.START_PATIENCE_S", "cycle.SILENCE_S", "daemon.SILENCE_S"):
            monkeypatch.setattr(f"edge.runtime.{name}", 0)
        yield writer


def test_a_stop_during_the_warm_up_switches_off_also_when_nothing_can_be_written(piped, levels):
    def wait(_seconds):
        if levels.get(1):
            raise InterruptedError

    (piped / wet_end_off.IN_USE_FILE).mkdir()
    with pytest.raises(InterruptedError), cycle.wet_end_on(piped, read_settings(piped), "-", wait):
        pass
    assert levels == {1: False, 2: False}


def test_a_silent_source_switches_nothing_on(piped, daq, levels):
    with pytest.raises(PolarpulseError, match="gave no samples in 0 s"):
        NodeDaemon(piped, "-").run()
    assert levels == {}


@pytest.mark.parametrize("schedule", ["", "[schedule]\nsample_s = 1e-6\nevery_s = 86400\n"])
def test_a_daq_program_that_is_missing_is_logged_and_costs_no_pumping(
    piped, daq, levels, monkeypatch, schedule
):
    monkeypatch.setenv("NOTIFY_SOCKET", str(piped / "systemd"))
    monkeypatch.setattr(cycle, "START_PATIENCE_S", 300)
    with (piped / "node.toml").open("a") as settings:
        settings.write(schedule)
    daq.close()
    with pytest.raises(PolarpulseError, match="ended before its first sample"):
        NodeDaemon(piped, "-").run()
    assert levels == {}
    assert "ended before its first sample" in node_status(piped)["events"][0]["message"]


def test_a_pipe_that_stalls_during_the_flush_stops_the_pump_and_never_lights_the_laser(
    piped, daq, levels, monkeypatch
):
    (piped / "node.toml").write_text("[wet_end]\nlaser = 1\npumps = [2]\nflush_s = 3600\n")
    monkeypatch.setattr(cycle, "START_PATIENCE_S", 300)
    daq.write(bytes(8))
    service, seen = NodeDaemon(piped, "-"), []
    monkeypatch.setattr(
        "edge.runtime.daemon.note", lambda text: (seen.append((text, dict(levels))), service.stop())
    )
    service.run()
    assert seen == [("no samples for 0 s; laser and pumps are off until some come", {1: False, 2: False})]


def test_a_source_that_stalls_in_the_dark_never_lights_the_laser(piped, daq, levels, monkeypatch):
    monkeypatch.setattr(cycle, "START_PATIENCE_S", 300)
    daq.write(bytes(8))
    with (
        pytest.raises(PolarpulseError, match="gave no samples"),
        cycle.wet_end_on(piped, read_settings(piped), "-", lambda _seconds: None),
    ):
        pytest.fail("the laser is on")
    assert levels == {1: False, 2: False}


def test_laser_and_pump_are_off_while_a_source_is_silent_and_on_again_after(piped, levels, monkeypatch):
    clock, lit = FastClock(monkeypatch), []
    block = np.random.default_rng(0).normal(100, 4, (20_000, 4)).astype("<i2")

    def blocks():
        while True:
            is_silent = 130 <= clock.uptime_s < 160
            if is_silent:
                lit.append(levels[1] or levels[2])
            yield None if is_silent else block

    assert clock.serve(piped, blocks, seconds=22).run == 2
    assert (all(lit[:10]), any(lit[12:]), len(lit) >= 29) == (True, False, True)
    assert "no samples for 10 s" in str(node_status(piped, 20)["events"])


def test_a_replay_switches_nothing(piped, levels, water):
    with cycle.wet_end_on(piped, read_settings(piped), str(water), pytest.fail) as lit:
        assert (lit.dark, levels) == (None, {})


def test_off_overlooks_mistakes_in_other_tables(node, levels):
    (node / "node.toml").write_text("typo = 1\n[storage]\ncommit_interval_s = -1\n[wet_end]\nlaser = 9\n")
    (node / wet_end_off.IN_USE_FILE).write_text("{")
    assert wet_end_off.switch_off(node) == ({"laser": 9}, [])
    assert levels == {9: False}


def test_the_lead_is_the_plates_and_the_longer_of_flush_and_warm_up():
    assert WetEndSettings(laser=1, pumps=(2,)).lead_s == 20
    assert WetEndSettings(laser=1).lead_s == pytest.approx(10.7)
    plates = {"half_wave": PLATE, "quarter_wave": PLATE | {"step": 7, "home": 8}}
    assert WetEndSettings(pumps=(2,), **plates).lead_s == pytest.approx(20 + 1.75 * 2 * 720 / 800)


@pytest.mark.parametrize(("level_v", "status"), [(0.035, "ok"), (0.3, "warning")])
def test_a_dark_level_far_from_the_calibration_is_a_warning(level_v, status):
    instrument, ideal = load_instrument("seawater"), np.eye(4).tolist()
    fit = {"matrix": ideal, "correction": ideal, "condition": 1, "residual": 0}
    calibration = Calibration(unit="mV", arms=[Arm(channels=instrument.channels, dark=[30] * 4, **fit)])
    dark = cycle.DarkReading((0.03, level_v, 0.03, 0.03), (0.001,) * 4)
    finding = check_dark(dark, instrument.model_copy(update={"calibration": calibration}))
    assert finding.status == status
    assert f"p45 reads {level_v}" in finding.found or status == "ok"
