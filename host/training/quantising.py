"""`host quantise`: a new int8 bundle from a bundle's float network, or from a user's Keras model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from edge.contracts.bundle import Bundle
from edge.contracts.errors import PolarpulseError
from host.readers.folder import DataFolder
from host.training.dataset import load_dataset
from host.training.encoding import fit_framing
from host.training.packaging import package


def quantise_bundle(bundle: Bundle, folder: DataFolder, *, seed: int = 0) -> Bundle:
    """Keep the bundle's encoding and classes. `folder` comes from `evaluation.read_data_for`."""
    manifest = bundle.manifest
    if missing := [name for name in manifest.classes if name not in folder.classes]:
        raise PolarpulseError(
            f"{folder.path}: has no folder for {', '.join(missing)}, and int8 ranges set without a class "
            "may clip it; give DATA with all of the model's classes"
        )
    recordings = tuple(
        replace(recording, label=manifest.classes.index(folder.classes[recording.label]))
        for recording in folder.recordings
    )
    folder = replace(folder, classes=manifest.classes, recordings=recordings)
    dataset = load_dataset(folder, manifest.encoding.framing)
    dataset.require_pure_classes()

    from host.training.keras_io import unpack_keras

    training = dataset.provenance() | {
        "quantised_from": {"model_id": bundle.model_id, "training": manifest.training},
        "data_origin": folder.origin,
        "may_have_seen_test": True,
    }
    manifest = manifest.model_copy(update={"training": training})
    return package(unpack_keras(bundle), manifest, dataset.split, bundle.source, np.random.default_rng(seed))


def quantise_keras(path: Path, folder: DataFolder, *, seed: int = 0) -> Bundle:
    """The model takes the arrays of `encode_data`, and has an output for each class in that order."""
    if not path.is_file():
        raise PolarpulseError(f"{path}: no such file")

    from host.training.user_model import UserModel

    model = UserModel(path, folder)
    dataset = load_dataset(folder, fit_framing(folder, model.bins))
    dataset.require_pure_classes()
    manifest = dataset.manifest(architecture="user", may_have_seen_test=True)
    network = model.adapted(dataset.encoding)
    return package(network, manifest, dataset.split, str(path), np.random.default_rng(seed), beat_chance=True)
