"""A whole store in one file, on one grid."""

import shutil
import socket
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import xarray

from edge.records.clock import utc_in_microseconds
from host import api
from host.export import interval_tables, netcdf_layout, spool
from host.store.grid import Grid, zone_named
from host.web import fleet_report
from host.web.headlines import round_figure
from tests.host.export.nodes import FIRST, SECOND, host, passes_cf, prolong, set_start
from tests.host.web.pages import charts, drawn_texts, firsts
from tests.support.fleet import deliver, messages_of, sql

# Berlin's clocks go back on the 25th.
AUTUMN = datetime(2026, 10, 23, 22, tzinfo=UTC)
DATES = ["2026-10-24", "2026-10-25", "2026-10-26", "2026-10-27", "2026-10-28"]
BY_DAY = "--per", "day", "--timezone", "Europe/Berlin"
PLACED = "--site", "latitude=54.2", "--site", "longitude=7.9"


@pytest.fixture(scope="module")
def store(buoy, bare, tmp_path_factory):
    """North reports hourly for three days, and east every four hours from late on the second.

    South has no model, then one and then another, all within the fifth day. West has no model or flow.
    """
    folder = tmp_path_factory.mktemp("fleet")
    north, east, south = (shutil.copytree(buoy, folder / name) for name in ("north", "east", "south"))
    prolong(north, 2, 73, every_s=3600)
    set_start(north, 2, AUTUMN)
    prolong(east, 3, 7, every_s=4 * 3600)
    set_start(east, 3, AUTUMN + timedelta(hours=43, minutes=7))
    sql(south, "UPDATE anchors SET utc_ns = ? + run * 60e9", (AUTUMN.timestamp() + 100 * 3600) * 10**9)
    west = shutil.copytree(bare, folder / "west")
    set_start(west, 1, AUTUMN)
    for node in (north, east, south, west):
        deliver(folder / "store", list(messages_of(node, name=node.name)))
        shutil.copy(node / "node.toml", folder / "store" / node.name)
    return folder / "store"


@pytest.mark.filterwarnings("ignore:The ioos_sos checker is deprecated")
@pytest.mark.parametrize(
    ("node", "options"),
    [("", BY_DAY), ("west", ()), ("west", (*PLACED, "--site", "depth_m=2")), ("west", (*PLACED, *BY_DAY))],
)
def test_netcdf_passes_cf_offline(store, node, options, tmp_path, monkeypatch):
    """The checker is slow, so the other shapes of file are left to tests/benchmarks/fleet.py."""
    out, lookups = tmp_path / "a.nc", []
    host("export", store / node, "--out", out, *options)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: lookups.append(address) or [])
    assert (passes_cf(out), lookups) == (True, [])


@pytest.mark.parametrize("cells", [2, 2048])
def test_nodes_line_up_on_one_time_for_each_local_day(store, monkeypatch, cells):
    monkeypatch.setattr(netcdf_layout, "_CELLS_PER_BLOCK", cells)
    monkeypatch.setattr(interval_tables, "INTERVALS_PER_BATCH", cells)
    data = api.open_dataset(store, "day", timezone="europe/berlin")
    assert (data["date"].values.tolist(), data.featureType) == (DATES, "timeSeries")
    assert (data["time_bounds"].diff("ends")[:, 0] / np.timedelta64(1, "h")).values.tolist() == [
        24,
        25,
        24,
        24,
        24,
    ]
    assert data["duration_s"].to_pandas().fillna(0).T.to_dict("list") == {
        "east": [0, 1, 6, 0, 0],
        "north": [24, 25, 24, 0, 0],
        "south": [0, 0, 0, 0, 8],
        "west": [1, 0, 0, 0, 0],
    }
    assert (data["qc_aggregate"] == 9).equals(data["duration_s"].isnull())
    has_newcomer = data["class_count"].sel(class_name="newcomer").notnull().any("time")
    assert data["node"][has_newcomer].values.tolist() == ["east", "south"]
    alone = api.read_intervals(store / "north", "day", timezone="Europe/Berlin").query(
        "`class` == 'dunaliella'"
    )
    north = data.sel(node="north").isel(time=slice(3))
    for found in (north["class_concentration_per_ml"][2], north["taxon_concentration_per_ml"][1]):
        assert found.values == pytest.approx(alone["concentration_per_ml"].to_numpy(), rel=1e-6)
    assert np.isnan(data["latitude"].values).tolist() == [False, False, False, True]


