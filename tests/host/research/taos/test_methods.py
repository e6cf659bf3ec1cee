"""Everything that trains is here, in one process, so that TensorFlow is imported once."""

import csv
import io
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from threadpoolctl import threadpool_limits
from typer.testing import CliRunner

from edge.contracts.bundle import INT8_MODEL, SELF_TEST, pack_bundle, read_bundle
from edge.contracts.errors import PolarpulseError
from host.cli.taos import app
from host.research.taos.classifier import ARRAYS, load_classifier
from host.research.taos.patterns import read_classes
from host.research.taos.training import train
from hw_sim.images.patterns import write_patterns

KNOWN = ["droplet", "latex", "spore"]


def taos(*arguments):
    with threadpool_limits(1):
        done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if "--json" in arguments else done.output


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taos")
    write_patterns(folder / "known", KNOWN, 60, seed=1)
    write_patterns(folder / "new", [*KNOWN, "soot"], 20, seed=2)
    write_patterns(folder / "untrained", ["dust"], 60, seed=2)
    for method in ("cnn", "crosta"):
        text = taos("train", folder / "known", "--out", folder / method, "--method", method, "--epochs", 1)
        assert "origin: simulated" in text
        assert "may get its label instead of unknown" in text
    return folder


@pytest.mark.parametrize("method", ["cnn", "crosta"])
def test_it_learns_its_classes_and_calls_soot_unknown(work, method):
    result = taos("evaluate", work / method, work / "new", "--out", work / "page.html", "--json")
    assert min(result["recall"][name] for name in KNOWN) > 0.7
    assert result["recall"]["unknown"] > 0.5
    assert result["patterns"] + result["defective"] == 80
    assert ("principal components" in (work / "page.html").read_text(encoding="utf-8")) == (
        method == "crosta"
    )


def test_a_small_class_keeps_dust_out_at_the_cost_of_its_own_odd_patterns(work):
    assert taos("evaluate", work / "cnn", work / "untrained", "--json")["recall"]["unknown"] > 0.85


def test_classifying_gives_a_row_a_frame_without_tensorflow(work, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "blank.png")
    arguments = ["classify", work / "cnn", work / "new/spore", tmp_path, "--out", tmp_path / "labels.csv"]
    script = "import sys; sys.modules['tensorflow'] = None; from host.cli.taos import app; app()"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "only simulated patterns" in done.stderr
    *spores, blank = csv.DictReader((tmp_path / "labels.csv").read_text(encoding="utf-8-sig").splitlines())
    assert len(spores) == 20
    assert sum(row["label"] == "spore" for row in spores) >= 15
    assert (blank["label"], blank["defect"], blank["score"]) == ("defective", "empty", "")


def test_a_folder_of_blank_frames_cannot_be_scored(work, tmp_path):
    (tmp_path / "spore").mkdir()
    Image.new("L", (64, 64)).save(tmp_path / "spore/1.png")
    with pytest.raises(PolarpulseError, match="every frame is empty"):
        taos("evaluate", work / "crosta", tmp_path)


def test_unfit_training_data_is_refused(work):
    patterns = read_classes(work / "new")
    soot = patterns.classes == "soot"
    for unfit, cause in [
        (patterns[soot], "needs 2 to 200 class folders, not 1"),
        (replace(patterns, classes=np.where(soot, "unknown", "a")), "rename that folder"),
        (replace(patterns, defects=np.where(soot, "torn", "")), "'soot' has 0 usable .* 20 more are torn"),
    ]:
        with pytest.raises(PolarpulseError, match=cause):
            train(unfit, "data")


@pytest.mark.parametrize("count", [8, 9])
def test_the_fewest_patterns_allowed_train_and_a_seed_repeats(work, count):
    """With nine, the training sets differ in size."""
    usable = read_classes(work / "new").usable
    few = usable[
        np.concatenate([np.flatnonzero(usable.classes == name)[:count] for name in ("latex", "spore")])
    ]
    first, again = (train(few, "data", "crosta") for _ in range(2))
    assert first.manifest.results["accuracy"] == 1
    assert first.bundle.model_id == again.bundle.model_id


def test_each_kind_of_bundle_is_refused_by_the_others_reader(work):
    with pytest.raises(PolarpulseError, match=r"kind 'taos', .*`host taos`; this needs one of kind 'pulse'"):
        read_bundle(work / "cnn")
    with pytest.raises(PolarpulseError, match=r"kind 'pulse', .* needs one of kind 'taos'"):
        load_classifier("seawater")


def test_a_bundle_that_does_not_work_is_refused(work, tmp_path):
    bundle = load_classifier(work / "cnn").bundle
    vectors = dict(np.load(io.BytesIO(bundle.member(SELF_TEST))))
    np.savez(wrong := io.BytesIO(), **vectors | {"model.0": ~vectors["model.0"]})
    np.savez(misshapen := io.BytesIO(), **vectors | {"model": vectors["model"][0, 0]})
    for changes, members, cause in [
        ({}, {SELF_TEST: wrong.getvalue()}, "failed its self-test"),
        ({}, {SELF_TEST: misshapen.getvalue()}, "does not run"),
        ({}, {INT8_MODEL: None}, "has no model.tflite"),
        ({}, {ARRAYS: wrong.getvalue()}, "damaged: arrays.npz"),
        ({"novelty_limits": ()}, {}, "a limit of novelty"),
        ({"method": "crosta"}, {}, "must have spectra"),
    ]:
        kept = {name: content for name, content in (bundle.members | members).items() if content}
        (tmp_path / "bad").write_bytes(pack_bundle(bundle.manifest.model_copy(update=changes), kept))
        with pytest.raises(PolarpulseError, match=cause):
            load_classifier(tmp_path / "bad")
