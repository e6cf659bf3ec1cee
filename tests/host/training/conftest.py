import json
import subprocess

import pytest

from edge.contracts.bundle import read_bundle
from tests.host.training.made_up import instrument_file, write_data, write_windows
from tests.support.commands import command


@pytest.fixture(scope="session")
def cut_data(tmp_path_factory):
    """One channel of negative pulses in float volts, with a rare class and a stray file."""
    folder = tmp_path_factory.mktemp("cut") / "data"
    write_data(folder, write_windows, {"round": [300, 300, 200], "skewed": 40, "flat": 300}, gain=-1e-4)
    (folder / "flat" / "notes.txt").write_text("x")
    return folder


@pytest.fixture(scope="session")
def cut_training(cut_data):
    rig, out = instrument_file(cut_data.parent), cut_data.with_name("cut.pulsemodel")
    arguments = ["train", cut_data, "--instrument", rig, "--out", out, "--seed", 3, "--json"]
    arguments += ["--arch", "compact"]
    return subprocess.run(command("host", *arguments), capture_output=True, text=True)


@pytest.fixture(scope="session")
def cut_report(cut_training):
    assert cut_training.returncode == 0, cut_training.stderr
    return json.loads(cut_training.stdout)


@pytest.fixture(scope="session")
def cut_bundle(cut_data, cut_report):
    return read_bundle(cut_data.with_name("cut.pulsemodel"))
