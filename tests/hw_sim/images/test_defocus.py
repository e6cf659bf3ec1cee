from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from edge.contracts.errors import PolarpulseError
from hw_sim.cli.main import defocused
from hw_sim.images.defocus import random_params, render, scattered
from tests.support.commands import run_json


def lone_particle(rim, **changes):
    rng = np.random.default_rng(0)
    plain = dict.fromkeys(("dome", "fringes", "halo", "lopsided", "ellipticity", "uneven", "core"), 0)
    params = replace(
        random_params(rng), **plain, rim=rim, brightness=2000, reflections=0, hot_pixels=0, full_well=1e4
    )
    pixels = render(
        np.array([[40.3, 25.6, 24.0]]), np.zeros(1), replace(params, **changes), 64, 24, rng
    ).pixels
    return pixels - np.median(pixels)


def test_a_disc_has_its_labelled_centre_and_half_height_diameter():
    light = lone_particle(rim=0)
    rows, columns = np.indices(light.shape)
    assert [np.average(at, weights=light) for at in (columns, rows)] == pytest.approx([40.3, 25.6], abs=0.05)
    assert 2 * np.sqrt((light > light[26, 40] / 2).sum() / np.pi) == pytest.approx(24, abs=0.2)


def test_a_ring_is_brightest_at_its_labelled_diameter():
    light = lone_particle(rim=1)
    rows, columns = np.nonzero(light > 0.8 * light.max())
    assert 2 * np.hypot(columns - 40.3, rows - 25.6).mean() == pytest.approx(24, abs=0.2)


@pytest.mark.parametrize("pattern", ["core", "inner_rings", "stripes"])
def test_a_pattern_shows_inside_the_outline_and_nowhere_else(pattern):
    change = np.abs(lone_particle(rim=0, **{pattern: 0.5}) - lone_particle(rim=0))
    rows, columns = np.nonzero(change > 0.2 * lone_particle(rim=0).max())
    assert 0 < np.hypot(columns - 40.3, rows - 25.6).max() < 13


def test_the_command_writes_the_seeds_images_and_truth(tmp_path):
    result = run_json("hw-sim", "defocused", tmp_path, "--frames", 3, "--diameters", 10, 20, "--seed", 4)
    frames = list(scattered(3, 4, diameters_px=(10, 20)))
    truth = np.loadtxt(tmp_path / "truth.csv", delimiter=",", skiprows=1, usecols=(2, 3, 4))
    assert result["particles"] == len(truth) > 0
    assert np.array_equal(truth, np.concatenate([frame.circles for frame in frames]))
    assert 10 <= truth[:, 2].min() <= truth[:, 2].max() <= 20
    with Image.open(tmp_path / "frame_00002.png") as image:
        assert np.array_equal(image, frames[2].pixels)


def test_a_folder_may_be_named_after_its_scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_json("hw-sim", "defocused", "stack", "--scene", "stack", "--frames", 3, "--size", 64)
    assert (tmp_path / "stack/stack.csv").read_text().count(".png") == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "is not empty"),
        ({"diameters": (20, 10)}, "smaller first"),
        ({"diameters": (5, 9), "scene": "flow"}, "from depth"),
    ],
)
def test_refusals(tmp_path, options, message):
    (tmp_path / "old.png").touch()
    with pytest.raises(PolarpulseError, match=message):
        defocused(tmp_path, **options)
