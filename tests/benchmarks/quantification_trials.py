"""Simulated data and trained networks for the quantification benchmark, made once and kept in a folder."""

import pickle
import shutil
from dataclasses import dataclass, replace

import numpy as np

from edge.contracts.bundle import INT8_MODEL, SELF_TEST, pack_bundle, unpack_bundle
from edge.contracts.particles import UNCLASSIFIABLE
from edge.pulses.classifier import pack_self_test, summary_codes
from edge.pulses.network import Network
from host.readers.folder import read_data_folder
from host.training.batches import Batches, choose_recipe
from host.training.dataset import Dataset, load_dataset
from host.training.encoding import fit_encoding, fit_framing, float_inputs
from host.training.pulses import PulseSet, join, scan_folder
from hw_sim.testing import record_data

# Particles a second, evenly spaced to save samples; then particles a class, for training and for the water.
SIZES = {"seawater": (160, 8000, 24_000), "aerosol": (6400, 24_000, 24_000)}
TRAINING_RECORDINGS, WATER_RECORDINGS = 8, 12
LEAVE_OUT_STEPS = 1200


@dataclass(frozen=True)
class Trial:
    dataset: Dataset
    # Other recordings of the same classes, each from a day of its own, from which mixtures are drawn.
    water: PulseSet


def cached(path, make):
    if not path.exists():
        path.write_bytes(pickle.dumps(make()))
    return pickle.loads(path.read_bytes())


def load_trial(cache, instrument):
    rate_per_s, training, water = SIZES[instrument]

    def folder(part, per_class, recordings, seed):
        path = cache / f"{instrument}-{part}"
        if not path.exists():
            options = {"recordings": recordings, "seed": seed, "rate_per_s": rate_per_s}
            record_data(path, instrument, per_class, evenly_spaced=True, **options)
        return read_data_folder(path, instrument)

    def make():
        data, parts = folder("train", training, TRAINING_RECORDINGS, 1), []
        dataset = load_dataset(data, fit_framing(data))
        others = folder("water", water, WATER_RECORDINGS, 2)
        scan_folder(others, dataset.encoding.framing, parts.append)
        for used in (data, others):
            shutil.rmtree(used.path)
        pulses = join(parts)
        return Trial(dataset, pulses[~pulses.having(UNCLASSIFIABLE)])

    return cached(cache / f"{instrument}.pickle", make)


def without_class(dataset, label):
    def rest(pulses):
        kept = pulses[pulses.label != label]
        return replace(kept, label=kept.label - (kept.label > label))

    parts = {
        name: rest(getattr(dataset.split, name)) for name in ("train", "validation", "test", "overlapping")
    }
    classes = tuple(np.delete(dataset.folder.classes, label).tolist())
    return replace(
        dataset,
        folder=replace(dataset.folder, classes=classes),
        split=replace(dataset.split, **parts),
        encoding=fit_encoding(dataset.encoding.framing, parts["train"]),
    )


def uncorrected_bundle(cache, name, dataset, steps=None):
    """The default network in int8, as it is before rejection and correction are fitted."""
    members = cached(cache / f"{name}.network.pickle", lambda: _train(dataset, steps))
    return unpack_bundle(pack_bundle(dataset.manifest(), members), name)


def _train(dataset, steps):
    from host.training import networks
    from host.training.conversion import to_tflite
    from host.training.fitting import Descent
    from host.training.tf_import import keras

    train, encoding, rng = dataset.split.train, dataset.encoding, np.random.default_rng(0)
    recipe = choose_recipe(train.label)
    recipe = replace(recipe, steps=steps or recipe.steps)
    keras.utils.set_random_seed(0)
    model = networks.compact(networks.Dimensions(*train.shape.shape[1:], len(dataset.folder.classes)))
    batches = Batches(train, train[:0], encoding, recipe, rng)
    Descent(model, recipe.weight_decay).fit_pulses(batches, dataset.split.validation, encoding, recipe.steps)
    typical = train[rng.choice(len(train), 1024)]
    int8 = to_tflite(model, "trial", float_inputs(typical.shape, typical.summary, encoding))
    inputs = typical.shape[:32], summary_codes(typical.summary[:32], encoding)
    return {INT8_MODEL: int8, SELF_TEST: pack_self_test(*inputs, Network(int8, "trial")(*inputs))}
