"""The aerosol paper's networks: a VGG-style CNN, and fully connected ones on the segment and its peak."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from host.research.papers.polarisation import PolarisationInputs
from host.research.papers.segments import Segmenter
from host.research.papers.trial import Fitted, Labels, LearningCurve, Trial
from host.research.papers.waveforms import Floats, Observed
from host.training.metrics import balanced_weights
from host.training.stopping import EarlyStopping
from host.training.tf_import import keras, silenced, tf

# As in the paper.
EPOCHS = 80
BATCH = 64
# Small data sets repeat within an epoch, since batch normalisation needs steps to learn its averages.
_LEAST_EPOCH_STEPS = 30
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


def fit_cnn(trial: Trial) -> Fitted:
    """The paper's text gives the style and not the sizes, which are those of our `vgg` architecture."""
    stack = []
    for filters in (32, 64):
        for _ in range(2):
            stack += _normalised(layers.Conv1D(filters, 3, padding="same"))
        stack.append(layers.MaxPool1D(2))
    return _fit(trial, [*stack, layers.Flatten(), *_dense(64)], peak_only=False)


def fit_segment_network(trial: Trial) -> Fitted:
    return _fit(trial, [layers.Flatten(), *_dense(256), *_dense(128), *_dense(64)], peak_only=False)


def fit_peak_network(trial: Trial) -> Fitted:
    return _fit(trial, [*_dense(128), *_dense(128), *_dense(64)], peak_only=True)


def _normalised(layer: Any) -> list[Any]:
    return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]


def _dense(units: int) -> list[Any]:
    return _normalised(layers.Dense(units))


def _fit(trial: Trial, stack: list[Any], peak_only: bool) -> Fitted:
    rng, empty = np.random.default_rng(trial.seed), len(trial.classes)
    segmenter = Segmenter(trial.geometry, trial.train.waveforms)

    def view(segments: Floats) -> Floats:
        return segmenter.peaks(segments) if peak_only else segments

    def empties(observed: Observed) -> Floats:
        count = math.ceil(_EMPTY_PER_CLASS_MEMBER * len(observed.pulses) / len(trial.classes))
        return view(segmenter.empties(observed.waveforms, count, rng))

    def with_empties(observed: Observed) -> tuple[Floats, Labels]:
        signals = np.concatenate([view(segmenter.segments(observed.waveforms)), empties(observed)])
        labels = observed.pulses.label
        return signals, np.pad(labels, (0, len(signals) - len(labels)), constant_values=empty)

    (signals, labels), (checks, their_labels) = with_empties(trial.train), with_empties(trial.validation)
    particles = signals[labels != empty]
    scale = PolarisationInputs(trial.geometry.instrument, particles) if peak_only else _compressor(particles)

    keras.utils.set_random_seed(trial.seed)
    model = keras.Sequential([keras.Input(scale(signals[:1]).shape[1:]), *stack, layers.Dense(empty + 1)])
    predict = tf.function(
        lambda inputs: tf.nn.log_softmax(model(inputs)), autograph=False, reduce_retracing=True
    )

    def score(signals: Floats) -> Floats:
        starts = range(0, len(signals), _SCORED_AT_ONCE)
        return np.concatenate([predict(scale(signals[at : at + _SCORED_AT_ONCE])) for at in starts])

    curve, stopping, kept = LearningCurve(), EarlyStopping(their_labels), model.get_weights()
    epochs = trial.epochs or EPOCHS
    run_epoch = _epoch_runner(model, signals, labels, scale, epochs, rng)
    for _ in range(epochs):
        run_epoch()
        probabilities = np.exp(score(checks))
        curve.add(probabilities, their_labels)
        if stopping.accepts(probabilities):
            kept = model.get_weights()
    model.set_weights(kept)

    weighted = [layer for layer in model.layers if hasattr(layer, "kernel")]
    details = {
        "parameters": sum(layer.count_params() for layer in weighted),
        "macs": sum(math.prod((*layer.kernel.shape, *layer.output.shape[1:-1])) for layer in weighted),
        "empty_recall": float(np.mean(score(empties(trial.test)).argmax(axis=1) == empty)),
        "learning_curve": vars(curve),
    }
    return Fitted(lambda observed: score(view(segmenter.segments(observed.waveforms))), details)


def _compressor(segments: Floats) -> Scale:
    """One fixed curve a channel, so that a dim particle's shape is not lost beside a bright one's."""
    knee = _LINEAR_SHARE * np.median(np.abs(segments).max(axis=1), axis=0)
    knee[knee == 0] = 1
    return lambda signals: np.arcsinh(signals / knee)


def _epoch_runner(
    model: Any, signals: Floats, labels: Labels, scale: Scale, epochs: int, rng: np.random.Generator
) -> Callable[[], None]:
    steps = max(_LEAST_EPOCH_STEPS, len(labels) // BATCH)
    schedule = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, epochs * steps)
    optimiser = keras.optimizers.AdamW(schedule, weight_decay=_WEIGHT_DECAY)
    optimiser.build(model.trainable_variables)
    weights = balanced_weights(labels)

    def learn(inputs: Any, truth: Any) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(truth, model(inputs, training=True))
            loss = tf.reduce_mean(losses)
        optimiser.apply(tape.gradient(loss, model.trainable_variables))

    step = tf.function(learn, autograph=False)

    def run_epoch() -> None:
        with silenced():
            for rows in rng.choice(len(labels), (steps, BATCH), p=weights):
                gains = np.exp2(rng.normal(0, _GAIN_JITTER, BATCH)).astype(np.float32)
                step(scale((signals[rows].T * gains).T), labels[rows].astype(np.int32))

    return run_epoch
