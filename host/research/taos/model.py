"""A `taos` bundle at work: from patterns to labels, by either method."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, model_validator
from scipy.special import softmax

from edge.contracts.archives import unpack_arrays
from edge.contracts.bundle import MAX_BUNDLE_BYTES
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Name
from edge.contracts.manifest import MAX_CLASSES
from host.research.camera.bundles import CameraManifest, CameraModel, load_camera_model
from host.research.taos.crosta import Fusion, Spectra, features_of
from host.research.taos.exemplars import Exemplars
from host.research.taos.patterns import SIDE_PX, Array, Patterns, in_batches, unwrapped

UNKNOWN, DEFECTIVE = "unknown", "defective"
ARRAYS = "arrays.npz"
INPUT_SHAPE = (32, 64, 1)

Method = Literal["cnn", "crosta"]


class TaosManifest(CameraManifest):
    kind: Literal["taos"] = "taos"
    method: Method
    classes: tuple[Name, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    # Per class: a pattern of greater novelty is unknown.
    novelty_limits: tuple[float, ...]
    # Of the method after Crosta.
    spectra: Spectra | None = None

    @model_validator(mode="after")
    def _check_consistent(self) -> "TaosManifest":
        if len(self.novelty_limits) != len(self.classes):
            raise ValueError("each class must have a limit of novelty")
        if (self.spectra is None) == (self.method == "crosta"):
            raise ValueError("the method 'crosta', and no other, must have spectra")
        return self


class Answers(NamedTuple):
    # The top class, UNKNOWN or DEFECTIVE.
    label: Array
    top_class: Array
    score: Array
    # Above zero is unknown.
    novelty: Array


class PatternClassifier:
    def __init__(self, model: CameraModel[TaosManifest]) -> None:
        self.bundle, self.manifest, self._model = model.bundle, model.bundle.manifest, model
        try:
            arrays = unpack_arrays(self.bundle.member(ARRAYS), MAX_BUNDLE_BYTES)
            if self.manifest.spectra:
                self._fusion = Fusion(*(arrays[name] for name in Fusion._fields))
            else:
                self._exemplars = [
                    Exemplars(*(arrays[f"{name}.{at}"] for name in Exemplars._fields))
                    for at in range(len(self.manifest.classes))
                ]
            self._assess(np.zeros((1, SIDE_PX, SIDE_PX)))[0].reshape(len(self.manifest.classes))
        except (IndexError, KeyError, ValueError) as error:
            raise PolarpulseError(f"{self.bundle.source}: the bundle is damaged: {ARRAYS}: {error}") from None

    def classify(self, patterns: Patterns) -> Answers:
        scores, novelty = self._assess(patterns.images)
        top = scores.argmax(axis=1)
        top_class, excess = (
            np.take(self.manifest.classes, top),
            novelty - np.take(self.manifest.novelty_limits, top),
        )
        label = np.where(patterns.defects != "", DEFECTIVE, np.where(excess > 0, UNKNOWN, top_class))
        return Answers(label, top_class, scores.max(axis=1), excess)

    def plane(self, patterns: Patterns) -> Array | None:
        """Each pattern's first two principal components, for a method that has them."""
        if self.manifest.spectra is None:
            return None
        return self._fusion.components(features_of(patterns.images, self.manifest.spectra))[0, :, :2]

    def _assess(self, images: Array) -> tuple[Array, Array]:
        if self.manifest.spectra:
            return self._fusion.assess(features_of(images, self.manifest.spectra))
        logits = in_batches(lambda batch: self._model.network().run(network_inputs(batch))[0], images)
        top, novelty = logits.argmax(axis=1), np.empty(len(images))
        for label in np.unique(top):
            novelty[top == label] = self._exemplars[label].novelty(images[top == label])
        return softmax(logits, axis=1), novelty


def load_classifier(path: str | Path) -> PatternClassifier:
    return PatternClassifier(load_camera_model(path, TaosManifest))


def network_inputs(images: Array) -> Array:
    """Unwrapped, so that a turn of the particle about the beam is a shift. The root lifts the faint rings."""
    return np.asarray(2 * np.sqrt(np.maximum(unwrapped(images, *INPUT_SHAPE[:2]), 0)) - 1)[..., None]


def pack_arrays(arrays: Mapping[str, Array]) -> dict[str, bytes]:
    np.savez(packed := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return {ARRAYS: packed.getvalue()}
