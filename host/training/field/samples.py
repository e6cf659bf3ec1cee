"""How a field recording is counted and recognised, alike when a model is fitted and when it is used."""

import hashlib
from contextlib import closing

from edge.contracts.instrument import Flow
from edge.contracts.intervals import QcFlag
from edge.pulses.classifier import Classifier
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.monitor import for_new_labels
from edge.quantify.recording import quantify_recording
from edge.records.intervals import Aggregator
from edge.records.reader import Records
from edge.records.reestimation import OF_THE_MODEL, ModelLabeller
from host.readers.bottles import SampledRecording
from host.readers.folder import Recording, fingerprint

# Stands in for a flow that the instrument does not state. The counts then calibrate each class's volume.
NOMINAL_FLOW = Flow(focused=True, ml_per_min=1)


def sample_key(recording: Recording) -> str:
    """By which a bundle knows the recordings that it was trained on, whatever they are called."""
    if isinstance(recording, SampledRecording):
        return hashlib.sha256(recording.intervals[0][0].statistics).hexdigest()[:16]
    return fingerprint(recording.path, recording.instrument).hex()[:16]


def count_sample(recording: Recording, classifier: Classifier) -> tuple[IntervalSums, QcFlag]:
    """Through the node's own path, so that the background is that which a node will see."""
    if not isinstance(recording, SampledRecording):
        with closing(recording.open()) as source:
            return quantify_recording(source, classifier)
    totals, flags = recorded_totals(recording)
    sums, labeller = totals.unlabelled(classifier.bundle.manifest), ModelLabeller(classifier)
    with Records(recording.node) as records:
        for sample in recording.samples(records):
            # The fit takes the histogram for counts, so each pulse stands for itself.
            sums.add_sample(labeller.label(recording.instrument, sample), sample.measured["threshold"], 1)
    return sums, flags


def recorded_totals(recording: SampledRecording) -> tuple[IntervalSums, QcFlag]:
    """Of all its intervals' pulses, sampled or not."""
    totals, flags = IntervalSums(recording.instrument, None), 0
    with Records(recording.node) as records:
        aggregator = Aggregator(records, {run.id: run for _, run in recording.intervals}, records.manifests())
        for row, sums in filter(None, (aggregator.add([row]) for row, _ in recording.intervals)):
            totals += for_new_labels(sums, row.faults, None)
            flags |= row.faults & ~OF_THE_MODEL
    return totals, QcFlag(flags)


def assume_calibrated_flow(sums: IntervalSums) -> None:
    """If counts have calibrated each class's volume, a recording with no flow is taken to have had theirs."""
    manifest = sums.manifest
    if not sums.instrument.flow and manifest and manifest.field and manifest.field.references[0].ml_per_s:
        flow = manifest.instrument.flow or NOMINAL_FLOW
        sums.instrument = sums.instrument.model_copy(update={"flow": flow})
