"""Class-balanced training batches with jitter and mixup, and the hyperparameters that suit the data."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.contracts.manifest import Encoding
from host.training.encoding import Inputs, float_inputs
from host.training.pulses import PulseSet, join
from host.training.split import Split

BATCH = 128
EPOCHS = 50
_LEAST_STEPS, _MOST_STEPS = 400, 12_000
# Batch normalisation needs this many steps to learn its averages, however few epochs are asked for.
_SETTLING_STEPS = 80
# Regularisation is at its strongest up to this many pulses in a typical class, and fades beyond.
_SCARCE_PULSES = 300
_LARGE_DATASET_PULSES = 2000


@dataclass(frozen=True)
class Hyperparameters:
    steps: int
    weight_decay: float
    # The parameter of the beta distribution by which two pulses and their labels are blended.
    mixup: float
    # The standard deviation of noise on inputs that span -1 to 1.
    noise: float
    # Scales how far a pulse is shifted and stretched in its frame.
    warp: float
    # Of a class's draws, those that go to other views of its pulses.
    view_share: float
    # Whether the default network gets its third dense layer.
    ample: bool


def choose_recipe(labels: NDArray[np.int16], epochs: int | None = None, patience: int = 1) -> Hyperparameters:
    counts = np.bincount(labels)
    # Classes are drawn equally often, so an epoch of all pulses would wear out those of a rare class.
    epoch_steps = len(counts) * math.exp(np.log(counts).mean()) / BATCH
    if epochs is None:
        steps = patience * min(max(EPOCHS * epoch_steps, _LEAST_STEPS), _MOST_STEPS)
    else:
        steps = max(epochs * epoch_steps, _SETTLING_STEPS)
    typical = float(np.quantile(counts, 0.5, method="lower"))
    scarcity = min(1.0, _SCARCE_PULSES / typical) ** 2
    return Hyperparameters(
        steps=round(steps),
        weight_decay=0.1 + 0.9 * scarcity,
        mixup=0.4 * scarcity,
        noise=0.07 * scarcity,
        warp=0.5 + 0.5 * scarcity,
        view_share=0.15 + 0.15 * scarcity,
        ample=typical >= _LARGE_DATASET_PULSES,
    )


# Standard deviations: of laser power and flow speed in log2, of the frame's place and length as its shares.
_HEIGHT_JITTER, _WIDTH_JITTER = 0.1, 0.1
_SHIFT, _STRETCH = 0.02, 0.08


def pulses_to_learn(split: Split) -> PulseSet:
    """The training pulses, and as many coincident ones from among them as every class can match.

    A node must label coincident pulses too. But if a dense culture gave more of them than the others,
    the network would learn that overlapping is a mark of its class.
    """
    spare = split.overlapping[split.overlapping.position < split.train_until[split.overlapping.recording]]
    own = np.bincount(split.train.label)
    share = (np.bincount(spare.label, minlength=len(own)) / own).min()
    taken = [spare[spare.label == label][: round(share * count)] for label, count in enumerate(own)]
    return join([split.train, *taken])


class Batches:
    def __init__(
        self,
        pulses: PulseSet,
        views: PulseSet,
        encoding: Encoding,
        recipe: Hyperparameters,
        rng: np.random.Generator,
        has_background: bool = False,
    ) -> None:
        """A background, which is the last class, gets as many draws as all the others together."""
        self._pulses, self._encoding, self._recipe, self._rng = join([pulses, views]), encoding, recipe, rng
        self._classes = int(pulses.label.max()) + 1
        own, viewed = (np.bincount(part.label, minlength=self._classes) for part in (pulses, views))
        own_share = np.where(viewed, 1 - recipe.view_share, 1)
        weights = np.r_[(own_share / own)[pulses.label], recipe.view_share / viewed[views.label]]
        if has_background:
            weights[self._pulses.label == self._classes - 1] *= self._classes - 1
        self._thresholds = np.cumsum(weights / weights.sum())[:-1]

    def draw(self, count: int) -> tuple[Inputs, NDArray[np.float32]]:
        """Network inputs, and for each pulse the share of each class in it."""
        rng, recipe = self._rng, self._recipe
        pulses = self._pulses[np.searchsorted(self._thresholds, rng.random(count))]
        pulses.summary[:, :2] += rng.normal(0, [_HEIGHT_JITTER, _WIDTH_JITTER], (count, 2))
        shape, summary = float_inputs(pulses.shape, pulses.summary, self._encoding)
        shape = _warp(shape, recipe.warp, rng)
        targets = np.eye(self._classes, dtype=np.float32)[pulses.label]
        # Each pulse gets its own amount of noise, so that clean pulses remain among them.
        levels = 2 * recipe.noise * rng.random(count, np.float32)
        blend = rng.beta(recipe.mixup, recipe.mixup, count).astype(np.float32)
        for rows in (shape.reshape(count, -1), summary):
            rows += levels[:, None] * _unit_noise(rows.shape, rng)
        for rows in (shape.reshape(count, -1), summary, targets):
            rows += blend[:, None] * (np.roll(rows, 1, axis=0) - rows)
        return (shape, summary), targets


def _unit_noise(size: tuple[int, ...], rng: np.random.Generator) -> NDArray[np.float32]:
    """Uniform, which is several times quicker to draw than Gaussian and regularises as well."""
    return (rng.random(size, np.float32) - np.float32(0.5)) * np.float32(12**0.5)


def _warp(shape: NDArray[np.float32], amount: float, rng: np.random.Generator) -> NDArray[np.float32]:
    """Shift and stretch each pulse in its frame, as noise does to its measured centre and width."""
    count, _, bins, channels = shape.shape
    middle = (bins - 1) / 2
    spreads = [amount * _STRETCH, amount * _SHIFT * bins]
    stretch, shift = rng.normal([1, middle], spreads, (count, 2)).T[:, :, None]
    places = np.clip((np.arange(bins) - middle) * stretch + shift, 0, bins - 1)
    rows, first_row = shape.reshape(-1, channels), bins * np.arange(count)[:, None]
    before, after = (rows.take(first_row + edge(places).astype(int), axis=0) for edge in (np.floor, np.ceil))
    before += (after - before) * (places % 1).astype(np.float32)[:, :, None]
    return np.asarray(before[:, None])
