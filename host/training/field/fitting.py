"""From an int8 network and the field recordings to a field model: cells, templates and background."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.console import progress
from edge.contracts.bundle import Bundle, pack_bundle, unpack_bundle
from edge.contracts.errors import PolarpulseError
from edge.contracts.field_model import ReferenceFit
from edge.contracts.intervals import WARNINGS, QcFlag
from edge.contracts.manifest import Manifest, Response
from edge.pulses.classifier import Classifier
from edge.quantify.abundance import estimate_abundances, total_rate
from edge.quantify.background_fit import limiting_terms, squared_distances
from edge.quantify.fractions import estimate_fractions
from edge.quantify.interval_sums import FIRST_CLASS_ROW, IntervalSums
from edge.quantify.unmixing import Array, Templates
from edge.quantify.volume import effective_flow
from host.readers.bottles import SPOILING
from host.readers.folder import Recording
from host.training.confusion_model import MOST_RECORDINGS, between_recordings, decide_all
from host.training.field.background import SiteFit, fit_site, significant
from host.training.field.cells import with_cells
from host.training.field.dataset import FieldDataset
from host.training.field.reference_fit import References
from host.training.field.samples import NOMINAL_FLOW, count_sample, sample_key
from host.training.open_set import fit_regions
from host.training.pulses import join
from host.training.split import Split

# A training pulse counts for this much of a held-out one in a template. The network has seen it.
_TRAINING_WEIGHT = 0.15
# How far laser power and flow speed move all heights and widths from one day to another.
_LOG2_SHIFTS = (0.12, 0.08)
# Standard deviations, in logarithms, of the priors on the instrument's response. The common factor's: to
# shares, beyond a flow's own uncertainty, and with no flow. A class's own: with a culture, and without.
_DIM_PARTICLES, _UNKNOWN_FLOW = 0.2, 5.0
_CULTURED_RESPONSE, _UNCULTURED_RESPONSE = 0.1, 0.5
# Where counts cannot tell a template's scale from the flow, it is still known this well from the pulses.
_MOST_SCALE_UNCERTAINTY = 0.25
# A cell is labelled as a class that would outnumber the background in it, at this share of the water.
_LABELLING_SHARE = 0.05
# Detection limits are reported for samples of so many particles.
REPORTED_PARTICLES = (3000, 30_000, 1_000_000)


class _Nominal(NamedTuple):
    references: References
    # For each class, if the counts are concentrations: the flow that is searched for it.
    ml_per_s: Array | None
    # (recordings, classes): from a count to a share.
    to_share: Array


def with_field_model(bundle: Bundle, split: Split, data: FieldDataset) -> Bundle:
    first = data.first_recording
    rejection = fit_regions(Classifier(bundle).network, bundle.manifest, split, np.random.default_rng(0))
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"rejection": rejection}))
    manifest = with_cells(bundle, split.train, split.train.recording >= first)
    assert manifest.field
    classifier = Classifier(replace(bundle, manifest=manifest))
    sums = []
    with progress("Counting field recordings", len(data.field.recordings)) as advance:
        for recording in data.field.recordings:
            sums.append(_count(recording, classifier))
            advance(1)
    observed = np.array([each["label_histogram"] for each in sums])
    learnt = split.train[split.train.recording >= first]
    np.subtract.at(observed, (learnt.recording - first, decide_all(classifier, learnt).grade), 1)

    nominal, distances = _nominal(data, sums, manifest), squared_distances(manifest.field)
    templates = _class_templates(classifier, data)
    fit = fit_site(observed.clip(0), templates, nominal.references, distances, data.cultured)
    manifest = _with_fit(manifest, fit, nominal, data)
    manifest = _allowing_for_coincidence(manifest, sums)
    report = _report(manifest, data, fit.left_out / nominal.to_share[:, :, None], sums)
    manifest = manifest.model_copy(update={"training": manifest.training | {"field": report}})
    return unpack_bundle(pack_bundle(manifest, bundle.members), bundle.source)


def _count(recording: Recording, classifier: Classifier) -> IntervalSums:
    sums, flags = count_sample(recording, classifier)
    if spoiling := [name for name in WARNINGS if QcFlag[name.upper()] & flags & SPOILING]:
        raise PolarpulseError(
            f"{recording.path}: {WARNINGS[spoiling[0]]}. Remove this recording and its counts"
        )
    return sums


def _class_templates(classifier: Classifier, data: FieldDataset) -> Templates:
    split, manifest = data.dataset.split, classifier.bundle.manifest
    classes, cells = len(manifest.classes), manifest.outcomes
    pulses = join([split.train, split.validation, split.test])
    weights = np.where(np.arange(len(pulses)) < len(split.train), _TRAINING_WEIGHT, 1.0)
    pulses, weights = pulses[pulses.label < classes], weights[pulses.label < classes]

    def shares_in(cell: NDArray[np.uint8]) -> Array:
        counts = np.full((classes, cells), 0.05 / cells)
        np.add.at(counts, (pulses.label, cell), weights)
        return np.asarray(counts / counts.sum(axis=1, keepdims=True))

    cell, shifted = decide_all(classifier, pulses).grade, []
    for shift in (*np.diag(_LOG2_SHIFTS), *-np.diag(_LOG2_SHIFTS)):
        summary = pulses.summary.copy()
        summary[:, :2] += shift
        shifted.append(shares_in(decide_all(classifier, replace(pulses, summary=summary)).grade))
    shares = np.mean([shares_in(cell), *shifted], axis=0)
    drifts = np.zeros((classes, len(shifted) + MOST_RECORDINGS, cells))
    drifts[:, : len(shifted)] = (shifted - shares).swapaxes(0, 1) / np.sqrt(2)
    for label in range(data.cultured):
        own = pulses.label == label
        rows = between_recordings(cell[own].astype(np.intp), pulses.recording[own], cells).rows
        drifts[label, len(shifted) :][: len(rows)] = rows
    errors = np.bincount(pulses.label, weights**2) / np.bincount(pulses.label, weights) ** 2
    return Templates(shares, errors, drifts, np.zeros(classes))


def _nominal(data: FieldDataset, sums: list[IntervalSums], manifest: Manifest) -> _Nominal:
    field, flow, none = data.field, manifest.instrument.flow, np.full((2, len(sums)), np.nan)
    amount, volume_ml = np.transpose([field.counts.get(name, none) for name in manifest.classes], (1, 2, 0))
    own_error = np.where(
        np.arange(len(manifest.classes)) < data.cultured, _CULTURED_RESPONSE, _UNCULTURED_RESPONSE
    )
    if field.are_shares:
        return _Nominal(References(amount, volume_ml, _DIM_PARTICLES, own_error), None, np.ones(amount.shape))
    heights = np.sum([each["heights"][FIRST_CLASS_ROW:] for each in sums], axis=0)
    ml_per_s = effective_flow(heights, flow or NOMINAL_FLOW)[0]
    to_share = ml_per_s / np.array([[total_rate(each).value] for each in sums])
    common_error = float(np.hypot(_DIM_PARTICLES, flow.uncertainty)) if flow else _UNKNOWN_FLOW
    return _Nominal(
        References(amount * to_share, to_share / volume_ml, common_error, own_error), ml_per_s, to_share
    )


def _with_fit(manifest: Manifest, fit: SiteFit, nominal: _Nominal, data: FieldDataset) -> Manifest:
    assert manifest.field
    assert manifest.correction
    templates, background = fit.templates, np.array(fit.background.mean)
    responses = tuple(
        Response(
            # Rounding must leave the last cell its share.
            chances=significant(shares[:-1] * min(1, (1 - 1e-3) / shares[:-1].sum())),
            pulses=max(round(1 / error), 1),
            drifts=drifts[drifts.any(axis=1), :-1].round(5).tolist(),
        )
        for shares, error, drifts in zip(*templates[:3], strict=True)
    )
    labels = np.vstack([_LABELLING_SHARE * templates.probabilities, background]).argmax(axis=0).tolist()
    field = {
        "cells": tuple(
            cell.model_copy(update={"label": at})
            for cell, at in zip(manifest.field.cells, labels, strict=True)
        ),
        "background": fit.background,
        "references": tuple(
            _reference_fit(at, fit, nominal, at < data.cultured) for at in range(len(responses))
        ),
    }
    changes = {
        "field": manifest.field.model_copy(update=field),
        "correction": manifest.correction.model_copy(update={"responses": responses}),
    }
    return manifest.model_copy(update=changes)


def _reference_fit(at: int, fit: SiteFit, nominal: _Nominal, is_cultured: bool) -> ReferenceFit:
    regression, counts = fit.regression, nominal.references.share[:, at]
    samples, own = int(np.count_nonzero(~np.isnan(counts))), len(regression.offset) + at
    covariance, is_calibrated = regression.covariance, bool(np.nansum(nominal.references.share))
    own_variance, both_variance = covariance[own, own], covariance[np.ix_([own, -1], [own, -1])].sum()
    # Counts fix the product of the two factors. With concentrations, the common one may also be the flow's.
    response = [own, -1] if nominal.ml_per_s is None or both_variance < own_variance else [own]
    is_tied = is_calibrated and (np.nansum(counts) > 0 or nominal.ml_per_s is None)
    response_variance = covariance[np.ix_(response, response)].sum() * is_tied
    unexplained = max(own_variance - response_variance, 0) * (is_tied and nominal.ml_per_s is not None)
    common = float(np.exp(regression.log_common))
    return ReferenceFit(
        samples=samples,
        is_cultured=is_cultured,
        zero_variance=covariance[at, at],
        covariance=covariance[at, response].sum() * is_tied,
        response_variance=response_variance,
        scale_uncertainty=min(unexplained**0.5, _MOST_SCALE_UNCERTAINTY),
        undetected_share=0
        if samples
        else _most_hidden(fit.templates.probabilities[at], np.array(fit.background.mean)),
        response=np.exp(regression.log_own[at]),
        share_factor=1 / common if nominal.ml_per_s is None else 1,
        ml_per_s=nominal.ml_per_s[at] * common if nominal.ml_per_s is not None and is_calibrated else None,
        volume_uncertainty=max(both_variance - response_variance, 0.03**2) ** 0.5,
    )


def _most_hidden(template: Array, background: Array) -> float:
    """Mixture proportion estimation: what the background holds in the class's most typical cells."""
    order = np.argsort(background / template)
    own, theirs = template[order].cumsum(), background[order].cumsum()
    return float(min(1.2 * (theirs / own)[own >= 0.3].min(), 1))


