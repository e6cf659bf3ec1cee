import json

import numpy as np
import pandas as pd
import pytest

from edge.records.reader import Records
from edge.runtime.folder import create_node
from host import api
from host.export.files import write_tables
from host.export.particle_tables import node_tables
from host.export.waveforms import export_waveforms
from host.store.filters import RecordFilter
from host.store.intervals import IntervalStore
from hw_sim.testing import record
from tests.support.bundles import SEAWATER_MODEL, variant
from tests.support.commands import refusal, run, run_json
from tests.support.signals import seawater_counts


@pytest.fixture
def node(tmp_path):
    create_node(tmp_path / "node", "seawater")
    return tmp_path / "node"


@pytest.fixture
def water(tmp_path):
    np.save(tmp_path / "water.npy", seawater_counts(40))
    return tmp_path / "water.npy"


def test_classify_and_the_node_agree_row_for_row(node, tmp_path):
    bloom = tmp_path / "bloom.wav"
    record(bloom, "seawater", 20, rate_per_s=150, added_per_s={"bubble": 0.3})
    run("host", "deploy-model", SEAWATER_MODEL, "--to", node)
    run("edge", "run", node, "--source", bloom)
    for suffix, read in {".csv": pd.read_csv, ".parquet": pd.read_parquet}.items():
        exported, classified = tmp_path / f"node{suffix}", tmp_path / f"host{suffix}"
        run("host", "export", node, "--out", exported)
        assert run_json("host", "classify", SEAWATER_MODEL, bloom, "--out", classified)["particles"] > 2000
        pd.testing.assert_frame_equal(
            read(exported).drop(columns=["run", "time_utc", "clock"]), read(classified), check_exact=True
        )
    table = pd.read_parquet(classified)
    assert table["label"].isna().equals(table["flags"].str.contains("too_long|gap"))
    assert set(table["origin"]) == set(table["model_origin"]) == {"simulated"}
    detected = api.detect(bloom, "seawater")
    pd.testing.assert_frame_equal(detected, table[detected.columns], check_exact=True)


def test_detect_writes_the_documented_columns_even_for_no_pulses(tmp_path):
    np.save(tmp_path / "blank.npy", seawater_counts(1)[:1200])
    run("host", "detect", tmp_path / "blank.npy", "--instrument", "seawater", "--out", tmp_path / "out.csv")
    table, channels = pd.read_csv(tmp_path / "out.csv"), ["p0", "p45", "lcp", "rcp"]
    per_channel = [f"{kind}_{channel}" for kind in ("height", "area") for channel in channels]
    assert list(table.columns)[:16] == ["time_s", "width_s", *per_channel, "i", "q", "u", "v", "dop", "flags"]
    assert table.empty


def test_one_export_holds_runs_of_every_kind(node, water, tmp_path):
    assert api.read_particles(node).empty
    before = pd.Timestamp.now("UTC")
    run("edge", "run", node, "--source", water)
    api.deploy(SEAWATER_MODEL, node)
    np.save(tmp_path / "cut.npy", np.load(water).reshape(40, 4000, 4)[:, 1500:2500])
    run("edge", "run", node, "--source", tmp_path / "cut.npy")
    table = api.read_particles(node)
    streamed, cut = table[table["run"] == 1], table[table["run"] == 2]
    assert streamed[["label", "model_id", "window"]].isna().all(axis=None)
    assert cut["window"].tolist() == list(range(40))
    assert np.mean(cut["label"].to_numpy() == api.classify(SEAWATER_MODEL, water)["label"].to_numpy()) > 0.9
    started = streamed["time_utc"] - pd.to_timedelta(streamed["time_s"], unit="s")
    assert before < started.min() <= started.max() < pd.Timestamp.now("UTC")
    assert started.max() - started.min() < pd.Timedelta(2, "us")
    assert set(table["clock"]) == {"replayed"}
    assert len(api.read_particles(node, run=2)) == 40
    with pytest.raises(api.PolarpulseError, match="has no run 3"):
        api.read_particles(node, run=3)


def test_a_class_name_is_never_a_formula(node, water, tmp_path):
    api.deploy(variant(classes=tuple(f'=1+{index},"x"' for index in range(8))), node)
    run("edge", "run", node, "--source", water)
    with Records(node) as records:
        for name in ("out.csv", "out.parquet"):
            write_tables(node_tables(IntervalStore(records)), tmp_path / name)
    labels = pd.read_parquet(tmp_path / "out.parquet")["label"]
    assert labels.str.startswith("=1+").all()
    assert pd.read_csv(tmp_path / "out.csv")["label"].equals("'" + labels)


def test_kept_waveforms_come_back_as_a_recording(node, water, tmp_path):
    kept = tmp_path / "kept.csv"
    assert "has kept no waveforms" in refusal("host", "export", node, "--waveforms", "--out", kept)
    (node / "node.toml").write_text("[storage]\nwaveforms_per_minute = 600\n")
    run("edge", "run", node, "--source", water)
    assert run_json("host", "export", node, "--waveforms", "--out", kept)["waveforms"] == 40
    assert json.loads(kept.with_suffix(".json").read_text())["unit"] == "V"
    particles = api.read_particles(node)
    assert pd.read_csv(kept)["id"].unique() == pytest.approx(particles["time_s"])
    assert api.detect(kept, "seawater")["height_p0"].to_numpy() == pytest.approx(
        particles["height_p0"], rel=0.05
    )
    with Records(node) as records:
        with pytest.raises(api.PolarpulseError, match="run 7 kept no waveforms; these did: 1"):
            export_waveforms(records, kept, RecordFilter(run=7))
        with pytest.raises(api.PolarpulseError, match=r"as a \.csv"):
            export_waveforms(records, tmp_path / "kept.parquet")


def test_a_failure_leaves_the_old_table(water, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("earlier")
    samples = np.load(water).astype(np.float32)
    samples[-1, 0] = np.nan
    np.save(water, samples)
    assert "is NaN" in refusal("host", "detect", water, "--instrument", "seawater", "--out", out)
    assert "is the recording itself" in refusal(
        "host", "detect", out, "--instrument", "seawater", "--out", out
    )
    assert "must end in .csv or .parquet" in refusal(
        "host", "classify", SEAWATER_MODEL, water, "--out", "x.xls"
    )
    assert (out.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)


def test_a_sidecar_dates_a_recordings_particles_and_intervals(node, water):
    water.with_suffix(".json").write_text('{"start_utc": "2026-06-01T14:30:00+02:00"}')
    run("edge", "run", node, "--source", water)
    began, particles = pd.Timestamp("2026-06-01T12:30Z"), api.read_particles(node)
    assert (particles["time_utc"] - began).dt.total_seconds().tolist() == pytest.approx(
        particles["time_s"], abs=2e-6
    )
    assert set(particles["clock"]) == {"stated"}
    assert api.read_intervals(node)["start_utc"].min() == began
