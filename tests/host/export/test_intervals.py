"""Intervals as tables and as NetCDF."""

import resource
import tracemalloc
from datetime import timedelta

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray

from edge.acquire.source import Windows
from edge.contracts.intervals import QcFlag
from edge.contracts.settings import read_settings
from edge.runtime.run import AcquisitionRun
from host import api
from host.export import interval_tables
from tests.host.export.nodes import BEGAN, CLASSES, FIRST, FORMULA, MARKUP, SECOND, host, make_bare, prolong
from tests.support.commands import refusal
from tests.support.fleet import sql
from tests.support.signals import seawater_counts
from tests.support.simulated_water import Replay, intervals_of, new_node, seawater


def add_cut_run(node):
    source = Replay(seawater(rate_hz=200_000), [Windows(seawater_counts(3), np.arange(4) * 4000)])
    source.segmented = True
    AcquisitionRun(node, read_settings(node), source).run()


def test_the_table_has_a_row_per_interval_and_class(buoy, tmp_path):
    assert host("export", buoy, "--per", "interval", "--out", tmp_path / "a.csv")["intervals"] == 8
    table = pd.read_csv(tmp_path / "a.csv", dtype={"model_id": str})
    assert table.groupby("run").size().tolist() == [2, 4 * 10, 2 * 10]
    assert table.groupby("run")["model_id"].first().tolist()[1:] == [FIRST.model_id, SECOND.model_id]
    rows = table.query("run == 2 and `class` == 'dunaliella'")
    expected = [one.classes["dunaliella"] for one in intervals_of(buoy, run=2)]
    assert rows["count"].tolist() == [one.count for one in expected]
    assert rows["concentration_per_ml_high"].tolist() == pytest.approx(
        [one.concentration_per_ml.high for one in expected]
    )
    assert set(rows["taxon_lsid"]) == {"urn:lsid:marinespecies.org:taxname:178972"}
    assert table.query("`class` == 'phaeocystis'")["taxon"].isna().all()
    assert set(table.query("`class` == 'total'")["kind"]) == {"class", "total"}
    assert set(table.query("run == 3")["dead_channels"]) == {"lcp"}
    assert table[["origin", "longitude", "institution"]].drop_duplicates().to_numpy().tolist() == [
        ["simulated", -7.9, "'=Institute"]
    ]
    assert {f"'{FORMULA}", MARKUP} < set(table["class"])


def test_hours_add_up_but_never_across_models(buoy):
    fine, hours = api.read_intervals(buoy), api.read_intervals(buoy, "hour")
    assert hours.query("kind == 'total'")["duration_s"].tolist() == [2, 2, 2, 2]
    by_class = ["kind", "class"]
    assert hours.groupby(by_class)["count"].sum().equals(fine.groupby(by_class)["count"].sum())
    assert api.read_intervals(buoy, "day").query("kind == 'total'")["duration_s"].tolist() == [2, 4, 2]
    assert FORMULA in set(fine["class"])


