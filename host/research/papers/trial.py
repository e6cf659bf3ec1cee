"""What every method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from host.readers.folder import DataFolder
from host.research.papers.waveforms import Floats, Geometry, Observed, measure_geometry, observe
from host.training.dataset import Dataset, load_dataset
from host.training.encoding import fit_framing
from host.training.pulses import join

Labels = NDArray[np.int16]


@dataclass(frozen=True, eq=False)
class Trial:
    dataset: Dataset
    geometry: Geometry
    train: Observed
    validation: Observed
    test: Observed
    seed: int
    # The most passes for any network, or None for each to take what it needs.
    epochs: int | None

    @property
    def classes(self) -> tuple[str, ...]:
        return self.dataset.folder.classes


def prepare_trial(folder: DataFolder, seed: int = 0, epochs: int | None = None) -> Trial:
    """On the split of `host train`, which depends on DATA alone."""
    dataset = load_dataset(folder, fit_framing(folder))
    parts = [dataset.split.train, dataset.split.validation, dataset.split.test]
    waveforms = iter(observe(folder, join(parts)).waveforms)
    train, validation, test = (Observed(part, [next(waveforms) for _ in part.label]) for part in parts)
    return Trial(dataset, measure_geometry(folder, train), train, validation, test, seed, epochs)


@dataclass
class LearningCurve:
    """On the validation set, after each epoch."""

    accuracy: list[float] = field(default_factory=list)
    mse: list[float] = field(default_factory=list)

    def add(self, probabilities: NDArray[Any], labels: Labels) -> None:
        of_truth = probabilities[np.arange(len(labels)), labels]
        squares = np.square(probabilities).sum() - 2 * of_truth.sum() + len(labels)
        self.accuracy.append(float(np.mean(probabilities.argmax(axis=1) == labels)))
        self.mse.append(max(0.0, float(squares / probabilities.size)))


@dataclass(frozen=True)
class Fitted:
    # A row per particle and a column per class, then one for `empty` if the method has it. The highest wins.
    score: Callable[[Observed], Floats]
    # Whatever else the method has to report, ready for JSON.
    details: dict[str, Any]
