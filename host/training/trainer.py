"""`host train`: from a DATA folder to a bundle."""

from dataclasses import asdict
from pathlib import Path

import numpy as np

from edge.contracts.bundle import Bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from host.readers.folder import DataFolder, read_data_folder
from host.training.augment import other_views
from host.training.batches import Batches, pulses_to_learn
from host.training.dataset import load_dataset
from host.training.encoding import fit_framing
from host.training.hyperparameters import choose_recipe
from host.training.packaging import package

# Names of builders in `networks`, with the bins that each was designed for if it is particular.
ARCHITECTURES: dict[str, int | None] = {"compact": None, "lenet": 32} | dict.fromkeys(
    ("alexnet", "vgg", "inception", "resnet"), 64
)


def train(
    data: str | Path,
    instrument: Instrument | str | Path,
    *,
    seed: int = 0,
    epochs: int | None = None,
    architecture: str = "compact",
    like: str | Path | None = None,
) -> Bundle:
    """Train, quantise and test. On one machine, the same data and seed give the same bundle.

    `like` is an unlabelled recording whose noise, baseline and pulse shape the simulated `data` is given.
    """
    folder = read_data_folder(data, instrument)
    return train_folder(folder, seed=seed, epochs=epochs, architecture=architecture, like=like)


def train_folder(
    folder: DataFolder,
    *,
    seed: int = 0,
    epochs: int | None = None,
    architecture: str = "compact",
    like: str | Path | None = None,
) -> Bundle:
    if architecture not in ARCHITECTURES:
        raise PolarpulseError(f"no architecture is called '{architecture}'; use {', '.join(ARCHITECTURES)}")
    if like is not None:
        from host.training.domain_adaptation import make_like

        folder = make_like(folder, Path(like))
    dataset = load_dataset(folder, fit_framing(folder, ARCHITECTURES[architecture]))
    dataset.require_pure_classes()
    encoding, split, rng = dataset.encoding, dataset.split, np.random.default_rng(seed)
    recipe = choose_recipe(split.train.label, epochs)
    batches = Batches(pulses_to_learn(split), other_views(dataset, rng), encoding, recipe, rng)

    # Only now, so that a mistake in DATA is reported at once.
    from host.training import networks
    from host.training.fitting import fit
    from host.training.tf_import import keras

    keras.utils.set_random_seed(seed)
    channels = len(folder.instrument.channels)
    size = networks.Dimensions(encoding.framing.bins, channels, len(folder.classes), recipe.ample)
    model = getattr(networks, architecture)(size)
    course = fit(model, batches, split.validation, encoding, recipe)
    manifest = dataset.manifest(architecture=architecture, seed=seed, recipe=asdict(recipe), **course)
    return package(model, manifest, split, str(folder.path), rng)
