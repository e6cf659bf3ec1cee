"""Choosing a field model's cells: k-means within each network output and margin bin.

The margin bins make cells finest where a class's likelihood ratio to the background is high. The clusters
keep apart the kinds of background that the network lumps together, so that each may drift by itself.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edge.contracts.bundle import Bundle
from edge.contracts.field_model import MAX_CELLS, STEPS_PER_SIGMA, Cell, FieldModel
from edge.contracts.manifest import ConfusionModel, Manifest
from edge.pulses.classifier import Classifier, summary_codes
from edge.quantify.unmixing import Array
from host.training.confusion_model import decide_all
from host.training.metrics import balanced_weights, logits_of
from host.training.pulses import PulseSet

# Log-odds of the top output against the next, at which margin bins change.
_MARGINS = (5.0, 3.0, 1.5)
_CELLS, _LEAST_CELLS, _PULSES_PER_CELL = 160, 6, 120
_AXES, _LEAST_PULSES = 7, 10
# The weight of the field water among the pulses that are clustered, and that of the logits among the
# features.
_FIELD_WEIGHT, _LOGIT_WEIGHT = 0.6, 0.5


def with_cells(bundle: Bundle, pulses: PulseSet, is_field: NDArray[np.bool_]) -> Manifest:
    """The manifest with cells, each labelled as its output, and as yet no templates."""
    from sklearn.cluster import KMeans

    network, manifest = Classifier(bundle).network, bundle.manifest
    step, outputs = network.output["quantization"][0], len(manifest.outputs)
    margins = _MARGINS if outputs * (len(_MARGINS) + 1) <= _CELLS / 2 else _MARGINS[1:2]
    steps = sorted({min(math.ceil(each / step), 255) for each in margins}, reverse=True)
    binning = ConfusionModel(margin_steps=tuple(steps), responses=())
    manifest = manifest.model_copy(update={"correction": binning})
    decision = decide_all(Classifier(replace(bundle, manifest=manifest)), pulses)
    codes = summary_codes(pulses.summary, manifest.encoding)
    features = np.hstack([codes, logits_of(network, pulses, manifest.encoding)]).astype(float)
    weights = _FIELD_WEIGHT * is_field / is_field.sum()
    weights += (1 - _FIELD_WEIGHT) * balanced_weights(pulses.label)
    axes = _principal_axes(features, weights, codes.shape[1])
    points = features @ axes.T

    output = np.where(decision.label < 0, outputs - 1, decision.label)
    groups, group, sizes = np.unique(
        np.c_[output, decision.grade], axis=0, return_inverse=True, return_counts=True
    )
    mass = np.bincount(group.ravel(), weights) * (sizes >= _LEAST_PULSES)
    budget = np.clip(len(pulses) / _PULSES_PER_CELL, _LEAST_CELLS, _CELLS) - np.count_nonzero(mass) / 2
    cells = []
    for at in np.flatnonzero(mass):
        own = group.ravel() == at
        count = min(math.ceil(max(budget, 1) * mass[at] / mass.sum()), len(np.unique(points[own], axis=0)))
        means = KMeans(count, n_init=1, max_iter=20, random_state=0).fit(
            points[own], sample_weight=weights[own]
        )
        top, margin_bin = groups[at].tolist()
        cells += [
            Cell(output=top, margin_bin=margin_bin, centre=centre, label=top)
            for centre in np.rint(means.cluster_centers_).astype(int).tolist()
        ]
    field = FieldModel(axes=axes.astype(int).tolist(), cells=tuple(cells[-MAX_CELLS:]))
    return manifest.model_copy(update={"field": field})


def _principal_axes(features: Array, weights: Array, codes: int) -> Array:
    """Whole weights that take features to partly whitened principal components."""
    covariance = np.cov(features.T, aweights=weights)
    scale = np.diag(1 / np.sqrt(covariance.diagonal() + 1))
    # Only the logits' differences mean anything.
    outputs = len(scale) - codes
    scale[codes:, codes:] = (np.eye(outputs) - 1 / outputs) * _LOGIT_WEIGHT * scale.diagonal()[codes:].mean()
    variance, vectors = np.linalg.eigh(scale @ covariance @ scale)
    kept = np.flatnonzero(variance > 0.01 * variance[-1])[-_AXES:]
    return np.asarray(np.rint(STEPS_PER_SIGMA * (vectors[:, kept] / np.sqrt(variance[kept])).T @ scale))
