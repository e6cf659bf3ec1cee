"""What the pages say, refuse and draw."""

import html
import re
import shutil
import socket
import zlib
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from edge import __version__
from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import Estimate, QcFlag, format_estimate
from edge.records.reader import Records
from host.store.intervals import IntervalStore
from host.store.overview import read_overview
from host.web.dashboard import app
from host.web.dashboard.app import create_app, serve
from host.web.dashboard.pulses import read_pulses
from host.web.timelines import Timeline, series_of
from host.web.vega import value_scale
from tests.host.web.dashboard.seasons import BEGAN, add_minutes, restart_at
from tests.host.web.pages import chart, charts, data
from tests.support.fleet import deliver, messages_of, sql
from tests.support.simulated_water import intervals_of, new_node


def get(folder, address, status=200, **options):
    response = create_app(folder).test_client().get(address, follow_redirects=True, **options)
    assert response.status_code == status
    return response


def words_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def text_of(folder, address, status=200, **options):
    return words_of(get(folder, address, status, **options).text)


def timeline_of(node):
    with Records(node) as records:
        return Timeline(IntervalStore(records, cached=True).history().intervals, 0, "simulated")


def test_a_buoy_shows_its_figures_its_alert_and_that_it_is_simulated(node):
    text, last = text_of(node, "/"), intervals_of(node)[-1]
    assert format_estimate(last.classes["dunaliella"].concentration_per_ml) in text
    for words in (
        "Simulated data. None of this was measured.",
        "Alert since",
        f"Software {__version__}",
        f"seawater {last.model_id[:12]}",
        "model changed by a command on its folder model: none -> seawater",
    ):
        assert words in text
    assert format_estimate(last.total.rate_per_s) in text_of(node, "/buoy/north?show=rate&scale=log&last=1h")
    page, share = get(node, "/buoy/north?show=share").text, last.unknown.share
    assert format_estimate(Estimate(100 * share.value, 100 * share.low, 100 * share.high)) in page
    flags = charts(page)[0]
    assert {"time in doubt", "simulated", "total above 10 per s"} < set(data(flags, "names"))
    assert [axis["scale"] for axis in flags["spec"]["axes"]] == ["x"]
    assert "origin: simulated" in page
    sql(node, "UPDATE runs SET origin = 'measured'")
    text = text_of(node, "/")
    assert "origin: simulated" not in get(node, "/").text
    assert "a model that was trained on simulation" in text


def test_gaps_break_the_line_and_a_lower_bound_has_no_estimate(node):
    sound, *_ = restart_at(node)
    merged = sound | {"faults": int(QcFlag.MERGED_PULSES)}
    add_minutes(node, [0, 1, 2, 3, 8, 9], lambda at: merged if at == 2 else sound)
    timeline = timeline_of(node)
    total = timeline.chart(series_of([])[0], "concentration")
    (steps,), (gap,) = data(vars(total), "steps"), data(vars(total), "bars")[:1]
    assert [(at - timeline.limits[0]) / 60_000 for at in (gap["start"], gap["end"])] == [4, 8]
    assert [at for at, value in enumerate(steps["value"]) if value is None] == [2, 4]
    assert [at for at, value in enumerate(steps["floor"]) if value] == [2]
    assert (total.readings[2][:9], total.readings[4]) == ("at least ", "no data")
    assert "merged pulses" in data(vars(timeline.flags([])), "names")


def test_a_buoy_that_mostly_sleeps_has_a_dot_for_each_time_that_it_woke(node):
    sound, *_ = restart_at(node)
    add_minutes(node, range(10), lambda _: sound)
    assert data(chart(get(node, "/").text, "All particles"), "dots")[0]["value"] == []
    add_minutes(node, [1440 * day + at for day in range(1, 14) for at in range(10)], lambda _: sound)
    page = get(node, "/").text
    for title in ("All particles", "dunaliella", "Noise"):
        assert len(data(chart(page, title), "dots")[0]["start"]) == 14
    assert "adds up 15 minutes" in page


@pytest.mark.parametrize(("overlap_s", "breaks"), [(0.002, 0), (0.4, 1)])
def test_only_a_slight_overlap_leaves_the_line_whole(recorded, overlap_s, breaks):
    first, *_, last = intervals_of(recorded)
    early = replace(last, start_utc=first.end_utc - timedelta(seconds=overlap_s))
    assert Timeline([first, early], 0, "simulated").steps.count(None) == breaks


@pytest.mark.parametrize("plus", ["+", "%2B"])
def test_a_range_may_have_an_offset_and_end_in_an_outage(node, plus):
    sound, *_ = restart_at(node)
    add_minutes(node, [0, 1, 2, 30], lambda _: sound)
    page = get(node, f"/buoy/north?start=2026-04-01 00:01&end=2026-04-01T02:10{plus}02:00").text
    total = chart(page, "All particles")
    minutes = [(at / 1000 - BEGAN.timestamp()) / 60 for at in total["spec"]["scales"][0]["domain"]]
    assert (minutes, "no data" in total["key"]) == ([1, 10], True)
    assert "00:03:00 to 00:10:00 UTC · no data" in words_of(page)


