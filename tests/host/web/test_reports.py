import re
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from edge.contracts.optics import Optics
from edge.records.reader import Records
from host import api
from host.store.filters import ALL_TIME
from host.store.intervals import DatasetInfo, IntervalStore
from host.web import markup, model_report, node_report
from host.web.charts import label_colours
from host.web.sample_pulses import node_examples
from tests.host.export.nodes import BEGAN, CLASSES, FIRST, FORMULA, MARKUP, MATHS, SECOND, host, prolong
from tests.host.web.pages import chart, charts, drawn_texts, firsts, row
from tests.support.signals import seawater_counts
from tests.support.simulated_water import intervals_of, new_node, run_node, seawater, water


def report(node, out, *options):
    host("report", node, "--out", out, *options)
    return out.read_text(encoding="utf-8")


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr(markup, "as_svg", lambda _: "<svg/>")


@pytest.fixture(scope="module")
def page_file(buoy, tmp_path_factory):
    report(buoy, out := tmp_path_factory.mktemp("page") / "buoy.html")
    return out


def test_the_page_stands_alone_and_keeps_names_as_text(page_file):
    page = page_file.read_text(encoding="utf-8")
    assert not re.search(r'<(script|link|b|i)\b|href=|src="(?!data:)', page)
    titles, figures = [one["title"] for one in charts(page)], drawn_texts(page)
    assert {FORMULA, MARKUP, MATHS} < set(titles) & chart(page, "u against q")["key"].keys()
    marks = {"estimate with 95% limits", "¦ model changed", "failed a test"}
    assert marks < chart(page, "All particles")["key"].keys()
    assert "total above 10 per s" in figures[titles.index("Flags and alerts")]
    assert "q = Q/I" in figures[titles.index("u against q")]
    assert "live time" in chart(page, "Time and particles in use")["key"]
    assert len({one["title"] for one in charts(page) if one["unit"] == "V"} & set(CLASSES)) >= 5
    assert ["origin: simulated" in texts for texts in figures] == [True] * len(titles)
    for words in (
        FIRST.model_id,
        SECOND.model_id,
        f"({FIRST.model_id}) -&gt; {SECOND.manifest.name} ({SECOND.model_id})",
        "model changed by a command on its folder",
        "Alert since",
        "cable (lcp)",
        "no classes. (2 of 8 intervals)",
    ):
        assert words in page


def test_the_mean_leaves_out_failed_intervals(buoy, page_file):
    count, mean, *_ = firsts(page := page_file.read_text(encoding="utf-8"), MARKUP)
    assert "x&lt;/b&gt;<small>Cryptomonas</small>" in page
    sound, dead = ([one.classes[MARKUP] for one in intervals_of(buoy, run=run)] for run in (2, 3))
    assert int(count) == sum(one.count for one in sound + dead)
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


def test_charts_are_saved_as_png_and_pdf(page_file, tmp_path):
    first = re.search("<figure.*?</figure>", page_file.read_text(encoding="utf-8"))[0]
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>'
    (page := tmp_path / "a.html").write_text(first + markup.image(svg, "../A frame"), encoding="utf-8")
    out = tmp_path / "out"
    files = host("charts", page, "--out", out)["files"]
    assert files == [str(out / "01-all-particles.pdf"), str(out / "02-a-frame.pdf")]
    assert (out / "01-all-particles.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(host("charts", page, "--out", out, "--png")["files"][0]) as picture:
        assert picture.width > 2000
        assert np.std(picture.convert("L")) > 5


LINKING = markup.image(b'<svg xmlns="http://www.w3.org/2000/svg"><image href="a.png"/></svg>', "").encode()


@pytest.mark.parametrize("content", [b"<p>none</p>", b"\xff", b"<figure data-chart='[]'></figure>", LINKING])
def test_a_page_without_charts_is_refused(tmp_path, content):
    (tmp_path / "a.html").write_bytes(content)
    with pytest.raises(api.PolarpulseError, match="holds no chart"):
        host("charts", tmp_path / "a.html", "--out", tmp_path / "out")


def test_no_two_labels_share_a_colour():
    colours = label_colours([f"class {at}" for at in range(200)])
    assert len(set(colours.values())) == len(colours) > 201


def test_with_no_model_flow_or_analysers_there_are_rates_and_sizes(tmp_path, undrawn):
    node = new_node(tmp_path / "node")
    run_node(
        node,
        [water(1, rate_per_s=40).samples],
        seawater().model_copy(update={"flow": None, "optics": Optics()}),
    )
    page = report(node, tmp_path / "a.html")
    assert chart(page, "All particles")["unit"] == "per s"
    assert {"no label, 6", "width_s against height_p0"} < {one["title"] for one in charts(page)}
    assert ("per mL" in page, "no concentrations" in page, "replayed a file" in page) == (False, True, True)


def test_a_bloom_is_a_lower_bound(tmp_path, undrawn):
    node = new_node(tmp_path / "node", settings="[intervals]\nlength_s = 1")
    run_node(node, [water(2, rate_per_s=40).samples, water(3, rate_per_s=3000).samples])
    page = report(node, tmp_path / "a.html")
    _, (mean, _), _, (latest, limits) = row(page, "All particles")
    assert (mean[0], latest[0], limits[-7:]) == ("≥", "≥", "or more")
    assert "▲ at least this" in chart(page, "All particles")["key"]


def test_a_long_record_is_added_up(own_buoy, tmp_path, monkeypatch, undrawn):
    prolong(own_buoy, 2, copies=400, every_s=900)
    with Records(own_buoy) as records:
        info = DatasetInfo(IntervalStore(records), ALL_TIME)
    assert [info.period_for(most) for most in (400, 399, 99)] == [None, "hour", "day"]
    monkeypatch.setattr(node_report, "MOST_POINTS", 99)
    start = BEGAN + timedelta(hours=1)
    page = report(own_buoy, tmp_path / "a.html", "--start", start.isoformat())
    table = api.read_intervals(own_buoy, "day", start=start)
    assert int(firsts(page, FORMULA)[0].replace(",", "")) == table[table["class"] == FORMULA]["count"].sum()
    assert "Each step is one day" in page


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
    assert set(CLASSES) < set(drawn_texts(page)[0])
    scatter = chart(page, "u against q")
    assert {FORMULA, "dunaliella"} <= {one["title"] for one in charts(page)} & scatter["key"].keys()
    assert (scatter["unit"], "origin: unknown" in drawn_texts(page)[-1]) == ("24 particles", True)
    _, count, recall, *_ = firsts(page, "dunaliella")
    assert ("Dunaliella salina" in page, count, recall) == (
        True,
        "12",
        f"{result['recall']['dunaliella']:.1%}",
    )
    assert {firsts(page, name)[-1] for name in set(CLASSES) - {FORMULA, "dunaliella"}} == {"-"}
    assert ("<b>" in page, "trained on simulated" in page) == (False, True)
    with pytest.raises(api.PolarpulseError, match=r"ends in \.html"):
        host(*arguments, tmp_path / "a.pdf")


def test_the_evaluation_states_what_int8_loses():
    result = {"pulses": 10, "coincident": 0, "unclassified": 0, "unknown": 0, "origin": "simulated"}
    result |= {"accuracy": 0.9, "balanced_accuracy": 0.9, "float": {"accuracy": 0.925}}
    heading = "".join(model_report._heading(result, FIRST.manifest, SimpleNamespace(recordings=[])))
    assert "<dt>Loss to int8</dt><dd>2.50 points</dd>" in heading
