import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

from edge.contracts.errors import PolarpulseError
from edge.contracts.optics import Optics
from edge.contracts.sidecar import Sidecar, write_sidecar
from host.cli.main import app
from host.research.papers.report import caveats, render_report
from host.research.papers.study import reproduce
from tests.host.training import made_up
from tests.support.commands import refusal

POLARISED = made_up.instrument(2, optics=Optics(analysers=(0, 90)))
AWKWARD = "<b>$x^{$ & 藻"


def host(*arguments):
    """In this process, so that TensorFlow is imported once."""
    done = CliRunner().invoke(app, ["reproduce", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def chart_texts(page):
    charts = (base64.b64decode(one) for one in re.findall(r'base64,([^"]+)', page))
    return [list(ElementTree.fromstring(chart).itertext()) for chart in charts]


def write_segmented(folder, names=(AWKWARD, "plain")):
    """Classes of one shape that differ in polarisation, with a recording each."""
    for number, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        windows = made_up.pulses("round", 100, number, channels=2)[0][:, 160:260]
        np.save(folder / name / "run.npy", windows * np.float32([1, 1 + number]))
    return folder


@pytest.fixture
def data(tmp_path):
    return write_segmented(tmp_path / "data")


def test_the_aerosol_study_on_simulated_particles(tmp_path, monkeypatch):
    monkeypatch.setattr("host.research.papers.study._UNSEEN_PER_TYPE", 40)
    names = ["default", "cnn", "fc-segment", "fc-peak"]
    chosen = [word for name in names for word in ("--method", name)]
    out = tmp_path / "study.html"
    result = json.loads(host("aerosol", *chosen, "--held-out", 200, "--epochs", 3, "--out", out, "--json"))
    methods, tested = result["methods"], result["data"]["split"]["test"]
    assert (result["origin"], list(methods)) == ("simulated", names)
    assert result["skipped"] == []
    assert 180 < tested < 260
    for method in methods.values():
        assert method["accuracy"] > 0.7
        assert np.sum(method["confusion"]) == tested
        assert len(method["similarity"]) == 6
    cnn = methods["cnn"]
    assert cnn["answers"] == [*result["classes"], "empty"]
    assert cnn["empty_recall"] > 0.95
    assert cnn["macs"] == 64 * 3 * 32 * (9 + 32) + 32 * 3 * 64 * (32 + 64) + 16 * 64 * 64 + 64 * 7
    assert result["top_ranked"]["examples"]["psl-1um"]["true_class"] == "psl-1um"

    page = out.read_text(encoding="utf-8")
    assert "not comparable" in page
    assert "98.0%" in page
    assert "titania-nanowire" in page
    assert not re.search(r"<script|<link|https?:", page)
    assert all(any("simulated" in text for text in chart) for chart in chart_texts(page))


def test_shuffling_samples_flatters_classes_that_do_not_differ(tmp_path):
    rng, envelope = np.random.default_rng(0), np.hanning(1200)[:, None]
    for name in "ab":
        (tmp_path / name).mkdir()
        windows = np.pad(envelope, [(150, 150), (0, 0)]) * rng.uniform(1, 9, (400, 1, 2))
        np.save(tmp_path / name / "run.npy", windows.astype(np.float32))
    method = reproduce("seawater", tmp_path, POLARISED, methods=["PLP-All"], epochs=40)["methods"]["plp-all"]
    shuffled = method["shuffled_by_sample"]
    assert shuffled["leaky"]
    assert shuffled["rows"] == 11_000
    assert shuffled["particles"] < 20
    assert shuffled["leaky_accuracy"] > 0.8
    assert max(method["accuracy"], shuffled["accuracy_on_new_particles"]) < 0.65


def test_one_method_runs_on_a_users_segmented_data(data, tmp_path, monkeypatch):
    rig = made_up.instrument_file(tmp_path, 2)
    rig.write_text(rig.read_text() + "\n[optics]\nanalysers = [0, 90]")
    monkeypatch.chdir(tmp_path)
    text = host("seawater", data, "--instrument", rig, "--method", "plp-4", "--epochs", 30)
    assert re.search(r"plp-4 +100.0%", text)
    for words in ("LEAKY", "optimistic", "do not say whether", "30 epochs"):
        assert words in text
        assert words in (tmp_path / "seawater-study.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("study", ["seawater", "aerosol"])
def test_class_names_stay_text(data, study):
    result = reproduce(study, data, POLARISED, methods=["svm-ave"], unseen=data)
    assert result["methods"]["svm-ave"]["similarity"] == {AWKWARD: [1, 0], "plain": [0, 1]}
    page = render_report(result)
    assert "<b>" not in page
    assert "&lt;b&gt;$x^{$ &amp; 藻" in page
    charts = [texts for texts in chart_texts(page) if AWKWARD in texts]
    # The confusion matrix and the types never trained on. For aerosol, also a top-ranked pulse's title.
    assert (len(charts), page.count("<strong>&lt;b&gt;$x^{$ &amp; 藻<")) == (2, study == "aerosol")
    assert "order can be compared" in caveats(result | {"origin": "measured"})[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"study": "soil"}, "no study is called 'soil'"),
        ({"methods": ["plp-5"]}, "no method is called 'plp-5'; use default, plp-ave"),
        ({"instrument": made_up.instrument(2)}, r"plp-ave needs .* not state its analysers.* default, cnn"),
        ({"instrument": made_up.instrument(2), "methods": ["all"]}, "plp-ave needs Stokes"),
        ({"instrument": made_up.instrument(2, optics=Optics(analysers=(0, 0)))}, "analysers do not give"),
        ({"held_out": 500}, "--held-out sizes a simulation"),
        ({"data": None, "unseen": "others"}, "--unseen goes with DATA"),
    ],
)
def test_mistakes_are_refused_before_any_work(data, changes, message):
    with pytest.raises(PolarpulseError, match=message):
        reproduce(**{"study": "seawater", "data": data, "instrument": POLARISED} | changes)


def test_recordings_at_different_rates_are_refused(data):
    write_sidecar(data / "plain" / "run.npy", Sidecar(sample_rate_hz=20_000))
    with pytest.raises(PolarpulseError, match=r"20000 Hz but .* 10000 Hz"):
        reproduce("seawater", data, POLARISED)


def test_unseen_types_must_be_recorded_like_the_data(data, tmp_path):
    others = made_up.write_data(tmp_path / "others", made_up.write_stream, {"flat": 5}, channels=2)
    with pytest.raises(PolarpulseError, match=r"others: .* segmented, and in the unit 'count'"):
        reproduce("aerosol", data, POLARISED, unseen=others)


def test_a_refused_run_leaves_the_old_report_and_nothing_else(tmp_path):
    out = tmp_path / "old.html"
    out.write_text("old")
    assert "not a folder" in refusal("host", "reproduce", "seawater", tmp_path / "missing", "--out", out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(PolarpulseError, match=r"ends in \.html"):
        host("seawater", "--out", tmp_path / "run.npy")
