"""The real commands on every simulated chip and under every fault, judged against the simulator's truth.

They run in virtual time, so only a fault costs samples.
"""

import json
import re

import numpy as np
import pytest

from edge.acquire.chips import DRIVERS
from edge.contracts.particles import Flag, concatenate
from edge.records.reader import Records
from tests.edge.attached import (
    BEAD,
    BEADS,
    RATE_PER_S,
    edge,
    edge_json,
    virtual_board,
    wired_node,
)
from tests.support.commands import command, run

PULSE_S = 0.002
# The node's width is area over height; the truth's is six standard deviations.
WIDTH_PER_TRUE_WIDTH = np.sqrt(2 * np.pi) / 6


class Outcome:
    """A node's only run, beside the truth on the same clock."""

    def __init__(self, node, truth):
        self.status = edge_json("status", node, "--events", 100)
        with Records(node) as records:
            self.particles = concatenate([particles for _, _, particles in records.blocks()])
            self.rate_hz = records.runs()[1].instrument.sample_rate_hz
            self.gaps, anchor = records.gaps(1), records.anchors(1)[0]
        self.read, self.lost = self.status["samples_read"], self.status["samples_lost"]
        self.start_ns = anchor.monotonic_ns - anchor.frame * 1e9 / self.rate_hz
        self.truth, self.true_s = truth, (truth["monotonic_ns"] - self.start_ns) / 1e9
        self.nearest = np.abs(self.particles.position[:, None] - self.true_s).argmin(axis=1)
        self.error_s = self.particles.position - self.true_s[self.nearest]

    def clear_of_gaps(self, times_s, margin_s):
        """Whether the node was looking from `margin_s` before each of these times until as long after."""
        starts = np.array([-np.inf, *self.gaps[:, 0], self.read + self.lost]) / self.rate_hz
        ends = np.array([0, *self.gaps.sum(axis=1), np.inf]) / self.rate_hz
        return np.searchsorted(starts, times_s + margin_s) <= np.searchsorted(ends, times_s - margin_s)

    def assert_accounted(self, counters, seconds=None, repeats=0):
        """Read plus lost is the grid's length by the board's own clock, and each loss is a listed gap."""
        assert self.gaps[:, 1].sum() == self.lost
        produced = self.read + self.lost
        if seconds is None:
            assert produced == self.status["health"]["frames_produced"]
        else:
            assert produced == round(seconds * self.rate_hz)
        last_frame = np.flatnonzero(self.clear_of_gaps((np.arange(produced) + 0.5) / self.rate_hz, 0))[-1]
        last_sample_ns = self.start_ns + (last_frame - 1 - repeats) * 1e9 / self.rate_hz
        assert counters["first_read_ns"] < self.start_ns < last_sample_ns <= counters["last_read_ns"]

    def assert_true(self):
        particles, matched = self.particles, self.truth[self.nearest]
        # Each particle that passed in full view was found once, and nothing else was found there.
        in_view = np.flatnonzero(self.clear_of_gaps(self.true_s, PULSE_S))
        is_real = np.abs(self.error_s) < PULSE_S
        assert len(in_view) >= 20
        assert np.bincount(self.nearest[is_real], minlength=len(self.truth))[in_view].tolist() == [1] * len(
            in_view
        )
        assert is_real[self.clear_of_gaps(particles.position, PULSE_S)].all()

        # Whether a pulse at the edge of a gap counts is a toss of a coin; the count must not lean either way.
        # The trigger is blind for a moment beside each gap, which the node takes out of its live time.
        unseen = RATE_PER_S * self.status["samples_blind"] / self.rate_hz
        passed = np.count_nonzero(self.clear_of_gaps(self.true_s, 0)) - unseen
        at_edges = np.count_nonzero(self.clear_of_gaps(self.true_s, -PULSE_S)) - len(in_view)
        assert len(particles) == self.status["particles"] == pytest.approx(passed, abs=1 + at_edges**0.5)
        expected = RATE_PER_S * self.read / self.rate_hz - unseen
        assert len(particles) == pytest.approx(expected, abs=1.5 + 0.5 * len(self.gaps) ** 0.5)

        whole = is_real & (particles.flags & int(Flag.GAP | Flag.TOO_LONG) == 0)
        widths = particles.width_s[whole] / matched["width_s"][whole] / WIDTH_PER_TRUE_WIDTH
        heights = particles.heights[whole].sum(axis=1) / matched["height_v"][whole]
        # At 4 kS/s a pulse has eight samples, so its top is missed, and an ADS131's filter delays it by one.
        coarseness = 4000 / self.rate_hz
        assert np.abs(self.error_s[whole]).max() < 1e-4 + 1.5 / self.rate_hz
        assert np.median(widths) == pytest.approx(1, abs=0.03 + 0.03 * coarseness)
        assert np.median(heights) == pytest.approx(1, abs=0.03 + 0.04 * coarseness)
        # One bridged sample is an eighth of such a pulse, and a third of its width.
        assert np.abs([widths - 1, heights - 1]).max() < 0.1 + 0.35 * coarseness


