"""A `taos` bundle at work: open-set classification of patterns by either method, and its accuracy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict, cast

import numpy as np
from pydantic import Field, model_validator
from scipy.special import softmax

from edge.contracts.archives import unpack_arrays
from edge.contracts.bundle import MAX_BUNDLE_BYTES
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Name
from edge.contracts.manifest import MAX_CLASSES
from host.research.camera.bundles import CameraManifest, CameraModel, load_camera_model
from host.research.taos.crosta import FusedClassifiers, SpectrumSettings, spectral_features
from host.research.taos.exemplars import Exemplars
from host.research.taos.patterns import SIDE_PX, Array, Patterns, in_batches, unwrap_polar
from host.training.metrics import confusion_of, scores_of

UNKNOWN, DEFECTIVE = "unknown", "defective"
ARRAYS = "arrays.npz"
INPUT_SHAPE = (32, 64, 1)

ClassifierKind = Literal["cnn", "crosta"]


class TaosManifest(CameraManifest):
    kind: Literal["taos"] = "taos"
    method: ClassifierKind
    classes: tuple[Name, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    # Per class: a pattern of greater novelty is unknown.
    novelty_limits: tuple[float, ...]
    # Of the method after Crosta.
    spectra: SpectrumSettings | None = None

    @model_validator(mode="after")
    def _check_consistent(self) -> "TaosManifest":
        if len(self.novelty_limits) != len(self.classes):
            raise ValueError("each class must have a limit of novelty")
        if (self.spectra is None) == (self.method == "crosta"):
            raise ValueError("the method 'crosta', and no other, must have spectra")
        return self


class PatternLabels(NamedTuple):
    # The top class, UNKNOWN or DEFECTIVE.
    label: Array
    top_class: Array
    score: Array
    # Above zero is unknown.
    novelty: Array


class PatternScores(TypedDict):
    accuracy: float
    balanced_accuracy: float
    recall: dict[str, float]
    confusion: list[list[int]]
    classes: list[str]
    patterns: int
    defective: int
    # By folder, then by label.
    counts: dict[str, dict[str, int]]


class PatternClassifier:
    def __init__(self, model: CameraModel[TaosManifest]) -> None:
        self.bundle, self.manifest, self._model = model.bundle, model.bundle.manifest, model
        try:
            arrays = unpack_arrays(self.bundle.member(ARRAYS), MAX_BUNDLE_BYTES)
            if self.manifest.spectra:
                self._fusion = FusedClassifiers(*(arrays[name] for name in FusedClassifiers._fields))
            else:
                self._exemplars = [
                    Exemplars(*(arrays[f"{name}.{at}"] for name in Exemplars._fields))
                    for at in range(len(self.manifest.classes))
                ]
            self._assess(np.zeros((1, SIDE_PX, SIDE_PX)))[0].reshape(len(self.manifest.classes))
        except (IndexError, KeyError, ValueError) as error:
            raise PolarpulseError(f"{self.bundle.source}: the bundle is damaged: {ARRAYS}: {error}") from None

    def classify(self, patterns: Patterns) -> PatternLabels:
        scores, novelty = self._assess(patterns.images)
        top = scores.argmax(axis=1)
        top_class = np.take(self.manifest.classes, top)
        excess = novelty - np.take(self.manifest.novelty_limits, top)
        label = np.where(patterns.defects != "", DEFECTIVE, np.where(excess > 0, UNKNOWN, top_class))
        return PatternLabels(label, top_class, scores.max(axis=1), excess)

    def plane(self, patterns: Patterns) -> Array | None:
        """Each pattern's first two principal components, for a method that has them."""
        if self.manifest.spectra is None:
            return None
        return self._fusion.components(spectral_features(patterns.images, self.manifest.spectra))[0, :, :2]

    def _assess(self, images: Array) -> tuple[Array, Array]:
        if self.manifest.spectra:
            return self._fusion.assess(spectral_features(images, self.manifest.spectra))
        logits = in_batches(lambda batch: self._model.network().run(network_inputs(batch))[0], images)
        top, novelty = logits.argmax(axis=1), np.empty(len(images))
        for label in np.unique(top):
            novelty[top == label] = self._exemplars[label].novelty(images[top == label])
        return softmax(logits, axis=1), novelty


def load_classifier(path: str | Path) -> PatternClassifier:
    return PatternClassifier(load_camera_model(path, TaosManifest))


def network_inputs(images: Array) -> Array:
    """Unwrapped, so that a rotation about the beam is a shift. The root lifts the faint rings."""
    return np.asarray(2 * np.sqrt(np.maximum(unwrap_polar(images, *INPUT_SHAPE[:2]), 0)) - 1)[..., None]


def score_patterns(classes: Sequence[str], truth: Array, answers: PatternLabels) -> PatternScores:
    """Shares are of the frames that pass the gate. For a class that the model lacks, `unknown` is right."""
    columns = [*classes, UNKNOWN, DEFECTIVE]
    counts = {
        name: {label: int(np.sum(answers.label[truth == name] == label)) for label in columns}
        for name in np.unique(truth).tolist()
    }
    usable = answers.label != DEFECTIVE
    right = np.where(np.isin(truth, classes), truth, UNKNOWN)
    index = np.vectorize(columns.index, otypes=[int])
    confusion = confusion_of(index(right[usable]), index(answers.label[usable]), len(classes) + 1)
    totals = {"classes": list(classes), "patterns": int(usable.sum()), "defective": int((~usable).sum())}
    return cast("PatternScores", {**scores_of(confusion, columns[:-1]), **totals, "counts": counts})


def answer_table(result: PatternScores) -> list[list[object]]:
    """A header, then for each folder the shares of its usable frames and the number of the others."""
    labels = [*result["classes"], UNKNOWN]
    rows: list[list[object]] = [["folder", "patterns", *labels, "defective frames"]]
    for name, counts in result["counts"].items():
        usable = sum(counts[label] for label in labels)
        shares = (f"{counts[label] / usable:.1%}" if usable else "-" for label in labels)
        rows.append([name, usable, *shares, counts[DEFECTIVE]])
    return rows
