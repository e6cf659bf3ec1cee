"""The wet end through the real commands, on simulated lines and light."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from edge.runtime.folder import locked
from edge.wet_end.switch_off import IN_USE_FILE
from hw_sim.devices.board import Board
from hw_sim.signal.simulation import Simulation
from tests.edge.attached import BEADS, edge_json, edge_refusal, edit, virtual_board, wait_until, wired_node
from tests.support.commands import command

SWITCHES = """
[wet_end]
laser = 23
pumps = [24]
flush_pumps = [25]
flush_s = 0.5
warm_up_s = 0.1
dark_s = 0.1
"""
PLATES = """polariser_deg = 10
half_wave = { step = 5, home = 6, wake = 12, steps_per_turn = 400, home_deg = 31, steps_per_s = 20000 }
quarter_wave = { step = 13, home = 19, steps_per_turn = 720, home_deg = -70, steps_per_s = 20000 }
"""


def wet_node(folder, table=SWITCHES):
    node = wired_node(folder, "ads131m04")
    with (node / "node.toml").open("a") as settings:
        settings.write(table)
    return node


def left_on(board):
    return {key for key, on in {key: on for _, key, on in board.switchings()}.items() if on}


def run_edge(board, *arguments, status=0, **options):
    done = board.run(command("edge", *arguments), timeout=300, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def beads_board(node, **options):
    return virtual_board(node, **BEADS, hardware={"reference_v": 0.5, "stray_light_v": 0.05}, **options)


def analysed(heights):
    """q, u and v behind the seawater instrument's four analysers."""
    p0, p45, lcp, rcp = np.asarray(heights) / (heights[2] + heights[3])
    return np.array([2 * p0 - 1, 2 * p45 - 1, rcp - lcp])


def test_doctor_flushes_reads_the_dark_warms_up_and_switches_off(tmp_path):
    node = wet_node(tmp_path)
    with beads_board(node) as board:
        result = json.loads(board.run(command("edge", "doctor", node, "--seconds", 1, "--json")).stdout)
        switchings, truth = board.switchings(), board.take_truth()
    assert [(key, on) for _, key, on in switchings] == [
        *[("pumps.0", True), ("flush_pumps.0", True), ("laser", True)],
        *[("flush_pumps.0", False), ("laser", False), ("pumps.0", False)],
    ]
    _, flush, laser, sampling, dark_again, _ = (time_ns / 1e9 for time_ns, _, _ in switchings)
    assert sampling - flush >= 0.4
    assert sampling - laser >= 0.1
    assert laser < truth["monotonic_ns"].min() / 1e9 < truth["monotonic_ns"].max() / 1e9 < dark_again
    checks = {finding["check"]: finding["status"] for finding in result["findings"]}
    assert (checks["wet end"], checks["dark"]) == ("ok", "ok")
    # Each analyser passes half of the stray light.
    stray_v = np.subtract([each["level"] for each in result["channels"].values()], result["dark"]["level"])
    assert stray_v == pytest.approx(0.025, abs=0.015)
    assert result["particles"] > 0
    assert not (node / IN_USE_FILE).exists()


@pytest.mark.parametrize(("wire", "level_v"), [("laser = 23", 0.03), ("pumps = [24]", 0.055)])
def test_no_particle_is_seen_with_the_laser_or_the_pump_off(tmp_path, wire, level_v):
    node = wet_node(tmp_path)
    with beads_board(node) as board:
        edit(node / "node.toml", f"\n{wire}", "")
        reading = json.loads(run_edge(board, "scope", node, "--seconds", 0.5, "--json").stdout)
        assert len(board.take_truth()) == 0
    assert reading["particles"] == 0
    assert np.mean([each["level"] for each in reading["channels"].values()]) == pytest.approx(
        level_v, abs=0.008
    )


@pytest.mark.parametrize("incident", ["-30", '"rcp"'])
def test_the_plates_give_the_polarisation_asked_for_wherever_they_start(tmp_path, incident):
    node = wet_node(tmp_path, SWITCHES + PLATES)
    # The board is built for 45 degrees, so only the steps can tell it of another state.
    with beads_board(node, seed=len(incident)) as board:
        edit(node / "instrument.toml", "incident = 45.0", f"incident = {incident}")
        run_edge(board, "record", node, "--out", tmp_path / "data", "--label", "beads", "--seconds", 1)
        assert not left_on(board)
    recording = tmp_path / "data/beads/recording-1.wav"
    pulses = edge_json("scope", node, "--source", recording)["pulses"]
    seen = analysed(np.median([pulse["heights"] for pulse in pulses], axis=0))

    def simulated():
        simulation = Simulation(node / "instrument.toml", **BEADS, hardware={"reference_v": 0.5})
        volts = simulation.light(simulation.frames_in(1))
        return analysed((volts - np.median(volts, axis=0))[volts.sum(axis=1) > 0.3].sum(axis=0))

    assert seen == pytest.approx(simulated(), abs=0.15)
    edit(node / "instrument.toml", f"incident = {incident}", "incident = 45.0")
    assert np.linalg.norm(seen - simulated()) > 0.5


