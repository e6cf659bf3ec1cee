"""Size distributions from beads, and biomass from declared factors."""

import shutil

import numpy as np
import pandas as pd
import pytest

from edge.contracts.instrument import load_instrument
from edge.contracts.intervals import QcFlag
from host import api
from hw_sim.testing import Simulation
from tests.host.export.nodes import host, set_start
from tests.host.export.sized import Rig, mean_volume_um3, sample_with_biovolumes, spheres
from tests.host.web.dashboard.seasons import BEGAN
from tests.support import commands
from tests.support.bundles import variant
from tests.support.fleet import deliver, messages_of, sql
from tests.support.simulated_water import new_node, run_node, seawater

SMALL, LARGE = "polystyrene-2um", "polystyrene-10um"
BOTH = {"mixture": {SMALL: 1, LARGE: 1}}
LIMITS = ["concentration_per_ml_low", "concentration_per_ml_high"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("rig"), seawater(), count=400)


@pytest.fixture(scope="module")
def node(rig):
    """Both beads under a model: a quiet run, and one whose threshold is thrice as high."""
    folder = new_node(rig.folder / "north", variant())
    for run, noise in enumerate((1.5e-6, 4.5e-6), start=1):
        (folder / "node.toml").write_text(f'[quality]\nserviced = "{run}"')
        run_node(folder, [rig.signal(BOTH, run, noise_v_per_root_hz=noise)[0]], rig.instrument)
        set_start(folder, run, BEGAN.replace(minute=run))
    return folder


def share_at(table, diameter_um):
    holds = (table["optical_diameter_low_um"] <= diameter_um) & ~(
        table["optical_diameter_high_um"] < diameter_um
    )
    return table[holds]["share_of_class"].item()


@pytest.mark.parametrize(("diameter_um", "seed"), [(2, 1), (10, 2), (3, 3), (7, 4), (1.2, 5), (16, 6)])
def test_beads_land_in_their_bin_or_are_flagged_as_beyond_the_calibration(rig, diameter_um, seed):
    table, diameters, per_ml = rig.measure(spheres(diameter_um), seed)
    assert share_at(table, diameter_um) > 0.85
    fullest = table.loc[table["share_of_class"].idxmax()]
    assert fullest["size_is_calibrated"] == (2 <= diameter_um <= 10)
    assert fullest[LIMITS[0]] < len(diameters) * per_ml < fullest[LIMITS[1]]
    assert (table.drop(fullest.name)[LIMITS[0]] == 0).all()
    assert fullest["size_calibration"] == f"{SMALL}, {LARGE} (origin simulated)"


def test_an_export_by_day_counts_days(node, tmp_path):
    said = commands.run("host", "export", node, "--per", "day", "--out", tmp_path / "a.csv")
    assert "Wrote 1 day to" in said


def test_each_class_has_its_sizes_across_thresholds_and_ashore_and_in_netcdf(node, tmp_path):
    host("export", node, "--sizes", "--per", "hour", "--per-volume", "L", "--out", tmp_path / "a.csv")
    table, whole = pd.read_csv(tmp_path / "a.csv"), api.read_intervals(node, "hour").set_index("class")
    for name, diameter_um in ((SMALL, 2), (LARGE, 10)):
        own = table[table["class"] == name]
        assert share_at(own, diameter_um) > 0.85
        assert own["concentration_per_l"].sum() == pytest.approx(1000 * whole["concentration_per_ml"][name])
    for name in ("north", "south"):
        deliver(tmp_path / "store", list(messages_of(node, name)))
    data = (
        api.open_dataset(tmp_path / "store", "hour", sizes=True, per_volume="L")
        .sel(node="south")
        .isel(time=0)
    )
    found = data["class_size_concentration_per_l_high"].sel(class_name=LARGE)
    assert found.values == pytest.approx(own["concentration_per_l_high"].to_numpy(), rel=1e-6)
    np.testing.assert_allclose(found["optical_diameter_high_um"], own["optical_diameter_high_um"], rtol=1e-6)
    assert float(data["total_size_share_of_class"].sum()) == pytest.approx(1)
    assert float(data["total_count"]) == whole["count"]["total"]