def suffer(folder, chip, faults, seconds):
    node = wired_node(folder, chip)
    with virtual_board(node, faults=faults, **BEADS) as board:
        done = board.run(command("edge", "run", node, "--seconds", seconds))
        return done, Outcome(node, board.take_truth()), board.counters()


@pytest.mark.parametrize("chip", DRIVERS)
def test_each_chip_records_the_particles_that_passed(tmp_path, chip):
    node, truth, counters = tmp_path / "node", tmp_path / "truth.csv", tmp_path / "counters.json"
    edge("init", node, "--instrument", "seawater", "--adc", chip)
    beads = ("--mixture", BEAD, "--rate", RATE_PER_S, "--evenly-spaced", "--virtual-time")
    files = ("--truth", truth, "--counters", counters)
    run("hw-sim", "attach", node, *beads, *files, "--", *command("edge", "run", node, "--seconds", 1))
    outcome = Outcome(node, np.genfromtxt(truth, delimiter=",", names=True))
    outcome.assert_accounted(json.loads(counters.read_text()), seconds=1)
    outcome.assert_true()
    assert outcome.status["last_run"]["origin"] == "simulated"
    assert outcome.status["health"]["bad_frames"] == outcome.lost == 0


@pytest.mark.parametrize(
    ("chip", "own_faults"),
    [
        ("ad7606c", ["reset@0.912", "stuck-busy@1.114+0.05"]),
        ("ads131m04", ["reset@0.912", "stuck-drdy@1.114+0.3"]),
        ("mcp3208", []),
    ],
)
def test_passing_faults_cost_only_their_time_and_make_no_particle(tmp_path, chip, own_faults):
    # Out of step with the evenly spaced beads, or every gap would cut a pulse at the same point.
    faults = ["miso-low@0.15+0.04", "miso-high@0.303+0.04", "stall@0.506+0.08", "timeout@0.709+0.04"]
    faults += [*own_faults, "bit-errors=2e-4@1.5"]
    done, outcome, counters = suffer(tmp_path, chip, faults, seconds=2.2)
    assert done.returncode == 0, done.stderr
    outcome.assert_accounted(counters, seconds=2.2)
    outcome.assert_true()
    assert outcome.lost > 0.15 * outcome.rate_hz
    assert outcome.status["health"]["reinitialisations"] >= 2 + len(own_faults)
    assert counters["frames_corrupted"] >= outcome.status["health"]["crc_errors"] > 10
    assert outcome.particles.position.max() > 1.8
    assert "adc_fault" in [event["kind"] for event in outcome.status["events"]]


