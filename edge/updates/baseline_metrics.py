"""How the node performed before an update. Probation compares the update with this.

Damaged records give no baseline, and are no reason to refuse an update.
"""

from contextlib import suppress
from pathlib import Path
from time import thread_time
from typing import TYPE_CHECKING

import numpy as np

from edge.contracts.errors import PolarpulseError
from edge.contracts.manifest import feature_count
from edge.contracts.particles import UNLABELLED
from edge.records.reader import Records

if TYPE_CHECKING:
    from edge.pulses.classifier import Classifier

_TIMED_PULSES, _TIMINGS = 64, 5
_RECENT_BLOCKS = 16
# Fewer pulses than this show nothing about an update.
MIN_PULSES = 100


def relative_cost(new: "Classifier", old: "Classifier") -> float:
    """Timed in turns, so that the processor's clock and its other work affect both equally."""
    timings = np.array([[_cost_s(new), _cost_s(old)] for _ in range(_TIMINGS)]).min(axis=0)
    return float(timings[0] / timings[1]) if timings.all() else 1.0


def _cost_s(classifier: "Classifier") -> float:
    manifest = classifier.bundle.manifest
    channels = len(manifest.instrument.channels)
    shape = np.zeros((_TIMED_PULSES, manifest.encoding.framing.bins, channels), np.int8)
    summary = np.zeros((_TIMED_PULSES, feature_count(channels)), np.float32)
    started = thread_time()
    classifier.decide(shape, summary)
    return thread_time() - started


def classified_fraction(node: Path) -> float:
    """Of the pulses classified most recently, those that got a class. 0 if there are too few to say."""
    with suppress(PolarpulseError, ValueError), Records(node) as records:
        labels = np.concatenate([[], *(block.label for block in records.latest_blocks(_RECENT_BLOCKS))])
        labels = labels[labels != UNLABELLED]
        if len(labels) >= MIN_PULSES:
            return float(np.mean(labels >= 0))
    return 0.0


def latest_run(node: Path) -> tuple[int, float]:
    """Its id, and the particles that it found in a second."""
    with suppress(PolarpulseError, ValueError), Records(node) as records:
        if run := records.latest_run():
            rate_hz = records.runs(run.id)[run.id].instrument.sample_rate_hz
            return run.id, run.particles * rate_hz / run.samples_read if run.samples_read else 0.0
    return 0, 0.0


def particles_after(node: Path, run: int) -> int | None:
    """None if the records hold no later run."""
    with suppress(PolarpulseError, ValueError), Records(node) as records:
        return records.particles_after(run)
    return None
