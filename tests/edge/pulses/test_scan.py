import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge.acquire.source import Anchor, Gap, Notice
from edge.contracts.errors import PolarpulseError
from edge.contracts.instrument import TriggerSettings, load_instrument
from edge.contracts.particles import UNLABELLED
from edge.pulses.checkpoints import IntervalEnd, Probe
from edge.pulses.classifier import Classifier, summary_codes
from edge.pulses.scan import Batch, InMemory, Tick, scan
from tests.support.bundles import variant
from tests.support.signals import Found, gaussians, noise, rig, seawater_counts

SEAWATER = load_instrument("seawater")


def classified(instrument, *items):
    return scan(InMemory(instrument, "test", items), Classifier(variant())).particles()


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
        classified(SEAWATER.model_copy(update={"trigger": TriggerSettings()}))


def train(pulses):
    frames = 200 * (pulses + 1)
    return gaussians(frames, 200 + 200 * np.arange(pulses), 100, 48) + noise(frames)


def test_a_batch_keeps_its_values_while_later_ones_are_found():
    batches = list(scan(InMemory(rig(), "test", [train(2100)])).batches())
    assert [len(batch.particles) for batch in batches] == [2048, 52]
    assert (np.diff(np.concatenate([batch.particles.position for batch in batches])) > 0).all()


def test_marks_are_passed_on_and_a_tick_follows_every_pulse_found():
    marks = [Anchor(0, 5), Gap(7), Notice("kind", "message")]
    scanning = scan(InMemory(rig(), "test", [train(50), *marks]), tick_s=0)
    seen, particles = [], 0
    for event in scanning:
        if isinstance(event, Batch):
            particles += len(event.particles)
        elif isinstance(event, Tick):
            assert particles == scanning.front_end.found > 0
        elif not isinstance(event, IntervalEnd):
            seen.append(event)
    assert seen == marks


@given(st.lists(st.integers(0, 20_000), max_size=12))
def test_probes_and_intervals_do_not_depend_on_blocks(cuts):
    def marks(blocks):
        events = scan(InMemory(rig(), "test", [*blocks, Gap(12_000), signal]), interval_s=0.05)
        return [event for event in events if isinstance(event, Probe | IntervalEnd)]

    signal = train(99)
    whole = marks([signal])
    assert [mark.frame for mark in whole if isinstance(mark, IntervalEnd)] == [
        *range(5000, 52_000, 5000),
        52_000,
    ]
    assert marks(np.split(signal, sorted(cuts))) == whole


def test_the_first_segmented_pulses_come_with_their_samples():
    windows = [train(1) + offset for offset in range(5)]
    pulses = scan(InMemory.of_windows(rig(), "test", windows), waveforms=2).pulses()
    assert pulses.position.tolist() == [0, 1, 2, 3, 4]
    assert [position for position, _ in pulses.waveforms] == [0, 1]
    np.testing.assert_array_equal(pulses.waveforms[1][1], np.float32(windows[1]))


def test_a_waveform_keeps_its_level_when_the_background_moves_before_its_batch_is_full():
    signal = np.vstack([train(50), train(200) + 1e6])
    [batch] = scan(InMemory(rig(), "test", [signal]), waveforms=1000).batches()
    (_, first), *_, (_, last) = batch.pulses.waveforms
    assert (first.min(), last.min()) == pytest.approx((0, 1e6), abs=5)
