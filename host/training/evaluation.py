"""`host evaluate`: a bundle's scores on a DATA folder, in constant memory and without TensorFlow."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edge.contracts.bundle import Bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Instrument
from edge.contracts.particles import UNCLASSIFIABLE, UNKNOWN, Flag
from edge.pulses.classifier import Classifier
from edge.pulses.network import Network
from host.readers.folder import DataFolder, read_data_folder
from host.training.metrics import answers_of, confusion_of, scores_of
from host.training.models import FLOAT_MODEL, load_model
from host.training.pulses import PulseSet, scan_folder


def read_data_for(bundle: Bundle, data: str | Path, instrument: Instrument | str | Path | None) -> DataFolder:
    """DATA whose instrument and classes the model knows. Its heights will be encoded in the model's unit."""
    manifest = bundle.manifest
    folder = read_data_folder(data, instrument or manifest.instrument, least_classes=1)
    bundle.require_fit(folder.instrument)
    for name in folder.classes:
        if name not in manifest.classes:
            raise PolarpulseError(
                f"{folder.path / name}: {bundle.source} has no such class, only "
                f"{', '.join(manifest.classes)}; rename or remove the folder"
            )
    return replace(folder, instrument=manifest.instrument)


def evaluate(
    model: Bundle | str | Path, data: str | Path, instrument: Instrument | str | Path | None = None
) -> dict[str, Any]:
    """Score the top class of every pulse that a node would classify, coincident ones included."""
    bundle = load_model(model)
    classifier, manifest = Classifier(bundle), bundle.manifest
    exact = Network(bundle.members[FLOAT_MODEL], bundle.source) if FLOAT_MODEL in bundle.members else None
    folder = read_data_for(bundle, data, instrument)
    model_labels = np.array([manifest.classes.index(name) for name in folder.classes])
    classes = len(manifest.outputs)
    int8_confusion, float_confusion = np.zeros((2, classes, classes), np.int64)
    counts = Counter(unclassified=0, coincident=0, unknown=0)

    def score(found: PulseSet) -> None:
        pulses = found[~found.having(UNCLASSIFIABLE)]
        counts["unclassified"] += len(found) - len(pulses)
        if not len(pulses):
            return
        labels = model_labels[pulses.label]
        decision = classifier.decide(pulses.shape, pulses.summary, pulses.flags)
        counts["coincident"] += int(pulses.having(Flag.COINCIDENT).sum())
        counts["unknown"] += int((decision.label == UNKNOWN).sum())
        int8_confusion[:] += confusion_of(
            labels, np.where(decision.top_class < 0, classes - 1, decision.top_class), classes
        )
        if exact:
            answers = answers_of(exact, pulses, manifest.encoding)
            float_confusion[:] += confusion_of(labels, answers, classes)

    scan_folder(folder, manifest.encoding.framing, score)
    for name, label in zip(folder.classes, model_labels, strict=True):
        if not int8_confusion[label].any():
            raise PolarpulseError(
                f"{folder.path / name}: no pulse to classify was found; check the instrument's [trigger] "
                "with `host detect`, or remove the folder"
            )
    return {
        "model_id": bundle.model_id,
        "model_origin": manifest.origin,
        "origin": folder.origin,
        "classes": list(manifest.outputs),
        "pulses": int(int8_confusion.sum()),
        **scores_of(int8_confusion, manifest.outputs),
        "float": scores_of(float_confusion, manifest.outputs) if exact else None,
        **counts,
        "skipped": [str(path) for path in folder.skipped],
    }
