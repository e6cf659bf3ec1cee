import csv
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from hw_sim.devices.faults import InjectedFault, parse_fault
from hw_sim.testing import Simulation
from tests.hw_sim.devices.conftest import KnownLight
from tests.support.commands import command, refusal, run

# The times are those of BUSY's edges.
POLL = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
import wires
spi, busy, samples, times_ns = wires.open_spi(2), wires.watch(wires.Edge.RISING), [], []
end_s = time.monotonic() + 0.5
while time.monotonic() < end_s:
    samples += [sum(wires.words(frame)) for frame in wires.message(spi, [bytes(16)] * 32)[1]]
    times_ns += [event.timestamp_ns for event in busy.read_edge_events(32)]
print(json.dumps([times_ns[:-1], samples[1:]]))
"""


def test_samples_and_truth_are_the_simulations_on_the_monotonic_clock(make_node, tmp_path, request):
    truth_file, counters_file = tmp_path / "truth.csv", tmp_path / "counters.json"
    options = ["--truth", truth_file, "--counters", counters_file, "--mixture", "silica-10um", "--seed", 3]
    options += ["--virtual-time"]
    program = [sys.executable, "-c", POLL, request.path.parent]
    output = run("hw-sim", "attach", make_node("ad7606"), *options, "--", *program)
    times_ns, counts = np.array(json.loads(output))
    counters = json.loads(counters_file.read_text())
    assert counters["conversions_read"] == len(counts)

    simulation = Simulation("seawater", seed=3, mixture={"silica-10um": 1})
    times_s = (times_ns - counters["epoch_ns"]) / 1e9
    light = simulation.light(simulation.frames_in(times_s[-1])).clip(-5, 5).sum(axis=1)
    # The input filter delays the light by 6.7 us.
    expected = np.interp(times_s - 6.7e-6, np.arange(len(light)) / 200_000, light)
    assert np.std(counts * 5 / 32768 - expected) < 0.05 * np.std(expected)

    centres_ns = counters["epoch_ns"] + simulation.take_truth()["time_s"] * 1e9
    rows = list(csv.DictReader(truth_file.read_text().splitlines()))[: len(centres_ns)]
    assert len(rows) > 20
    assert [int(row["monotonic_ns"]) for row in rows] == pytest.approx(centres_ns, abs=10)
    assert 0 < time.time() - float(rows[0]["unix_s"]) < 600
    assert {row["class"] for row in rows} == {"silica-10um"}


def test_a_shell_gets_the_input_the_origin_the_devices_and_gives_the_status(make_node):
    script = "cat; echo $POLARPULSE_ORIGIN /dev/spi*; stat -c %F /dev/gpiochip4; exit 7"
    done = subprocess.run(
        command("hw-sim", "attach", make_node(), "--rate", 0, "--gpiochip", 4, "--", "sh", "-c", script),
        input="typed\n",
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (7, "")
    assert done.stdout == "typed\nsimulated /dev/spidev0.0\ncharacter special file\n"


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signal_ends_the_command(make_node, sent, status):
    arguments = ["attach", make_node(), "--rate", 0, "--", "sh", "-c", "echo; exec sleep 60"]
    # Being killed leaves the board's folder behind, so it goes where pytest clears up.
    environment = os.environ | {"TMPDIR": str(make_node().parent)}
    with subprocess.Popen(command("hw-sim", *arguments), stdout=subprocess.PIPE, env=environment) as attached:
        attached.stdout.readline()
        attached.send_signal(sent)
        # The pipe closes only when the command, which holds it too, has ended.
        attached.communicate(timeout=120)
    assert attached.returncode == status


def test_a_missing_command_leaves_the_old_truth(make_node, tmp_path):
    truth = tmp_path / "truth.csv"
    truth.write_text("old")
    message = refusal("hw-sim", "attach", make_node(), "--rate", 0, "--truth", truth, "--", "no-such-program")
    assert message == "error: no-such-program: No such file or directory"
    assert truth.read_text() == "old"


def test_the_fixture_comes_with_the_plugin(make_node, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        'pytest_plugins = ["hw_sim.testing"]\n'
        "def test_mine(attach):\n"
        f"    board = attach({str(make_node())!r}, bufsiz=65536, rate_per_s=0)\n"
        '    assert board.run(["cat", "/sys/module/spidev/parameters/bufsiz"]).stdout == "65536\\n"\n'
    )
    assert "1 passed" in run("pytest", "-q", "-p", "no:hypothesispytest", cwd=tmp_path)


@pytest.mark.parametrize(
    ("adc", "options", "cause"),
    [
        ({"device": "/dev/adc"}, {}, "adc.device is '/dev/adc'"),
        ({"range_v": [5, -5]}, {}, "range_v must be"),
        ({"clkin_hz": 8}, {}, "clkin_hz must be"),
        ({"inputs": {"p90": 1}}, {}, "inputs names 'p90'"),
        ({"inputs": {"p0": 0}}, {}, "has inputs 1 to 8"),
        ({"inputs": {"p0": 1, "p45": 1}}, {}, "input 1 to two channels"),
        ({"gpio": {"reset": 5, "busy": 5}}, {}, "a line of its own"),
        ({"gpio": {"reset": 54}}, {}, "from 0 to 53"),
        ({}, {"gpiochip": -1}, "from 0 to 255"),
        ({}, {"gpio_label": "x" * 32}, "1 to 31 bytes"),
        ({}, {"bufsiz": 0}, "bufsiz must be"),
        ({}, {"faults": ["reset"] * 65}, "at most 64 faults"),
    ],
)
def test_a_board_that_cannot_be_built_is_refused(make_node, attach, adc, options, cause):
    with pytest.raises(PolarpulseError, match=re.escape(cause)):
        attach(make_node(**adc), light=KnownLight((0, 0, 0, 0)), **options)


def test_a_node_without_an_adc_and_a_system_without_the_library_are_refused(make_node, attach, monkeypatch):
    node = make_node()
    (node / "node.toml").write_text("")
    with pytest.raises(PolarpulseError, match="edge init --adc"):
        attach(node)
    monkeypatch.setitem(sys.modules, "hw_sim.devices.preload", None)
    with pytest.raises(PolarpulseError, match="need Linux"):
        attach(node)


def test_a_fault_has_a_value_a_start_and_a_duration():
    assert parse_fault("bit-errors=1e-3@2+.5", "ad7606") == InjectedFault("bit-errors", 0.001, 2, 0.5)
    assert parse_fault("Slow-Bus@1.5s", "mcp3208") == InjectedFault("slow-bus", 1.1, 1.5, 1e9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stall:1", "write KIND"),
        ("smoke", "no such kind"),
        ("stuck-drdy", "no such pin"),
        ("miso-low=1", "takes no value"),
        ("stall@1", "needs a duration"),
        ("reset@1+1", "over at once"),
        ("bit-errors=2", "from 1e-12 to 0.5"),
        ("miso-low+0", "above 0"),
        ("miso-low@1e99", "no time above"),
    ],
)
def test_a_wrong_fault_is_refused(text, cause):
    with pytest.raises(PolarpulseError, match=cause):
        parse_fault(text, "ad7606c")


def test_a_signal_during_set_up_keeps_the_command_from_starting():
    program = (
        "import os, signal; from hw_sim.devices.command import hold_signals, run_command\n"
        "held = hold_signals(); os.kill(os.getpid(), signal.SIGINT)\n"
        "print(run_command(['echo', 'started'], os.environ, held, print))"
    )
    assert run("python", "-c", program) == "130\n"
