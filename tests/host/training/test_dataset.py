"""All that happens before TensorFlow is needed: selecting, splitting, framing and augmenting."""

import json
from contextlib import closing

import numpy as np
import pytest

from edge.acquire.source import Gap
from edge.contracts.errors import PolarpulseError
from edge.contracts.particles import Flag
from edge.pulses.classifier import summary_codes
from host.readers.folder import read_data_folder
from host.readers.recordings import open_lab_recording
from host.training import encoding as encoding_module
from host.training import pulses as pulses_module
from host.training.augment import Decimated, augmented_pulses
from host.training.batches import Batches, choose_recipe, pulses_to_learn
from host.training.dataset import encode_data, load_dataset
from host.training.encoding import fit_framing, fit_rejection
from host.training.fitting import EarlyStopping
from host.training.pulses import join
from tests.host.training import made_up
from tests.host.training.made_up import instrument, write_csv, write_data, write_stream, write_windows


def dataset_of(data):
    folder = read_data_folder(data, instrument())
    return load_dataset(folder, fit_framing(folder))


def particles(pulses):
    return set(zip(pulses.recording.tolist(), pulses.position.tolist(), strict=True))


@pytest.mark.parametrize(
    ("sizes", "tested"),
    [
        ([50, 50, 50, 50], [4]),
        ([50, 52], [1]),
        ([30, 400], [1]),
        ([10] * 20, [18, 19, 20]),
        ([1] * 20, [18, 19, 20]),
        ([400, 2], []),
        ([20], []),
    ],
)
def test_whole_recordings_are_held_out_where_a_class_can_spare_them(tmp_path, sizes, tested):
    dataset = dataset_of(write_data(tmp_path, write_windows, {"round": sizes, "skewed": [40, 40]}))
    split = dataset.split
    parts = [particles(part[part.label == 0]) for part in (split.train, split.validation, split.test)]

    assert all(parts)
    assert sum(map(len, parts)) == len(set.union(*parts)) == sum(sizes)
    expected = [*(f"round/run-{number}.npy" for number in tested), "skewed/run-2.npy"]
    assert dataset.provenance()["test_recordings"] == expected
    assert split.optimistic == (() if tested else ("round",))
    if tested:
        assert len(parts[2]) == sum(sizes[number - 1] for number in tested)


@pytest.mark.parametrize("write", [write_stream, write_windows])
def test_a_lone_recording_is_split_in_time_and_views_stay_in_its_training_part(tmp_path, write):
    dataset = dataset_of(write_data(tmp_path, write, {"round": 100, "flat": 100}))
    split, views = dataset.split, augmented_pulses(dataset, np.random.default_rng(0))
    assert (len(split.train), len(split.validation), len(split.test)) == (150, 20, 30)
    assert max(split.train.position.max(), views.position.max()) < split.validation.position.min() - 0.01
    assert split.validation.position.max() < split.test.position.min()
    assert len(views) == len(split.train)


def test_unfit_pulses_are_left_out_and_counted(tmp_path):
    for name, count in ("round", 200), ("flat", 60):
        samples, _ = made_up.pulses(name, count, seed=0)
        samples[20:30] += np.roll(samples[20:30], 32, axis=1) - 500
        samples[40:42] += 3000
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "run.npy", samples.reshape(-1, 1))
        gap = [50 * made_up.SPACING + 200, 1000]
        (tmp_path / name / "run.json").write_text(json.dumps({"gaps": [gap]}))

    dataset = dataset_of(tmp_path)

    ample, scarce = dataset.counts["round"], dataset.counts["flat"]
    assert min(ample["too_long"], ample["gap"], scarce["too_long"], scarce["gap"]) >= 1
    assert (ample["coincident"] >= 10, scarce["coincident"], ample["surplus"]) == (True, 0, 0)
    used = join([dataset.split.train, dataset.split.validation, dataset.split.test])
    assert len(used) == ample["used"] + scarce["used"]
    assert not used.having(Flag.TOO_LONG | Flag.GAP).any()
    assert set(used.label[used.having(Flag.COINCIDENT)]) == {0}


def test_every_class_learns_from_the_same_share_of_coincident_pulses(tmp_path):
    for name, every in ("round", 4), ("flat", 16):
        samples, _ = made_up.pulses(name, 400, seed=0)
        samples[::every] += np.roll(samples[::every], 32, axis=1) - 500
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "run.npy", samples.reshape(-1, 1))
    split = dataset_of(tmp_path).split

    learnt = pulses_to_learn(split)

    flat, round_ = (learnt.having(Flag.COINCIDENT)[learnt.label == label].mean() for label in (0, 1))
    assert flat == pytest.approx(round_, abs=0.005)
    few, many = np.bincount(split.overlapping.label)
    assert many > 3 * few
    assert flat > 0
    assert (learnt.position < split.train_until[learnt.recording]).all()


def test_a_class_with_too_few_pulses_is_refused(tmp_path):
    with pytest.raises(PolarpulseError, match=r"flat: too few pulses: 19 usable of 19 found.*host detect"):
        dataset_of(write_data(tmp_path, write_stream, {"round": 30, "flat": 19}))


def test_a_large_class_is_sampled_evenly_within_the_memory_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(pulses_module, "MEMORY_BYTES", 80 * 2 * 400)
    dataset = dataset_of(write_data(tmp_path, write_windows, {"round": 6000, "flat": 30}))
    assert [(row["used"], row["surplus"]) for row in dataset.counts.values()] == [(30, 0), (400, 5600)]
    split = dataset.split
    kept = np.concatenate(
        [part.position[part.label == 1] for part in (split.train, split.validation, split.test)]
    )
    assert np.histogram(kept, 4, (0, 6000))[0] == pytest.approx(100, abs=30)