def test_netcdf_holds_what_the_node_reported_in_order_of_time(buoy, tmp_path, monkeypatch):
    monkeypatch.setattr(interval_tables, "INTERVALS_PER_BATCH", 3)
    host("export", buoy, "--out", tmp_path / "a.nc")
    data = xarray.load_dataset(tmp_path / "a.nc")
    intervals = sorted(intervals_of(buoy), key=lambda one: one.start_utc)
    assert data["run"].values.tolist() == [2] * 4 + [3] * 2 + [1] * 2
    assert data["time_bounds"].values[0, 0] == np.datetime64(BEGAN.replace(tzinfo=None))
    assert data["model_id"].values.tolist() == [one.model_id or "" for one in intervals]
    assert data["class_name"].values.tolist() == [*CLASSES, "newcomer"]
    for name, row in zip(
        data["class_name"].values, data["class_concentration_per_ml_low"].values, strict=True
    ):
        lows = [
            one.classes[name].concentration_per_ml.low if name in one.classes else np.nan for one in intervals
        ]
        assert row == pytest.approx(lows, rel=1e-6, nan_ok=True)
    assert data["total_count"].values.tolist() == [one.total.count for one in intervals]
    assert data["qc_aggregate"].values.tolist() == [one.flags["aggregate"] for one in intervals]
    assert np.flatnonzero(data["status_flag"].values & QcFlag.DEAD_CHANNEL).tolist() == [4, 5]

    # The checker cannot pair these without a network.
    assert dict(zip(data["taxon_name"].values, data["taxon_lsid"].values, strict=True)) == {
        "Cryptomonas": "",
        "Dunaliella salina": "urn:lsid:marinespecies.org:taxname:178972",
        "Conticribra weissflogii": "urn:lsid:marinespecies.org:taxname:623754",
    }
    by_taxon = data["taxon_concentration_per_ml"]
    assert by_taxon.standard_name == "number_concentration_of_biological_taxon_in_sea_water"
    np.testing.assert_array_equal(by_taxon[1], data["class_concentration_per_ml"][2])
    # The second model has that class, but does not say that it is Cryptomonas.
    assert by_taxon[0].notnull().values.tolist() == [True] * 4 + [False] * 4
    assert (data.featureType, data.institution, float(data["depth"])) == ("timeSeries", "=Institute", 1.5)
    assert (data.data_origin, "simulated" in data.title) == ("simulated", True)


def test_nothing_is_invented(bare, tmp_path, capsys):
    host("export", bare, "--out", tmp_path / "a.nc")
    assert "has no position" in capsys.readouterr().err
    with netCDF4.Dataset(tmp_path / "a.nc") as data:
        assert data["total_rate_per_s"][0] == pytest.approx(40, rel=0.5)
        words = (
            "concentration",
            "class_",
            "taxon",
            "latitude",
            "depth",
            "creator",
            "institution",
            "geospatial",
        )
        assert not [
            name for name in (*data.variables, *data.ncattrs()) if any(word in name for word in words)
        ]
    table = api.read_intervals(bare)
    assert table[["concentration_per_ml", "model_id", "calibration_id"]].isna().all(axis=None)


def test_options_give_position_and_taxa(buoy, bare, tmp_path):
    out, classes = tmp_path / "a.nc", tmp_path / "classes.toml"
    classes.write_text('[phaeocystis]\nname = "Phaeocystis globosa"\naphia_id = 160538\n')
    host(
        "export",
        buoy,
        "--out",
        out,
        "--site",
        "latitude=-3",
        "--site",
        "license=CC-BY=4",
        "--classes",
        classes,
    )
    data = xarray.load_dataset(out)
    assert (float(data["latitude"]), float(data["longitude"]), data.license) == (-3, -7.9, "CC-BY=4")
    assert data["taxon_name"].values.tolist() == ["Phaeocystis globosa"]
    assert api.open_dataset(bare, site={"height_m": 10})["height"].positive == "up"


def test_only_sea_water_is_called_sea_water(own_buoy):
    (own_buoy / "node.toml").write_text("[site]\nheight_m = 3")
    data = api.open_dataset(own_buoy, "day")
    assert "standard_name" not in data["taxon_concentration_per_ml"].attrs
    assert data["total_concentration_per_ml"].standard_name.endswith("aerosol_particles_in_air")


@pytest.mark.parametrize(("site", "in_air"), [("", True), ("depth_m = 1", False)])
def test_an_aerosol_instrument_is_in_air_unless_it_has_a_depth(own_buoy, site, in_air):
    (own_buoy / "node.toml").write_text(f"[site]\n{site}")
    sql(own_buoy, "UPDATE runs SET instrument = json_set(instrument, '$.name', 'aerosol-17')")
    classes = own_buoy / "classes.toml"
    classes.write_text('[dunaliella]\nname = "Dunaliella salina"\naphia_id = 178972')
    data = api.open_dataset(own_buoy, "day", classes=classes)
    assert ("standard_name" in data["total_concentration_per_ml"].attrs) == in_air
    assert ("standard_name" in data["taxon_concentration_per_ml"].attrs) != in_air


