import base64
import os
import re
import shutil
import subprocess
from datetime import timedelta
from html import escape
from xml.etree import ElementTree

import numpy as np
import pytest

from edge.contracts.optics import Optics
from edge.records.reader import Records
from host import api
from host.store.filters import ALL_TIME
from host.store.intervals import DatasetInfo, IntervalStore
from host.web import node_report
from host.web.sample_pulses import node_examples
from tests.host.export.nodes import BEGAN, CLASSES, FIRST, FORMULA, MARKUP, MATHS, SECOND, host, prolong
from tests.support.programs import needs
from tests.support.signals import seawater_counts
from tests.support.simulated_water import intervals_of, new_node, run_node, seawater, water


def report(node, out, *options):
    host("report", node, "--out", out, *options)
    return out.read_text(encoding="utf-8")


def charts(page):
    """The texts of each figure."""
    found = (base64.b64decode(one) for one in re.findall(r'base64,([^"]+)', page))
    return [[text.strip() for text in ElementTree.fromstring(chart).itertext()] for chart in found]


def row(page, name):
    cells = re.search(rf"<tr><th>{re.escape(escape(name))}</th>(.*?)</tr>", page)[1]
    return re.findall(r">([^<]*)</td>", cells)


@pytest.fixture(scope="module")
def page_file(buoy, tmp_path_factory):
    report(buoy, out := tmp_path_factory.mktemp("page") / "buoy.html")
    return out


def test_the_page_stands_alone_and_keeps_names_as_text(page_file):
    page = page_file.read_text(encoding="utf-8")
    assert not re.search(r'<(script|link|b|i)\b|href=|src="(?!data:)', page)
    concentrations, flags, pulses, scatter, health = figures = charts(page)
    for texts in (concentrations, scatter):
        assert {FORMULA, MARKUP, MATHS} < set(texts)
    assert {"particles per mL", "95% limits", "model changed", "failed a test"} < set(concentrations)
    assert ("total above 10 per s" in flags, "q = Q/I" in scatter, "live time" in health) == (True,) * 3
    assert len(set(pulses) & set(CLASSES)) >= 5
    assert all(any("origin: simulated" in text for text in texts) for texts in figures)
    for words in (
        FIRST.model_id,
        SECOND.model_id,
        "Alert since",
        "cable (lcp)",
        "no classes. (2 of 8 intervals)",
    ):
        assert words in page


def test_the_mean_leaves_out_failed_intervals(buoy, page_file):
    taxon, count, mean, *_ = row(page_file.read_text(encoding="utf-8"), MARKUP)
    sound, dead = ([one.classes[MARKUP] for one in intervals_of(buoy, run=run)] for run in (2, 3))
    assert (taxon, int(count)) == ("Cryptomonas", sum(one.count for one in sound + dead))
    expected = np.mean([one.concentration_per_ml.value for one in sound])
    assert float(mean.replace(",", "")) == pytest.approx(expected, rel=0.005)


def test_examples_have_their_own_labels_and_come_from_sound_intervals(buoy):
    with Records(buoy) as records:
        examples = node_examples(DatasetInfo(IntervalStore(records), ALL_TIME), intervals_of(buoy, run=3))
    alone = api.read_particles(buoy).query("run < 3 and flags in ('', 'wide')")
    assert examples.names == alone["label"].fillna("no label").tolist()
    np.testing.assert_array_equal(examples.columns()["q"], alone["q"])
    for name, signal in examples.pulses.items():
        heights = alone[alone["label"] == name]["height_rcp"]
        assert np.abs(heights / np.ptp(signal[:, 3]) - 1).min() < 0.25