def test_a_day_with_several_models_is_their_mean_in_netcdf_and_apart_in_a_table(store):
    data = api.open_dataset(store / "south", "day").isel(time=0)
    parts = api.read_intervals(store / "south", "day").query("kind == 'total'")
    assert (parts["start_utc"].nunique(), parts["first_utc"].nunique(), int(data["setups"])) == (1, 3, 3)
    assert str(data["model_id"].values) == f"{FIRST.model_id}|{SECOND.model_id}"
    mean = np.average(parts["rate_per_s"], weights=parts["live_s"])
    assert float(data["total_rate_per_s"]) == pytest.approx(mean)
    # One part had a dead channel.
    assert int(data["qc_aggregate"]) == 4
    table = api.read_intervals(store / "south", "day").query("kind == 'class'")
    for name in ("dunaliella", "thalassiosira", "newcomer"):
        own, found = table[table["class"] == name], data.sel(class_name=name)
        assert float(found["class_live_s"]) == pytest.approx(own["live_s"].sum())
        mean = np.average(own["concentration_per_ml_low"], weights=own["live_s"])
        assert float(found["class_concentration_per_ml_low"]) == pytest.approx(mean)
    # The second model has the first one's Cryptomonas, but does not call it that.
    assert data["taxon_name"].values.tolist() == ["Dunaliella salina", "Conticribra weissflogii"]


