"""The aerosol paper's networks: a VGG-style CNN, and fully connected ones on the segment and its peak."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from host.research.papers.experiment import Experiment, FittedMethod, Floats, Labels, RawPulses
from host.research.papers.inputs import PolarisationInputs, Segmenter
from host.research.papers.results import LearningCurve, MethodDetails, add_epoch
from host.training.fitting import EarlyStopping, make_train_step
from host.training.metrics import balanced_weights
from host.training.networks import macs_of
from host.training.tf_import import keras, silenced, tf

# As in the paper.
EPOCHS = 80
BATCH = 64
# Small data sets repeat within an epoch, since batch normalisation needs steps to learn its averages.
_MIN_EPOCH_STEPS = 30
_LEARNING_RATE, _WEIGHT_DECAY = 0.004, 0.05
# The paper has about 5,000 empty segments to 10,000 of each aerosol.
_EMPTY_PER_CLASS_MEMBER = 0.5
# log2 of laser power varies by this much in training, as it does for our own model.
_GAIN_JITTER = 0.1
# Of a channel's median peak. Signals are scaled linearly below this and logarithmically above.
_LINEAR_SHARE = 0.3
_SCORED_AT_ONCE = 512

layers = keras.layers
Scale = Callable[[Floats], Floats]


def _layers(name: str) -> list[Any]:
    if name == "fc-peak":
        return [*_dense(128), *_dense(128), *_dense(64)]
    if name == "fc-segment":
        return [layers.Flatten(), *_dense(256), *_dense(128), *_dense(64)]
    # The paper's text gives the CNN's style and not its sizes, which are those of our `vgg` architecture.
    stack = []
    for filters in (32, 64):
        for _ in range(2):
            stack += _normalised(layers.Conv1D(filters, 3, padding="same"))
        stack.append(layers.MaxPool1D(2))
    return [*stack, layers.Flatten(), *_dense(64)]


def _normalised(layer: Any) -> list[Any]:
    return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


def _dense(units: int) -> list[Any]:
    return _normalised(layers.Dense(units))


def fit_aerosol_network(experiment: Experiment, name: str) -> FittedMethod:
    # First, as a layer draws its seed when it is made.
    keras.utils.set_random_seed(experiment.seed)
    stack, peak_only = _layers(name), name == "fc-peak"
    rng, empty = np.random.default_rng(experiment.seed), len(experiment.classes)
    segmenter = Segmenter(experiment.layout, experiment.train.waveforms)

    def view(segments: Floats) -> Floats:
        return segmenter.peaks(segments) if peak_only else segments

    def empties(raw: RawPulses) -> Floats:
        count = math.ceil(_EMPTY_PER_CLASS_MEMBER * len(raw.pulses) / len(experiment.classes))
        return view(segmenter.empties(raw.waveforms, count, rng))

    def with_empties(raw: RawPulses) -> tuple[Floats, Labels]:
        signals = np.concatenate([view(segmenter.segments(raw.waveforms)), empties(raw)])
        labels = raw.pulses.label
        return signals, np.pad(labels, (0, len(signals) - len(labels)), constant_values=empty)

    (signals, labels), (held_out, truth) = with_empties(experiment.train), with_empties(experiment.validation)
    particles = signals[labels != empty]
    scale = (
        PolarisationInputs(experiment.layout.instrument, particles) if peak_only else _compressor(particles)
    )

    model = keras.Sequential([keras.Input(scale(signals[:1]).shape[1:]), *stack, layers.Dense(empty + 1)])
    predict = tf.function(
        lambda inputs: tf.nn.log_softmax(model(inputs)), autograph=False, reduce_retracing=True
    )

    def score(signals: Floats) -> Floats:
        starts = range(0, len(signals), _SCORED_AT_ONCE)
        return np.concatenate([predict(scale(signals[at : at + _SCORED_AT_ONCE])) for at in starts])

    curve = LearningCurve(accuracy=[], mse=[])
    stopping, kept = EarlyStopping(truth), model.get_weights()
    epochs = experiment.epochs or EPOCHS
    run_epoch = _epoch_runner(model, signals, labels, scale, epochs, rng)
    for _ in range(epochs):
        run_epoch()
        probabilities = np.exp(score(held_out))
        add_epoch(curve, probabilities, truth)
        if stopping.accepts(probabilities):
            kept = model.get_weights()
    model.set_weights(kept)

    weighted = [layer for layer in model.layers if hasattr(layer, "kernel")]
    details: MethodDetails = {
        "parameters": sum(layer.count_params() for layer in weighted),
        "macs": macs_of(model),
        "empty_recall": float(np.mean(score(empties(experiment.test)).argmax(axis=1) == empty)),
        "learning_curve": curve,
    }
    return FittedMethod(lambda raw: score(view(segmenter.segments(raw.waveforms))), details)


def _compressor(segments: Floats) -> Scale:
    """One fixed curve a channel, so that a dim particle's shape is not lost beside a bright one's."""
    knee = _LINEAR_SHARE * np.median(np.abs(segments).max(axis=1), axis=0)
    knee[knee == 0] = 1
    return lambda signals: np.arcsinh(signals / knee)


def _epoch_runner(
    model: Any, signals: Floats, labels: Labels, scale: Scale, epochs: int, rng: np.random.Generator
) -> Callable[[], None]:
    steps = max(_MIN_EPOCH_STEPS, len(labels) // BATCH)
    schedule = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, epochs * steps)
    optimiser = keras.optimizers.AdamW(schedule, weight_decay=_WEIGHT_DECAY)
    weights = balanced_weights(labels)

    def loss(inputs: Any, truth: Any) -> Any:
        logits = model(inputs, training=True)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(truth, logits))

    step = make_train_step(loss, [model], optimiser)

    def run_epoch() -> None:
        with silenced():
            for rows in rng.choice(len(labels), (steps, BATCH), p=weights):
                gains = np.exp2(rng.normal(0, _GAIN_JITTER, BATCH)).astype(np.float32)
                step(scale((signals[rows].T * gains).T), labels[rows].astype(np.int32))

    return run_epoch