@pytest.mark.parametrize("values", [[], [0], [None, 3e7], [-2, 1], [1e-30, 1]])
@pytest.mark.parametrize("log", [False, True])
def test_any_values_have_an_axis(values, log):
    low, high = value_scale(values, log)["domain"]
    assert low < high >= max(filter(None, values), default=0)


def test_any_chart_is_saved_as_png_or_pdf(recorded):
    saved = get(recorded, "/buoy/north?chart=2&save=pdf")
    assert (saved.data[:4], saved.headers["Content-Disposition"]) == (b"%PDF", "attachment; filename=1-1.pdf")
    assert get(recorded, "/buoy/north/pulses?save=png").data[1:4] == b"PNG"


def test_the_fleet_shows_an_alerts_message_and_one_day(node, tmp_path, monkeypatch):
    deliver(tmp_path / "store", messages_of(node))
    north = replace(read_overview("north", tmp_path / "store/north"), storage_days=1.2)
    monkeypatch.setattr(app, "read_overview", lambda *_: north)
    text = text_of(tmp_path / "store", "/")
    assert (north.alerts[0].message in text, text.endswith(" 1 day")) == (True, True)


def test_vega_is_bundled_once_even_without_a_cache_to_keep_it_in(cache, monkeypatch):
    scripts = iter(["first", "second", "third"])
    monkeypatch.setattr(app.vl_convert, "javascript_bundle", lambda _: next(scripts))
    assert [app._vega_script.__wrapped__() for _ in range(2)] == [b"first"] * 2
    shutil.rmtree(cache)
    cache.touch()
    assert app._vega_script.__wrapped__() == b"second"


def test_one_damaged_buoy_hides_no_other(node, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    assert "No node has been heard yet" in text_of(store, "/")
    deliver(store, messages_of(node))
    shutil.copytree(store / "north", store / "south")
    (store / "south/records.sqlite").write_bytes(b"\xff" * 10_000)
    north, south = text_of(store, "/").split(" south ", 1)
    assert "not a database" in south
    assert "total above 10 per s" in north
    assert "not a database" in text_of(store, "/buoy/south", 500)
    assert "Particles stay on the node" in text_of(store, "/buoy/north/pulses", 404)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_sums_that_make_no_sense_hide_no_other_buoy(node, tmp_path):
    ((packed,),) = sql(node, "SELECT statistics FROM intervals LIMIT 1")
    absurd = np.frombuffer(zlib.decompress(packed)).copy()
    absurd[1:] = 1e308
    deliver(tmp_path / "store", [*messages_of(node), *messages_of(node, "south")])
    sql(tmp_path / "store/south", "UPDATE intervals SET statistics = ?", zlib.compress(absurd.tobytes()))
    north, south = text_of(tmp_path / "store", "/").split(" south ", 1)
    assert ("per mL" in north, "makes no sense" in south) == (True, True)


def test_a_node_that_has_never_run_has_pages(tmp_path):
    node = new_node(tmp_path / "new")
    assert "There is no interval yet" in text_of(node, "/")
    assert "has recorded no stream yet" in text_of(node, "/buoy/new/pulses")


def test_pulses_are_those_of_the_records(node):
    with Records(node) as records:
        pulses, particles = read_pulses(records), records.totals()["particles"]
    assert pulses.per_s == particles / 2
    assert pulses.dots.unit == f"{particles} particles"
    assert "Not live" in text_of(node, "/buoy/north/pulses")


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/buoy/south", 404, "No node here is called south"),
        ("/buoy/..", 404, ""),
        ("/pages.py", 404, ""),
        ("/buoy/north?start=<b>noon", 400, "'<b>noon' is not a time"),
        ("/buoy/north?save=png&chart=99", 404, "There is no such chart"),
        ("/buoy/north?last=ever", 400, "'last' is one of"),
        ("/buoy/north?end=1999-01-01", 200, "There is no interval in this time"),
    ],
)
def test_a_wrong_address_is_explained(recorded, address, status, words):
    assert words in text_of(recorded, address, status)


@pytest.mark.parametrize(
    ("host", "status"),
    [("127.0.0.1:8050", 200), ("[::1]:80", 200), ("example.org", 400), ("localhost.example.org:8050", 400)],
)
def test_only_this_machines_own_names_are_answered(recorded, host, status):
    assert ("north" in text_of(recorded, "/buoy/north", status, headers={"Host": host})) == (status == 200)


def test_a_missing_folder_and_a_port_in_use_are_refused(node):
    with pytest.raises(PolarpulseError, match="no such folder"):
        serve(node / "nowhere", "127.0.0.1", 0)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(PolarpulseError, match="another --port"),
    ):
        serve(node, "127.0.0.1", taken.getsockname()[1])
