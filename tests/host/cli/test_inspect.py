import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from edge.contracts.bundle import INT8_MODEL, pack_bundle, read_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from host.cli.main import app
from host.research.camera.bundles import CameraManifest
from tests.host.readers import lab_files
from tests.support.bundles import SEAWATER_MODEL
from tests.support.signals import gaussians, noise, seawater_counts


def host(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def stream(width, signs, pulses=60):
    frames = 12 * width * pulses
    heights = np.random.default_rng(0).uniform(20, 300, pulses)
    light = gaussians(frames, (np.arange(pulses) + 0.5) * 12 * width, heights, width)
    return 500 + np.linspace(0, 10, frames)[:, None] + light * signs + noise(frames, len(signs))


@pytest.mark.parametrize(
    ("width", "signs", "polarity", "channels"),
    [
        (8, [1], "positive", ("ch0",)),
        (60, [-1, -0.3], "negative", ("ch0", "ch1")),
        (500, [0.9, -1, -0.5], "negative", ("ch1", "ch2")),
    ],
)
def test_the_first_instrument_file_finds_the_pulses(tmp_path, width, signs, polarity, channels):
    np.save(recording := tmp_path / "a.npy", stream(width, signs))
    assert "pulses " in host("inspect", recording, "--rate", 1e5, "--out", tmp_path / "rig.toml")
    rig = load_instrument(tmp_path / "rig.toml")
    assert (rig.trigger.polarity, rig.trigger_channels) == (polarity, channels)
    assert rig.pulse_samples == pytest.approx(width, rel=0.15)
    found = host(
        "detect", recording, "--instrument", tmp_path / "rig.toml", "--out", tmp_path / "t.csv", "--json"
    )
    assert json.loads(found)["particles"] == 60


def test_a_plot_shows_the_triggers_of_a_stream_or_of_cut_pulses(tmp_path):
    samples = stream(40, [-1, -1], 10)
    np.savez(tmp_path / "$a$.npz", stream=samples, cut=samples.reshape(10, -1, 2))
    for array in ("stream", "cut"):
        result = json.loads(
            host("inspect", tmp_path / "$a$.npz", "--array", array, "--plot", tmp_path / "a.svg", "--json")
        )
        assert (result["trigger"]["pulses"], result["trigger"]["polarity"]) == (10, "negative")
        assert "$a$.npz: 10 triggers" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--out rig.toml", "does not say its sample rate"),
        ("--out rig.toml --rate 1000", "no pulse stands out"),
        ("--out a.npy", "a new name that ends in .toml"),
        ("--out rig.toml --instrument seawater", "leave out --instrument"),
        ("--plot a.gif", "must end in"),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", noise(20_000, 2))
    with pytest.raises(PolarpulseError, match=cause):
        host("inspect", "a.npy", *words.split())
    assert [path.name for path in tmp_path.iterdir()] == ["a.npy"]


def test_a_model_in_volts_gives_a_labs_millivolts_the_labels_of_a_nodes_counts(tmp_path):
    rig, counts = load_instrument("seawater"), seawater_counts(20)
    np.save(tmp_path / "node.npy", counts)
    millivolts = counts[:, ::-1] * rig.units_per_count * 1000
    lab_files.tdms(
        tmp_path / "lab.tdms", millivolts, names=rig.channels[::-1], unit_string="mV", wf_increment=5e-6
    )
    for name in ("node.npy", "lab.tdms"):
        host("classify", "seawater", tmp_path / name, "--out", tmp_path / f"{name}.csv")
    node, lab = (pd.read_csv(tmp_path / f"{name}.csv") for name in ("node.npy", "lab.tdms"))
    assert len(node) == 20
    pd.testing.assert_frame_equal(node, lab, rtol=1e-3, atol=1e-4)


def test_a_camera_bundle_is_described(tmp_path):
    class Patterns(CameraManifest):
        classes: tuple[str, ...] = ("dust", "soot")

    members = {"features.tflite": read_bundle(SEAWATER_MODEL).members[INT8_MODEL]}
    (path := tmp_path / "a.pulsemodel").write_bytes(
        pack_bundle(Patterns(kind="taos", name="a", origin="simulated"), members)
    )
    result, pulse = (json.loads(host("inspect", each, "--json")) for each in (path, SEAWATER_MODEL))
    assert (result["model_kind"], result["classes"], result["macs"]) == (
        "taos",
        ["dust", "soot"],
        pulse["macs"],
    )
    assert "features: takes" in host("inspect", path)
    with pytest.raises(PolarpulseError, match="options are for recordings"):
        host("inspect", path, "--rate", 5)
