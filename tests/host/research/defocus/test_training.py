"""Tiny versions of each network, which must learn."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from edge.contracts.errors import PolarpulseError
from host.cli import defocus as commands
from host.research.defocus.dataset import TrainingPlan, read_dataset, write_dataset
from host.research.defocus.detector import Detector, load_detector
from host.research.defocus.evaluation import score_detector
from host.research.defocus.refinement import refine
from host.research.defocus.training import train_detector
from hw_sim.cli.main import defocused
from tests.host.research.defocus.drawn import drawn


def easy_images(count, seed):
    rng = np.random.default_rng(seed)
    for number in range(count):
        circles = rng.uniform([8, 8, 12], [88, 88, 20], (6, 3))
        yield f"{number}.png", (drawn(circles, size=(96, 96)), circles)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_dataset(folder := tmp_path_factory.mktemp("data"), easy_images(30, 0), "simulated")
    return read_dataset(folder)


@pytest.mark.parametrize("method", ["retinanet", "faster-rcnn"])
def test_a_detector_learns(data, method):
    detector = Detector(train_detector(data, method, TrainingPlan(250, width=12, tile_px=48)))
    # An untrained network scores about 0.
    assert score_detector(detector, (image for _, image in easy_images(10, 1))).average_precision() > 0.5
    assert detector.manifest.origin == "simulated"


def test_munit_moves_the_profile_towards_the_real_one_and_keeps_the_labels(data, tmp_path):
    real = [drawn(circles, size=(96, 96), edge_px=3.2) for _, (_, circles) in easy_images(20, 2)]
    result = refine(data, real, tmp_path, load_detector(), steps=250, seed=0)
    assert result["refined"]["profile_difference"] < 0.8 * result["plain"]["profile_difference"]
    assert result["refined"]["recall"] > 0.6
    assert all(map(np.array_equal, read_dataset(tmp_path).truth.values(), data.truth.values()))
    assert "radial profiles" in (tmp_path / "profiles.html").read_text()


def test_the_shipped_detector_misses_fewer_overlapping_particles_than_a_tuned_hough(tmp_path, capsys):
    hough, page = tmp_path / "hough.pulsemodel", tmp_path / "figures.html"
    for seed, (name, frames) in enumerate({"tuning": 20, "test": 60}.items()):
        defocused(
            tmp_path / name,
            frames=frames,
            size=128,
            shape="rings",
            diameters=(14, 24),
            particles=14,
            seed=seed,
        )
    commands.train(tmp_path / "tuning", hough, "hough")
    capsys.readouterr()
    commands.evaluate(tmp_path / "test", ["defocus", str(hough)], page, precision=0.9, as_json=True)
    ours, theirs = json.loads(capsys.readouterr().out)["detectors"].values()
    assert theirs["average_precision"] > 0.6
    # Rings of nearly one size are the transform's best case, in which ours misses over half as many.
    assert ours["overlapping_miss_rate"] < 0.75 * theirs["overlapping_miss_rate"]
    assert "data:image/svg" in page.read_text()


def test_training_refusals(data, tmp_path):
    for truth, message in [
        (dict(list(data.truth.items())[:9]), "needs 10 or more"),
        (dict.fromkeys(data.truth, np.empty((0, 3))), "no particles"),
        (data.truth, "128 pixels a side"),
    ]:
        with pytest.raises(PolarpulseError, match=message):
            train_detector(replace(data, truth=truth), "retinanet", TrainingPlan(10))
    with pytest.raises(PolarpulseError, match=r"ends in \.pulsemodel"):
        commands.train(data.folder, tmp_path / "model.zip")


@pytest.mark.parametrize(
    ("side", "out", "message"), [(64, "", "not empty"), (64, "new", "no particles"), (20, "new", "48 pixels")]
)
def test_refinement_refusals(data, tmp_path, side, out, message):
    Image.new("L", (side, side)).save(tmp_path / "blank.png")
    with pytest.raises(PolarpulseError, match=message):
        commands.refine(data.folder, tmp_path / "blank.png", tmp_path / out)
