"""How a field recording is counted and recognised, alike when a model is fitted and when it is used."""

from contextlib import closing

from edge.contracts.instrument import Flow
from edge.contracts.intervals import QcFlag
from edge.pulses.classifier import Classifier
from edge.quantify.interval_sums import IntervalSums
from edge.quantify.recording import quantify_recording
from host.readers.folder import Recording, fingerprint
from host.readers.recordings import open_lab_recording

# Stands in for a flow that the instrument does not state. The counts then calibrate each class's volume.
NOMINAL_FLOW = Flow(focused=True, ml_per_min=1)


def sample_key(recording: Recording) -> str:
    """By which a bundle knows the recordings that it was trained on, whatever they are called."""
    return fingerprint(recording.path, recording.instrument).hex()[:16]


def count_sample(recording: Recording, classifier: Classifier) -> tuple[IntervalSums, QcFlag]:
    """Through the node's own path, so that the background is that which a node will see."""
    with closing(open_lab_recording(recording.path, recording.instrument)) as source:
        return quantify_recording(source, classifier)


def assume_calibrated_flow(sums: IntervalSums) -> None:
    """If counts have calibrated each class's volume, a recording with no flow is taken to have had theirs."""
    manifest = sums.manifest
    if not sums.instrument.flow and manifest and manifest.field and manifest.field.references[0].ml_per_s:
        flow = manifest.instrument.flow or NOMINAL_FLOW
        sums.instrument = sums.instrument.model_copy(update={"flow": flow})
