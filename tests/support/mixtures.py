"""Made-up labels with known chances, and the stored network with a correction fitted to it."""

from dataclasses import replace
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np

from edge.contracts.particles import no_particles
from tests.support.bundles import variant

# An eighth of the instrument's rate: as many particles for far less work.
RATE_HZ = 24_000


def particles_of(label, grade=0, flags=0):
    label = np.asarray(label, np.int16)
    grade, flags = (np.full(len(label), each, np.uint8) for each in (grade, flags))
    position = np.arange(len(label), dtype=float)
    return replace(no_particles(1), position=position, top_class=label, label=label, grade=grade, flags=flags)


def slow_seawater():
    return variant().manifest.instrument.model_copy(update={"sample_rate_hz": RATE_HZ})


@cache
def cultures():
    """A split of simulated cultures, encoded for the stored network."""
    from host.readers.folder import read_data_folder
    from host.training.dataset import load_dataset
    from hw_sim.testing import record_data

    with TemporaryDirectory() as folder:
        record_data(folder, slow_seawater(), 1600, seed=7)
        data = read_data_folder(folder, slow_seawater())
        return load_dataset(data, variant().manifest.encoding.framing).split


@cache
def corrected_bundle():
    from host.training.confusion_model import with_confusion_model

    return with_confusion_model(variant(), cultures())
