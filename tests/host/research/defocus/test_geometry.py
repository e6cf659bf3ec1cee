"""The parts that need no trained network, on cases worked out by hand."""

import numpy as np
import pytest
from scipy import ndimage

from host.research.defocus.anchors import decode, rotate_outputs, suppress_duplicates, targets
from host.research.defocus.dataset import TrainingImage, random_tiles
from host.research.defocus.detector import roi_align
from host.research.defocus.evaluation import overlaps, score_detections
from host.research.defocus.hough import HoughSettings, hough_circles
from host.research.defocus.outlines import fit_outlines, reject_glare
from host.research.defocus.preprocess import compress, expand, normalise
from host.research.defocus.refinement import RADII, radial_profile
from tests.host.research.defocus.drawn import CROSSING, drawn


def test_targets_decode_to_their_circles_even_when_concentric():
    circles = np.array([[10.2, 50.7, 3.5], [30.0, 31.0, 18.0], [30.0, 31.0, 60.0], [0.1, 63.2, 12.0]])
    outputs = targets(circles, 64)
    outputs[..., 0] = np.where(outputs[..., 0] == 1, 5, -5)
    found = suppress_duplicates(decode(outputs.reshape(16, 16, -1), 0.5))
    assert found[np.argsort(found[:, 2]), :3] == pytest.approx(circles[[0, 3, 1, 2]], abs=1e-4)


def test_outputs_turn_with_their_image():
    circles = np.array([[10.2, 50.7, 3.5], [30.0, 31.0, 18.0]])
    upright, turned = (
        targets(one, 64).reshape(16, 16, -1) for one in (circles, circles * [-1, -1, 1] + [63, 63, 0])
    )
    assert rotate_outputs(turned) == pytest.approx(upright, abs=1e-5)


def test_labels_follow_their_tile_as_it_is_cut_and_turned():
    inputs = np.zeros((40, 48), np.float16)
    inputs[17, 25] = 1
    tiles, labels = random_tiles(
        [TrainingImage(inputs, np.array([[25.0, 17, 5]]))], 40, 32, np.random.default_rng(0)
    )
    assert all(tile[int(y), int(x), 0] == 1 for tile, [(x, y, _)] in zip(tiles, labels, strict=True))


def test_regions_are_centred_on_their_circles():
    rows, columns = 4 * np.indices((16, 16), np.float32) + 1.5
    region = roi_align(np.stack([columns, rows], axis=-1), np.array([[30.0, 21.0, 12.0]]))[0]
    assert (region[2, 2].tolist(), region[0, -1].tolist()) == ([30, 21], [38, 13])


def test_levels_are_in_units_of_noise_on_a_slope():
    pixels = np.random.default_rng(0).normal(1000, 20, (200, 300)) + np.arange(300) / 2
    signal = normalise(pixels, dark=False)[:, 60:-60]
    assert (signal.mean(), signal.std()) == pytest.approx((0.2, 1), abs=0.2)
    assert expand(compress(signal)) == pytest.approx(signal.clip(-7.25), abs=0.01)


def test_blurred_noise_is_not_magnified():
    pixels = ndimage.gaussian_filter(np.random.default_rng(0).normal(1000, 50, (200, 300)), 1.5)
    assert normalise(pixels).std() < 1


def test_a_blur_is_found_once_but_two_outlines_may_cover_each_other():
    rows, columns = np.ogrid[:128, :144]
    signal = normalise(drawn(CROSSING) + 400 * np.exp(-((columns - 110) ** 2 + (rows - 30) ** 2) / 90))
    found = np.column_stack([[*CROSSING, [110, 30, 16], [112, 30, 14]], [0.9, 0.8, 0.7, 0.6, 0.5]])
    assert np.array_equal(reject_glare(signal, found, 1), found[:4])


@pytest.mark.parametrize("shape", ["rings", "discs"])
def test_the_fit_separates_crossing_outlines(shape):
    start = np.column_stack([CROSSING + np.array([0.5, -0.4, 0.3]), np.ones(len(CROSSING))])
    errors = np.abs(fit_outlines(normalise(drawn(CROSSING, shape)), start)[:, :3] - CROSSING)
    assert errors[:, :2].max() < 0.1
    assert errors[:, 2].max() < 0.2


@pytest.mark.parametrize(("shape", "votes"), [("rings", "ridges"), ("discs", "edges")])
def test_hough_finds_crossing_outlines(shape, votes):
    found = hough_circles(
        normalise(drawn(CROSSING, shape)), HoughSettings(radii_px=(6, 20), votes=votes), 0.2
    )
    assert score_detections([(found[: len(CROSSING)], CROSSING)]).correct.all()


def test_overlap_is_intersection_over_union():
    lens = 2 * np.pi / 3 - np.sqrt(3) / 2
    circles = np.array([[0, 0, 2], [1, 0, 2], [50, 0, 4], [50, 0, 8], [90, 0, 2.0]])
    assert overlaps(circles) == pytest.approx([lens / (2 * np.pi - lens)] * 2 + [0.25, 0.25, 0])


def test_a_particle_is_found_once_and_a_repeat_is_false():
    truth = np.array([[10, 10, 20], [20, 10, 20], [90, 90, 20.0]])
    result = score_detections([(np.array([[10, 11, 21, 0.9], [11, 10, 20, 0.8], [90, 90, 19, 0.7]]), truth)])
    summary = result.summary(result.threshold_for(0.6))
    assert (result.threshold_for(1), result.best_threshold()) == (0.9, 0.7)
    assert [
        summary[key] for key in ("precision", "recall", "overlapping_miss_rate", "diameter_error_px")
    ] == (pytest.approx([2 / 3, 2 / 3, 0.5, 1]))
    assert summary["average_precision"] == pytest.approx(1 / 3 + 2 / 9)


def test_a_rings_radial_profile_peaks_at_its_radius():
    images = [(drawn(CROSSING, "rings"), CROSSING)]
    assert RADII[radial_profile(images, 16).argmax()] == pytest.approx(1)
    assert np.isnan(radial_profile(images, 60)).all()
