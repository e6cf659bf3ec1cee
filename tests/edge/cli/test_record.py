import errno
import json
import os
import resource
import signal
import subprocess
import tracemalloc

import numpy as np
import pytest
import soundfile

from edge.acquire.recording import open_recording
from edge.acquire.source import Gap
from edge.bench import wav_recorder as take
from edge.contracts.settings import read_node_instrument
from edge.contracts.sidecar import Sidecar, read_sidecar, write_sidecar
from edge.runtime.folder import locked
from host.readers.folder import read_data_folder
from tests.edge.attached import BEADS, edge_json, edge_refusal, edit, virtual_board, wait_until, wired_node
from tests.support.commands import command, refusal

GAPS = ((0, 7), (1000, 250_000), (30_000, 1))


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def record(node, data, source, *options, label="silt"):
    return edge_json("record", node, "--out", data, "--label", label, "--source", source, *options)


def refused(node, data, source, label="silt"):
    return edge_refusal("record", node, "--out", data, "--label", label, "--source", source)


def read_back(node, data):
    source = open_recording(data / "silt" / "recording-1.wav", read_node_instrument(node))
    samples = np.concatenate([item.copy() for item in source.items(1) if not isinstance(item, Gap)])
    source.close()
    return samples


def test_training_takes_the_folder_as_it_is(node, data, water):
    write_sidecar(water, Sidecar(gaps=GAPS, origin="measured", sample_rate_hz=199_999.5))
    done = record(node, data, water)
    assert (done["samples_read"], done["samples_lost"], done["particles"]) == (400_000, 250_008, 100)
    cut_short = record(node, data, water, "--seconds", 1, label="Algue brune é")
    assert cut_short["samples_read"] + cut_short["samples_lost"] == 200_000

    folder = read_data_folder(data, node / "instrument.toml")
    assert (folder.classes, folder.origin, folder.skipped) == (("Algue brune é", "silt"), "measured", ())
    sidecar, instrument = read_sidecar(folder.recordings[1].path), read_node_instrument(node)
    assert (sidecar.gaps, sidecar.sample_rate_hz, sidecar.clip_counts) == (GAPS, 199_999.5, (-32768, 32767))
    assert (sidecar.unit, sidecar.units_per_count) == ("V", instrument.units_per_count)
    assert sidecar.optics == instrument.optics
    assert np.array_equal(soundfile.read(done["path"], dtype="int16")[0], np.load(water))
    assert edge_json("status", node)["runs"] == 0


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64", ">i2"])
def test_no_precision_is_lost(node, data, tmp_path, dtype):
    limit = 2**15 if dtype == ">i2" else 2**23
    samples = np.random.default_rng(0).uniform(-limit, limit, (999, 4)).astype(dtype)
    np.save(tmp_path / "fine.npy", samples)
    record(node, data, tmp_path / "fine.npy")
    assert np.array_equal(read_back(node, data), samples)


def test_nothing_is_overwritten(node, data, water):
    (data / "silt").mkdir(parents=True)
    others = [data / "silt" / name for name in ("recording-1.npy", "Recording-2.json", "recording-4.wav")]
    for other in others:
        other.write_text("mine")
    paths = [record(node, data, water, "--seconds", 0.01)["path"] for _ in range(2)]
    assert paths == [str(data / "silt" / f"recording-{number}.wav") for number in (3, 5)]
    assert {other.read_text() for other in others} == {"mine"}


@pytest.mark.parametrize(
    "label", ["../out", "a/b", "a\\b", "..", ".", "", ".silt", "silt ", "a\nb", "x" * 101, "Unknown", "empty"]
)
def test_a_label_must_be_one_plain_class_name(node, data, water, label):
    assert "--label" in refused(node, data, water, label)
    assert not data.exists()


def test_mistakes_are_refused_and_leave_nothing(node, data, water, tmp_path):
    assert "--label" in refused(node, data, water, str(tmp_path / "elsewhere"))
    assert "not a folder" in refused(node, water, water)
    np.save(tmp_path / "cut.npy", np.ones((3, 50, 4)))
    assert "already cut" in refused(node, data, tmp_path / "cut.npy")
    assert "no samples" in refusal("edge", "record", node, "--out", data, "--label=a", "--source=-", input="")
    assert not data.exists()
    (data / "Silt").mkdir(parents=True)
    assert "has a class 'Silt'" in refused(node, data, water)