def test_a_plate_that_does_not_turn_keeps_the_laser_off(tmp_path):
    node = wet_node(tmp_path, SWITCHES + PLATES)
    with virtual_board(node, faults=["stuck-plate"], rate_per_s=0) as board:
        done = run_edge(board, "doctor", node, status=1)
        assert board.switchings() == []
    assert "FAILED   wet end    wet_end.half_wave: found no home in 800 steps" in done.stdout


@pytest.fixture
def warming_up(tmp_path):
    """`edge scope` with the laser on, and an hour to wait."""
    node = wet_node(tmp_path, SWITCHES.replace("warm_up_s = 0.1", "warm_up_s = 3600"))
    scope = command("edge", "scope", node)
    with virtual_board(node, rate_per_s=0) as board, subprocess.Popen(scope, env=board.environment) as child:
        try:
            wait_until(lambda: "laser" in left_on(board), child, 300)
            yield node, board, child
        finally:
            child.kill()


def test_off_spares_lines_in_use_and_sigterm_switches_them_off(warming_up):
    node, board, child = warming_up
    assert "something else holds it" in run_edge(board, "off", node, status=1).stderr
    assert left_on(board) == {"laser", "pumps.0", "flush_pumps.0"}
    child.send_signal(signal.SIGTERM)
    child.wait(300)
    assert not left_on(board)


def test_after_a_kill_off_works_in_a_ruined_folder(warming_up):
    node, board, child = warming_up
    child.kill()
    child.wait()
    assert "laser" in left_on(board)
    for name in ("node.toml", "instrument.toml", "records.sqlite"):
        (node / name).write_bytes(b"\xff" * 5000)
    (node / "node.lock").mkdir()
    assert "Switched off laser, pumps.0, flush_pumps.0." in run_edge(board, "off", node).stdout
    assert not left_on(board)
    assert not (node / IN_USE_FILE).exists()


def test_a_node_that_starts_after_a_kill_does_not_rest_with_the_laser_on(warming_up):
    node, board, child = warming_up
    child.kill()
    child.wait()
    with (node / "node.toml").open("a") as settings:
        settings.write("[schedule]\nsample_s = 1e-6\nevery_s = 86400\n")
    pipes = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("edge", "run", node), env=board.environment, **pipes) as resting:
        try:
            assert any(line.startswith("resting for") for line in resting.stderr)
            assert not left_on(board)
        finally:
            resting.terminate()
    assert "switched off laser" in str(edge_json("status", node)["events"])


def test_a_running_node_is_left_alone(tmp_path):
    node = wet_node(tmp_path)
    with locked(node):
        assert edge_json("off", node) == {"running": True, "off": {}}


def test_off_says_when_there_is_nothing_to_switch_or_no_way_to_know(node):
    assert edge_json("off", node) == {"running": False, "off": {}}
    (node / "node.toml").write_text("[wet_end")
    assert "the laser's line is not known, so cut its supply" in edge_refusal("off", node)


DAQ = """
import sys, time, numpy as np
frames = np.tile(np.array([100, 200, 300, 400], "<i2"), 3001).tobytes()
while True:
    for part in (frames[:10_003], frames[10_003:]):
        sys.stdout.buffer.write(part), sys.stdout.buffer.flush(), time.sleep(0.005)
"""


def test_a_pipe_is_switched_for_and_stays_in_step_but_a_file_is_not(tmp_path):
    node = wet_node(tmp_path)
    arguments = ("scope", node, "--source", "-", "--seconds", 0.5, "--json")
    with Board(node, rate_per_s=0) as board:
        np.zeros((4000, 4), "<i2").tofile(tmp_path / "replay.raw")
        with (tmp_path / "replay.raw").open() as replay:
            run_edge(board, *arguments, stdin=replay)
        assert board.switchings() == []
        with subprocess.Popen([sys.executable, "-c", DAQ], stdout=subprocess.PIPE) as daq:
            try:
                reading = json.loads(run_edge(board, *arguments, stdin=daq.stdout).stdout)
            finally:
                daq.kill()
        assert len(board.switchings()) == 6
    levels = np.array([(each["lowest"], each["highest"]) for each in reading["channels"].values()])
    assert levels / levels[0, 0] == pytest.approx(np.repeat([[1], [2], [3], [4]], 2, axis=1))
