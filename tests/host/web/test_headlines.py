"""A report's figures, against records whose suspect, failed and short intervals are known."""

import re
import shutil
from datetime import timedelta

import pytest

from edge.contracts.bundle import read_bundle
from edge.contracts.intervals import Abundance, Estimate, QcFlag
from edge.runtime.status import node_status
from host.store.filters import ALL_TIME
from host.web import markup, node_report
from host.web.headlines import Headlines, round_figure
from tests.host.web.dashboard.seasons import BEGAN, add_minutes, restart_at
from tests.host.web.pages import chart, charts, data, firsts, row
from tests.support.bundles import SEAWATER_MODEL
from tests.support.simulated_water import intervals_of, new_node, run_node, water

TOTAL, CLASS = "All particles", "dunaliella"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Two replayed files: 3 s of thin water, then 1 s of dense water and a stub."""
    node = new_node(tmp_path_factory.mktemp("node"), read_bundle(SEAWATER_MODEL), "[intervals]\nlength_s = 1")
    run_node(node, [water(3, rate_per_s=30, seed=1, mixture={CLASS: 1}).samples])
    dense = water(1, rate_per_s=120, seed=2, mixture={CLASS: 1}).samples
    run_node(node, [dense, water(0.05, rate_per_s=300, mixture={CLASS: 1}, evenly_spaced=True).samples])
    return node


@pytest.fixture
def report(tmp_path, monkeypatch):
    """With no chart drawn, as that takes most of the time."""
    monkeypatch.setattr(node_report._NodeReport, "examples", lambda _: ())
    monkeypatch.setattr(markup, "as_svg", lambda _: "<svg/>")

    def page_of(node):
        node_report.write_node_report(node, ALL_TIME, tmp_path / "a.html")
        return (tmp_path / "a.html").read_text(encoding="utf-8")

    return page_of


@pytest.fixture
def minutes(recorded, tmp_path):
    """Makes a node with a minute for each fault: of thin water, or from `dense_from` on of dense."""

    def make(faults, dense_from):
        node = shutil.copytree(recorded, tmp_path / "node")
        _, thin, _, dense, _ = restart_at(node)
        add_minutes(
            node,
            range(len(faults)),
            lambda at: (thin if at < dense_from else dense) | {"run": 1, "faults": int(faults[at])},
        )
        return node, intervals_of(node)

    return make


def per_ml(abundance):
    return round_figure(abundance.concentration_per_ml.value)


def test_the_latest_is_that_of_edge_status_and_a_stub_is_neither_latest_nor_highest(recorded, report):
    *_, dense, stub = intervals_of(recorded)
    assert stub.total.concentration_per_ml.value > dense.total.concentration_per_ml.value
    assert node_status(recorded)["interval"]["total"]["count"] == dense.total.count
    page = report(recorded)
    count, _, highest, latest = firsts(page, TOTAL)
    assert highest == latest == per_ml(dense.total)
    assert int(count) == sum(one.total.count for one in intervals_of(recorded))
    assert max(data(chart(page, TOTAL), "steps")[0]["value"], key=lambda value: value or 0) == pytest.approx(
        dense.total.concentration_per_ml.value, rel=1e-4
    )
    assert row(page, TOTAL)[2][2] == f"{dense.start_utc:%F %T}"


@pytest.mark.parametrize("most_points", [750, 3])
def test_suspect_intervals_are_marked_left_out_and_dated(minutes, report, monkeypatch, most_points):
    monkeypatch.setattr(node_report, "MOST_POINTS", most_points)
    node, (thin, *_, dense) = minutes([0] * 3 + [QcFlag.FOULING] * 5, dense_from=3)
    page = report(node)
    for name, sound, fouled in (
        (TOTAL, thin.total, dense.total),
        (CLASS, thin.classes[CLASS], dense.classes[CLASS]),
    ):
        _, mean, highest, latest = firsts(page, name)
        assert latest == f"{per_ml(fouled)} (suspect)"
        for cell in (mean, highest):
            assert float(cell.replace(",", "")) == pytest.approx(sound.concentration_per_ml.value, rel=0.05)
    assert "suspect" in chart(page, TOTAL)["key"]
    assert "(fouling) had a higher total" in page
    first, last = (f"{BEGAN + timedelta(minutes=at):%F %T}" for at in (3, 8))
    assert firsts(page, "fouling")[1:] == ["5", first, last]


def test_water_that_never_fits_has_a_sound_total_and_suspect_classes(minutes, report):
    node, (*_, dense) = minutes([0] + [QcFlag.MISFIT] * 3, dense_from=2)
    page = report(node)
    assert firsts(page, TOTAL)[2:4] == [per_ml(dense.total)] * 2
    assert firsts(page, CLASS)[2] == f"{per_ml(dense.classes[CLASS])} (suspect)"
    assert firsts(page, CLASS)[1].endswith("(suspect)")


def test_a_rare_misfit_is_left_out_of_the_classes_only(minutes, report):
    node, (thin, *_, dense) = minutes([0, 0, QcFlag.MISFIT], dense_from=2)
    page = report(node)
    assert (firsts(page, TOTAL)[2], firsts(page, CLASS)[2]) == (
        per_ml(dense.total),
        per_ml(thin.classes[CLASS]),
    )


def test_a_failed_interval_has_no_figure_and_with_none_sound_the_rest_are_marked(minutes, report):
    node, (thin, _) = minutes([QcFlag.NOISE, QcFlag.DEAD_CHANNEL], dense_from=1)
    marked = f"{per_ml(thin.total)} (suspect)"
    assert firsts(report(node), TOTAL)[1:] == [marked, marked, "failed"]


def test_a_lower_bound_of_nothing_is_not_known(recorded):
    steps, open_ended = intervals_of(recorded, run=1), Abundance(9, rate_per_s=Estimate(2, 0, None))
    cells = Headlines(steps, steps, steps[-1], False).cells(lambda _: open_ended, "rate_per_s", False)
    assert cells == ["not known"] * 3


def test_the_mean_has_limits_and_a_class_that_is_absent_is_under_its_detection_limit(minutes, report):
    node, intervals = minutes([0, 0], dense_from=1)
    page, found = report(node), [one.total.concentration_per_ml for one in intervals]
    low, high = (round_figure(sum(getattr(one, key) for one in found) / 2) for key in ("low", "high"))
    assert row(page, TOTAL)[1][1] == f"{low} to {high}"
    for name, is_marked in (("silica-10um", True), (CLASS, False), (TOTAL, False)):
        assert [cell[-1] == "under the detection limit" for cell in row(page, name)[1:]] == [is_marked] * 3


def test_the_most_abundant_classes_are_drawn_and_the_rest_are_named(recorded, report, monkeypatch):
    monkeypatch.setattr(node_report, "MOST_CLASSES", 1)
    page = report(recorded)
    assert [one["title"] for one in charts(page)][:3] == [TOTAL, CLASS, "Unknown to the model"]
    rare = re.search(r"Too rare to be drawn: ([^<]*)\.", page)[1].split(", ")
    assert {*rare, CLASS} == intervals_of(recorded)[0].classes.keys()
