"""From labelled patterns to a `taos` bundle. Thresholds come from the known classes alone."""

import math
from typing import Any

import numpy as np

from edge.contracts.documents import validate
from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import MAX_CLASSES
from host.research.camera.bundles import pack_model
from host.research.taos import crosta, exemplars
from host.research.taos.evaluation import score
from host.research.taos.model import (
    DEFECTIVE,
    UNKNOWN,
    Method,
    PatternClassifier,
    TaosManifest,
    network_inputs,
    pack_arrays,
)
from host.research.taos.patterns import Array, Patterns, in_batches
from host.training.split import TEST_SHARE, VALIDATION_SHARE

LEAST_PATTERNS = 8
# With fewer patterns of a class, many of its own must be rejected, and strangers still pass for it.
FEWEST_TO_REJECT = 100
# The network's limit leaves at least so many of a class beyond it, up to this share. Few exemplars lie far
# apart, and a limit that took in all their gaps would take in other kinds too.
_EXEMPLARS_BEYOND, _MOST_EXEMPLARS_BEYOND = 7, 0.5
_FEWEST_BEYOND, _MOST_REJECTED_SHARE = 2, 0.05
# Half a kilobyte each, and every pattern is compared with all of its class.
_MOST_EXEMPLARS_OF_CLASS, _MOST_EXEMPLARS = 2000, 40_000


def train(
    patterns: Patterns, source: str, method: Method = "cnn", seed: int = 0, epochs: int | None = None
) -> PatternClassifier:
    """The last patterns of each class are the test, and decide nothing."""
    classes, sound, rng = _classes(patterns, source), patterns.sound, np.random.default_rng(seed)
    tested = _last_of_each_class(sound.classes, TEST_SHARE)
    known = sound[~tested]
    labels = np.searchsorted(classes, known.classes)
    training = {"patterns": len(known), "defective": len(patterns) - len(sound), "seed": seed}
    table: dict[str, Any] = {"name": "taos", "method": method, "classes": classes, "origin": patterns.origin}
    networks, arrays, limits = {}, {}, []
    if method == "crosta":
        table["spectra"] = crosta.Spectra()
        features = crosta.features_of(known.images, table["spectra"])
        fusion, novelty = crosta.fit_fusion(features, labels, crosta.COMPONENTS, rng)
        arrays = fusion._asdict()
        limits = [novelty_limit(novelty[labels == at], crosta.REJECTED_SHARE) for at in range(len(classes))]
    else:
        from host.research.taos.network import train_network

        inputs = in_batches(network_inputs, known.images)
        validation = _last_of_each_class(known.classes, VALIDATION_SHARE)
        network, facts = train_network(inputs, labels, validation, source, rng, epochs)
        networks["model"], training = (network, inputs), training | facts
        most = min(_MOST_EXEMPLARS_OF_CLASS, _MOST_EXEMPLARS // len(classes))
        for at in range(len(classes)):
            own, novelty = exemplars.fit_exemplars(
                known.images[rng.permutation(np.flatnonzero(labels == at))[:most]]
            )
            arrays |= {f"{name}.{at}": values for name, values in own._asdict().items()}
            share = min(
                max(exemplars.REJECTED_SHARE, _EXEMPLARS_BEYOND / len(novelty)), _MOST_EXEMPLARS_BEYOND
            )
            limits.append(novelty_limit(novelty, share))

    def sealed(results: dict[str, Any]) -> PatternClassifier:
        manifest = validate(
            TaosManifest, table | {"novelty_limits": limits, "training": training, "results": results}, source
        )
        return PatternClassifier(pack_model(manifest, networks, pack_arrays(arrays)))

    test = sound[tested]
    return sealed(score(classes, test.classes, sealed({}).classify(test)))


def novelty_limit(held_out: Array, rejected_share: float) -> float:
    """The novelty that this share of a class's new patterns will exceed, or more of a small class's.

    A limit beyond all of a few dozen patterns is set by the oddest of them, and lets every stranger in.
    """
    rejected_share = max(rejected_share, min(_FEWEST_BEYOND / (len(held_out) + 1), _MOST_REJECTED_SHARE))
    beyond = rejected_share * (len(held_out) + 1)
    if beyond >= 1:
        return float(np.quantile(held_out, 1 - rejected_share, method="weibull"))
    # Too few patterns reach that far, so go on from the farthest as if the tail were exponential.
    decay = 2 * np.maximum(held_out - np.median(held_out), 0).mean()
    return float(held_out.max() - decay * math.log(beyond))


def _classes(patterns: Patterns, source: str) -> list[str]:
    classes: list[str] = np.unique(patterns.classes).tolist()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise PolarpulseError(
            f"{source}: training needs 2 to {MAX_CLASSES} class folders, not {len(classes)}"
        )
    for name in classes:
        if name in (UNKNOWN, DEFECTIVE):
            raise PolarpulseError(f"{source}: '{name}' is the label of rejected patterns; rename that folder")
        defects = patterns.defects[patterns.classes == name]
        if (sound := np.sum(defects == "")) < LEAST_PATTERNS:
            reasons = ", ".join(sorted(set(defects) - {""}))
            raise PolarpulseError(
                f"{source}: '{name}' has {sound} usable patterns, and needs {LEAST_PATTERNS} or more"
                + (reasons and f"; {len(defects) - sound} more are {reasons}")
            )
    return classes


def _last_of_each_class(classes: Array, share: float) -> Array:
    """Not at random: frames that follow each other may show the same particle."""
    last = np.zeros(len(classes), bool)
    for name in np.unique(classes):
        rows = np.flatnonzero(classes == name)
        last[rows[-max(1, round(share * len(rows))) :]] = True
    return last