def _allowing_for_coincidence(manifest: Manifest, sums: list[IntervalSums]) -> Manifest:
    """The responses are those of the pulses seen, but what is published has the hidden particles put back."""
    assert manifest.field
    published, seen = np.zeros((2, len(manifest.classes)))
    response = np.array([each.response for each in manifest.field.references])
    for each in sums:
        each.manifest = manifest
        found = estimate_abundances(each, is_stream=False, merged=False)
        assert found.shares
        published += [one.share.value if one.share else 0 for one in found.classes.values()]
        seen += found.shares.field_fit.share / response if found.shares.field_fit else 0
    references = [
        each.model_copy(update={"response": each.response * now / before / each.share_factor})
        if each.response_variance and now * before
        else each
        for each, now, before in zip(
            manifest.field.references, published.tolist(), seen.tolist(), strict=True
        )
    ]
    return manifest.model_copy(
        update={"field": manifest.field.model_copy(update={"references": tuple(references)})}
    )


def _report(
    manifest: Manifest, data: FieldDataset, left_out: Array, sums: list[IntervalSums]
) -> dict[str, Any]:
    """For people, and for `host evaluate`."""
    field = manifest.field
    assert field
    assert field.background
    water = np.array(field.background.mean)
    blanks = [estimate_fractions(particles * water, manifest) for particles in REPORTED_PARTICLES]
    causes = [limiting_terms(each.field_fit, field) for each in blanks if each.field_fit]
    classes = {
        name: {
            "cultured": reference.is_cultured,
            "samples": reference.samples,
            "detection_limits": [
                {"particles": particles, "share": float(blank.detection_limit[at]), "limited_by": cause[at]}
                for particles, blank, cause in zip(REPORTED_PARTICLES, blanks, causes, strict=True)
            ],
        }
        for at, (name, reference) in enumerate(zip(manifest.classes, field.references, strict=True))
    }
    samples = {
        sample_key(recording): {
            "recording": recording.path.name,
            "pulses": int(own["pulses"]),
            "left_out": dict(zip(manifest.classes, map(significant, estimates), strict=True))
            if len(sums) > 1
            else {},
        }
        for recording, own, estimates in zip(data.field.recordings, sums, left_out, strict=True)
    }
    skipped = [each.name for each in data.field.skipped]
    return {
        "unit": data.field.unit,
        "classes": classes,
        "undetermined": data.undetermined,
        "samples": samples,
        "skipped": skipped,
    }
