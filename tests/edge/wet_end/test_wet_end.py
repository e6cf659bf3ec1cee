"""The wet end's parts on lines that are plain objects."""

import os
from contextlib import ExitStack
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
from edge.wet_end import lines as wet_end
from edge.wet_end import switch_off as wet_end_off
from edge.wet_end.wave_plates import Motor, plate_angles_deg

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
    """A node with a wet end, whose DAQ has yet to send anything."""
    (node / "node.toml").write_text("[wet_end]\nlaser = 1\npumps = [2]\nflush_s = 0\ndark_s = 0.001\n")
    read, write = os.pipe()
    with os.fdopen(read) as stdin, os.fdopen(write, "wb"):
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr(cycle, "DARK_PATIENCE_S", 0)
        yield node


def test_a_stop_during_the_warm_up_switches_off_also_when_nothing_can_be_written(piped, levels):
    def wait(_seconds):
        if levels[1]:
            raise InterruptedError

    (piped / wet_end_off.IN_USE_FILE).mkdir()
    with pytest.raises(InterruptedError), cycle.wet_end_on(piped, read_settings(piped), "-", wait):
        pass
    assert levels == {1: False, 2: False}


def test_a_silent_source_gives_no_dark_reading(piped, levels):
    with (piped / "node.toml").open("a") as settings:
        settings.write("warm_up_s = 0\n")
    with cycle.wet_end_on(piped, read_settings(piped), "-", lambda _seconds: None) as lit:
        assert (lit.dark, levels) == (None, {1: True, 2: True})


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