def test_faulty_intervals_have_no_sizes_and_widen_those_of_their_hour(node, tmp_path, capsys):
    own = shutil.copytree(node, tmp_path / "north")
    clean = api.read_intervals(own, "hour", sizes=True).query("kind == 'total'")
    dimmer = sql(own, "SELECT id FROM runs ORDER BY particles")[0][0]
    sql(own, "UPDATE intervals SET faults = ? WHERE run = ?", int(QcFlag.FOULING), dimmer)
    assert set(api.read_intervals(own, sizes=True)["run"]) == {3 - dimmer}
    assert "1 of 2 intervals have no sizes" in capsys.readouterr().err
    hour = api.read_intervals(own, "hour", sizes=True).query("kind == 'total'")
    assert (hour["share_of_class_high"].to_numpy() > clean["share_of_class_high"].to_numpy() + 0.2).all()


def test_a_later_calibration_sizes_past_runs_of_the_same_optics(rig, tmp_path):
    old = new_node(tmp_path / "old")
    run_node(old, [rig.signal(spheres(4.6), 7)[0]], seawater().model_copy(update={"flow": None}))
    with pytest.raises(api.PolarpulseError, match="has no interval with sizes"):
        api.read_intervals(old, sizes=True)
    table = api.read_intervals(old, sizes=rig.file)
    assert (share_at(table, 4.6) > 0.8, table["concentration_per_ml"].isna().all()) == (True, True)
    with pytest.raises(api.PolarpulseError, match=r"has no \[sizing\]"):
        api.read_intervals(old, sizes=old / "instrument.toml")
    (other := tmp_path / "other.toml").write_text(rig.file.read_text().replace("520", "635"))
    with pytest.raises(api.PolarpulseError, match="run 1 has other optics"):
        api.read_intervals(old, sizes=other)


def test_sizes_that_scatter_alike_share_a_bin(tmp_path):
    rig = Rig(tmp_path, load_instrument("aerosol"), beads_um=(0.5, 1), count=200)
    # At this angle a sphere of 0.7 um outshines one of 1 um.
    assert rig.instrument.sizing.edges_um == (0.383, 0.562, 1.21)
    assert share_at(rig.measure(spheres(0.7), 1)[0], 0.7) > 0.9


@pytest.mark.parametrize(
    ("name", "scenario", "seconds", "message"),
    [
        ("polystyrene-4um", spheres(15), 3, r"polystyrene-4um gives \S+ times the light"),
        ("polystyrene-4um", spheres(1.3, 3, 12), 4, "unlike beads of one size"),
        ("polystyrene-30um", spheres(30), 3, "are clipped"),
        ("polystyrene-4um", spheres(4), 1, "100 are needed"),
    ],
)
def test_beads_that_cannot_calibrate_are_refused(rig, tmp_path, name, scenario, seconds, message):
    shutil.copytree(rig.folder / "beads" / SMALL, tmp_path / SMALL)
    rig.record(name, scenario, captures=tmp_path, seconds=seconds)
    with pytest.raises(api.PolarpulseError, match=message):
        rig.calibrate(tmp_path)


@pytest.mark.parametrize("seed", [1, 2])
def test_declared_biovolume_holds_the_truth(tmp_path, seed):
    names, kinds = ("dunaliella", "phaeocystis"), Simulation("seawater").scenario.particles
    factors = {name: {"biovolume_um3": mean_volume_um3(kinds[name]), "uncertainty": 0.1} for name in names}
    node = new_node(tmp_path / "node", variant(training={"factors": factors}))
    samples, truth = sample_with_biovolumes(10, rate_per_s=40, mixture=dict.fromkeys(names, 1), seed=seed)
    run_node(node, [samples])
    table = api.read_intervals(node).set_index("class")
    for name in names:
        low, high = (table[f"biovolume_mm3_per_ml_{end}"][name] for end in ("low", "high"))
        assert truth[name] / 2 < low < truth[name] < high < 2 * truth[name]
    assert set(table["biovolume_mm3_per_ml"].dropna().index) == set(names)

    (classes := tmp_path / "classes.toml").write_text("[dunaliella]\ncarbon_pg = 50\nmass_pg = 400")
    data = api.open_dataset(node, classes=classes, per_volume="m3").sel(class_name="dunaliella").isel(time=0)
    per_ml = table["concentration_per_ml"]["dunaliella"]
    found = float(data["class_carbon_ug_per_m3"]), float(data["class_mass_ug_per_m3"])
    assert (found, data["class_mass_ug_per_m3"].units) == (
        pytest.approx((50 * per_ml, 400 * per_ml)),
        "ug m-3",
    )
