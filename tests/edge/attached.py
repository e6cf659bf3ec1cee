"""Nodes with a simulated ADC, and running the `edge` command in this process."""

import json
import time

import pytest
from typer.testing import CliRunner

from edge.cli.main import app
from edge.contracts.errors import PolarpulseError
from edge.runtime.folder import create_node
from hw_sim.devices.board import Board

# Bright and well apart, so that every particle can be found and told from its neighbours.
BEAD, RATE_PER_S = "polystyrene-10um", 60
BEADS = {"mixture": {BEAD: 1}, "rate_per_s": RATE_PER_S, "evenly_spaced": True}


def edge(*arguments):
    """Spares the start of an interpreter. A `PolarpulseError` is raised, and the exit code returned."""
    result = CliRunner().invoke(app, list(map(str, arguments)))
    if not isinstance(result.exception, SystemExit | None):
        raise result.exception
    return result


def edge_json(*arguments):
    return json.loads(edge(*arguments, "--json").stdout)


def edge_refusal(*arguments):
    with pytest.raises(PolarpulseError) as refusal:
        edge(*arguments)
    (line,) = str(refusal.value).splitlines()
    return line


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def favour_polling(node):
    """For benchmarks, which keep the wall clock: other programs then cannot take most of the samples."""
    edit(node / "node.toml", "[adc]\n", "[adc]\nrealtime_priority = 10\n")


def wired_node(folder, chip):
    create_node(folder / "node", "seawater", chip)
    return folder / "node"


def wait_until(condition, child, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert child.poll() is None, child.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def virtual_board(node, **options):
    """A node has set its chip up and begun to acquire within 0.1 s of time zero."""
    return Board(node, virtual_time=True, **options)
