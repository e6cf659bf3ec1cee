"""The models that come with polarpulse."""

import runpy
import shutil

import pytest

from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import load_instrument
from host.training.evaluation import evaluate
from host.training.models import load_model, shipped_models
from hw_sim.testing import record_data
from tests.support.commands import run_json


@pytest.mark.parametrize(("name", "least_accuracy"), [("seawater", 0.85), ("aerosol", 0.95)])
def test_a_shipped_model_fits_todays_instrument_and_simulator(tmp_path, name, least_accuracy):
    record_data(tmp_path, name, 100, seed=9)
    bundle = load_model(name)
    result = evaluate(bundle, tmp_path)
    bundle.require_fit(load_instrument(name))
    assert result["accuracy"] > least_accuracy
    assert result["unknown"] < 0.06 * result["pulses"]


@pytest.mark.parametrize("name", ["aerosol", "seawater"])
def test_a_shipped_model_agrees_with_its_card_and_recipe(name):
    folder, manifest = shipped_models()[name].parent, load_model(name).manifest
    assert (manifest.origin, manifest.correction is not None) == ("simulated", True)
    _title, first_paragraph, *_ = (folder / "README.md").read_text(encoding="utf-8").split("\n\n")
    assert first_paragraph.startswith("**Trained on simulation.**")
    recordings = runpy.run_path(str(folder / "recipe.py"))["DATA"]["recordings"]
    assert manifest.training["recordings"] == recordings * len(manifest.classes)


def test_a_name_means_the_shipped_model_unless_a_file_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "aerosol").mkdir()
    assert run_json("host", "inspect", "aerosol")["instrument"] == "aerosol"
    shutil.copy(shipped_models()["aerosol"], tmp_path / "seawater")
    assert load_model("seawater").manifest.name == "aerosol"
    with pytest.raises(PolarpulseError, match=r"lake: No such file, .*\(aerosol, seawater\)"):
        load_model("lake")
