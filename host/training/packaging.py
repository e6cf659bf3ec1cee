"""From a float network to a checked int8 bundle."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge.contracts.bundle import INT8_MODEL, SELF_TEST, Bundle, pack_bundle, unpack_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import Manifest
from edge.contracts.particles import UNKNOWN
from edge.pulses.classifier import Classifier, pack_self_test, summary_codes
from edge.pulses.network import Network
from host.training import metrics
from host.training.confusion_model import decide_all, with_confusion_model
from host.training.encoding import float_inputs
from host.training.models import FLOAT_MODEL
from host.training.pulses import PulseSet, join
from host.training.split import Split

CALIBRATION_PULSES = 1024
SELF_TEST_PULSES = 32
# The most balanced accuracy that int8 may cost, beyond the standard errors that chance explains.
ALLOWED_INT8_COST = 0.01
CHANCE_SIGMAS = 2


class QuantisationError(PolarpulseError):
    """The int8 form is unfit. `float_bundle` keeps the network, in a form that no node accepts."""

    def __init__(self, message: str, float_bundle: Bundle) -> None:
        super().__init__(message)
        self.float_bundle = float_bundle


def package(
    model: Any,
    manifest: Manifest,
    split: Split,
    source: str,
    rng: np.random.Generator,
    *,
    beat_chance: bool = False,
    quantifier: Callable[[Bundle, Split], Bundle] = with_confusion_model,
) -> Bundle:
    """Convert a Keras model, score both forms on the held-out pulses, and pack them with `manifest`."""
    from host.training.conversion import pack_keras, to_tflite

    def seal(results: dict[str, Any], members: dict[str, bytes]) -> Bundle:
        return unpack_bundle(pack_bundle(manifest.model_copy(update={"results": results}), members), source)

    encoding, held_out = manifest.encoding, join([split.validation, split.test])
    members = {FLOAT_MODEL: to_tflite(model, source), **pack_keras(model)}
    exact = Network(members[FLOAT_MODEL], source)
    float_answers = metrics.answers_of(exact, held_out, encoding)
    float_right = float_answers == held_out.label
    if beat_chance:
        _require_better_than_chance(float_answers, held_out, manifest, source)
    results = {
        "pulses": len(split.test),
        "optimistic": bool(split.optimistic or manifest.training.get("may_have_seen_test")),
        "float": _scores(exact, split.test, manifest),
    }

    weights = metrics.balanced_weights(split.train.label)
    typical = split.train[rng.choice(len(weights), CALIBRATION_PULSES, p=weights)]
    try:
        int8_model = to_tflite(model, source, float_inputs(typical.shape, typical.summary, encoding))
        int8 = Network(int8_model, source)
        require_little_cost(float_right, metrics.answers_of(int8, held_out, encoding), held_out.label, source)
    except PolarpulseError as error:
        raise QuantisationError(str(error).rstrip("."), seal(results, members)) from None

    vectors = typical[:SELF_TEST_PULSES]
    inputs = vectors.shape, summary_codes(vectors.summary, encoding)
    members |= {INT8_MODEL: int8_model, SELF_TEST: pack_self_test(*inputs, int8(*inputs))}
    # This runs the node's classifier, so what a node would refuse is refused here.
    bundle = quantifier(seal(_scores(int8, split.test, manifest) | results, members), split)
    return _with_rejected_share(bundle, split.test)


def _with_rejected_share(bundle: Bundle, test: PulseSet) -> Bundle:
    test = test[test.label < len(bundle.manifest.classes)]
    rejected = decide_all(Classifier(bundle), test).label == UNKNOWN
    results = bundle.manifest.results | {"rejected_share": float(rejected.mean())}
    manifest = bundle.manifest.model_copy(update={"results": results})
    return unpack_bundle(pack_bundle(manifest, bundle.members), bundle.source)


def require_little_cost(
    float_right: NDArray[np.bool_], answers: NDArray[np.intp], labels: NDArray[np.int16], source: str
) -> None:
    cost, error = metrics.balanced_mean(float_right.astype(int) - (answers == labels), labels)
    if cost - CHANCE_SIGMAS * error > ALLOWED_INT8_COST:
        raise PolarpulseError(
            f"{source}: int8 costs {100 * cost:.1f} points of balanced accuracy, and "
            f"{100 * ALLOWED_INT8_COST:g} is allowed"
        )


def _require_better_than_chance(
    answers: NDArray[np.intp], pulses: PulseSet, manifest: Manifest, source: str
) -> None:
    if not _beats_chance(metrics.confusion_of(pulses.label, answers, len(manifest.outputs))):
        accuracy, _ = metrics.balanced_mean(answers == pulses.label, pulses.label)
        raise PolarpulseError(
            f"{source}: does no better than chance on DATA (balanced accuracy {accuracy:.0%}); train it on "
            f"the arrays of encode_data, with its outputs in the order {', '.join(manifest.outputs)}"
        )


def _beats_chance(confusion: metrics.Counts) -> bool:
    return metrics.balanced_limits(confusion)[0] > 1 / len(confusion)


def _scores(network: Network, pulses: PulseSet, manifest: Manifest) -> dict[str, Any]:
    answers = metrics.answers_of(network, pulses, manifest.encoding)
    confusion = metrics.confusion_of(pulses.label, answers, len(manifest.outputs))
    _, error = metrics.balanced_mean(answers == pulses.label, pulses.label)
    return metrics.scores_of(confusion, manifest.outputs) | {
        "balanced_accuracy_error": error,
        "beats_chance": _beats_chance(confusion),
    }