def test_the_framing_repeats_how_the_windows_were_cut(tmp_path):
    fixed, varying = (
        dataset_of(write_data(tmp_path / write.__name__, write, {"round": 200, "flat": 200})).encoding.framing
        for write in (write_windows, write_csv)
    )
    assert (fixed.window_s, fixed.window_widths, fixed.centre_at) == pytest.approx((0.01, 0, 0.4), abs=0.01)
    assert fixed.window_s == pytest.approx(0.01)
    # Ten sigmas, of pulses whose area over height is about 2.6 sigmas.
    width_s = 2.6 * 7 / made_up.RATE_HZ
    assert varying.window_widths > 3
    assert varying.window_s + varying.window_widths * width_s == pytest.approx(70 / made_up.RATE_HZ, rel=0.05)
    assert (fixed.windows_are_whole, varying.windows_are_whole) == (True, True)


def test_the_range_of_whole_windows_covers_those_that_the_survey_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding_module, "_MEASURED_WINDOWS", 2)
    framing = dataset_of(write_data(tmp_path, write_csv, {"round": 200, "flat": 200})).encoding.framing
    assert np.multiply(framing.window_range_s, made_up.RATE_HZ) == pytest.approx([50, 90])


def test_a_dead_window_spoils_neither_the_scales_nor_the_rejection_range(tmp_path):
    write_data(tmp_path, write_windows, {"round": 400, "flat": 400})
    windows = np.load(tmp_path / "flat" / "run-1.npy")
    windows[0] = 0
    np.save(tmp_path / "flat" / "run-1.npy", windows)
    dataset = dataset_of(tmp_path)
    heights = summary_codes(dataset.split.train.summary, dataset.encoding)[:, 0].astype(int)
    assert np.ptp(heights[1:]) > 200
    assert np.exp2(fit_rejection(dataset.split.train).log2_height) == pytest.approx([10, 9500], rel=0.1)


def test_batches_balance_the_classes_and_vary_each_pulse(tmp_path):
    dataset = dataset_of(write_data(tmp_path, write_windows, {"round": 1000, "flat": 20}))
    train, rng = dataset.split.train, np.random.default_rng(0)
    batches = Batches(
        train, augmented_pulses(dataset, rng), dataset.encoding, choose_recipe(train.label), rng
    )
    (shape, summary), targets = batches.draw(2000)
    assert (shape.shape, summary.shape) == ((2000, 1, 32, 1), (2000, 4))
    assert targets.mean(axis=0) == pytest.approx([0.5, 0.5], abs=0.04)
    assert len(np.unique(shape, axis=0)) == 2000
    assert shape.mean(axis=0)[0] == pytest.approx(train.shape.mean(axis=0) / 127, abs=0.12)


def test_a_slower_view_keeps_its_place_across_blocks_and_gaps(tmp_path):
    clock = np.r_[np.arange(20_000), np.arange(20_011, 40_000)].astype(np.float32)
    np.save(tmp_path / "clock.npy", clock[:, None])
    (tmp_path / "clock.json").write_text('{"gaps": [[20000, 11]]}')
    with closing(Decimated(open_lab_recording(tmp_path / "clock.npy", instrument()), 7)) as slower:
        parts = [
            np.full(item.frames, -1) if isinstance(item, Gap) else item[:, 0].copy()
            for item in slower.items(1)
        ]
    expected = np.arange(0, 40_000, 7)
    assert np.array_equal(np.concatenate(parts), np.where(np.isin(expected, clock), expected, -1))
    assert slower.instrument.sample_rate_hz == made_up.RATE_HZ / 7


def test_early_stopping_prefers_late_rounds_until_they_are_clearly_worse():
    labels = np.arange(200) % 2

    def answers(wrong):
        right = np.eye(2, dtype=np.float32)[labels]
        right[wrong] = 1 - right[wrong]
        return right

    stopping = EarlyStopping(labels)
    assert stopping.accepts(answers(slice(0, 20)))
    assert stopping.accepts(answers(slice(20, 42)))
    assert not stopping.accepts(answers(slice(0, 60)))
    assert (stopping.rounds, stopping.kept_round) == (3, 2)


def test_encoded_arrays_are_in_natural_units(tmp_path):
    write_data(tmp_path, write_windows, {"round": 100, "flat": 60}, channels=2)
    pulses = encode_data(tmp_path, instrument(2), bins=24)
    assert (pulses.shape.shape, pulses.summary.shape) == ((160, 24, 2), (160, 6))
    assert (pulses.classes, np.bincount(pulses.labels).tolist()) == (("flat", "round"), [60, 100])
    assert pulses.shape.max(axis=1) == pytest.approx(1)
    assert np.median(np.exp2(pulses.summary[:, 2:4]), axis=0) == pytest.approx([2 / 3, 1 / 3], abs=0.01)
    assert np.count_nonzero(pulses.part == "test") == 24


def test_the_manifest_carries_the_factors_of_its_classes(tmp_path):
    write_data(tmp_path, write_windows, {"round": 40, "skewed": 40})
    (tmp_path / "classes.toml").write_text("[round]\nmass_pg = 3\n[gone]\nmass_pg = 4")
    manifest = dataset_of(tmp_path).manifest()
    assert ({name: one.mass_pg for name, one in manifest.factors.items()}, manifest.taxa) == (
        {"round": 3},
        {},
    )
