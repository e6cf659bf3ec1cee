"""Calibrating as a user does, and what it does for a model."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from edge.contracts.instrument import load_instrument
from edge.contracts.manifest import Encoding
from edge.contracts.settings import DATABASE_FILE
from edge.records.reader import Records
from edge.runtime.folder import create_node
from host.api import classify, detect, read_particles
from host.calibrate.procedure import calibrate
from host.export.waveforms import export_waveforms
from hw_sim.testing import record
from tests.host.calibrate.bench import LINEAR, take_beads, take_captures
from tests.support.bundles import SEAWATER_MODEL, variant
from tests.support.calibrations import with_correction
from tests.support.commands import refusal, run, run_json


def test_with_no_captures_it_says_which_to_take(tmp_path):
    guide = run("host", "calibrate", "--instrument", "seawater")
    assert "edge record NODE --out captures --label linear-135" in guide
    message = refusal("host", "calibrate", tmp_path / "new", "--instrument", "aerosol")
    assert message.endswith("record dark, linear-0, linear-45, linear-90, linear-135, linear-20, linear-110")


def test_from_captures_to_a_nodes_records(tmp_path):
    node, captures = tmp_path / "node", take_captures(tmp_path / "captures", "aerosol", 1, LINEAR)
    beads, own = take_beads(captures, "aerosol", 1, 200), node / "instrument.toml"
    create_node(node, "aerosol")
    options = "--instrument", own, "--out", own, "--medium-index", 1, "--aperture-deg", 4
    result = run_json("host", "calibrate", captures, *options)
    named = result["calibration_id"]
    assert load_instrument(own).calibration_id == named
    assert [arm["angle_deg"] for arm in result["arms"]] == [10, 30, 85]
    assert result["beads"]["psl-1um"]["agrees"]

    encoding = Encoding(framing={}, summary_centre=[0] * 20, summary_scale=[1] * 20)
    (tmp_path / "m.pulsemodel").write_bytes(
        variant(instrument=load_instrument(own), encoding=encoding).packed
    )
    text = run("host", "calibrate", captures, "--instrument", "aerosol", "--match", tmp_path / "m.pulsemodel")
    assert "condition number 1.4" in text
    assert f"Give --out to keep calibration {named}" in text

    run("edge", "run", node, "--source", beads)
    with closing(sqlite3.connect(node / DATABASE_FILE)) as database:
        assert database.execute("SELECT DISTINCT calibration FROM blocks").fetchall() == [(named,)]
    particles = read_particles(node)
    assert set(particles.calibration_id) == {named}
    assert particles.q_85.equals(detect(beads, own).q_85)
    assert detect(beads, "aerosol").calibration_id.isna().all()
    with Records(node) as records:
        export_waveforms(records, tmp_path / "kept.csv")
    assert set(detect(tmp_path / "kept.csv", "aerosol").calibration_id) == {named}

    options = "--instrument", own, "--out", tmp_path / "sizes.csv", "--indices", 1.595, 1.595
    assert run_json("host", "spheres", beads, *options)["fits"]["unique"] > 180
    assert pd.read_csv(tmp_path / "sizes.csv").diameter_um.median() == pytest.approx(1, abs=0.01)


def test_a_model_moves_between_calibrated_units(tmp_path, capsys):
    """The stored model knows unit 0 raw, so unit 1 is taken to the ideal instrument and on to unit 0."""
    plain, hardware = load_instrument("seawater"), {"gain_error": 0.1, "analyser_error_deg": 3}
    mixings, tables = [], []
    for unit, errors in enumerate(({}, hardware)):
        captures = take_captures(tmp_path / f"captures-{unit}", unit=unit, hardware=errors)
        mixings.append(calibrate(captures, plain).calibration.mixing(plain.channels))
        options = {"rate_per_s": 137, "evenly_spaced": True, "hardware": {"unit": unit, **errors}}
        record(tmp_path / f"{unit}.wav", "seawater", 5, seed=7, **options)
    like_first = with_correction(plain, np.linalg.solve(*mixings))
    for unit, instrument in ((0, plain), (1, plain), (1, like_first)):
        found = classify(SEAWATER_MODEL, tmp_path / f"{unit}.wav", instrument)
        truth = pd.read_csv(tmp_path / f"{unit}.truth.csv")
        tables.append(pd.merge_asof(found, truth, on="time_s", direction="nearest"))
    at_home, uncalibrated, calibrated = ((table.top_class == table["class"]).mean() for table in tables)
    assert calibrated > at_home - 0.02
    assert uncalibrated < at_home - 0.05
    assert capsys.readouterr().err.count("the model was trained without a calibration") == 1
