"""Training one candidate, so that it gives both a network and its logits on pulses that it did not learn."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from host.training import networks
from host.training.augment import augmented_pulses
from host.training.batches import Batches, choose_recipe, pulses_to_learn
from host.training.dataset import Dataset
from host.training.fitting import Descent
from host.training.kernels import KernelFeatures, Readout, fit_readout, kernel_network
from host.training.metrics import calibrate
from host.training.pulses import Identities, PulseSet, Rehearsed, join
from host.training.split import Folds, balanced_sample
from host.training.tf_import import keras

Array = NDArray[np.float64]

# Ridge regression takes the cube of its rows: so many pulses, and so many other views of them.
MOST_FITTED, _MOST_VIEWS = 2400, 800


class Trained(NamedTuple):
    model: networks.Model
    dataset: Dataset
    # Of the pulses of the folds, in their order.
    held_out: Array
    # For the manifest.
    history: dict[str, Any]


class Learner(Protocol):
    def train(self) -> Trained: ...

    def held_out_without(self, spared: Identities) -> Array:
        """As `held_out`, had these training pulses not been there. The trained network stays as it is."""


class GradientLearner:
    def __init__(
        self, architecture: str, dataset: Dataset, folds: Folds, seed: int, epochs: int | None
    ) -> None:
        self._dataset, self._folds, self._epochs = dataset, folds, epochs
        self._rng, self._patience = np.random.default_rng(seed), networks.PATIENCE.get(architecture, 1)
        self._recipe = choose_recipe(dataset.split.train.label, epochs, self._patience)
        self._views = augmented_pulses(dataset, self._rng)
        keras.utils.set_random_seed(seed)
        size = networks.Dimensions.of(dataset, dataset.encoding.framing.bins)
        self.model = getattr(networks, architecture)(size)
        self._descent = Descent(self.model, self._recipe.weight_decay)

    def train(self) -> Trained:
        held_out, steps = self._cross_validate(np.empty(0, complex))
        return Trained(self.model, self._dataset, held_out, {"recipe": asdict(self._recipe), **steps})

    def held_out_without(self, spared: Identities) -> Array:
        weights = self.model.get_weights()
        held_out, _ = self._cross_validate(spared)
        self.model.set_weights(weights)
        return held_out

    def _cross_validate(self, spared: Identities) -> tuple[Array, dict[str, int]]:
        """The validation pulses' turn comes last, and leaves the network that has learnt all the others."""
        dataset, logits = self._dataset, []
        split, encoding = dataset.split, dataset.encoding
        steps = choose_recipe(split.train.without(spared).label, self._epochs, self._patience).steps
        for fold in self._folds.of(split):
            unseen = np.r_[spared, fold.identity]
            own, views = pulses_to_learn(split).without(unseen), self._views.without(unseen)
            batches = Batches(own, views, encoding, self._recipe, self._rng, dataset.has_background)
            history = self._descent.fit_pulses(batches, split.validation, encoding, steps)
            logits.append(self._descent.logits_of(fold, encoding))
        return np.concatenate(logits), history


class KernelLearner:
    """Where pulses are few, the validation's are learnt too: cross-validation gives honest logits for all."""

    def __init__(self, dataset: Dataset, folds: Folds, seed: int) -> None:
        split, rng = dataset.split, np.random.default_rng(seed)
        self._dataset, self._folds = dataset, folds
        learnable = join([pulses_to_learn(split), *([split.validation] if folds.are_several else [])])
        own = balanced_sample(learnable, MOST_FITTED, rng)
        views = augmented_pulses(dataset, rng)
        views = balanced_sample(views[np.isin(views.identity, own.identity)], _MOST_VIEWS, rng)
        self._own, self._rows = len(own), join([own, views])
        self._features = KernelFeatures(own, dataset.encoding, rng)
        self._values = self._features(self._rows)

    def train(self) -> Trained:
        everything = np.ones(len(self._rows), bool)
        readout, held_out = self._fit(everything)
        scale, bias, _ = calibrate(held_out, self._folds.labels)
        readout = readout.calibrated(scale, bias)
        own, split = self._rows[: self._own], self._dataset.split
        gained = (readout.logits(self._values) - readout.held_out)[: self._own]

        def rehearsed(pulses: PulseSet) -> Rehearsed:
            rows = own.rows_of(pulses.identity)
            return Rehearsed(**vars(pulses), gained=np.where(rows[:, None] < 0, 0, gained[rows]))

        parts = {name: rehearsed(part) for name, part in vars(split).items() if isinstance(part, PulseSet)}
        dataset = replace(self._dataset, split=replace(split, **parts))  # type: ignore[arg-type]
        history = {"pulses_fitted": self._own}
        return Trained(kernel_network(self._features, readout), dataset, scale * held_out + bias, history)

    def held_out_without(self, spared: Identities) -> Array:
        return self._fit(~np.isin(self._rows.identity, spared))[1]

    def _fit(self, taken: NDArray[np.bool_]) -> tuple[Readout, Array]:
        rows, own = self._rows[taken], int(taken[: self._own].sum())
        readout = fit_readout(
            self._values[taken], self._features.groups, rows.label, self._folds.number_of(rows), own
        )
        compared = join(self._folds.of(self._dataset.split))
        fitted = rows[:own].rows_of(compared.identity)
        held_out = readout.held_out[fitted]
        for batch in np.array_split(unfitted := np.flatnonzero(fitted < 0), len(unfitted) // 1024 + 1):
            held_out[batch] = readout.logits(self._features(compared[batch]))
        return readout, held_out
