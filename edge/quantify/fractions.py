"""From labels to the shares of the classes in the water, with 95% intervals.

A share is a fraction, by number, of the particles that triggered and were classified, known and unknown
together. The classes' shares and `unknown_share` add up to 1. Pulses that are unlabelled or `empty` are in no
count and no share.

The label of a coincident pulse is too poor to correct, so `estimate_fractions` gives shares of the isolated
pulses. Some classes are flagged more often than others, and `with_coincident` puts that right: its shares are
of all pulses, and are the ones to publish.

A field model counts coincident pulses like any other. It has learnt them, and in natural water a large cell
is often flagged as two.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from edge.contracts.field_model import FieldModel
from edge.contracts.manifest import ConfusionModel, Manifest
from edge.contracts.particles import UNKNOWN, Flag, Particles
from edge.quantify.background_fit import (
    FieldFit,
    FieldTemplates,
    field_templates,
    squared_distances,
    unmix_field,
)
from edge.quantify.unmixing import Mixture, Templates, unmix

# A label's own share of coincident pulses counts as much as that of all labels once it has this many pulses.
_TRUSTED_COUNT = 20
# Blends of common classes can swamp a rare label, so its share of them is believed only this far beyond what
# that class showed in training, as a factor on its share.
_MOST_UNEVEN = 1.1
_MOST_COINCIDENT = 0.95
_SWAMPED, _SWAMPED_SLACK = 0.75, 2
_MOST_REMEMBERED = 8
_remembered: dict[int, tuple[Manifest, Templates]] = {}

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Fractions:
    """Arrays have a value per class. With no isolated particle, shares are 0 and their intervals 0 to 1."""

    classes: tuple[str, ...]
    # Labels, as counted.
    count: Vector
    share: Vector
    share_low: Vector
    share_high: Vector
    # The least share that would lift `share_low` above 0 in 95% of samples like this one.
    detection_limit: Vector
    unknown_count: float
    # The rejected, less those that the known classes lose. Unknown ones that pass for known are missed.
    unknown_share: float
    unknown_share_low: float
    unknown_share_high: float
    # The particles that were accepted fit no mixture of the known classes, so the shares are suspect.
    misfit: bool
    # False if the bundle has no correction: shares are then of labels, and intervals cover only counting.
    corrected: bool
    # The isolated particles on which the shares rest. Their counting noise is in the intervals.
    isolated: float
    # Per class and then for unknown particles: the factor from a share of isolated pulses to one of all.
    coincidence_factor: Vector
    # Under a field model, if there was a particle.
    field_fit: FieldFit | None = None

    @property
    def particles(self) -> float:
        """All that were classified: the raw counts and `unknown_count`."""
        return float(self.count.sum() + self.unknown_count)

    def with_coincident(self) -> "Fractions":
        """Shares of all pulses, isolated or not."""
        factor, unknown_factor = self.coincidence_factor[:-1], float(self.coincidence_factor[-1])
        return replace(
            self,
            share=self.share * factor,
            share_low=np.minimum(self.share_low * factor, 1),
            share_high=np.minimum(self.share_high * factor, 1),
            detection_limit=np.minimum(self.detection_limit * factor, 1),
            unknown_share=self.unknown_share * unknown_factor,
            unknown_share_low=min(self.unknown_share_low * unknown_factor, 1),
            unknown_share_high=min(self.unknown_share_high * unknown_factor, 1),
            coincidence_factor=np.ones(len(factor) + 1),
        )


def histogram_length(manifest: Manifest) -> int:
    return manifest.outcomes if manifest.field else (len(manifest.classes) + 1) * (manifest.margin_bins + 1)


def label_histogram(particles: Particles, manifest: Manifest) -> Vector:
    """Counts that add up over batches, intervals or days, if they were made under one model.

    They go label by label, `unknown` last: the isolated pulses in each margin bin, and then the coincident
    ones. A field model has the pulses in each cell.
    """
    row = np.where(particles.label == UNKNOWN, len(manifest.classes), particles.label.astype(np.intp))
    places, bins = particles.grade.astype(np.intp), manifest.margin_bins
    if not manifest.field:
        places = row * (bins + 1) + np.where(particles.flags & int(Flag.COINCIDENT), bins, places)
    length = histogram_length(manifest)
    return np.bincount(places[row >= 0], minlength=length)[:length].astype(np.float64)


def estimate_fractions(histogram: Vector, manifest: Manifest) -> Fractions:
    histogram, labels, fit = np.asarray(histogram, np.float64), len(manifest.classes) + 1, None
    if field := manifest.field:
        observed, coincident, mixture = histogram, np.zeros(labels), Mixture.of_nothing(labels)
        counts = np.bincount(np.array([cell.label for cell in field.cells], int), observed, labels).astype(
            float
        )
        if field.background and observed.any():
            mixture, fit = unmix_field(observed, _site_templates(manifest.correction, field), field)
    else:
        table = histogram.reshape(labels, -1)
        observed = np.append(table[:-1, :-1], table[-1, :-1].sum())
        counts, coincident = table.sum(axis=1), table[:, -1]
        mixture = unmix(observed, _templates_of(manifest))
    # A label with hardly an isolated pulse is either blends of others or a class that looks like blends.
    swamped = coincident[:-1] > _SWAMPED * counts[:-1] + _SWAMPED_SLACK
    return Fractions(
        classes=manifest.classes,
        count=counts[:-1],
        share=mixture.share[:-1],
        share_low=mixture.low[:-1],
        share_high=np.maximum(mixture.high[:-1], swamped * counts[:-1] / max(counts.sum(), 1)),
        detection_limit=mixture.detection_limit[:-1],
        unknown_count=float(counts[-1]),
        unknown_share=float(mixture.share[-1]),
        unknown_share_low=float(mixture.low[-1]),
        unknown_share_high=float(mixture.high[-1]),
        misfit=mixture.misfit,
        corrected=manifest.correction is not None,
        isolated=float(observed.sum()),
        coincidence_factor=_coincidence_factor(counts, coincident, mixture.share, manifest),
        field_fit=fit,
    )


@lru_cache(maxsize=4)
def _site_templates(correction: ConfusionModel, field: FieldModel) -> FieldTemplates:
    assert field.background
    classes = _templates(correction, len(field.references), len(field.cells))
    return field_templates(classes, field.background, squared_distances(field))


def _templates_of(manifest: Manifest) -> Templates:
    """Remembered by identity, as hashing a manifest takes longer than making them."""
    if (known := _remembered.get(id(manifest))) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        templates = _templates(manifest.correction, len(manifest.classes) + 1, manifest.outcomes)
        known = _remembered[id(manifest)] = manifest, templates
    return known[1]


def _templates(correction: ConfusionModel | None, classes: int, outcomes: int) -> Templates:
    """Without a correction, every label is taken to be right."""
    known = correction.responses if correction else ()
    chances, template_error, noise = np.eye(classes, outcomes, outcomes - classes), *np.zeros((2, classes))
    drifts = np.zeros((classes, max((len(each.drifts) for each in known), default=0), outcomes))
    for at, each in enumerate(known):
        chances[at] = *each.chances, 1 - sum(each.chances)
        template_error[at] = 1 / each.pulses
        if each.drifts:
            drifts[at, : len(each.drifts), :-1], noise[at] = each.drifts, 1 / each.drift_pulses
    drifts[:, :, -1] = -drifts.sum(axis=2)
    return Templates(chances, template_error, drifts, noise)


def _coincidence_factor(counts: Vector, coincident: Vector, share: Vector, manifest: Manifest) -> Vector:
    if not coincident.any() or not share.any():
        return np.ones(len(share))
    usual = coincident.sum() / counts.sum()
    flagged = (coincident + _TRUSTED_COUNT * usual) / (counts + _TRUSTED_COUNT)
    trained = np.zeros(len(share))
    if manifest.correction:
        trained[:-1] = [each.coincident_share for each in manifest.correction.responses]
        trained[-1] = trained[:-1].mean()
    seen, expected = (1 / (1 - np.minimum(each, _MOST_COINCIDENT)) for each in (flagged, trained))
    # Coincident pulses are rejected by a wider limit, so their share of that label says nothing.
    seen[-1] = 1 / (1 - min(usual, _MOST_COINCIDENT))
    seen, expected = seen / (seen @ share), expected / (expected @ share)
    factor = np.clip(seen, np.minimum(expected, 1) / _MOST_UNEVEN, np.maximum(expected, 1) * _MOST_UNEVEN)
    return np.asarray(factor / (factor @ share))