def test_a_range_takes_the_intervals_whose_middles_it_holds(buoy):
    limits = {"start": "2026-06-02T00:59:59.4+02:00", "end": BEGAN + timedelta(seconds=3.4)}
    data = api.open_dataset(buoy, **limits)
    table = api.read_intervals(buoy, **limits)
    assert table["start_utc"].unique().tolist() == [BEGAN + timedelta(seconds=s) for s in (1, 2)]
    counts = table[table["class"] == FORMULA]["count"]
    assert data["class_count"].sel(class_name=FORMULA).values.tolist() == counts.tolist()
    assert data.model_ids == FIRST.model_id


def test_segmented_pulses_are_in_tables_but_in_no_time_series(own_buoy, tmp_path, capsys):
    add_cut_run(own_buoy)
    assert api.read_intervals(own_buoy, run=4).query("kind == 'total'")["count"].tolist() == [3]
    assert host("export", own_buoy, "--out", tmp_path / "a.nc")["intervals"] == 8
    assert "span no time: run 4" in capsys.readouterr().err
    with pytest.raises(api.PolarpulseError, match="only segmented pulses"):
        api.open_dataset(own_buoy, run=4)
    host("report", own_buoy, "--run", 4, "--out", tmp_path / "a.html")
    assert "<h2>Counts</h2>" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_node_with_no_records(tmp_path, capsys):
    node = new_node(tmp_path / "node")
    assert host("export", node, "--per", "day", "--out", tmp_path / "a.csv")["intervals"] == 0
    assert "no intervals yet" in capsys.readouterr().err
    assert "concentration_per_ml" in pd.read_csv(tmp_path / "a.csv")
    for command, name in (("export", "a.nc"), ("export", "a.fcs"), ("report", "a.html")):
        with pytest.raises(api.PolarpulseError, match=r"has recorded no \w+ yet"):
            host(command, node, "--out", tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "node"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.xlsx", r"must end in \.csv, \.parquet, \.fcs or \.nc"),
        ("a.nc --per particle", "holds intervals"),
        ("a.fcs --per hour", "holds particles"),
        ("a.csv --waveforms --per hour", "leave out --per"),
        ("a.nc --start 01/06/2026", "is not a time"),
        ("a.nc --start 2026-06-02 --end 2026-06-01", "is not before the end"),
        ("a.nc --start 2027-01-01", "in that time; it has records from 2026-06-01T22:59:58Z to"),
        ("a.nc --run 9", "has no run 9"),
        ("a.nc --site latitude", "KEY=VALUE"),
        ("a.nc --site lattitude=3", "did you mean 'latitude'"),
        ("a.nc --site latitude=91", "less than or equal to 90"),
        ("a.nc --classes none.toml", "No such file"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(buoy, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(api.PolarpulseError, match=message):
        host("export", buoy, "--out", *options.split())
    assert not list(tmp_path.iterdir())


def test_an_unknown_period_is_refused(buoy):
    with pytest.raises(api.PolarpulseError, match="not per 'week'"):
        api.read_intervals(buoy, "week")


@pytest.mark.parametrize("name", ["particles.csv", "particles.fcs"])
def test_taxa_are_refused_for_an_export_of_particles(buoy, tmp_path, name):
    (classes := tmp_path / "classes.toml").write_text("")
    assert "drop --classes" in refusal("host", "export", buoy, "--out", tmp_path / name, "--classes", classes)
    assert not (tmp_path / name).exists()


def test_a_full_disk_leaves_the_old_file(buoy, tmp_path):
    out = tmp_path / "a.nc"
    out.write_text("earlier")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "check the free space" in refusal("host", "export", buoy, "--out", out, preexec_fn=limit_files)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("name", ["a.nc", "a.csv"])
def test_memory_does_not_grow_with_the_record(name, tmp_path, monkeypatch):
    monkeypatch.setattr(interval_tables, "INTERVALS_PER_BATCH", 30)
    node, peaks = make_bare(tmp_path / "node"), []
    # The first export loads libraries.
    for copies in (1, 60, 240):
        prolong(node, 1, copies, every_s=1)
        tracemalloc.start()
        assert host("export", node, "--per", "interval", "--out", tmp_path / name)["intervals"] == copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # The reader's page of stored rows still grows at this size, by far less than estimated intervals would.
    assert peaks[2] - peaks[1] < 180 * 1500
