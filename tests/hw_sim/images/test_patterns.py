import csv

import numpy as np
import pytest
from PIL import Image

from edge.contracts.errors import PolarpulseError
from hw_sim.images.patterns import KINDS, body_light, grain, simulate_patterns, sphere_light, write_patterns


def test_the_solver_for_bodies_agrees_with_mie_theory_on_a_faint_sphere():
    ball = grain(np.full(3, 0.25), 0, np.random.default_rng(0))
    found, exact = body_light(ball, 1.02).mean(axis=1), sphere_light(0.5, 1.02)[::5, 0]
    assert np.corrcoef(found, exact)[0, 1] > 0.98
    # The soft edge costs some of the light at wide angles.
    assert 0.75 < found.mean() / exact.mean() < 1.05


def test_a_smooth_prolate_body_gives_a_pattern_with_a_mirror_line_and_a_rough_one_does_not():
    def symmetry(roughness):
        light = body_light(grain(np.array([0.35, 0.35, 0.65]), roughness, np.random.default_rng(1)), 1.52)
        light -= light.mean(axis=1, keepdims=True)
        return np.fft.irfft(np.fft.rfft(light) ** 2).sum(axis=0).max() / np.square(light).sum()

    # Voxels leave about 1% of asymmetry.
    assert symmetry(0) > 0.98
    assert symmetry(0.2) < 0.9


def test_a_folder_holds_the_frames_of_its_seed_with_their_truth(tmp_path):
    write_patterns(tmp_path, list(KINDS), 2, seed=3)
    rows = list(csv.DictReader((tmp_path / "truth.csv").read_text().splitlines()))
    assert [row["class"] for row in rows[::2]] == list(KINDS)
    with Image.open(tmp_path / "soot/00000.png") as image:
        assert np.array_equal(image, next(simulate_patterns("soot", 1, 3))[0])
        assert not np.array_equal(image, next(simulate_patterns("soot", 1, 4))[0])
    with pytest.raises(PolarpulseError, match="is not empty"):
        write_patterns(tmp_path, ["soot"], 1)
    with pytest.raises(PolarpulseError, match="'pollen' is not a kind"):
        write_patterns(tmp_path / "new", ["pollen"], 1)