def test_a_table_names_each_node_and_has_the_columns_of_all(store, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_BYTES_PER_PROCESS", 1)
    host(
        "export",
        store,
        "--out",
        tmp_path / "a.parquet",
        "--start",
        "2026-10-25",
        "--per-volume",
        "L",
        *BY_DAY,
    )
    table = pd.read_parquet(tmp_path / "a.parquet")
    totals = table.query("kind == 'total'")
    assert totals.groupby("node")["date"].agg(list).to_dict() == {
        "east": DATES[1:3],
        "north": DATES[1:3],
        "south": DATES[4:] * 3,
    }
    assert totals.query("node == 'north'")["duration_s"].tolist() == [25, 24]
    alone = api.read_intervals(store / "east", "day", timezone="Europe/Berlin")
    east = table.query("node == 'east'")
    for name in ("concentration_per_{}", "concentration_per_{}_low", "detection_limit_per_{}"):
        np.testing.assert_allclose(east[name.format("l")], 1000 * alone[name.format("ml")])
    np.testing.assert_allclose(east["volume_ml"], alone["volume_ml"])


def test_intervals_as_recorded_have_times_of_their_own(store):
    data, table = api.open_dataset(store), api.read_intervals(store).query("kind == 'total'")
    assert data["time"].notnull().sum("obs").values.tolist() == [7, 73, 8, 1]
    counts, expected = data["total_count"].values, table.sort_values(["node", "start_utc"])
    assert counts[~np.isnan(counts)].tolist() == expected["count"].tolist()
    assert data["time_bounds"].notnull().all("ends").equals(data["time"].notnull())


def test_late_messages_join_their_day_and_hourly_sums_change_nothing(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    late = shutil.copytree(store / "north", tmp_path / "store" / "north")
    sql(late, "UPDATE intervals SET first_frame = first_frame / 6, end_frame = end_frame / 6")
    sql(late, "UPDATE anchors SET utc_ns = utc_ns - 6 * 3600e9")
    sql(late, "UPDATE intervals SET id = id + 1000 WHERE number < 3")
    plain = api.read_intervals(late.parent, "day", timezone="Asia/Kolkata")
    # Midnight there is 150 minutes after the first interval.
    assert plain.query("kind == 'total'")["duration_s"].tolist() == [15, 58]
    monkeypatch.setattr(spool, "_WORTH_CACHING", 0)
    pd.testing.assert_frame_equal(
        api.read_intervals(late.parent, "day", timezone="+5:30").drop(columns="time_zone"),
        plain.drop(columns="time_zone"),
    )
    assert list(tmp_path.glob("polarpulse/*/*.sqlite"))


def test_a_node_that_cannot_be_read_or_has_a_wild_clock_hides_no_other(store, tmp_path, capsys):
    own = shutil.copytree(store, tmp_path / "store")
    (own / "east" / "records.sqlite").write_bytes(b"no database" * 100)
    sql(own / "west", "UPDATE anchors SET utc_ns = 0")
    result = host("export", own, "--out", tmp_path / "a.nc", *BY_DAY)
    assert (result["nodes"], [*result["unreadable"]]) == (3, ["east"])
    assert "Left out east: " in capsys.readouterr().err
    data = xarray.load_dataset(tmp_path / "a.nc")
    assert (data["date"].values.tolist(), data.unreadable_nodes) == (["1970-01-01", *DATES], "east")
    sql(own / "west", "DROP TABLE alerts")
    host("report", own, "--out", tmp_path / "a.html", "--end", "2026-01-01")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert ("east is left out" in page, "west: its alerts cannot be read" in page) == (True, True)
    for name in ("north", "south", "west"):
        (own / name / "node.toml").write_text("[")
    with pytest.raises(api.PolarpulseError, match="none of its nodes"):
        api.read_intervals(own)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("a.fcs", "is a store of 4 nodes, and this needs one"),
        ("a.nc --run 1", "numbers its own runs"),
        ("a.nc --site latitude=3", "a latitude of its own"),
        ("a.nc --start 2030-01-01", "none of its nodes has intervals to give"),
        ("a.nc --timezone berlin", "did you mean Europe/Berlin"),
        ("a.nc --per-volume gallon", "per mL, L, cm3, m3, not per 'gallon'"),
    ],
)
def test_mistakes_are_named_and_leave_no_file(store, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(api.PolarpulseError, match=message):
        host("export", store, "--out", *options.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("zone", "year", "odd_hours"),
    [
        ("Europe/Berlin", 2026, [23, 25]),
        ("Australia/Lord_Howe", 2026, [24.5, 23.5]),
        # These change at midnight, or go back across it, or skipped a date.
        ("America/Santiago", 2026, [25, 23]),
        ("America/Havana", 2026, [23, 25]),
        ("America/St_Johns", 2010, [23, 25]),
        ("Pacific/Apia", 2011, [25, 23]),
        ("-03:30", 2026, []),
    ],
)
def test_local_days_tile_the_year(zone, year, odd_hours):
    grid, first_us = Grid("day", zone_named(zone)), utc_in_microseconds(datetime(year, 1, 3))
    moments = range(first_us, first_us + 365 * 86_400 * 10**6, 1800 * 10**6)
    steps = {at: grid.step_at(at) for at in moments}
    assert all(start <= at < end for at, (start, end) in steps.items())
    days = sorted({*steps.values()})
    assert all(one.end_us == later.start_us for one, later in pairwise(days))
    assert len({grid.date_at(one.start_us) for one in days}) == len(days)
    assert [hours for start, end in days if (hours := (end - start) / 3.6e9) != 24] == odd_hours


def test_a_stores_report_sets_its_nodes_side_by_side(store, tmp_path, monkeypatch):
    monkeypatch.setattr(fleet_report, "_MOST_CELLS", 300)
    result = host("report", store, "--out", tmp_path / "a.html")
    assert (result["nodes"], result["origin"]) == (4, "simulated")
    page, hours = (
        (tmp_path / "a.html").read_text(encoding="utf-8"),
        api.read_intervals(store / "north", "hour"),
    )
    mean = hours.query("kind == 'total'")["concentration_per_ml"].mean()
    assert (firsts(page, "north")[0], firsts(page, "east")[0]) == (round_figure(mean), "failed")
    assert "north: alert since" in page
    assert "North &lt;i&gt;buoy" in page
    assert [one["unit"] for one in charts(page) if one["title"] == "All particles"] == ["per mL", "per s"]
    assert {"north", "east", "south"} < set(drawn_texts(page)[0])
    monkeypatch.setattr(fleet_report, "_MOST_DAYS_BY_HOUR", 1)
    host("report", store, "--out", tmp_path / "a.html", "--timezone", "Europe/Berlin", "--end", "2026-10-27")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "2026-10-24 to 2026-10-26 · days in Europe/Berlin" in page
    assert "No intervals in this time: south" in page
