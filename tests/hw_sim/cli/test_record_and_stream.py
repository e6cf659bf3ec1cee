import os
import subprocess
import time

import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from hw_sim.cli.options import parse_mixture
from hw_sim.testing import Simulation
from tests.support.commands import command, refusal, run, run_json

OPTIONS = ["--instrument", "aerosol", "--seed", 4, "--mixture", "psl-1um=3,fly-ash", "--rate", 5000]


def test_record_and_stream_give_the_simulations_samples(tmp_path):
    options = [*OPTIONS, "--evenly-spaced", "--seconds", 0.02]
    result = run_json("hw-sim", "record", tmp_path / "take.npy", *options)
    streamed = subprocess.run(command("hw-sim", "stream", *options), capture_output=True, check=True).stdout
    mixture = {"psl-1um": 3, "fly-ash": 1}
    expected = Simulation("aerosol", seed=4, mixture=mixture, rate_per_s=5000, evenly_spaced=True).samples(
        20_000
    )
    np.testing.assert_array_equal(np.load(tmp_path / "take.npy"), expected)
    assert streamed == expected.astype("<i2").tobytes()
    assert (result["particles"], result["origin"]) == (100, "simulated")


def test_per_class_writes_a_data_folder(tmp_path):
    output = run("hw-sim", "record", tmp_path, *OPTIONS, "--per-class", 40, "--blank")
    assert "simulated" in output
    found = {folder.name: len(list(folder.glob("*.wav"))) for folder in tmp_path.iterdir()}
    assert found == {"psl-1um": 4, "fly-ash": 4, "blank": 1}


def test_a_paced_stream_is_never_early_and_ends_quietly_when_its_reader_leaves():
    arguments = command("hw-sim", "stream", "--rate", 0, "--real-time")
    started = time.monotonic()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert len(process.stdout.read(8 * 300_000)) == 8 * 300_000
        assert time.monotonic() - started >= 1.5
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_samples_are_not_written_to_a_terminal():
    ours, theirs = os.openpty()
    done = subprocess.run(command("hw-sim", "stream"), stdout=theirs, stderr=subprocess.PIPE, timeout=60)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == 1
    assert b"is a terminal" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--per-class", 5, "--seconds", 1], "not both"), (["--blank"], "use --rate 0")],
)
def test_options_that_conflict_are_refused(tmp_path, options, message):
    assert message in refusal("hw-sim", "record", tmp_path / "take.wav", *options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "message"), [("a=lots", "no numeric weight"), ("a, a=2", "twice")])
def test_a_bad_mixture_is_refused(text, message):
    with pytest.raises(PolarpulseError, match=message):
        parse_mixture(text)