@needs("chromium")
def test_a_browser_shows_every_figure_and_no_markup_of_a_name(page_file, tmp_path):
    probe = tmp_path / "probe.html"
    shutil.copy(page_file, tmp_path / "page.html")
    probe.write_text(
        """<meta charset="utf-8"><iframe src="page.html" width="400" onload="
        const page = this.contentDocument;
        const names = [...page.querySelectorAll('tbody th')].map(x => x.innerText);
        document.body.textContent = [
          'figures', [...page.images].filter(image => image.naturalWidth > 0).length,
          'tags', page.querySelectorAll('b, i').length,
          'names', names.includes('<b>x</b>') && names.includes('=1+1'),
          'fits', page.documentElement.scrollWidth <= 400].join(' ')"></iframe>"""
    )
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync dump-dom"
    )
    flags += " disable-component-update allow-file-access-from-files" + " no-sandbox" * (os.geteuid() == 0)
    options = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        ["chromium", *options, probe.as_uri()], capture_output=True, text=True, timeout=300
    )
    assert "figures 5 tags 0 names true fits true" in shown.stdout, shown.stderr


def test_with_no_model_flow_or_analysers_there_are_rates_and_sizes(tmp_path):
    node = new_node(tmp_path / "node")
    run_node(
        node,
        [water(1, rate_per_s=40).samples],
        seawater().model_copy(update={"flow": None, "optics": Optics()}),
    )
    page = report(node, tmp_path / "a.html")
    rates, _, pulses, sizes, _ = charts(page)
    assert ("particles per second" in rates, "no label, 6" in pulses, "log₁₀ width (s)" in sizes) == (
        True,
    ) * 3
    assert ("per mL" in page, "no concentrations" in page, "replayed a file" in page) == (False, True, True)


def test_a_bloom_is_a_lower_bound(tmp_path):
    node = new_node(tmp_path / "node", settings="[intervals]\nlength_s = 1")
    run_node(node, [water(2, rate_per_s=40).samples, water(3, rate_per_s=3000).samples])
    page = report(node, tmp_path / "a.html")
    _, mean, _, latest, limits = row(page, "All particles")
    assert (mean[0], latest[0], limits[-7:]) == ("≥", "≥", "or more")
    assert "at least this" in charts(page)[0]


def test_a_long_record_is_added_up(own_buoy, tmp_path, monkeypatch):
    prolong(own_buoy, 2, copies=400, every_s=900)
    with Records(own_buoy) as records:
        info = DatasetInfo(IntervalStore(records), ALL_TIME)
    assert [info.period_for(most) for most in (400, 399, 99)] == [None, "hour", "day"]
    monkeypatch.setattr(node_report, "MOST_POINTS", 99)
    monkeypatch.setattr(node_report, "MOST_PANELS", 4)
    start = BEGAN + timedelta(hours=1)
    page = report(own_buoy, tmp_path / "a.html", "--start", start.isoformat())
    table = api.read_intervals(own_buoy, "day", start=start)
    assert int(row(page, FORMULA)[1].replace(",", "")) == table[table["class"] == FORMULA]["count"].sum()
    assert ("Each step is one day" in page, "The 2 commonest classes" in page) == (True, True)


@pytest.mark.parametrize("cut", [False, True])
def test_evaluate_writes_a_page(tmp_path, cut):
    (tmp_path / "a.pulsemodel").write_bytes(FIRST.packed)
    for seed, name in enumerate((FORMULA, "dunaliella")):
        (tmp_path / "data" / name).mkdir(parents=True)
        samples = seawater_counts(12, seed)
        np.save(
            tmp_path / "data" / name / "a.npy", samples.reshape(12, -1, 4)[:, 1500:2500] if cut else samples
        )
    arguments = ("evaluate", tmp_path / "a.pulsemodel", tmp_path / "data", "--out")
    result = host(*arguments, tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    confusion, pulses, scatter = charts(page)
    assert set(CLASSES) < set(confusion)
    assert {FORMULA, "dunaliella"} <= set(pulses) & set(scatter)
    assert "24 particles; origin: unknown" in scatter
    taxon, _, count, recall, *_ = row(page, "dunaliella")
    assert (taxon, count, recall) == ("Dunaliella salina", "12", f"{result['recall']['dunaliella']:.1%}")
    assert ("<b>" in page, "trained on simulated" in page) == (False, True)
    with pytest.raises(api.PolarpulseError, match=r"ends in \.html"):
        host(*arguments, tmp_path / "a.pdf")
