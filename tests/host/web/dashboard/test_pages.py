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

from edge.contracts.errors import PolarpulseError
from edge.contracts.intervals import QcFlag
from edge.records.reader import Records
from host.store.intervals import IntervalStore
from host.web.dashboard.app import create_app, serve
from host.web.dashboard.axes import TimeAxis, ValueAxis
from host.web.dashboard.panels import Timeline, format_estimate
from host.web.dashboard.pulses import read_pulses
from tests.host.web.dashboard.seasons import add_minutes, restart_at
from tests.support.fleet import deliver, messages_of, sql
from tests.support.simulated_water import intervals_of, new_node


def text_of(folder, address, status=200, **options):
    response = create_app(folder).test_client().get(address, follow_redirects=True, **options)
    assert response.status_code == status
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def test_a_buoy_shows_its_figures_its_alert_and_that_it_is_simulated(node):
    text, last = text_of(node, "/"), intervals_of(node)[-1]
    assert format_estimate(last.classes["dunaliella"].concentration_per_ml) in text
    for words in (
        "Simulated data. None of this was measured.",
        "Alert since",
        "time in doubt",
        last.model_id[:12],
    ):
        assert words in text
    assert format_estimate(last.total.rate_per_s) in text_of(node, "/buoy/north?show=rate&scale=log&last=1h")
    assert format_estimate(last.unknown.share, 100) in text_of(node, "/buoy/north?show=share")
    sql(node, "UPDATE runs SET origin = 'measured'")
    text = text_of(node, "/")
    assert "SIMULATED" not in text
    assert "a model that was trained on simulation" in text


def test_gaps_break_the_line_and_a_lower_bound_has_no_estimate(node):
    sound, *_ = restart_at(node)
    merged = sound | {"faults": int(QcFlag.MERGED_PULSES)}
    add_minutes(node, [0, 1, 2, 3, 8, 9], lambda at: merged if at == 2 else sound)
    with Records(node) as records:
        timeline = Timeline(IntervalStore(records, cached=True).history())
    total = timeline.total("concentration", log=False)
    paths = {kind: re.findall(r"([ML])([\d.]+) ", outline) for kind, _, outline in total.paths}
    assert timeline.axis.gaps == [(40, 80)]
    assert paths["line"] == [("M", "0.0"), ("L", "10.0"), ("M", "30.0"), ("M", "80.0"), ("L", "90.0")]
    assert paths["floor"] == paths["bound"] == [("M", "20.0")]
    assert total.readings[2].startswith("at least ")
    assert "merged pulses" in [title for title, *_ in timeline.strips([])]


def test_a_slight_overlap_does_not_break_the_line(node):
    first, second, *_ = intervals_of(node)
    early = replace(second, start_utc=first.end_utc - timedelta(microseconds=500))
    assert TimeAxis([first, early], 0).steps([1, 2], ValueAxis([1, 2])).count("M") == 1


@pytest.mark.parametrize("values", [[], [0], [None, 3e7], [-2, 1], [1e-30, 1]])
@pytest.mark.parametrize("log", [False, True])
def test_any_values_have_an_axis(values, log):
    axis = ValueAxis(values, log)
    assert (axis.ticks[0][0], axis.ticks[-1][0]) == (100, 0)


def test_one_damaged_buoy_hides_no_other(node, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    assert "No buoy has been heard yet" in text_of(store, "/")
    deliver(store, messages_of(node))
    shutil.copytree(store / "north", store / "south")
    (store / "south/records.sqlite").write_bytes(b"\xff" * 10_000)
    north, south = text_of(store, "/").split(" south ", 1)
    assert "not a database" in south
    assert "total above 10 per s" in north
    assert "not a database" in text_of(store, "/buoy/south", 500)
    assert "Particles stay on the buoy" in text_of(store, "/buoy/north/pulses", 404)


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
    assert sum(outline.count("M") for _, _, outline in pulses.dots.paths) == particles
    assert "Not live" in text_of(node, "/buoy/north/pulses")


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("/buoy/south", 404, "No buoy here is called south"),
        ("/buoy/..", 404, ""),
        ("/pages.py", 404, ""),
        ("/buoy/north?start=<b>noon", 400, "'<b>noon' is not a time"),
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