@pytest.mark.parametrize(
    ("chip", "faults"),
    [
        ("ad7606c", ["slow-sclk=10@0.1"]),
        # A stall of 0.1 to 0.5 ms in every 31.
        (
            "ad7606c",
            ["slow-bus=3@0.1", *(f"stall@{0.1 + 0.031 * k:.3f}+{(1 + k % 5) / 1e4}" for k in range(30))],
        ),
        ("ads131m04", ["slow-clkin=1.1@0.1"]),
    ],
    ids=["slow", "jittery", "slow-crystal"],
)
def test_widths_and_concentration_do_not_depend_on_the_bus(tmp_path, chip, faults):
    _, outcome, counters = suffer(tmp_path, chip, faults, seconds=1.2)
    assert outcome.status["health"]["achieved_rate_hz"] < 0.97 * outcome.rate_hz
    outcome.assert_accounted(counters, seconds=1.2)
    outcome.assert_true()


@pytest.mark.parametrize("chip", DRIVERS)
def test_on_a_bus_ten_times_slower_every_chip_counts_rightly_or_gives_a_lower_bound(tmp_path, chip):
    node = wired_node(tmp_path, chip)
    with virtual_board(node, faults=["slow-bus=10"], **BEADS | {"rate_per_s": 23}) as board:
        done = board.run(command("edge", "run", node, "--seconds", 1.5))
    assert done.returncode == 0, done.stderr
    status = edge_json("status", node, "--events", 100)
    assert "stepped down from" in str(status["events"])
    assert status["samples_lost"] <= 1
    interval = status["interval"]
    rate = interval["total"]["rate_per_s"]
    assert 23 / 3 < rate["low"] < 23
    if chip.startswith("ad76"):
        assert status["particles"] == pytest.approx(23 * 1.5, abs=2)
        assert rate["high"] > 23
    else:
        assert (rate["high"], "dim_missed" in interval["warnings"]) == (None, True)


def test_a_bus_that_slows_during_a_run_gets_a_new_run_at_a_lower_rate(tmp_path):
    node = wired_node(tmp_path, "ad7606c")
    with virtual_board(node, faults=["slow-bus=20@0.15"], **BEADS) as board:
        done = board.run(command("edge", "run", node, "--seconds", 2))
    assert done.returncode == 0, done.stderr
    with Records(node) as records:
        assert [run.instrument.sample_rate_hz for run in records.runs().values()] == [25_000, 2500]
    assert edge_json("status", node)["particles"] > 10


@pytest.mark.parametrize("chip", ["ad7606c", "ads131m04"])
def test_pulses_cut_by_many_gaps_leave_the_count_unbiased(tmp_path, chip):
    # The stalls drift through every phase of the evenly spaced beads.
    faults = [f"stall@{0.1 + k * (2 + 1 / 64) / RATE_PER_S:.6f}+0.005" for k in range(64)]
    _, outcome, counters = suffer(tmp_path, chip, faults, seconds=2.3)
    assert len(outcome.gaps) == 64
    outcome.assert_accounted(counters, seconds=2.3)
    outcome.assert_true()


@pytest.mark.parametrize(
    ("chip", "fault", "cause"),
    [
        ("ad7606b", "miso-low", "nothing answers on MISO; check its wire"),
        ("ad7606", "stuck-busy", "BUSY stays high.*check the 5 V supply"),
        ("ads131m04", "stuck-drdy", "DRDY"),
    ],
)
def test_a_lasting_fault_stops_the_node_with_its_cause(tmp_path, chip, fault, cause):
    done, outcome, counters = suffer(tmp_path, chip, [f"{fault}@0.5"], seconds=60)
    assert done.returncode == 1
    assert re.match(f"error: {chip} on /dev/spidev0.0: gave up .*{cause}", done.stderr.splitlines()[-1])
    assert re.search(cause, outcome.status["last_run"]["ending"])
    # A stuck AD7606 gives its last result again, which passes for noise three times.
    outcome.assert_accounted(counters, repeats=3 if fault == "stuck-busy" else 0)
    outcome.assert_true()
