from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edge.contracts.errors import PolarpulseError
from host.research.taos.exemplars import fit_exemplars
from host.research.taos.patterns import from_frames, images_under, read_classes, read_patterns
from host.research.taos.training import novelty_limit
from hw_sim.images.patterns import DEFECTS, KINDS, photograph


def frame_of(kind, defect="", seed=0):
    rng = np.random.default_rng(seed)
    return photograph(KINDS[kind](rng), rng, defect)


def patterns_of(*frames):
    return from_frames([(frame, Path("a/b.png"), 1) for frame in frames], "simulated")


@pytest.mark.parametrize("kind", KINDS)
def test_the_gate_names_each_defect_and_passes_a_usable_frame(kind):
    found = patterns_of(*(frame_of(kind, defect) for defect in ("", *DEFECTS))).defects
    assert found.tolist() == ["", *DEFECTS]


def test_a_blank_frame_is_empty_but_a_masked_one_is_not_torn():
    black, white = np.zeros((64, 64), np.uint8), np.full((64, 64), 255, np.uint8)
    masked = np.pad(frame_of("latex"), 60)
    assert patterns_of(black, white, masked).defects.tolist() == ["empty", "empty", ""]


def test_gain_offset_depth_and_size_drop_out():
    frame = frame_of("spore")
    eight_bits = (20 + frame / frame.max() * 230).astype(np.uint8)
    first, *others = patterns_of(frame, eight_bits, frame.repeat(3, axis=0).repeat(2, axis=1)).images
    assert all(np.abs(other - first).mean() < 0.04 for other in others)


def test_a_tiny_image_is_refused():
    with pytest.raises(PolarpulseError, match=r"b\.png: 31 by 40 pixels"):
        patterns_of(np.zeros((40, 31), np.uint8))


def test_folders_and_stacks_are_read_page_by_page(tmp_path):
    with pytest.raises(PolarpulseError, match="no class folders"):
        read_classes(tmp_path)
    (tmp_path / "beads").mkdir()
    page = Image.fromarray(frame_of("latex"))
    page.save(tmp_path / "beads/run.tif", save_all=True, append_images=[page])
    patterns = read_classes(tmp_path)
    assert (patterns.classes.tolist(), patterns.pages.tolist()) == (["beads"] * 2, [1, 2])
    assert patterns.origin == "unknown"
    assert images_under(tmp_path) == images_under(tmp_path / "beads") == [tmp_path / "beads/run.tif"]


def test_a_turned_or_mirrored_pattern_is_not_novel():
    images = patterns_of(*(frame_of("spore", seed=seed) for seed in range(12))).images
    exemplars, among_others = fit_exemplars(images)
    for view in (np.rot90(images, axes=(1, 2)), images[:, ::-1]):
        assert np.all(exemplars.novelty(view) < among_others)


@pytest.mark.parametrize(("count", "share"), [(8, 0.05), (20, 0.05), (100, 0.02), (1000, 0.01)])
def test_a_limit_rejects_the_share_asked_for_or_more_if_few_set_it(count, share):
    samples = np.random.default_rng(0).exponential(size=(300, count))
    rejected = np.mean([np.exp(-novelty_limit(one, 0.01)) for one in samples])
    assert rejected == pytest.approx(share, rel=0.5)


def test_the_gate_passes_real_images(real_data):
    patterns = read_patterns(images_under(real_data / "scattering_images"))
    assert len(patterns.usable) == 24