def test_a_running_nodes_adc_is_left_alone(tmp_path, data):
    node = wired_node(tmp_path, "mcp3208")
    edit(node / "node.toml", "[adc]", f'[adc]\ndevice = "{tmp_path}/spidev"')
    with locked(node):
        assert "a node is running in this folder" in edge_refusal("record", node, "--out", data, "--label=a")


def test_memory_does_not_grow_with_the_recording(node, data, water, tmp_path):
    np.save(tmp_path / "long.npy", np.tile(np.load(water), (8, 1)))
    peaks = []
    for source in (water, tmp_path / "long.npy"):
        tracemalloc.start()
        record(node, data, source)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 500_000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_keeps_what_was_captured(node, data, water, number):
    samples, path = np.load(water)[:50_000], data / "silt" / "recording-1.wav"
    arguments = command("edge", "record", node, "--out", data, "--label", "silt", "--source", "-", "--json")
    with subprocess.Popen(
        arguments,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as child:
        child.stdin.write(samples.tobytes())
        child.stdin.flush()
        wait_until(lambda: path.exists() and path.stat().st_size > samples.nbytes, child)
        child.send_signal(number)
        if number != signal.SIGKILL:
            assert json.load(child.stdout)["ending"] == "stopped"
    assert child.returncode == (-number if number == signal.SIGKILL else 0)
    assert np.array_equal(read_back(node, data), samples)
    assert sorted(path.parent.iterdir()) == [path.with_suffix(".json"), path]


def test_a_write_that_fails_in_mid_frame_keeps_the_whole_frames(node, data, water):
    write_sidecar(water, Sidecar(gaps=GAPS))
    message = refusal(
        *("edge", "record", node, "--out", data, "--label", "silt", "--source", water),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_047, 200_047)),
    )
    assert "free some space. The 0.12 s before that are in" in message
    assert np.array_equal(read_back(node, data), np.load(water)[:25_000])
    assert read_sidecar(data / "silt" / "recording-1.wav").gaps == GAPS[:2]


def test_a_disk_that_is_full_from_the_start_leaves_nothing(node, data, water, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(take, "write_sidecar", fail)
    assert refused(node, data, water).endswith("free some space. Nothing was recorded")
    assert not data.exists()


def test_too_many_gaps_end_the_recording(node, data, water, monkeypatch):
    monkeypatch.setattr(take, "MAX_GAPS", 2)
    write_sidecar(water, Sidecar(gaps=GAPS))
    assert "the 2 gaps that one recording may have" in refused(node, data, water)
    assert len(read_back(node, data)) == 30_000


def test_a_recording_beyond_a_wav_headers_reach_stays_readable(node, data, water, monkeypatch):
    header = take.WavRecorder._header
    monkeypatch.setattr(take.WavRecorder, "_header", lambda self, size: header(self, size + 2**32))
    record(node, data, water)
    assert np.array_equal(read_back(node, data), np.load(water))


def test_a_nan_in_a_pipe_ends_the_recording_before_it(node, data):
    (node / "node.toml").write_text('[source]\nsample_format = "float32"')
    samples = np.random.default_rng(0).normal(size=(900, 4)).astype("<f4")
    samples[700, 2] = np.nan
    arguments = command("edge", "record", node, "--out", data, "--label", "silt", "--source", "-")
    done = subprocess.run(arguments, input=samples.tobytes(), capture_output=True)
    assert (done.returncode, b"sample 700 of channel 'lcp' is NaN" in done.stderr) == (1, True)
    assert np.array_equal(read_back(node, data), samples[:700])


def test_a_bus_fault_is_a_gap_and_a_lasting_one_keeps_the_rest(tmp_path, data):
    node = wired_node(tmp_path, "ads131m04")
    with virtual_board(node, faults=["stall@0.15+0.1", "timeout@0.5"], **BEADS) as board:
        done = board.run(command("edge", "record", node, "--out", data, "--label", "silt"))
    assert done.returncode == 1
    assert "timed out); see 'dmesg'" in done.stderr.splitlines()[-1]
    sidecar, samples = read_sidecar(data / "silt" / "recording-1.wav"), read_back(node, data)
    assert (sidecar.origin, sidecar.sample_rate_hz, sidecar.clip_counts[1]) == ("simulated", 4000, 2**23 - 1)
    assert sidecar.gaps[0][1] == pytest.approx(0.1 * 4000, abs=2)
    assert sidecar.gaps[-1][0] == len(samples)
    # The simulated detectors rest at about 35 mV, and the lowest of 24 bits is in use.
    assert np.median(samples) * sidecar.units_per_count == pytest.approx(0.035, abs=0.01)
    assert (samples % 2).any()
