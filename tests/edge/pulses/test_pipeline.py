from types import SimpleNamespace

import numpy as np
import pytest

from edge.acquire.source import Gap
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import Trigger, load_instrument
from edge.contracts.particles import UNLABELLED, concatenate
from edge.pulses.classifier import Classifier, summary_codes
from edge.pulses.pipeline import Pipeline
from tests.support.bundles import variant
from tests.support.signals import Found, seawater_counts

SEAWATER = load_instrument("seawater")


def classified(instrument, *items):
    batches = []
    pipeline = Pipeline(SimpleNamespace(instrument=instrument, name="test", segmented=False), batches.append)
    pipeline.use(Classifier(variant()))
    for item in items:
        pipeline.front_end.push(item)
    pipeline.front_end.finish()
    return concatenate(batches)


def test_the_score_is_the_softmax_of_the_int8_logits():
    classifier = Classifier(variant())
    encoding = classifier.bundle.manifest.encoding
    found = Found(SEAWATER, seawater_counts(50), framing=encoding.framing)
    logits = classifier.network(found.shape, summary_codes(found.summary, encoding))
    odds = np.exp(logits * np.float64(classifier.network.output["quantization"][0]))
    decision = classifier.decide(found.shape, found.summary)
    assert decision.score == pytest.approx(odds.max(axis=1) / odds.sum(axis=1), rel=1e-5)
    assert decision.top_class.tolist() == odds.argmax(axis=1).tolist()


def test_a_node_in_millivolts_labels_as_one_in_volts():
    in_millivolts = SEAWATER.model_copy(
        update={"unit": "mV", "units_per_count": 1e3 * SEAWATER.units_per_count}
    )
    volts, millivolts = (classified(each, seawater_counts(50)) for each in (SEAWATER, in_millivolts))
    assert millivolts.label.tolist() == volts.label.tolist()
    assert millivolts.heights == pytest.approx(1e3 * volts.heights, rel=1e-5)


def test_a_pulse_cut_by_a_gap_is_counted_but_not_labelled():
    counts = seawater_counts(20)
    particles = classified(SEAWATER, counts[:42_000], Gap(100), counts[42_100:])
    assert np.flatnonzero(particles.label == UNLABELLED).tolist() == [10]
    assert np.isnan(particles.score[10])


def test_a_stream_needs_a_pulse_width():
    with pytest.raises(PolarpulseError, match=r"test: a continuous signal needs a trigger; add \[trigger\]"):
        classified(SEAWATER.model_copy(update={"trigger": Trigger()}))
