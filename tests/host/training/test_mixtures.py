"""Class folders that hold more than their class are refused, and classes that only overlap are not."""

import numpy as np
import pytest

from edge.contracts.errors import PolarpulseError
from host.api import train
from host.readers.folder import read_data_folder
from host.training.dataset import load_dataset
from host.training.encoding import fit_framing
from host.training.mixtures import find_mixtures
from host.training.pulses import PulseSet
from tests.host.training import made_up
from tests.host.training.test_blanks import dataset_of, write

FEATURES = 5


def cloud(seed, count, *parts, channels=4):
    """Each part is a share, a centre along the first feature and a deviation, or one for each feature."""
    rng = np.random.default_rng(seed)
    features = np.vstack(
        [
            rng.normal(np.eye(FEATURES)[0] * centre, deviation, (round(share * count), FEATURES))
            for share, centre, deviation in parts
        ]
    )
    blank = np.zeros(len(features))
    return PulseSet(np.zeros((len(features), 1, channels), np.int8), features, *[blank] * 4)


@pytest.mark.parametrize("count", [100, 800])
@pytest.mark.parametrize(
    "other",
    [(1, 0, 1), (1, 0.7, 1), (1, 1.5, 1), (1, 3, 1), (1, 1, 3), (1, 0, [3, 1, 1, 1, 1])],
    ids=["the same", "nearly", "overlapping", "apart", "broad", "broad in one way"],
)
def test_classes_that_overlap_are_no_mixtures(other, count):
    assert find_mixtures([cloud(1, count, (1, 0, 1)), cloud(2, count, other)]) == []


@pytest.mark.parametrize(("share", "centre"), [(0.15, 8), (0.7, 8), (0.88, 8), (0.4, 3)])
def test_a_folder_that_holds_another_class_is_found_with_its_share(share, centre):
    (found,) = find_mixtures(
        [cloud(1, 1000, (1, 0, 1)), cloud(2, 1000, (share, 0, 1), (1 - share, centre, 1))]
    )
    assert found == (1, {0: pytest.approx(share, abs=0.07)}, False)


def test_two_blooms_in_one_water_are_found():
    (found,) = find_mixtures([cloud(seed, 800, (0.7, 0, 1), (0.3, at, 1)) for seed, at in ((1, -7), (2, 7))])
    assert found == (0, {1: pytest.approx(0.7, abs=0.05)}, True)


def test_water_with_a_little_of_several_classes_is_found():
    water = cloud(3, 3000, (0.04, -8, 1), (0.04, 8, 1), (0.92, 0, 2))
    (found,) = find_mixtures([cloud(1, 500, (1, -8, 1)), cloud(2, 500, (1, 8, 1)), water])
    assert found == (2, pytest.approx({0: 0.04, 1: 0.04}, abs=0.02), False)


def test_training_says_which_folder_is_mixed_with_what_and_takes_its_owners_word(tmp_path):
    write(tmp_path / "bloom", seed=1, round=120, flat=280)
    write(tmp_path / "water", seed=2, flat=400)
    with pytest.raises(
        PolarpulseError, match=r"of the pulses in bloom, about [67]\d% are like water\. Record"
    ):
        train(tmp_path, made_up.instrument())
    (tmp_path / "bloom/.pure").touch()
    dataset_of(tmp_path).require_pure_classes()


@pytest.mark.parametrize("part", ["train", "test"])
def test_measured_classes_are_no_mixtures(real_data, part):
    folder = read_data_folder(real_data / "sp2" / part, real_data / "sp2/instrument.toml")
    pulses = load_dataset(folder, fit_framing(folder)).split.train
    assert find_mixtures([pulses[pulses.label == label] for label in (0, 1)]) == []
